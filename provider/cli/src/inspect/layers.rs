//! Peels link headers, tags and tunnels off a captured frame, down to the datagram that may be RoCE.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv4Addr, Ipv6Addr};

use rfx_wire::{Ip, UDP_PORT};

use super::file::Record;
use super::frame::{Roce, Way};
use super::offload;
use super::unread::Unread;

/// How many headers a frame may have before its BTH. VXLAN inside ERSPAN takes about a dozen.
pub const MAX_HEADERS: usize = 32;

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const BRIDGED_ETHERNET: u16 = 0x6558;
const MPLS: u16 = 0x8847;
const NSH: u16 = 0x894f;

/// Why a frame yields no RoCE.
#[derive(Debug)]
pub enum NoRoce {
    /// Priority flow control, or a plain pause.
    Pause,
    /// It may be RoCE, but the capture kept too little of it to tell, or to read its BTH.
    Cut,
    Unread(Unread),
    Other,
}

impl From<Unread> for NoRoce {
    fn from(what: Unread) -> Self {
        Self::Unread(what)
    }
}

/// The header that comes next.
#[derive(Debug, Clone, Copy)]
enum Next {
    Ethernet,
    Ethertype(u16),
    /// IPv4 or IPv6, as its first byte says.
    Ip,
    Protocol(Network, u8),
}

/// What an IP header or a GRH said.
#[derive(Debug, Clone, Copy)]
struct Network {
    ip: Ip,
    class: u8,
    /// How many bytes were sent from the next header on.
    len: usize,
    is_fragment: bool,
    /// It has no options or extension headers, which RoCE devices refuse.
    is_plain: bool,
}

type Step = Result<Next, NoRoce>;

/// Returns a frame's RoCE packet, and the names of the tunnels around it.
pub fn find<'a>(record: &Record<'a>) -> Result<(Roce<'a>, Vec<&'static str>), NoRoce> {
    let mut peeler = Peeler {
        rest: record.bytes,
        vantage: (record.direction, 0),
        place: DefaultHasher::new(),
        vlan: None,
        tunnels: Vec::new(),
    };
    record.interface.hash(&mut peeler.place);
    let mut next = peeler.link(record.link_type)?;
    for _ in 0..=MAX_HEADERS {
        next = match next {
            Next::Ethernet => peeler.ethernet()?,
            Next::Ethertype(ethertype) => peeler.ethertype(ethertype)?,
            Next::Ip => peeler.ip()?,
            Next::Protocol(network, protocol) => match peeler.roce(network, protocol)? {
                Some(roce) => return Ok((roce, peeler.tunnels)),
                None => peeler.protocol(network, protocol)?,
            },
        };
    }
    Err(Unread::TooDeep.into())
}

struct Peeler<'a> {
    /// What was captured from the next header on, without any FCS or trailer behind an IP datagram.
    rest: &'a [u8],
    vantage: (u8, u32),
    /// Takes the fields that differ between two places of capture, but not between two frames at one.
    place: DefaultHasher,
    vlan: Option<u16>,
    tunnels: Vec<&'static str>,
}

