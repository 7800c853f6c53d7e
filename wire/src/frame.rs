//! A whole frame: Ethernet, an optional VLAN tag, IP and UDP or a GRH, a packet and its ICRC.

use smoltcp::wire::{
    ETHERNET_HEADER_LEN, IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv6Packet,
    UDP_HEADER_LEN,
};

use crate::ip::{self, NEXT_IS_BTH};
use crate::{Error, FrameView, Ip, Packet, Qpn, Template, icrc};

pub(crate) const VLAN_TAG_LEN: usize = 4;

pub(crate) mod ethertype {
    pub const IPV4: u16 = 0x0800;
    pub const IPV6: u16 = 0x86dd;
    pub const ROCE_V1: u16 = 0x8915;
    pub const VLAN: u16 = 0x8100;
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
    /// RoCEv1 has no UDP header. It ignores this field and the next, and parses them as 0.
    pub source_port: u16,
    /// Sent as 0 and never checked: the ICRC covers more, and offloads leave it unfinished.
    pub udp_checksum: u16,
}

impl Envelope {
    /// The most that an envelope and the ICRC add to a packet.
    pub const MAX_OVERHEAD: usize =
        ETHERNET_HEADER_LEN + VLAN_TAG_LEN + IPV6_HEADER_LEN + UDP_HEADER_LEN + icrc::LEN;

    /// That of `frame`, whose ICRC is not looked at.
    pub fn of(frame: &[u8]) -> Option<Self> {
        FrameView::check_envelope(frame).ok().map(|view| view.envelope())
    }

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
        Template::new(self).seal(frame, packet_len)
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
    pub(crate) fn emit_ethernet(&self, header: &mut [u8]) {
        let ethertype = match self.ip {
            Ip::V4 { .. } => ethertype::IPV4,
            Ip::V6 { .. } => ethertype::IPV6,
            Ip::Grh { .. } => ethertype::ROCE_V1,
        };
        header[..6].copy_from_slice(&self.destination_mac);
        header[6..12].copy_from_slice(&self.source_mac);
        if let Some(tag) = self.vlan {
            header[12..14].copy_from_slice(&ethertype::VLAN.to_be_bytes());
            header[14..16].copy_from_slice(&tag.to_be_bytes());
        }
        header[self.ip_offset() - 2..][..2].copy_from_slice(&ethertype.to_be_bytes());
    }

    #[inline]
    pub(crate) fn emit_ip(&self, datagram: &mut [u8], carried: u16) {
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
        FrameView::check(frame)?.frame()
    }

    /// Writes the frame at the start of `buffer`, and returns its length.
    pub fn emit(&self, buffer: &mut [u8]) -> usize {
        let packet_len = self.packet.emit(&mut buffer[self.envelope.packet_offset()..]);
        self.envelope.seal(buffer, packet_len)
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
