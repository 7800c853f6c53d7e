//! Recognises one datagram in the packet link's frame and in the raw socket's copy.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

/// How much of a datagram is compared, from its UDP header on: the whole of a connection request.
pub const COMPARED: usize = 288;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(pub(super) u64);

/// Its key is secret, so that a sender cannot make a refused datagram match an accepted one.
#[derive(Default)]
pub struct Fingerprinter(RandomState);

impl Fingerprinter {
    /// It leaves out what a rule may change without spoiling the ICRC: the UDP checksum, the hop
    /// limit and the traffic class.
    pub fn of(&self, source: IpAddr, destination: IpAddr, udp: &[u8]) -> Fingerprint {
        let len = match *udp {
            [_, _, _, _, high, low, ..] => usize::from(u16::from_be_bytes([high, low])),
            _ => 0,
        };
        // Ethernet may have padded the frame.
        let udp = &udp[..len.min(udp.len()).min(COMPARED)];
        Fingerprint(self.0.hash_one((source, destination, udp.get(..6), udp.get(8..))))
    }

    /// Also returns whether the frame is IPv6.
    pub fn of_frame(&self, frame: &[u8]) -> Option<(Fingerprint, bool)> {
        let (source, destination, udp) = match frame.get(12..)? {
            [0x08, 0x00, ip @ ..] | [0x81, 0x00, _, _, 0x08, 0x00, ip @ ..] => split_ipv4(ip)?,
            [0x86, 0xdd, ip @ ..] | [0x81, 0x00, _, _, 0x86, 0xdd, ip @ ..] => split_ipv6(ip)?,
            _ => return None,
        };
        Some((self.of(source, destination, udp), source.is_ipv6()))
    }
}

/// The source, the destination and the payload of a datagram that has no options.
pub fn split_ipv4(datagram: &[u8]) -> Option<(IpAddr, IpAddr, &[u8])> {
    let address = |at| Some(IpAddr::from(*datagram.get(at..)?.first_chunk::<4>()?));
    Some((address(12)?, address(16)?, datagram.get(20..)?))
}

fn split_ipv6(datagram: &[u8]) -> Option<(IpAddr, IpAddr, &[u8])> {
    let address = |at| Some(IpAddr::from(*datagram.get(at..)?.first_chunk::<16>()?));
    Some((address(8)?, address(24)?, datagram.get(40..)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_addresses_and_all_of_udp_but_its_checksum_count() {
        let udp = [0xc0, 0, 0x12, 0xb7, 0, 12, 0, 0, 1, 2, 3, 4];
        let frame = [&[0; 12][..], &[0x08, 0x00], &[0; 20], &udp, &[0; 6]].concat();
        let fingerprinter = Fingerprinter::default();
        let counts = |&byte: &usize| {
            let mut changed = frame.clone();
            changed[byte] ^= 1;
            fingerprinter.of_frame(&changed) != fingerprinter.of_frame(&frame)
        };
        let expected = [12..14, 26..40, 42..46].into_iter().flatten();
        assert!((0..frame.len()).filter(counts).eq(expected));
        for len in 0..frame.len() {
            assert_eq!(fingerprinter.of_frame(&frame[..len]).is_some(), len >= 34);
        }
    }
}
