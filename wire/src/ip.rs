//! The network header: IPv4, IPv6, or RoCEv1's global route header (GRH).

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::wire::{IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpProtocol, UDP_HEADER_LEN};

/// In a GRH: the BTH comes next.
pub(crate) const NEXT_IS_BTH: IpProtocol = IpProtocol::Unknown(0x1b);

/// The fields that differ between the network headers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ip {
    V4 {
        source: Ipv4Addr,
        destination: Ipv4Addr,
        id: u16,
        dont_fragment: bool,
    },
    V6 {
        source: Ipv6Addr,
        destination: Ipv6Addr,
        flow_label: u32,
    },
    /// RoCEv1: an IPv6 header between two GIDs, under its own Ethertype and with no UDP after it.
    Grh {
        source: Ipv6Addr,
        destination: Ipv6Addr,
        flow_label: u32,
    },
}

impl Ip {
    /// A GID that maps an IPv4 address gives that address.
    #[inline]
    pub fn source(&self) -> IpAddr {
        match *self {
            Self::V4 { source, .. } => source.into(),
            Self::V6 { source, .. } => source.into(),
            Self::Grh { source, .. } => source.to_canonical(),
        }
    }

    #[inline]
    pub fn destination(&self) -> IpAddr {
        match *self {
            Self::V4 { destination, .. } => destination.into(),
            Self::V6 { destination, .. } => destination.into(),
            Self::Grh { destination, .. } => destination.to_canonical(),
        }
    }

    /// Whether it goes from the destination of `other` to the source.
    #[inline]
    pub fn answers(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::V4 { source, destination, .. },
                Self::V4 { source: to, destination: from, .. },
            ) => (source, destination) == (from, to),
            _ => self.source() == other.destination() && self.destination() == other.source(),
        }
    }

    #[inline]
    pub fn is_roce_v1(&self) -> bool {
        matches!(self, Self::Grh { .. })
    }

    #[inline]
    pub(crate) fn udp_len(&self) -> usize {
        if self.is_roce_v1() { 0 } else { UDP_HEADER_LEN }
    }

    #[inline]
    pub(crate) fn header_len(&self) -> usize {
        match self {
            Self::V4 { .. } => IPV4_HEADER_LEN,
            Self::V6 { .. } | Self::Grh { .. } => IPV6_HEADER_LEN,
        }
    }
}

/// The ones' complement sum of an IPv4 header. At a fixed length, it is a few instructions.
#[inline]
pub(crate) fn sum_v4(header: &[u8; IPV4_HEADER_LEN]) -> u16 {
    // The top half of a word plus its rotation is the sum of both halves, with the carry brought round.
    let sum = sum_words(header);
    let sum = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
    u16::from_be((sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16)
}

/// Whether [`sum_v4`] is all ones, for a header that is not all zeros.
#[inline]
pub(crate) fn checksum_holds(header: &[u8; IPV4_HEADER_LEN]) -> bool {
    sum_words(header).is_multiple_of(0xffff)
}

/// A ones' complement sum comes out the same in either byte order, and in words of any width.
#[inline]
fn sum_words(header: &[u8; IPV4_HEADER_LEN]) -> u64 {
    let (wide, narrow) = (header.as_chunks().0, header.as_chunks().0);
    let (sum, carry) = u64::from_ne_bytes(wide[0]).overflowing_add(u64::from_ne_bytes(wide[1]));
    let (sum, carry) = sum.carrying_add(u32::from_ne_bytes(narrow[4]).into(), carry);
    sum + u64::from(carry)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use smoltcp::wire::Ipv4Packet;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(4791),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_sum_gives_the_checksum_that_smoltcp_does(
            mut header in prop::array::uniform20(prop_oneof![Just(0), Just(0xff), any::<u8>()]),
        ) {
            (header[0], header[10], header[11]) = (0x45, 0, 0);
            let mut theirs = Ipv4Packet::new_unchecked(header);
            theirs.fill_checksum();
            prop_assert_eq!(!sum_v4(&header), theirs.checksum());
            prop_assert_eq!(checksum_holds(&header), sum_v4(&header) == u16::MAX);
            let filled = theirs.into_inner();
            prop_assert!(sum_v4(&filled) == u16::MAX && checksum_holds(&filled));
        }
    }
}
