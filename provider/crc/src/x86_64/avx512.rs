//! The same folding, four blocks to a vector. At a packet's size, crc32fast spends as long in its
//! start and end as in its loop.

use std::arch::x86_64::{
    __m128i, __m512i, _mm_cvtsi32_si128, _mm_xor_si128, _mm512_broadcast_i32x4,
    _mm512_clmulepi64_epi128, _mm512_extracti32x4_epi32, _mm512_loadu_si512,
    _mm512_maskz_expand_epi32, _mm512_maskz_mov_epi32, _mm512_or_si512, _mm512_xor_si512,
    _mm512_zextsi128_si512,
};

use super::{BLOCK, CONSTANTS, factors, pair, reduce};
use crate::Mask;

const VECTOR: usize = 4 * BLOCK;
const OVER_TWO_VECTORS: __m128i = factors(2 * VECTOR);
/// What folds each of a vector's first three blocks onto its last.
// SAFETY: any bits make a vector.
const ONTO_LAST_BLOCK: __m512i = unsafe {
    std::mem::transmute([factors(3 * BLOCK), factors(2 * BLOCK), factors(BLOCK), pair(0, 0)])
};

/// Takes two vectors or more, in whole words of four bytes.
#[target_feature(enable = "avx512f,pclmulqdq,vpclmulqdq")]
pub fn fold_all(crc: u32, bytes: &[u8], mask: &Mask) -> u32 {
    let masked = |at| _mm512_or_si512(load_at(bytes, at), load_at(&mask.bits, at));
    let crc = _mm512_zextsi128_si512(_mm_cvtsi32_si128((!crc).cast_signed()));
    // The last vector ends with the message, so the first may be short. Zeros go in front of it.
    let first_len = (bytes.len() - 1) % VECTOR + 1;
    let last_words = u16::MAX << ((VECTOR - first_len) / 4);
    let first = _mm512_maskz_expand_epi32(last_words, _mm512_xor_si512(masked(0), crc));

    // Two sums keep the multiplier busy.
    let (mut even, mut odd) = (first, masked(first_len));
    let (pairs, rest) = bytes[first_len + VECTOR..].as_chunks::<{ 2 * VECTOR }>();
    let over_two = _mm512_broadcast_i32x4(OVER_TWO_VECTORS);
    for pair in pairs {
        even = fold(even, over_two, load_at(pair, 0));
        odd = fold(odd, over_two, load_at(pair, VECTOR));
    }
    if !rest.is_empty() {
        (even, odd) = (odd, fold(even, over_two, load_at(rest, 0)));
    }
    let sum = fold(even, _mm512_broadcast_i32x4(CONSTANTS.over_four_blocks), odd);

    let blocks = fold(sum, ONTO_LAST_BLOCK, _mm512_maskz_mov_epi32(0xf000, sum));
    let block = _mm_xor_si128(
        _mm_xor_si128(_mm512_extracti32x4_epi32(blocks, 0), _mm512_extracti32x4_epi32(blocks, 1)),
        _mm_xor_si128(_mm512_extracti32x4_epi32(blocks, 2), _mm512_extracti32x4_epi32(blocks, 3)),
    );
    !reduce(block, CONSTANTS.over_one_block)
}

#[inline]
#[target_feature(enable = "avx512f,vpclmulqdq")]
fn fold(vector: __m512i, factors: __m512i, onto: __m512i) -> __m512i {
    let low = _mm512_clmulepi64_epi128(vector, factors, 0x00);
    let high = _mm512_clmulepi64_epi128(vector, factors, 0x11);
    _mm512_xor_si512(_mm512_xor_si512(low, onto), high)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn load_at(bytes: &[u8], at: usize) -> __m512i {
    // SAFETY: the slice has the 64 bytes, and they need no alignment.
    unsafe { _mm512_loadu_si512(bytes[at..at + VECTOR].as_ptr().cast()) }
}
