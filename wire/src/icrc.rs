//! The invariant CRC: a CRC-32 that skips the fields a router may change.

use smoltcp::wire::{IPV6_HEADER_LEN, UDP_HEADER_LEN};

use crate::{Bth, Ip};

pub(crate) const LEN: usize = 4;

/// Ones stand in for the InfiniBand local route header.
const LRH_LEN: usize = 8;

/// The ICRC of `datagram`, which runs from the header `ip` through the pad, and holds at least a
/// BTH.
#[inline]
pub(crate) fn compute(datagram: &[u8], ip: &Ip) -> [u8; LEN] {
    // One block of a size that suits the vector code takes the headers and what follows them.
    let mut block = [0xff; 128];
    const { assert!(LRH_LEN + IPV6_HEADER_LEN + UDP_HEADER_LEN + Bth::LEN <= 128) };
    let (head, rest) = datagram.split_at(datagram.len().min(block.len() - LRH_LEN));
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
    let bth = ip.header_len() + ip.udp_len();
    if !ip.is_roce_v1() {
        masked[bth - 2..bth].fill(0xff); // UDP checksum
    }
    masked[bth + 4] = 0xff; // FECN and BECN

    let mut crc = crc32fast::Hasher::new();
    crc.update(&block[..LRH_LEN + head.len()]);
    crc.update(rest);
    crc.finalize().to_le_bytes()
}
