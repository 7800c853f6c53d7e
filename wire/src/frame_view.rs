//! Checking a frame where it lies, so that its receiver reads only the fields that it needs.

use core::hint::cold_path;
use core::net::Ipv6Addr;

use rfx_crc::Mask;
use smoltcp::wire::{
    IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv6Packet, UDP_HEADER_LEN, UdpPacket,
};

use crate::frame::ethertype;
use crate::header::get;
use crate::ip::{NEXT_IS_BTH, checksum_holds};
use crate::{Bth, Envelope, Error, Frame, Ip, Opcode, Packet, UDP_PORT, icrc};

/// Version 4, and no options.
const PLAIN_V4: u8 = 0x45;
const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
const SHORTEST_FRAME: usize = 14 + IPV4_HEADER_LEN + UDP_HEADER_LEN + Bth::LEN + icrc::LEN;

macro_rules! require {
    ($condition:expr) => {
        if !$condition {
            cold_path();
            return None;
        }
    };
}

/// A frame that has been checked.
#[derive(Debug, Clone, Copy)]
pub struct FrameView<'a> {
    /// The Ethernet header, and the four bytes that may be a tag.
    ethernet: &'a [u8; 18],
    headers: NetworkHeaders<'a>,
    /// It holds at least a BTH.
    packet: &'a [u8],
}

