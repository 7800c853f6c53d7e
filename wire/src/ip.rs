//! The network header: IPv4, IPv6, or RoCEv1's global route header (GRH).

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::wire::{
    IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv6Packet, UDP_HEADER_LEN,
};

use crate::Error;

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
    let sum: u64 =
        header.as_chunks().0.iter().map(|&word| u64::from(u32::from_be_bytes(word))).sum();
    let fold = |sum: u64| (sum & 0xffff) + (sum >> 16);
    fold(fold(fold(sum))) as u16
}

/// An unfragmented datagram that may carry RoCE, with no options or extension headers.
pub(crate) struct Datagram<'a> {
    pub ip: Ip,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub bytes: &'a [u8],
}

impl<'a> Datagram<'a> {
    #[inline]
    pub fn v4(bytes: &'a [u8]) -> Result<Self, Error> {
        let header = Ipv4Packet::new_checked(bytes)?;
        if header.version() != 4 || header.next_header() != IpProtocol::Udp {
            return Err(Error::NotRoce);
        }
        let fragment = header.more_frags() || header.frag_offset() != 0;
        let options = usize::from(header.header_len()) != IPV4_HEADER_LEN;
        if fragment || options || bytes.first_chunk().map(sum_v4) != Some(u16::MAX) {
            return Err(Error::Malformed);
        }
        Ok(Self {
            ip: Ip::V4 {
                source: header.src_addr(),
                destination: header.dst_addr(),
                id: header.ident(),
                dont_fragment: header.dont_frag(),
            },
            traffic_class: header.dscp() << 2 | header.ecn(),
            hop_limit: header.hop_limit(),
            bytes: &bytes[..header.total_len().into()],
        })
    }

    #[inline]
    pub fn v6(bytes: &'a [u8], next: IpProtocol) -> Result<Self, Error> {
        let header = Ipv6Packet::new_checked(bytes)?;
        if header.version() != 6 || header.next_header() != next {
            return Err(Error::NotRoce);
        }
        let (source, destination) = (header.src_addr(), header.dst_addr());
        let flow_label = header.flow_label();
        Ok(Self {
            ip: match next {
                IpProtocol::Udp => Ip::V6 { source, destination, flow_label },
                _ => Ip::Grh { source, destination, flow_label },
            },
            traffic_class: header.traffic_class(),
            hop_limit: header.hop_limit(),
            bytes: &bytes[..header.total_len()],
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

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
            prop_assert_eq!(sum_v4(&theirs.into_inner()), u16::MAX);
        }
    }
}
