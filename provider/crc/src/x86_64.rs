//! Masks and folds in one pass, with carry-less multiplication.
//!
//! The message is a polynomial, and its CRC a remainder. Multiplying a block by a power of x, modulo
//! the generator, *folds* it onto a later block and leaves that remainder as it was. The last block
//! that is left goes through a Barrett reduction. As in the CRC itself, all bits are reflected.

use std::arch::is_x86_feature_detected;
use std::arch::x86_64::{
    __m128i, _mm_clmulepi64_si128, _mm_cvtsi32_si128, _mm_extract_epi32, _mm_loadu_si128,
    _mm_or_si128, _mm_shuffle_epi8, _mm_srli_si128, _mm_xor_si128,
};
use std::hint::cold_path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{Mask, masked_in_a_copy, plain};

mod avx512;

const BLOCK: usize = 16;
/// What crc32fast's widest vectors take in one step. It is slow over a remainder.
const STRIDE: usize = 256;
const LONG: usize = 2 * STRIDE;

/// With its term for x³², and not reflected.
const GENERATOR: u64 = 0x1_04c1_1db7;

static CONSTANTS: Constants = Constants {
    over_one_block: factors(BLOCK),
    over_four_blocks: factors(4 * BLOCK),
    barrett: pair(divide(95).0.reverse_bits(), GENERATOR.reverse_bits() >> 31),
};

struct Constants {
    over_one_block: __m128i,
    over_four_blocks: __m128i,
    /// The quotient of x⁹⁵ and the generator, and the generator.
    barrett: __m128i,
}

/// The 16 bytes from index `n` on are the shuffle that moves a block's first `n` bytes to its end.
static SHIFTS: [u8; 2 * BLOCK] = [
    255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, //
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
];

/// [`LONG`], once the processor has been found to have what [`fold_all`] needs. So one comparison
/// tells that, and that a message is short.
static FOLD_BELOW: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub fn masked(crc: u32, bytes: &[u8], mask: &Mask) -> u32 {
    if bytes.len() < FOLD_BELOW.load(Relaxed) {
        // SAFETY: the processor has the instructions.
        unsafe { fold_all(crc, bytes, mask) }
    } else {
        long_or_first(crc, bytes, mask)
    }
}

#[inline(never)]
fn long_or_first(crc: u32, bytes: &[u8], mask: &Mask) -> u32 {
    if FOLD_BELOW.load(Relaxed) > 0 && bytes.len() >= LONG {
        // SAFETY: the processor has the instructions.
        return unsafe { fold_long(crc, bytes, mask) };
    }
    if is_x86_feature_detected!("avx") && is_x86_feature_detected!("pclmulqdq") {
        FOLD_BELOW.store(LONG, Relaxed);
    }
    masked_in_a_copy(crc, bytes, mask)
}

/// Takes the widest vectors that the processor has.
#[inline(never)]
#[target_feature(enable = "avx,pclmulqdq")]
fn fold_long(crc: u32, bytes: &[u8], mask: &Mask) -> u32 {
    if !is_x86_feature_detected!("vpclmulqdq") {
        return fold_all(crc, bytes, mask);
    }
    if is_x86_feature_detected!("avx512f") && bytes.len().is_multiple_of(4) {
        // SAFETY: the processor has the instructions.
        return unsafe { avx512::fold_all(crc, bytes, mask) };
    }
    let (head, bulk) = bytes.split_at(mask.end + (bytes.len() - mask.end) % STRIDE);
    plain(fold_all(crc, head, mask), bulk)
}