/// The network header, and any UDP header.
#[derive(Debug, Clone, Copy)]
enum NetworkHeaders<'a> {
    V4(&'a [u8; IPV4_HEADER_LEN + UDP_HEADER_LEN]),
    V6(&'a [u8; IPV6_HEADER_LEN + UDP_HEADER_LEN]),
    Grh(&'a [u8; IPV6_HEADER_LEN]),
}

use NetworkHeaders::{Grh, V4, V6};

/// A frame whose envelope is sound, and what its ICRC is checked by.
struct Unchecked<'a> {
    view: FrameView<'a>,
    covered: &'a [u8],
    variant: &'static Mask,
    icrc: &'a [u8; icrc::LEN],
}

impl<'a> Unchecked<'a> {
    /// The datagram is the first `len` of `bytes`, and its packet comes after `N`.
    #[inline(always)]
    fn new<const N: usize>(
        frame: &'a [u8],
        bytes: &'a [u8],
        len: usize,
        form: fn(&'a [u8; N]) -> NetworkHeaders<'a>,
        variant: &'static Mask,
    ) -> Option<Self> {
        require!(len >= N + Bth::LEN + icrc::LEN);
        require!(len <= bytes.len());
        let (covered, icrc) = bytes[..len].split_last_chunk()?;
        let (headers, packet) = covered.split_first_chunk()?;
        let view = FrameView { ethernet: frame.first_chunk()?, headers: form(headers), packet };
        Some(Self { view, covered, variant, icrc })
    }
}

impl<'a> FrameView<'a> {
    /// Bytes after the IP datagram are ignored.
    #[inline(always)]
    pub fn check(frame: &'a [u8]) -> Result<Self, Error> {
        let Some(Unchecked { view, covered, variant, icrc }) = Self::split(frame) else {
            return Err(diagnose(frame));
        };
        if icrc::compute(covered, variant) != *icrc {
            cold_path();
            return Err(Error::Icrc);
        }
        Ok(view)
    }

    /// As [`Self::check`], whatever the ICRC. It is for a frame that has crossed no wire.
    #[inline(always)]
    pub fn check_envelope(frame: &'a [u8]) -> Result<Self, Error> {
        Self::split(frame).map(|unchecked| unchecked.view).ok_or_else(|| diagnose(frame))
    }

    /// Returns `None` unless the envelope is sound.
    #[inline(always)]
    fn split(frame: &'a [u8]) -> Option<Unchecked<'a>> {
        require!(frame.len() >= SHORTEST_FRAME);
        let (ethertype, bytes) = ethernet_payload(frame)?;
        if ethertype == ethertype::IPV4 {
            let (ip, udp) = bytes.split_first_chunk()?;
            let len = usize::from(get::<u16, 2>(ip, 2));
            require!(ip[0] == PLAIN_V4 && ip[9] == u8::from(IpProtocol::Udp));
            require!(get::<u16, 2>(ip, 6) & MORE_FRAGMENTS_AND_OFFSET == 0);
            require!(checksum_holds(ip));
            require!(carries_roce(udp, len.wrapping_sub(ip.len())));
            return Unchecked::new(frame, bytes, len, V4, &icrc::V4);
        }
        let (ip, udp) = bytes.split_first_chunk::<IPV6_HEADER_LEN>()?;
        let carried = usize::from(get::<u16, 2>(ip, 4));
        require!(ip[0] >> 4 == 6);
        match (ethertype, IpProtocol::from(ip[6])) {
            (ethertype::IPV6, IpProtocol::Udp) => {
                require!(udp.len() >= UDP_HEADER_LEN && carries_roce(udp, carried));
                Unchecked::new(frame, bytes, ip.len() + carried, V6, &icrc::V6)
            }
            (ethertype::ROCE_V1, NEXT_IS_BTH) => {
                Unchecked::new(frame, bytes, ip.len() + carried, Grh, &icrc::GRH)
            }
            _ => None,
        }
    }

    /// A copy to hand to a function that is not inlined, so that this one can stay in registers.
    #[inline(always)]
    pub fn spill(&self) -> Self {
        // `*self` would be one copy from memory to memory, and so put the original there.
        Self { ethernet: self.ethernet, headers: self.headers, packet: self.packet }
    }

    /// The opcode as it is on the wire, where one with [marks](crate::Marks) is a vendor's.
    #[inline]
    pub fn opcode(&self) -> Opcode {
        Opcode(self.packet[0])
    }

    #[inline(always)]
    pub fn ip(&self) -> Ip {
        match self.headers {
            V4(headers) => {
                let ip = Ipv4Packet::new_unchecked(headers);
                let (source, destination) = (ip.src_addr(), ip.dst_addr());
                Ip::V4 { source, destination, id: ip.ident(), dont_fragment: ip.dont_frag() }
            }
            V6(headers) => {
                let (source, destination, flow_label) = read_v6(headers);
                Ip::V6 { source, destination, flow_label }
            }
            Grh(header) => {
                let (source, destination, flow_label) = read_v6(header);
                Ip::Grh { source, destination, flow_label }
            }
        }
    }

    /// The last byte of the source address, which is the same in its GID.
    #[inline]
    pub fn source_hint(&self) -> u8 {
        match self.headers {
            V4(headers) => headers[15],
            V6(headers) => headers[23],
            Grh(header) => header[23],
        }
    }

    /// It is 0 in RoCEv1.
    #[inline]
    pub fn source_port(&self) -> u16 {
        match self.headers {
            V4(headers) => get(headers, IPV4_HEADER_LEN),
            V6(headers) => get(headers, IPV6_HEADER_LEN),
            Grh(_) => 0,
        }
    }

    /// See [`Bth::invite_segments`].
    #[inline]
    pub fn invites_segments(&self) -> bool {
        self.packet[Bth::INVITES_SEGMENTS.0] & Bth::INVITES_SEGMENTS.1 != 0
    }

    #[inline]
    pub fn is_multicast(&self) -> bool {
        match self.headers {
            V4(headers) => headers[16] >> 4 == 0xe,
            _ => self.ip().destination().is_multicast(),
        }
    }

    /// As [`Ip::answers`].
    #[inline(always)]
    pub fn answers(&self, other: &Ip) -> bool {
        match (self.headers, other) {
            (V4(headers), Ip::V4 { source, destination, .. }) => {
                headers[12..16] == destination.octets() && headers[16..20] == source.octets()
            }
            (V6(headers), Ip::V6 { source, destination, .. }) => {
                headers[8..24] == destination.octets() && headers[24..40] == source.octets()
            }
            _ => self.spill().answers_by_gid(other),
        }
    }

    #[inline(never)]
    fn answers_by_gid(&self, other: &Ip) -> bool {
        self.ip().answers(other)
    }

    #[inline]
    pub(crate) fn traffic_class(&self) -> u8 {
        match self.headers {
            V4(headers) => headers[1],
            V6(headers) => (get::<u16, 2>(headers, 0) >> 4) as u8,
            Grh(header) => (get::<u16, 2>(header, 0) >> 4) as u8,
        }
    }

    #[inline(always)]
    pub fn envelope(&self) -> Envelope {
        let ports = |udp: &[u8]| (get(udp, 0), get(udp, 6));
        let (hop_limit, (source_port, udp_checksum)) = match self.headers {
            V4(headers) => (headers[8], ports(&headers[IPV4_HEADER_LEN..])),
            V6(headers) => (headers[7], ports(&headers[IPV6_HEADER_LEN..])),
            Grh(header) => (header[7], (0, 0)),
        };
        let (macs, _) = self.ethernet.as_chunks();
        let is_tagged = get::<u16, 2>(self.ethernet, 12) == ethertype::VLAN;
        Envelope {
            source_mac: macs[1],
            destination_mac: macs[0],
            vlan: is_tagged.then(|| get(self.ethernet, 14)),
            ip: self.ip(),
            traffic_class: self.traffic_class(),
            hop_limit,
            source_port,
            udp_checksum,
        }
    }

    /// The bytes between the UDP header and the ICRC.
    #[inline(always)]
    pub fn packet(&self) -> &'a [u8] {
        self.packet
    }

    /// Decodes every header.
    #[inline]
    pub fn frame(&self) -> Result<Frame<'a>, Error> {
        Ok(Frame { envelope: self.envelope(), packet: Packet::parse(self.packet)? })
    }
}

/// The Ethertype, and all that follows it.
#[inline(always)]
fn ethernet_payload(frame: &[u8]) -> Option<(u16, &[u8])> {
    let (header, rest) = frame.split_first_chunk::<14>()?;
    match get(header, 12) {
        ethertype::VLAN => rest.split_first_chunk::<4>().map(|(tag, rest)| (get(tag, 2), rest)),
        ethertype => Some((ethertype, rest)),
    }
}

/// Whether a UDP header has our port, and the length that IP gives it.
#[inline(always)]
fn carries_roce(udp: &[u8], len: usize) -> bool {
    get::<u16, 2>(udp, 2) == UDP_PORT && usize::from(get::<u16, 2>(udp, 4)) == len
}

/// The source, the destination and the flow label.
#[inline(always)]
fn read_v6<const N: usize>(header: &[u8; N]) -> (Ipv6Addr, Ipv6Addr, u32) {
    let ip = Ipv6Packet::new_unchecked(header);
    (ip.src_addr(), ip.dst_addr(), ip.flow_label())
}

/// Says what is wrong with an envelope that is not sound.
#[cold]
fn diagnose(frame: &[u8]) -> Error {
    // With sound headers, the datagram has no room for a BTH and an ICRC.
    check_headers(frame).err().unwrap_or(Error::Truncated)
}

fn check_headers(frame: &[u8]) -> Result<(), Error> {
    let expect = |holds: bool, error| if holds { Ok(()) } else { Err(error) };
    let (ethertype, bytes) = ethernet_payload(frame).ok_or(Error::Truncated)?;
    let carried = match ethertype {
        ethertype::IPV4 => {
            let ip = Ipv4Packet::new_checked(bytes)?;
            expect(ip.version() == 4 && ip.next_header() == IpProtocol::Udp, Error::NotRoce)?;
            let is_whole = !ip.more_frags() && ip.frag_offset() == 0;
            expect(is_whole && bytes[0] == PLAIN_V4 && ip.verify_checksum(), Error::Malformed)?;
            ip.payload()
        }
        ethertype::IPV6 | ethertype::ROCE_V1 => {
            let ip = Ipv6Packet::new_checked(bytes)?;
            let next = if ethertype == ethertype::IPV6 { IpProtocol::Udp } else { NEXT_IS_BTH };
            expect(ip.version() == 6 && ip.next_header() == next, Error::NotRoce)?;
            if next == NEXT_IS_BTH {
                return Ok(());
            }
            ip.payload()
        }
        _ => return Err(Error::NotRoce),
    };
    let udp = UdpPacket::new_checked(carried)?;
    expect(udp.dst_port() == UDP_PORT, Error::NotRoce)?;
    expect(usize::from(udp.len()) == carried.len(), Error::Malformed)
}

#[cfg(test)]
mod tests {
    use core::net::{IpAddr, Ipv4Addr};

    use super::*;
    use crate::{Psn, Qpn};

    fn ips() -> [Ip; 4] {
        let (source, destination) = (Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2));
        let [from, to] = [1, 2].map(|host| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host));
        let mapped = [source, destination].map(|address| address.to_ipv6_mapped());
        [
            Ip::V4 { source, destination, id: 0, dont_fragment: true },
            Ip::V6 { source: from, destination: to, flow_label: 5 },
            Ip::Grh { source: from, destination: to, flow_label: 5 },
            Ip::Grh { source: mapped[0], destination: mapped[1], flow_label: 5 },
        ]
    }

    fn reversed(mut ip: Ip) -> Ip {
        match &mut ip {
            Ip::V4 { source, destination, .. } => core::mem::swap(source, destination),
            Ip::V6 { source, destination, .. } | Ip::Grh { source, destination, .. } => {
                core::mem::swap(source, destination);
            }
        }
        ip
    }

    /// Shows `look` frames of each form, with each byte of the envelope set to each value. The IPv4
    /// checksum is first left as it was, and then made good.
    fn each_changed_frame(look: impl Fn(&[u8])) {
        let bth = Bth::new(Opcode(1), Qpn::new(2), Psn::new(3));
        let packet = Packet { headers: bth.into(), payload: &[7; 8] };
        for (ip, vlan) in ips().into_iter().flat_map(|ip| [(ip, None), (ip, Some(9))]) {
            let envelope = Envelope {
                source_mac: [2; 6],
                destination_mac: [4; 6],
                vlan,
                ip,
                traffic_class: 2,
                hop_limit: 64,
                source_port: 0xc000,
                udp_checksum: 0,
            };
            let mut sound = [0; 128];
            Frame { envelope, packet }.emit(&mut sound);
            for (at, value) in
                (0..envelope.packet_offset()).flat_map(|at| (0..=255).map(move |value| (at, value)))
            {
                let mut frame = sound;
                frame[at] = value;
                look(&frame);
                if let Ip::V4 { .. } = ip {
                    Ipv4Packet::new_unchecked(&mut frame[envelope.ip_offset()..]).fill_checksum();
                    look(&frame);
                }
            }
        }
    }

    #[test]
    fn fixed_offsets_take_the_envelopes_that_smoltcp_does() {
        each_changed_frame(|frame| {
            // A GRH has no second length to contradict one that leaves no room for a BTH.
            let is_cut = matches!(ethernet_payload(frame), Some((ethertype::ROCE_V1, grh)) if get::<u16, 2>(grh, 4) < 16);
            let is_sound = check_headers(frame).is_ok() && !is_cut;
            assert_eq!(FrameView::split(frame).is_some(), is_sound, "{frame:x?}");
        });
    }

    #[test]
    fn a_view_says_what_its_envelope_does() {
        each_changed_frame(|frame| {
            let Some(Unchecked { view, .. }) = FrameView::split(frame) else { return };
            let envelope @ Envelope { ip, .. } = view.envelope();
            let last_byte = match ip.source() {
                IpAddr::V4(source) => source.octets()[3],
                IpAddr::V6(source) => source.octets()[15],
            };
            assert_eq!((view.source_hint(), view.source_port()), (last_byte, envelope.source_port));
            assert_eq!(view.is_marked(), envelope.is_marked());
            for other in ips().into_iter().flat_map(|ip| [ip, reversed(ip)]) {
                assert_eq!(view.answers(&other), ip.answers(&other));
            }
        });
    }
}
