//! The invariant CRC: a CRC-32 that skips the fields a router may change.

use smoltcp::wire::{IPV4_HEADER_LEN, IPV6_HEADER_LEN, UDP_HEADER_LEN};

use crate::Bth;

pub(crate) const LEN: usize = 4;

/// Ones stand in for the InfiniBand local route header.
const LRH_LEN: usize = 8;

/// The ICRC of `datagram`, which runs from an IP header of `ip_len` bytes through the pad, and
/// holds at least a BTH.
#[inline]
pub(crate) fn compute(datagram: &[u8], ip_len: usize) -> [u8; LEN] {
    // One block of a size that suits the vector code takes the headers and what follows them.
    let mut block = [0xff; 128];
    const { assert!(LRH_LEN + IPV6_HEADER_LEN + UDP_HEADER_LEN + Bth::LEN <= 128) };
    let (head, rest) = datagram.split_at(datagram.len().min(block.len() - LRH_LEN));
    let masked = &mut block[LRH_LEN..][..head.len()];
    masked.copy_from_slice(head);

    if ip_len == IPV4_HEADER_LEN {
        masked[1] = 0xff; // type of service
        masked[8] = 0xff; // time to live
        masked[10..12].fill(0xff); // checksum
    } else {
        masked[0] |= 0x0f; // traffic class and flow label
        masked[1..4].fill(0xff);
        masked[7] = 0xff; // hop limit
    }
    masked[ip_len + 6..ip_len + 8].fill(0xff); // UDP checksum
    masked[ip_len + UDP_HEADER_LEN + 4] = 0xff; // FECN and BECN

    let mut crc = crc32fast::Hasher::new();
    crc.update(&block[..LRH_LEN + head.len()]);
    crc.update(rest);
    crc.finalize().to_le_bytes()
}
