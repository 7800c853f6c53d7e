//! A whole frame: Ethernet, an optional VLAN tag, IP and UDP around a packet and its ICRC.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetFrame, EthernetProtocol, IPV4_HEADER_LEN, IPV6_HEADER_LEN,
    IpProtocol, Ipv4Packet, Ipv6Packet, UDP_HEADER_LEN, UdpPacket,
};

use crate::{Bth, Error, Packet, Qpn, UDP_PORT, icrc};

const VLAN_ETHERTYPE: u16 = 0x8100;
const VLAN_TAG_LEN: usize = 4;

/// The fields that differ between the IP versions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ip {
    V4 { source: Ipv4Addr, destination: Ipv4Addr, id: u16, dont_fragment: bool },
    V6 { source: Ipv6Addr, destination: Ipv6Addr, flow_label: u32 },
}

impl Ip {
    #[inline]
    pub fn source(&self) -> IpAddr {
        match *self {
            Self::V4 { source, .. } => source.into(),
            Self::V6 { source, .. } => source.into(),
        }
    }

    #[inline]
    pub fn destination(&self) -> IpAddr {
        match *self {
            Self::V4 { destination, .. } => destination.into(),
            Self::V6 { destination, .. } => destination.into(),
        }
    }

    #[inline]
    fn header_len(&self) -> usize {
        match self {
            Self::V4 { .. } => IPV4_HEADER_LEN,
            Self::V6 { .. } => IPV6_HEADER_LEN,
        }
    }
}

/// Everything before the BTH.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Envelope {
    pub source_mac: [u8; 6],
    pub destination_mac: [u8; 6],
    /// The tag's priority, drop-eligible bit and VLAN id.
    pub vlan: Option<u16>,
    pub ip: Ip,
    /// DSCP and ECN.
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub source_port: u16,
    /// Sent as 0 and never checked: the ICRC covers more, and offloads leave it unfinished.
    pub udp_checksum: u16,
}

impl Envelope {
    /// The most that an envelope and the ICRC add to a packet.
    pub const MAX_OVERHEAD: usize =
        ETHERNET_HEADER_LEN + VLAN_TAG_LEN + IPV6_HEADER_LEN + UDP_HEADER_LEN + icrc::LEN;

    /// Where in the frame the BTH starts.
    #[inline]
    pub fn packet_offset(&self) -> usize {
        self.ip_offset() + self.ip.header_len() + UDP_HEADER_LEN
    }

    #[inline]
    fn ip_offset(&self) -> usize {
        ETHERNET_HEADER_LEN + self.vlan.map_or(0, |_| VLAN_TAG_LEN)
    }

    /// Makes a frame of the `packet_len` bytes at [`Self::packet_offset`], by writing the headers
    /// before them and the ICRC after. Returns the frame's length.
    pub fn seal(&self, frame: &mut [u8], packet_len: usize) -> usize {
        let (ethernet, datagram) = frame.split_at_mut(self.ip_offset());
        let udp_len = UDP_HEADER_LEN + packet_len + icrc::LEN;
        let ip_len = self.ip.header_len();
        self.emit_ethernet(ethernet);
        self.emit_ip(datagram, udp_len as u16);

        let mut udp = UdpPacket::new_unchecked(&mut datagram[ip_len..]);
        udp.set_src_port(self.source_port);
        udp.set_dst_port(UDP_PORT);
        udp.set_len(udp_len as u16);
        udp.set_checksum(self.udp_checksum);

        let (covered, trailer) = datagram.split_at_mut(ip_len + udp_len - icrc::LEN);
        trailer[..icrc::LEN].copy_from_slice(&icrc::compute(covered, ip_len));
        ethernet.len() + ip_len + udp_len
    }

    /// The 40 bytes that start a datagram's receive: the IPv6 header, or the IPv4 header at the
    /// end. `packet_len` runs from the BTH through the pad.
    pub fn grh(&self, packet_len: usize) -> [u8; IPV6_HEADER_LEN] {
        let mut grh = [0; IPV6_HEADER_LEN];
        let header = &mut grh[IPV6_HEADER_LEN - self.ip.header_len()..];
        self.emit_ip(header, (UDP_HEADER_LEN + packet_len + icrc::LEN) as u16);
        grh
    }

    fn emit_ethernet(&self, header: &mut [u8]) {
        let ethertype = u16::from(match self.ip {
            Ip::V4 { .. } => EthernetProtocol::Ipv4,
            Ip::V6 { .. } => EthernetProtocol::Ipv6,
        });
        header[..6].copy_from_slice(&self.destination_mac);
        header[6..12].copy_from_slice(&self.source_mac);
        if let Some(tag) = self.vlan {
            header[12..14].copy_from_slice(&VLAN_ETHERTYPE.to_be_bytes());
            header[14..16].copy_from_slice(&tag.to_be_bytes());
        }
        header[self.ip_offset() - 2..].copy_from_slice(&ethertype.to_be_bytes());
    }

