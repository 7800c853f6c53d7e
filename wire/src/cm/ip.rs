//! How rdma_cm maps IP addresses and ports onto the CM.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// A set of ports. The values are those of `enum rdma_port_space`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortSpace {
    Ipoib = 0x0002,
    Tcp = 0x0106,
    Udp = 0x0111,
    Ib = 0x013f,
}

impl PortSpace {
    pub fn new(number: u64) -> Option<Self> {
        [Self::Ipoib, Self::Tcp, Self::Udp, Self::Ib].into_iter().find(|&s| s as u64 == number)
    }

    /// The service ID of one of its ports.
    pub fn service(self, port: u16) -> u64 {
        (self as u64) << 16 | u64::from(port)
    }

    /// The port that a service ID names, if it names one.
    pub fn of_service(service: u64) -> Option<(Self, u16)> {
        Some((Self::new(service >> 16)?, service as u16))
    }
}

/// What precedes the program's private data in a REQ or a SIDR REQ.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IpHeader {
    pub source: SocketAddr,
    /// Of the same IP version as `source`. Its port is in the service ID.
    pub destination: IpAddr,
}

impl IpHeader {
    pub const LEN: usize = 36;

    /// Splits private data into the header and the program's share.
    pub fn parse(private: &[u8]) -> Option<(Self, &[u8])> {
        let (&[version, ip_version, high, low], rest) = private.split_first_chunk()?;
        let (&source, rest) = rest.split_first_chunk::<16>()?;
        let (&destination, rest) = rest.split_first_chunk::<16>()?;
        let address = |bytes: [u8; 16]| match (version, ip_version >> 4, bytes) {
            (0, 4, [.., a, b, c, d]) => Some(IpAddr::from(Ipv4Addr::new(a, b, c, d))),
            (0, 6, _) => Some(Ipv6Addr::from(bytes).into()),
            _ => None,
        };
        let source = SocketAddr::new(address(source)?, u16::from_be_bytes([high, low]));
        Some((Self { source, destination: address(destination)? }, rest))
    }

    pub fn encode(&self) -> [u8; Self::LEN] {
        let octets = |address| match address {
            IpAddr::V4(address) => address.to_ipv6_compatible().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let mut bytes = [0; Self::LEN];
        bytes[1] = if self.source.is_ipv4() { 0x40 } else { 0x60 };
        bytes[2..4].copy_from_slice(&self.source.port().to_be_bytes());
        bytes[4..20].copy_from_slice(&octets(self.source.ip()));
        bytes[20..].copy_from_slice(&octets(self.destination));
        bytes
    }
}