fn half(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

impl<'a> Peeler<'a> {
    fn peek<const N: usize>(&self) -> Result<&'a [u8; N], NoRoce> {
        self.rest.first_chunk().ok_or(NoRoce::Cut)
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8], NoRoce> {
        self.rest.split_off(..len).ok_or(NoRoce::Cut)
    }

    /// Passes the last `len` bytes of a tunnel's header.
    fn enter(&mut self, name: &'static str, len: usize, next: Next) -> Step {
        if !self.tunnels.contains(&name) {
            self.tunnels.push(name);
        }
        self.take(len).map(|_| next)
    }

    /// The numbers are those of tcpdump.org's list of link types.
    fn link(&mut self, link_type: u16) -> Step {
        const OUTGOING: u8 = 4;
        let direction = |kind: u8| if kind == OUTGOING { 2 } else { 1 };
        match link_type {
            1 => Ok(Next::Ethernet),
            // BSD's loopback.
            0 | 108 => self.take(4).map(|_| Next::Ip),
            12 | 14 | 101 | 228 | 229 => Ok(Next::Ip),
            // Linux cooked, v1 and v2.
            113 => {
                let header = self.take(16)?;
                self.vantage = (direction(header[1]), 0);
                header[..12].hash(&mut self.place);
                Ok(Next::Ethertype(half(header, 14)))
            }
            276 => {
                let header = self.take(20)?;
                let interface = u32::from_be_bytes(header.as_chunks().0[1]);
                self.vantage = (direction(header[10]), interface);
                header[8..18].hash(&mut self.place);
                Ok(Next::Ethertype(half(header, 0)))
            }
            197 => self.erf(),
            247 => Err(Unread::InfiniBand.into()),
            // Ethernet with its preamble.
            274 => self.take(8).map(|_| Next::Ethernet),
            _ => Err(Unread::Link(link_type).into()),
        }
    }

    fn erf(&mut self) -> Step {
        const MORE: u8 = 0x80;
        let header = self.take(16)?;
        (header[9] & 3).hash(&mut self.place);
        let mut kind = header[8];
        while kind & MORE != 0 {
            kind = self.take(8)?[0];
        }
        match header[8] & !MORE {
            2 | 11 | 16 | 20 => {
                // ERF has two bytes of padding before an Ethernet frame, which ibdump leaves out.
                let is_usual = |at| {
                    let ethertype = self.rest.get(at..at + 2).map(|bytes| half(bytes, 0));
                    matches!(ethertype, Some(IPV4 | IPV6 | 0x8100 | 0x88a8 | 0x8808 | 0x8915))
                };
                let is_exact = half(header, 10) == half(header, 14).wrapping_add(16);
                let is_unpadded = is_usual(12) && (is_exact || !is_usual(14));
                self.take(if is_unpadded { 0 } else { 2 }).map(|_| Next::Ethernet)
            }
            22 | 23 => Ok(Next::Ip),
            21 | 25 => Err(Unread::InfiniBand.into()),
            // Metadata and padding.
            27 | 48 => Err(NoRoce::Other),
            kind => Err(Unread::Erf(kind).into()),
        }
    }

    fn ethernet(&mut self) -> Step {
        let header = self.take(14)?;
        header[..12].hash(&mut self.place);
        self.vlan = None;
        Ok(Next::Ethertype(half(header, 12)))
    }

    fn ethertype(&mut self, ethertype: u16) -> Step {
        match ethertype {
            IPV4 => self.ipv4(),
            IPV6 => self.ipv6(false),
            0x8915 => self.ipv6(true),
            0x8808 => Err(NoRoce::Pause),
            0x8100 | 0x88a8 | 0x9100 | 0x9200 => {
                let tag = self.take(4)?;
                self.vlan = Some(half(tag, 0) & 0xfff);
                self.vlan.hash(&mut self.place);
                Ok(Next::Ethertype(half(tag, 2)))
            }
            // A VN-Tag, an 802.1BR E-tag, and Cisco's metadata.
            0x8926 => self.take(6).map(|tag| Next::Ethertype(half(tag, 4))),
            0x893f | 0x8909 => self.take(8).map(|tag| Next::Ethertype(half(tag, 6))),
            // Arista's timestamp, of 64 or 48 bits.
            0xd28b => {
                let len = match self.take(4)? {
                    [0, 1, _, version] if version >> 4 == 1 => 8,
                    [0, 1, _, version] if version >> 4 == 2 => 6,
                    _ => return Err(Unread::Tunnel("an Arista header that is no timestamp").into()),
                };
                self.take(len + 2).map(|tag| Next::Ethertype(half(tag, len)))
            }
            BRIDGED_ETHERNET => Ok(Next::Ethernet),
            0x88e7 => self.enter("PBB", 4, Next::Ethernet),
            MPLS | 0x8848 => self.mpls(),
            NSH => {
                let &[_, words, _, protocol] = self.peek()?;
                self.enter("NSH", usize::from(words & 0x3f) * 4, overlay_protocol(protocol)?)
            }
            0x88e5 => Err(Unread::Encrypted("MACsec").into()),
            _ => Err(NoRoce::Other),
        }
    }

    fn mpls(&mut self) -> Step {
        let label = self.take(4)?;
        label.hash(&mut self.place);
        if label[2] & 1 == 0 {
            return Ok(Next::Ethertype(MPLS));
        }
        // Nothing names what the last label carries. A pseudowire's control word starts with zeros,
        // but so do many MACs, so the place of the Ethertype decides between those.
        let head = self.peek::<18>()?;
        let is_ethertype = |at| matches!(half(head, at), IPV4 | IPV6 | 0x8100 | 0x88a8 | 0x8915);
        match head[0] >> 4 {
            0 if is_ethertype(16) && half(head, 12) != 0x8100 => {
                self.enter("MPLS", 4, Next::Ethernet)
            }
            4 if head[0] == 0x45 => self.enter("MPLS", 0, Next::Ip),
            6 if !is_ethertype(12) => self.enter("MPLS", 0, Next::Ip),
            _ => self.enter("MPLS", 0, Next::Ethernet),
        }
    }

    fn ip(&mut self) -> Step {
        match self.peek::<1>()?[0] >> 4 {
            4 => self.ipv4(),
            6 => self.ipv6(false),
            _ => Err(NoRoce::Other),
        }
    }

    fn ipv4(&mut self) -> Step {
        const DONT_FRAGMENT: u16 = 0x4000;
        const MORE_FRAGMENTS: u16 = 0x2000;
        let header = self.peek::<20>()?;
        let (header_len, flags) = (usize::from(header[0] & 0xf) * 4, half(header, 6));
        if flags & 0x1fff != 0 {
            return Err(later_fragment(header[9]));
        }
        let len = usize::from(half(header, 2)).checked_sub(header_len).ok_or(NoRoce::Other)?;
        self.take(header_len)?;
        let [source, destination] = [3, 4].map(|at| Ipv4Addr::from(header.as_chunks().0[at]));
        let (id, dont_fragment) = (half(header, 4), flags & DONT_FRAGMENT != 0);
        let network = Network {
            ip: Ip::V4 { source, destination, id, dont_fragment },
            class: header[1],
            len,
            is_fragment: flags & MORE_FRAGMENTS != 0,
            is_plain: header[0] == 0x45 && flags & !DONT_FRAGMENT == 0,
        };
        Ok(self.datagram(network, header[8], header[9]))
    }

    fn ipv6(&mut self, is_grh: bool) -> Step {
        const BTH: u8 = 0x1b;
        let header = self.take(40)?;
        let [source, destination] = [0, 1].map(|at| Ipv6Addr::from(header[8..].as_chunks().0[at]));
        let network = Network {
            // The ICRC does not cover the flow label.
            ip: match is_grh {
                true => Ip::Grh { source, destination, flow_label: 0 },
                false => Ip::V6 { source, destination, flow_label: 0 },
            },
            class: (half(header, 0) >> 4) as u8,
            len: half(header, 4).into(),
            is_fragment: false,
            is_plain: header[0] >> 4 == 6 && (!is_grh || header[6] == BTH),
        };
        Ok(self.datagram(network, header[7], header[6]))
    }

    fn datagram(&mut self, network: Network, hop_limit: u8, protocol: u8) -> Next {
        // ECN is left out, since two frames at one place may be marked differently.
        let Network { ip, class, len, .. } = network;
        (ip.source(), ip.destination(), hop_limit, class >> 2).hash(&mut self.place);
        self.rest = self.rest.get(..len).unwrap_or(self.rest);
        Next::Protocol(network, protocol)
    }

    /// Returns `None` if the datagram is not RoCE itself.
    fn roce(&self, network: Network, protocol: u8) -> Result<Option<Roce<'a>>, NoRoce> {
        let Network { ip, mut len, mut is_plain, .. } = network;
        let (mut bytes, mut source_port, mut offload_port) = (self.rest, None, None);
        if !ip.is_roce_v1() {
            if protocol != 17 {
                return Ok(None);
            }
            let udp = self.peek::<8>()?;
            let (port, udp_len) = (half(udp, 2), usize::from(half(udp, 4)));
            bytes = &bytes[udp.len()..];
            if port != UDP_PORT && !offload::starts_with_frame(bytes) {
                return Ok(None);
            }
            is_plain &= udp_len == len;
            let sent = if network.is_fragment { udp_len.max(len) } else { len };
            len = sent.saturating_sub(udp.len());
            (source_port, offload_port) = (Some(half(udp, 0)), (port != UDP_PORT).then_some(port));
        }
        let way = Way {
            ip,
            source_port,
            offload_port,
            is_plain,
            vlan: self.vlan,
            congested: network.class & 3 == 3,
            vantage: self.vantage,
            place: self.place.finish() as u32,
        };
        Roce::new(way, bytes, len).map(Some).ok_or(NoRoce::Cut)
    }

    fn protocol(&mut self, mut network: Network, protocol: u8) -> Step {
        match (protocol, network.ip) {
            (17, _) => self.udp(),
            (47, _) => self.gre(),
            (4 | 41, _) => self.enter("IP in IP", 0, Next::Ip),
            (97, _) => self.enter("EtherIP", 2, Next::Ethernet),
            (137, _) => Ok(Next::Ethertype(MPLS)),
            (143, _) => self.enter("Ethernet in IP", 0, Next::Ethernet),
            (50, _) => Err(Unread::Encrypted("IPsec").into()),
            // Hop-by-hop options, a route, a fragment, and destination options.
            (0 | 43 | 44 | 60, Ip::V6 { .. }) => {
                let header = self.peek::<8>()?;
                let is_fragment = protocol == 44;
                if is_fragment && half(header, 2) >> 3 != 0 {
                    return Err(later_fragment(header[0]));
                }
                let len = if is_fragment { 8 } else { 8 + 8 * usize::from(header[1]) };
                self.take(len)?;
                network.len = network.len.saturating_sub(len);
                network.is_fragment |= is_fragment;
                network.is_plain = false;
                Ok(Next::Protocol(network, header[0]))
            }
            _ => Err(NoRoce::Other),
        }
    }

    fn udp(&mut self) -> Step {
        match half(self.take(8)?, 2) {
            // The second port is Linux's default.
            4789 | 8472 => {
                self.peek::<8>()?[4..7].hash(&mut self.place);
                self.enter("VXLAN", 8, Next::Ethernet)
            }
            4790 => {
                const NAMES_PROTOCOL: u8 = 4;
                let header = self.peek::<8>()?;
                header[4..7].hash(&mut self.place);
                let next = match header[0] & NAMES_PROTOCOL {
                    0 => Next::Ethernet,
                    _ => overlay_protocol(header[3])?,
                };
                self.enter("VXLAN-GPE", 8, next)
            }
            6081 => {
                let header = self.peek::<8>()?;
                header[4..7].hash(&mut self.place);
                let len = 8 + 4 * usize::from(header[0] & 0x3f);
                self.enter("Geneve", len, Next::Ethertype(half(header, 2)))
            }
            4754 => self.gre(),
            6635 => Ok(Next::Ethertype(MPLS)),
            37008 => self.tzsp(),
            6343 => Err(Unread::Samples.into()),
            _ => Err(NoRoce::Other),
        }
    }

    fn gre(&mut self) -> Step {
        let header = self.take(4)?;
        let [checksum, key, sequence] = [0x80, 0x20, 0x10].map(|flag| header[0] & flag != 0);
        self.take(4 * usize::from(checksum))?;
        self.take(4 * usize::from(key))?.hash(&mut self.place);
        self.take(4 * usize::from(sequence))?;
        match half(header, 2) {
            0x88be if !sequence => self.enter("ERSPAN I", 0, Next::Ethernet),
            0x88be => {
                // The VLAN, the session, and the index of the port.
                let header = self.peek::<8>()?;
                (half(header, 0), half(header, 2) & 0x3ff, &header[4..]).hash(&mut self.place);
                self.enter("ERSPAN II", 8, Next::Ethernet)
            }
            0x22eb => self.erspan_3(),
            // A Spectrum switch puts 22 bytes of its own before the frame.
            0x8949 => self.enter("Mellanox's mirror", 22, Next::Ethernet),
            ethertype @ (BRIDGED_ETHERNET | IPV4 | IPV6 | MPLS | NSH | 0xd28b) => {
                self.enter("GRE", 0, Next::Ethertype(ethertype))
            }
            protocol => Err(Unread::Gre(protocol).into()),
        }
    }

    fn erspan_3(&mut self) -> Step {
        let header = self.take(12)?;
        let flags = half(header, 10);
        // The VLAN, the session, and the engine with its direction.
        (half(header, 0), half(header, 2) & 0x3ff, flags & 0x3f8).hash(&mut self.place);
        let next = match flags >> 10 & 0x1f {
            0 => Next::Ethernet,
            2 => Next::Ip,
            _ => return Err(Unread::Tunnel("ERSPAN III with neither Ethernet nor IP").into()),
        };
        let subheader_len = 8 * usize::from(flags & 1);
        self.enter("ERSPAN III", subheader_len, next)
    }

    fn tzsp(&mut self) -> Step {
        const PADDING: u8 = 0;
        const END: u8 = 1;
        match self.take(4)? {
            [1, 0 | 1, 0, 1] => {}
            [1, 0 | 1, ..] => return Err(Unread::Tunnel("TZSP without Ethernet").into()),
            _ => return Err(NoRoce::Other),
        }
        loop {
            match self.take(1)?[0] {
                PADDING => {}
                END => return self.enter("TZSP", 0, Next::Ethernet),
                _ => {
                    let len = self.take(1)?[0];
                    self.take(len.into())?;
                }
            }
        }
    }
}

/// VXLAN-GPE and NSH number what they carry alike.
fn overlay_protocol(number: u8) -> Step {
    match number {
        1 | 2 => Ok(Next::Ip),
        3 => Ok(Next::Ethernet),
        4 => Ok(Next::Ethertype(NSH)),
        5 => Ok(Next::Ethertype(MPLS)),
        _ => Err(Unread::Tunnel("VXLAN-GPE or NSH with an unknown protocol").into()),
    }
}

/// Only those of UDP and GRE are likely to be the rest of a RoCE frame.
fn later_fragment(protocol: u8) -> NoRoce {
    if matches!(protocol, 17 | 47) { Unread::Fragment.into() } else { NoRoce::Other }
}