    fn emit_ip(&self, datagram: &mut [u8], udp_len: u16) {
        match self.ip {
            Ip::V4 { source, destination, id, dont_fragment } => {
                let mut ip = Ipv4Packet::new_unchecked([0; IPV4_HEADER_LEN]);
                ip.set_version(4);
                ip.set_header_len(IPV4_HEADER_LEN as u8);
                ip.set_dscp(self.traffic_class >> 2);
                ip.set_ecn(self.traffic_class & 3);
                ip.set_total_len(IPV4_HEADER_LEN as u16 + udp_len);
                ip.set_ident(id);
                ip.set_dont_frag(dont_fragment);
                ip.set_hop_limit(self.hop_limit);
                ip.set_next_header(IpProtocol::Udp);
                ip.set_src_addr(source);
                ip.set_dst_addr(destination);
                ip.fill_checksum();
                datagram[..IPV4_HEADER_LEN].copy_from_slice(&ip.into_inner());
            }
            Ip::V6 { source, destination, flow_label } => {
                let mut ip = Ipv6Packet::new_unchecked([0; IPV6_HEADER_LEN]);
                ip.set_version(6);
                ip.set_traffic_class(self.traffic_class);
                ip.set_flow_label(flow_label);
                ip.set_payload_len(udp_len);
                ip.set_next_header(IpProtocol::Udp);
                ip.set_hop_limit(self.hop_limit);
                ip.set_src_addr(source);
                ip.set_dst_addr(destination);
                datagram[..IPV6_HEADER_LEN].copy_from_slice(&ip.into_inner());
            }
        }
    }
}

/// A frame whose ICRC matched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frame<'a> {
    pub envelope: Envelope,
    pub packet: Packet<'a>,
}

impl<'a> Frame<'a> {
    /// Parses and checks an Ethernet frame. Bytes after the IP datagram are ignored.
    pub fn parse(frame: &'a [u8]) -> Result<Self, Error> {
        let ethernet = EthernetFrame::new_checked(frame)?;
        let (vlan, ethertype, rest) = match (u16::from(ethernet.ethertype()), ethernet.payload()) {
            (VLAN_ETHERTYPE, &[a, b, c, d, ref rest @ ..]) => {
                (Some(u16::from_be_bytes([a, b])), u16::from_be_bytes([c, d]), rest)
            }
            (VLAN_ETHERTYPE, _) => return Err(Error::Truncated),
            (ethertype, rest) => (None, ethertype, rest),
        };
        let Datagram { ip, traffic_class, hop_limit, bytes } = match ethertype.into() {
            EthernetProtocol::Ipv4 => Datagram::v4(rest)?,
            EthernetProtocol::Ipv6 => Datagram::v6(rest)?,
            _ => return Err(Error::NotRoce),
        };

        let ip_len = ip.header_len();
        let udp = UdpPacket::new_checked(&bytes[ip_len..])?;
        if udp.dst_port() != UDP_PORT {
            return Err(Error::NotRoce);
        }
        if usize::from(udp.len()) != bytes.len() - ip_len {
            return Err(Error::Malformed);
        }
        if udp.payload().len() < Bth::LEN + icrc::LEN {
            return Err(Error::Truncated);
        }
        let (covered, trailer) = bytes.split_at(bytes.len() - icrc::LEN);
        if icrc::compute(covered, ip_len) != trailer {
            return Err(Error::Icrc);
        }

        let envelope = Envelope {
            source_mac: ethernet.src_addr().0,
            destination_mac: ethernet.dst_addr().0,
            vlan,
            ip,
            traffic_class,
            hop_limit,
            source_port: udp.src_port(),
            udp_checksum: udp.checksum(),
        };
        Ok(Self { envelope, packet: Packet::parse(&covered[ip_len + UDP_HEADER_LEN..])? })
    }

    /// Writes the frame at the start of `buffer`, and returns its length.
    pub fn emit(&self, buffer: &mut [u8]) -> usize {
        let packet_len = self.packet.emit(&mut buffer[self.envelope.packet_offset()..]);
        self.envelope.seal(buffer, packet_len)
    }
}

/// An unfragmented IP datagram that carries UDP, with no options or extension headers.
struct Datagram<'a> {
    ip: Ip,
    traffic_class: u8,
    hop_limit: u8,
    bytes: &'a [u8],
}

impl<'a> Datagram<'a> {
    #[inline]
    fn v4(bytes: &'a [u8]) -> Result<Self, Error> {
        let header = Ipv4Packet::new_checked(bytes)?;
        if header.version() != 4 || header.next_header() != IpProtocol::Udp {
            return Err(Error::NotRoce);
        }
        let fragment = header.more_frags() || header.frag_offset() != 0;
        let options = usize::from(header.header_len()) != IPV4_HEADER_LEN;
        if fragment || options || !header.verify_checksum() {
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
    fn v6(bytes: &'a [u8]) -> Result<Self, Error> {
        let header = Ipv6Packet::new_checked(bytes)?;
        if header.version() != 6 || header.next_header() != IpProtocol::Udp {
            return Err(Error::NotRoce);
        }
        Ok(Self {
            ip: Ip::V6 {
                source: header.src_addr(),
                destination: header.dst_addr(),
                flow_label: header.flow_label(),
            },
            traffic_class: header.traffic_class(),
            hop_limit: header.hop_limit(),
            bytes: &bytes[..header.total_len()],
        })
    }
}

/// The UDP source port of a connection, as Linux chooses it: the same in both directions, and
/// spread so that switches and RX queues can tell connections apart.
pub fn source_port(flow_label: u32, local: Qpn, remote: Qpn) -> u16 {
    let mut label = u64::from(flow_label);
    if label == 0 {
        label = u64::from(local.get()) * u64::from(remote.get());
        label ^= label >> 20;
        label ^= label >> 40;
    }
    label &= 0xf_ffff;
    (label & 0x3fff ^ label >> 14) as u16 | 0xc000
}