#[target_feature(enable = "avx,pclmulqdq")]
fn fold_all(crc: u32, bytes: &[u8], mask: &Mask) -> u32 {
    // The last block ends with the message, so the first may be short. It must hold all of `crc`.
    if bytes.len() < BLOCK || !bytes.len().is_multiple_of(4) {
        cold_path();
        return masked_in_a_copy(crc, bytes, mask);
    }
    let first_len = (bytes.len() - 1) % BLOCK + 1;
    let first = _mm_or_si128(load_at(bytes, 0), load_at(&mask.bits, 0));
    let first = _mm_xor_si128(first, _mm_cvtsi32_si128((!crc).cast_signed()));
    // Zeros in front do not change a polynomial.
    let mut sum = _mm_shuffle_epi8(first, load_at(&SHIFTS, first_len));

    let over_one = whole(&CONSTANTS.over_one_block);
    let masked = |blocks: &[_], index| {
        _mm_or_si128(load(&blocks[index]), load_at(&mask.bits, first_len + index * BLOCK))
    };
    if let Some((quad, mut rest)) = bytes[first_len..].split_first_chunk::<{ 4 * BLOCK }>() {
        // Four sums, so that no multiplication waits for the one before.
        let masked = |index| masked(quad.as_chunks().0, index);
        let mut sums = [fold(sum, over_one, masked(0)), masked(1), masked(2), masked(3)];
        let over_four = whole(&CONSTANTS.over_four_blocks);
        while let Some((quad, later)) = rest.split_first_chunk::<{ 4 * BLOCK }>() {
            for (sum, block) in sums.iter_mut().zip(quad.as_chunks().0) {
                *sum = fold(*sum, over_four, load(block));
            }
            rest = later;
        }
        sum = sums[0];
        sums[1..].iter().for_each(|&next| sum = fold(sum, over_one, next));
        // At most three are left. Told so, the compiler writes no loop.
        for block in rest.as_chunks().0.iter().take(3) {
            sum = fold(sum, over_one, load(block));
        }
    } else {
        let (blocks, _) = bytes[first_len..].as_chunks();
        (0..blocks.len()).for_each(|index| sum = fold(sum, over_one, masked(blocks, index)));
    }
    !reduce(sum, over_one)
}

#[inline]
#[target_feature(enable = "avx,pclmulqdq")]
fn fold(block: __m128i, factors: __m128i, onto: __m128i) -> __m128i {
    let low = _mm_clmulepi64_si128(block, factors, 0x00);
    let high = _mm_clmulepi64_si128(block, factors, 0x11);
    _mm_xor_si128(_mm_xor_si128(low, onto), high)
}

/// The remainder of `block` times x³².
#[inline]
#[target_feature(enable = "avx,pclmulqdq")]
fn reduce(block: __m128i, over_one: __m128i) -> u32 {
    let barrett = whole(&CONSTANTS.barrett);
    let folded = _mm_clmulepi64_si128(block, over_one, 0x10);
    let dividend = _mm_xor_si128(folded, _mm_srli_si128(block, 8));
    let quotient = _mm_clmulepi64_si128(dividend, barrett, 0x00);
    let product = _mm_clmulepi64_si128(quotient, barrett, 0x10);
    _mm_extract_epi32(_mm_xor_si128(dividend, product), 2).cast_unsigned()
}

/// One load. If the compiler saw the value, it would build each half apart.
#[inline]
fn whole(constant: &__m128i) -> __m128i {
    // SAFETY: it is a reference.
    unsafe { std::ptr::read_volatile(constant) }
}

#[inline]
fn load(block: &[u8; BLOCK]) -> __m128i {
    // SAFETY: the 16 bytes are readable, and need no alignment.
    unsafe { _mm_loadu_si128(block.as_ptr().cast()) }
}

#[inline]
fn load_at(bytes: &[u8], at: usize) -> __m128i {
    load(&bytes[at..].as_chunks().0[0])
}

const fn pair(low: u64, high: u64) -> __m128i {
    // SAFETY: any bits make a vector.
    unsafe { std::mem::transmute([low, high]) }
}

/// What each half of a block is multiplied by, to fold it over `distance` bytes.
const fn factors(distance: usize) -> __m128i {
    let (low, high) = (divide(8 * distance + 32).1, divide(8 * distance - 32).1);
    pair(low.reverse_bits() >> 31, high.reverse_bits() >> 31)
}

/// Divides x to this power by the generator. Returns the quotient's low 64 terms, and the remainder.
const fn divide(mut power: usize) -> (u64, u64) {
    let (mut quotient, mut remainder) = (0, 1);
    while power > 0 {
        let carry = remainder >> 31;
        (quotient, remainder) = (quotient << 1 | carry, (remainder << 1) ^ (carry * GENERATOR));
        power -= 1;
    }
    (quotient, remainder)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where `masked` hands long messages over, no other test would fold them.
    #[test]
    fn long_messages_fold_too() {
        let bytes: [u8; 4300] = std::array::from_fn(|at| (at * 7 % 251) as u8);
        let mask = Mask::new(&[(1, 0xff), (63, 0x0f)]);
        if is_x86_feature_detected!("avx") && is_x86_feature_detected!("pclmulqdq") {
            for bytes in (0..bytes.len()).map(|len| &bytes[..len]) {
                // SAFETY: the processor has the instructions.
                assert_eq!(unsafe { fold_all(7, bytes, &mask) }, masked_in_a_copy(7, bytes, &mask));
            }
        }
    }
}
