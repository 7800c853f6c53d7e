//! The invariant CRC: a CRC-32 that skips the fields a router may change.

use rfx_crc::Mask;

pub(crate) const LEN: usize = 4;

/// The CRC of the eight bytes of ones that stand in for the InfiniBand local route header.
const AFTER_LRH: u32 = 0x2144_df1c;

/// The type of service, the time to live, both checksums, and the BTH's byte for FECN and BECN.
pub(crate) static V4: Mask =
    Mask::new(&[(1, !0), (8, !0), (10, !0), (11, !0), (26, !0), (27, !0), (32, !0)]);
/// The traffic class, the flow label, the hop limit, the UDP checksum, and that byte of the BTH.
pub(crate) static V6: Mask =
    Mask::new(&[(0, 0x0f), (1, !0), (2, !0), (3, !0), (7, !0), (46, !0), (47, !0), (52, !0)]);
/// As for IPv6, with no UDP header.
pub(crate) static GRH: Mask = Mask::new(&[(0, 0x0f), (1, !0), (2, !0), (3, !0), (7, !0), (44, !0)]);

/// The ICRC of `datagram`, which runs from the network header through the pad.
#[inline]
pub(crate) fn compute(datagram: &[u8], variant: &Mask) -> [u8; LEN] {
    rfx_crc::masked(AFTER_LRH, datagram, variant).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Bth;

    #[test]
    fn every_length_gives_the_crc_of_the_masked_datagram() {
        const LRH_LEN: usize = 8;
        let cases: [(&Mask, usize, &[usize]); 3] = [
            (&V4, 28, &[1, 8, 10, 11, 26, 27, 32]),
            (&V6, 48, &[1, 2, 3, 7, 46, 47, 52]),
            (&GRH, 40, &[1, 2, 3, 7, 44]),
        ];
        // The low half of the first byte is all ones already.
        let datagram: [u8; 4300] = core::array::from_fn(|at| (15 + at * 7 % 239) as u8);
        for (mask, bth, variant) in cases {
            let mut masked = [0xff; LRH_LEN + 4300];
            masked[LRH_LEN..].copy_from_slice(&datagram);
            variant.iter().for_each(|at| masked[LRH_LEN + at] = 0xff);
            for len in bth + Bth::LEN..=datagram.len() {
                let expected = crc32fast::hash(&masked[..LRH_LEN + len]).to_le_bytes();
                assert_eq!(compute(&datagram[..len], mask), expected, "{len} bytes, BTH at {bth}");
            }
        }
    }
}
