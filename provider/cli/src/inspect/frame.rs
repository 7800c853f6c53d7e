//! Finds the RoCE packet in a captured frame. Unlike a device, it takes frames that were snapped.

use std::net::{IpAddr, Ipv6Addr};

use rfx_wire::{Bth, Error, Frame, ICRC_LEN, Packet, UDP_PORT};

use super::file::Record;

#[derive(Debug)]
pub enum Found<'a> {
    Roce(Roce<'a>),
    /// Priority flow control, or a plain pause.
    Pause,
    /// It may be RoCE, but the capture kept too little of it to tell, or to read its BTH.
    Cut,
    Other,
    UnknownLink,
}

#[derive(Debug)]
pub struct Roce<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub vlan: Option<u16>,
    /// `None` in RoCEv1.
    pub source_port: Option<u16>,
    pub congested: bool,
    /// Where it was seen: its direction, and the interface of a Linux cooked capture.
    pub vantage: (u8, u32),
    /// From the BTH on, as far as it was captured.
    bytes: &'a [u8],
    /// From the BTH through the pad, as it was sent.
    len: usize,
    /// The IP header or the GRH, and all that follows.
    datagram: &'a [u8],
    ethertype: u16,
}

fn half(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub fn find<'a>(record: &Record<'a>) -> Found<'a> {
    try_find(record).unwrap_or(Found::Cut)
}

fn try_find<'a>(&Record { bytes, link_type, direction, .. }: &Record<'a>) -> Option<Found<'a>> {
    let cooked = |kind: u8| if kind == 4 { 2 } else { 1 };
    let (mut ethertype, mut at, vantage) = match link_type {
        1 => (half(bytes, 12)?, 14, (direction, 0)),
        113 => (half(bytes, 14)?, 16, (cooked(*bytes.get(1)?), 0)),
        276 => {
            let interface = u32::from_be_bytes(*bytes.get(4..)?.first_chunk()?);
            (half(bytes, 0)?, 20, (cooked(*bytes.get(10)?), interface))
        }
        // Bare IP.
        101 | 228 | 229 => {
            (if bytes.first()? >> 4 == 4 { 0x0800 } else { 0x86dd }, 0, (direction, 0))
        }
        _ => return Some(Found::UnknownLink),
    };
    let mut vlan = None;
    while let 0x8100 | 0x88a8 | 0x9100 = ethertype {
        (vlan, ethertype, at) = (Some(half(bytes, at)? & 0xfff), half(bytes, at + 2)?, at + 4);
    }

    let datagram = bytes.get(at..)?;
    let (source, destination, class, protocol, mut start, end) = match ethertype {
        0x0800 => {
            let header = datagram.first_chunk::<20>()?;
            if half(header, 6)? & 0x1fff != 0 {
                return Some(Found::Other);
            }
            let address = |index: usize| IpAddr::from(header.as_chunks::<4>().0[index]);
            let start = usize::from(header[0] & 0xf) * 4;
            (address(3), address(4), header[1], header[9], start, usize::from(half(header, 2)?))
        }
        0x86dd | 0x8915 => {
            let header = datagram.first_chunk::<40>()?;
            let address =
                |at: usize| Some(Ipv6Addr::from(*header[at..].first_chunk::<16>()?).to_canonical());
            let end = 40 + usize::from(half(header, 4)?);
            (address(8)?, address(24)?, header[1] >> 4, header[6], 40, end)
        }
        0x8808 => return Some(Found::Pause),
        _ => return Some(Found::Other),
    };
    let mut source_port = None;
    if ethertype != 0x8915 {
        if protocol != 17 || half(datagram, start + 2)? != UDP_PORT {
            return Some(Found::Other);
        }
        (source_port, start) = (half(datagram, start), start + 8);
    }
    let len = end.checked_sub(start + ICRC_LEN)?;
    let bytes =
        datagram.get(start..datagram.len().min(end)).filter(|bytes| bytes.len() >= Bth::LEN)?;
    let congested = class & 3 == 3;
    Some(Found::Roce(Roce {
        source,
        destination,
        vlan,
        source_port,
        congested,
        vantage,
        bytes,
        len,
        datagram,
        ethertype,
    }))
}

impl Roce<'_> {
    pub fn is_snapped(&self) -> bool {
        self.bytes.len() < self.len + ICRC_LEN
    }

    /// `None` if that cannot be told, as of a snapped frame.
    pub fn icrc_matches(&self, scratch: &mut Vec<u8>) -> Option<bool> {
        scratch.clear();
        scratch.extend([0; 12].iter().chain(&self.ethertype.to_be_bytes()));
        scratch.extend(self.datagram);
        match Frame::parse(scratch) {
            Ok(_) => Some(true),
            Err(Error::Icrc) => Some(false),
            Err(_) => None,
        }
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
