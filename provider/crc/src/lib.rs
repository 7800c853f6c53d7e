//! Ethernet's CRC-32, over bytes of which some bits count as ones whatever they are.
//!
//! That is how the ICRC skips the fields that a router may change. A CRC library would need a masked
//! copy of the headers, and for a short frame the copy costs more than the CRC.

#![no_std]
#![deny(unsafe_code)]

#[cfg(any(feature = "std", test))]
extern crate std;

mod shift;
#[cfg(all(target_arch = "x86_64", feature = "std"))]
#[allow(unsafe_code)]
mod x86_64;

pub use shift::Shift;

/// The bits that count as ones, among the first [`Self::LEN`] bytes.
#[derive(Debug)]
pub struct Mask {
    /// Zeros follow, so that a vector can be loaded from anywhere in the mask.
    bits: [u8; 2 * Self::LEN],
    /// No byte from here on has any.
    end: usize,
}

impl Mask {
    pub const LEN: usize = 64;

    /// Takes the offset and the bits of each byte that has any, in order.
    pub const fn new(mut bytes: &[(usize, u8)]) -> Self {
        let mut mask = Self { bits: [0; _], end: 0 };
        while let &[(at, bits), ref rest @ ..] = bytes {
            assert!(mask.end <= at && at < Self::LEN);
            (mask.bits[at], mask.end, bytes) = (bits, at + 1, rest);
        }
        mask
    }
}

/// The CRC of a message that goes on with `bytes` under `mask`. `crc` is that of what came before.
#[inline]
pub fn masked(crc: u32, bytes: &[u8], mask: &Mask) -> u32 {
    cfg_select! {
        all(target_arch = "x86_64", feature = "std") => x86_64::masked(crc, bytes, mask),
        _ => masked_in_a_copy(crc, bytes, mask),
    }
}

fn masked_in_a_copy(crc: u32, bytes: &[u8], mask: &Mask) -> u32 {
    let (head, rest) = bytes.split_at(bytes.len().min(mask.end));
    let mut copy = mask.bits;
    copy.iter_mut().zip(head).for_each(|(bits, byte)| *bits |= byte);
    plain(plain(crc, &copy[..head.len()]), rest)
}

#[inline]
fn plain(crc: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(crc);
    hasher.update(bytes);
    hasher.finalize()
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(4791),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_length_gives_what_crc32fast_does_for_a_masked_copy(
            crc: u32,
            bytes in prop::collection::vec(any::<u8>(), 2400),
            bits in prop::collection::vec(any::<u8>(), 0..=Mask::LEN),
        ) {
            let mut copy = bytes.clone();
            copy.iter_mut().zip(&bits).for_each(|(byte, bits)| *byte |= bits);
            let mask = Mask::new(&Vec::from_iter(bits.into_iter().enumerate()));
            for len in 0..=bytes.len() {
                let (bytes, expected) = (&bytes[..len], plain(crc, &copy[..len]));
                prop_assert_eq!(masked(crc, bytes, &mask), expected, "{} bytes", len);
                prop_assert_eq!(masked_in_a_copy(crc, bytes, &mask), expected, "{} bytes", len);
            }
        }
    }
}
