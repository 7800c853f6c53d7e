//! The RoCE packet of a captured frame. Unlike a device, this takes frames that were snapped.

use rfx_wire::{Bth, Envelope, ICRC_LEN, Ip, Opcode, Packet};

/// What the headers before a packet say.
#[derive(Debug, Clone, Copy)]
pub struct Way {
    pub ip: Ip,
    /// `None` in RoCEv1.
    pub source_port: Option<u16>,
    /// The port that it went to, if that is not RoCE's.
    pub offload_port: Option<u16>,
    /// The headers are such as a device takes. The ICRC behind any others is not checked.
    pub is_plain: bool,
    pub vlan: Option<u16>,
    pub congested: bool,
    /// Where it was seen: its direction, and the interface of a Linux cooked capture.
    pub vantage: (u8, u32),
    /// A hash of all else that tells places apart: interface, mirror session, MACs, tags and TTL.
    pub place: u32,
}

#[derive(Debug, Clone, Copy)]
pub struct Roce<'a> {
    pub way: Way,
    /// From the BTH through the ICRC, as far as it was captured. It holds at least the BTH.
    pub bytes: &'a [u8],
    /// From the BTH through the pad, as it was sent.
    pub len: usize,
}

impl<'a> Roce<'a> {
    /// `bytes` are what was captured of `sent` bytes. Returns `None` if they hold no BTH.
    pub fn new(way: Way, bytes: &'a [u8], sent: usize) -> Option<Self> {
        let (bytes, len) = (bytes.get(..sent).unwrap_or(bytes), sent.checked_sub(ICRC_LEN)?);
        (bytes.len() >= Bth::LEN).then_some(Self { way, bytes, len })
    }
}

impl Roce<'_> {
    pub fn opcode(&self) -> Opcode {
        Opcode(self.bytes[0])
    }

    pub fn is_snapped(&self) -> bool {
        self.bytes.len() < self.len + ICRC_LEN
    }

    /// The ICRC that the frame has, and the one that it should have. `None` if that cannot be told,
    /// as of a snapped frame.
    pub fn icrcs(&self, scratch: &mut Vec<u8>) -> Option<[[u8; ICRC_LEN]; 2]> {
        let Way { mut ip, source_port, offload_port, is_plain, .. } = self.way;
        if !is_plain || self.is_snapped() || self.len < Bth::LEN {
            return None;
        }
        // An offloaded frame's ICRC is that of agreed headers, and not of those on the wire.
        if let (Some(_), Ip::V4 { id, dont_fragment, .. }) = (offload_port, &mut ip) {
            (*id, *dont_fragment) = (0, true);
        }
        let envelope = Envelope {
            source_mac: [0; 6],
            destination_mac: [0; 6],
            vlan: None,
            ip,
            traffic_class: 0,
            hop_limit: 0,
            source_port: offload_port.or(source_port).unwrap_or(0),
            udp_checksum: 0,
        };
        scratch.clear();
        scratch.resize(envelope.packet_offset(), 0);
        scratch.extend(self.bytes);
        envelope.seal(scratch, self.len);
        Some([*self.bytes.last_chunk()?, *scratch.last_chunk()?])
    }

    pub fn icrc_matches(&self, scratch: &mut Vec<u8>) -> Option<bool> {
        self.icrcs(scratch).map(|[found, right]| found == right)
    }

    /// The packet, and whether all of it was captured. If not, the payload is zeros from the cut
    /// on, and headers that the cut went through are left out.
    pub fn packet<'a>(&'a self, scratch: &'a mut Vec<u8>) -> Option<(Packet<'a>, bool)> {
        if let Some(whole) = self.bytes.get(..self.len) {
            return Some((Packet::parse(whole).ok()?, true));
        }
        scratch.clear();
        scratch.extend(self.bytes);
        scratch.resize(self.len, 0);
        let mut packet = Packet::parse(scratch).ok()?;
        if self.bytes.len() < self.len - packet.payload.len().next_multiple_of(4) {
            packet.headers = packet.headers.bth.into();
        }
        Some((packet, false))
    }
}
