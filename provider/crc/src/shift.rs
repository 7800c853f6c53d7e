//! What a change to a few bytes does to a CRC, with no pass over the rest.
//!
//! A CRC is linear. Flipping some bits of a message flips the CRC by those bits, as a polynomial, times
//! x to the number of bits from there to the end.

/// The generator, with x⁰ in the top bit, as all polynomials are here.
const GENERATOR: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;
const X: u32 = ONE >> 1;
const INVERSE_OF_X: u32 = (ONE ^ GENERATOR) << 1 | 1;

/// A length is two digits in this base, and each has a table.
const BASE: usize = 128;
static FORWARD: [[u32; BASE]; 2] = powers(X);
static BACKWARD: [[u32; BASE]; 2] = powers(INVERSE_OF_X);

/// Carries a difference over a number of bytes. The four bytes of a difference are little-endian.
#[derive(Debug, Clone, Copy)]
pub struct Shift(u32);

impl Shift {
    /// Each shift is over fewer bytes than this.
    pub const LIMIT: usize = BASE * BASE;

    /// From a difference that starts `len` bytes before a message's end, to that of its CRC.
    pub fn forward(len: usize) -> Self {
        Self::of(&FORWARD, len)
    }

    /// Undoes [`Self::forward`].
    pub fn backward(len: usize) -> Self {
        Self::of(&BACKWARD, len)
    }

    fn of([ones, bases]: &[[u32; BASE]; 2], len: usize) -> Self {
        Self(multiply(ones[len % BASE], bases[len / BASE]))
    }

    #[inline]
    pub fn apply(self, difference: u32) -> u32 {
        multiply(self.0, difference)
    }
}

/// The product modulo the generator, by Horner's rule.
#[inline]
const fn multiply(a: u32, mut b: u32) -> u32 {
    let (mut product, mut steps) = (0u32, 32);
    while steps > 0 {
        let times_x = product >> 1 ^ GENERATOR & (product & 1).wrapping_neg();
        product = times_x ^ a & (b & 1).wrapping_neg();
        (b, steps) = (b >> 1, steps - 1);
    }
    product
}

/// `bit` to the power of eight times each digit, in each place.
const fn powers(bit: u32) -> [[u32; BASE]; 2] {
    let two_bits = multiply(bit, bit);
    let nibble = multiply(two_bits, two_bits);
    let (mut table, mut step, mut place) = ([[ONE; BASE]; 2], multiply(nibble, nibble), 0);
    while place < 2 {
        let mut digit = 1;
        while digit < BASE {
            table[place][digit] = multiply(table[place][digit - 1], step);
            digit += 1;
        }
        (step, place) = (multiply(table[place][BASE - 1], step), place + 1);
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shift_gives_what_the_crc_does_and_can_be_undone() {
        let (zeros, mut message) = ([0; Shift::LIMIT], [0; Shift::LIMIT]);
        for len in (4..300).chain([1472, 4096, 9000, Shift::LIMIT - 1]) {
            let difference = (len as u32).wrapping_mul(0x9e37_79b9);
            message[..4].copy_from_slice(&difference.to_le_bytes());
            let expected = crc32fast::hash(&message[..len]) ^ crc32fast::hash(&zeros[..len]);
            assert_eq!(Shift::forward(len).apply(difference), expected, "{len}");
            assert_eq!(Shift::backward(len).apply(expected), difference, "{len}");
        }
    }
}
