//! The invariant CRC: a CRC-32 that skips the fields a router may change.

use smoltcp::wire::{IPV6_HEADER_LEN, UDP_HEADER_LEN};

use crate::{Bth, Ip};

pub(crate) const LEN: usize = 4;

/// Ones stand in for the InfiniBand local route header.
const LRH_LEN: usize = 8;
const MAX_HEADERS: usize = IPV6_HEADER_LEN + UDP_HEADER_LEN + Bth::LEN;
/// What the vector code takes in one step. It is slow over a remainder, and slow to finish.
const STRIDE: usize = 256;

/// The ICRC of `datagram`, which runs from the header `ip` through the pad, and holds at least a
/// BTH.
#[inline]
pub(crate) fn compute(datagram: &[u8], ip: &Ip) -> [u8; LEN] {
    // The headers are masked in a copy. It takes along all that would be a remainder, so a short
    // frame needs one pass and a full payload is left whole.
    let bth = ip.header_len() + ip.udp_len();
    let mut block = [0xff; LRH_LEN + MAX_HEADERS + STRIDE];
    let (head, rest) =
        datagram.split_at(bth + Bth::LEN + (datagram.len() - bth - Bth::LEN) % STRIDE);
    let masked = &mut block[LRH_LEN..][..head.len()];
    masked.copy_from_slice(head);

    if let Ip::V4 { .. } = ip {
        masked[1] = 0xff; // type of service
        masked[8] = 0xff; // time to live
        masked[10..12].fill(0xff); // checksum
    } else {
        masked[0] |= 0x0f; // traffic class and flow label
        masked[1..4].fill(0xff);
        masked[7] = 0xff; // hop limit
    }
    if !ip.is_roce_v1() {
        masked[bth - 2..bth].fill(0xff); // UDP checksum
    }
    masked[bth + 4] = 0xff; // FECN and BECN

    let mut crc = crc32fast::Hasher::new();
    crc.update(&block[..LRH_LEN + head.len()]);
    if !rest.is_empty() {
        crc.update(rest);
    }
    crc.finalize().to_le_bytes()
}

#[cfg(test)]
mod tests {
    use core::net::{Ipv4Addr, Ipv6Addr};

    use super::*;

    #[test]
    fn every_length_gives_the_crc_of_the_masked_datagram() {
        let (v4, v6) = (Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST);
        let cases: [(Ip, &[usize]); 3] = [
            (
                Ip::V4 { source: v4, destination: v4, id: 0, dont_fragment: true },
                &[1, 8, 10, 11, 26, 27, 32],
            ),
            (Ip::V6 { source: v6, destination: v6, flow_label: 0 }, &[1, 2, 3, 7, 46, 47, 52]),
            (Ip::Grh { source: v6, destination: v6, flow_label: 0 }, &[1, 2, 3, 7, 44]),
        ];
        // The low half of the first byte is all ones already.
        let datagram: [u8; 4300] = core::array::from_fn(|at| (15 + at * 7 % 239) as u8);
        for (ip, variant) in cases {
            let mut masked = [0xff; LRH_LEN + 4300];
            masked[LRH_LEN..].copy_from_slice(&datagram);
            variant.iter().for_each(|at| masked[LRH_LEN + at] = 0xff);
            for len in ip.header_len() + ip.udp_len() + Bth::LEN..=datagram.len() {
                let expected = crc32fast::hash(&masked[..LRH_LEN + len]).to_le_bytes();
                assert_eq!(compute(&datagram[..len], &ip), expected, "{len} bytes under {ip:?}");
            }
        }
    }
}
