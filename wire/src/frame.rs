//! A whole frame: Ethernet, an optional VLAN tag, IP and UDP or a GRH, a packet and its ICRC.

use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetFrame, EthernetProtocol, IPV4_HEADER_LEN, IPV6_HEADER_LEN,
    IpProtocol, Ipv4Packet, Ipv6Packet, UDP_HEADER_LEN, UdpPacket,
};

use crate::ip::{self, Datagram, NEXT_IS_BTH};
use crate::{Bth, Error, Ip, Packet, Qpn, UDP_PORT, icrc};

const VLAN_ETHERTYPE: u16 = 0x8100;
const ROCE_V1: EthernetProtocol = EthernetProtocol::Unknown(0x8915);
const VLAN_TAG_LEN: usize = 4;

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
    /// RoCEv1 has no UDP header. It ignores this field and the next, and parses them as 0.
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
        self.ip_offset() + self.ip.header_len() + self.ip.udp_len()
    }

    /// Where in the frame the part starts that an MTU limits.
    #[inline]
    pub fn ip_offset(&self) -> usize {
        ETHERNET_HEADER_LEN + self.vlan.map_or(0, |_| VLAN_TAG_LEN)
    }

    /// Makes a frame of the `packet_len` bytes at [`Self::packet_offset`], by writing the headers
    /// before them and the ICRC after. Returns the frame's length.
    #[inline]
    pub fn seal(&self, frame: &mut [u8], packet_len: usize) -> usize {
        let (ethernet, datagram) = frame.split_at_mut(self.ip_offset());
        let carried = self.ip.udp_len() + packet_len + icrc::LEN;
        let ip_len = self.ip.header_len();
        self.emit_ethernet(ethernet);
        self.emit_ip(datagram, carried as u16);

        if !self.ip.is_roce_v1() {
            let mut udp = UdpPacket::new_unchecked(&mut datagram[ip_len..]);
            udp.set_src_port(self.source_port);
            udp.set_dst_port(UDP_PORT);
            udp.set_len(carried as u16);
            udp.set_checksum(self.udp_checksum);
        }

        let (covered, trailer) = datagram.split_at_mut(ip_len + carried - icrc::LEN);
        trailer[..icrc::LEN].copy_from_slice(&icrc::compute(covered, &self.ip));
        ethernet.len() + ip_len + carried
    }

    /// The 40 bytes that start a datagram's receive: the GRH, the IPv6 header, or the IPv4 header
    /// at the end. `packet_len` runs from the BTH through the pad.
    pub fn grh(&self, packet_len: usize) -> [u8; IPV6_HEADER_LEN] {
        let mut grh = [0; IPV6_HEADER_LEN];
        let header = &mut grh[IPV6_HEADER_LEN - self.ip.header_len()..];
        self.emit_ip(header, (self.ip.udp_len() + packet_len + icrc::LEN) as u16);
        grh
    }

    #[inline]
    fn emit_ethernet(&self, header: &mut [u8]) {
        let ethertype = u16::from(match self.ip {
            Ip::V4 { .. } => EthernetProtocol::Ipv4,
            Ip::V6 { .. } => EthernetProtocol::Ipv6,
            Ip::Grh { .. } => ROCE_V1,
        });
        header[..6].copy_from_slice(&self.destination_mac);
        header[6..12].copy_from_slice(&self.source_mac);
        if let Some(tag) = self.vlan {
            header[12..14].copy_from_slice(&VLAN_ETHERTYPE.to_be_bytes());
            header[14..16].copy_from_slice(&tag.to_be_bytes());
        }
        header[self.ip_offset() - 2..].copy_from_slice(&ethertype.to_be_bytes());
    }

    #[inline]
    fn emit_ip(&self, datagram: &mut [u8], carried: u16) {
        match self.ip {
            Ip::V4 { source, destination, id, dont_fragment } => {
                let mut ip = Ipv4Packet::new_unchecked([0; IPV4_HEADER_LEN]);
                ip.set_version(4);
                ip.set_header_len(IPV4_HEADER_LEN as u8);
                ip.set_dscp(self.traffic_class >> 2);
                ip.set_ecn(self.traffic_class & 3);
                ip.set_total_len(IPV4_HEADER_LEN as u16 + carried);
                ip.set_ident(id);
                ip.set_dont_frag(dont_fragment);
                ip.set_hop_limit(self.hop_limit);
                ip.set_next_header(IpProtocol::Udp);
                ip.set_src_addr(source);
                ip.set_dst_addr(destination);
                let checksum = !ip::sum_v4(&ip.clone().into_inner());
                ip.set_checksum(checksum);
                datagram[..IPV4_HEADER_LEN].copy_from_slice(&ip.into_inner());
            }
            Ip::V6 { source, destination, flow_label }
            | Ip::Grh { source, destination, flow_label } => {
                let mut ip = Ipv6Packet::new_unchecked([0; IPV6_HEADER_LEN]);
                ip.set_version(6);
                ip.set_traffic_class(self.traffic_class);
                ip.set_flow_label(flow_label);
                ip.set_payload_len(carried);
                ip.set_next_header(if self.ip.is_roce_v1() {
                    NEXT_IS_BTH
                } else {
                    IpProtocol::Udp
                });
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
        Self::parse_with(frame, |frame| *frame)
    }

    /// As [`Self::parse`], but `look` sees the frame where it was built.
    #[inline(always)]
    pub fn parse_with<T>(frame: &'a [u8], look: impl FnOnce(&Self) -> T) -> Result<T, Error> {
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
            EthernetProtocol::Ipv6 => Datagram::v6(rest, IpProtocol::Udp)?,
            ROCE_V1 => Datagram::v6(rest, NEXT_IS_BTH)?,
            _ => return Err(Error::NotRoce),
        };

        let ip_len = ip.header_len();
        let (source_port, udp_checksum) =
            if ip.is_roce_v1() { (0, 0) } else { parse_udp(&bytes[ip_len..])? };
        let packet_offset = ip_len + ip.udp_len();
        if bytes.len() < packet_offset + Bth::LEN + icrc::LEN {
            return Err(Error::Truncated);
        }
        let (covered, trailer) = bytes.split_at(bytes.len() - icrc::LEN);
        if icrc::compute(covered, &ip) != trailer {
            return Err(Error::Icrc);
        }

        let envelope = Envelope {
            source_mac: ethernet.src_addr().0,
            destination_mac: ethernet.dst_addr().0,
            vlan,
            ip,
            traffic_class,
            hop_limit,
            source_port,
            udp_checksum,
        };
        let mut frame = Self { envelope, packet: Packet::parse_bth(&covered[packet_offset..])? };
        frame.packet.parse_rest()?;
        Ok(look(&frame))
    }

    /// Writes the frame at the start of `buffer`, and returns its length.
    pub fn emit(&self, buffer: &mut [u8]) -> usize {
        let packet_len = self.packet.emit(&mut buffer[self.envelope.packet_offset()..]);
        self.envelope.seal(buffer, packet_len)
    }
}

/// The source port and the checksum.
#[inline]
fn parse_udp(bytes: &[u8]) -> Result<(u16, u16), Error> {
    let udp = UdpPacket::new_checked(bytes)?;
    if udp.dst_port() != UDP_PORT {
        return Err(Error::NotRoce);
    }
    if usize::from(udp.len()) != bytes.len() {
        return Err(Error::Malformed);
    }
    Ok((udp.src_port(), udp.checksum()))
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
