//! The frame parser never panics, and what it parses is emitted as it came.
//!
//! A mutation almost always breaks a checksum, so each input is tried again with those repaired.
//! The repair shares no code with `rfx-wire`, which makes it a second opinion on the ICRC.

use rfx_wire::{Bth, Error, Frame, Ip, Packet, Pause};

const UDP_LEN: usize = 8;
const ICRC_LEN: usize = 4;

bitflags::bitflags! {
    /// What an input reached.
    #[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
    pub struct Depth: u32 {
        const NOT_ROCE = 1 << 0;
        const TRUNCATED = 1 << 1;
        const MALFORMED = 1 << 2;
        const BAD_ICRC = 1 << 3;
        const IPV4 = 1 << 4;
        const IPV6 = 1 << 5;
        const VLAN = 1 << 6;
        const RDETH = 1 << 7;
        const DETH = 1 << 8;
        const XRCETH = 1 << 9;
        const FETH = 1 << 10;
        const RETH = 1 << 11;
        const ATOMIC = 1 << 12;
        const AETH = 1 << 13;
        const ATOMIC_ACK = 1 << 14;
        const IMMEDIATE = 1 << 15;
        const IETH = 1 << 16;
        const PAD = 1 << 17;
        const ROCE_V1 = 1 << 18;
    }
}

pub fn run(input: &[u8]) -> Depth {
    let _ = Pause::parse(input);
    let mut depth = check(input);
    if let Some(layout) = Layout::of(input) {
        let mut frame = input.to_vec();
        layout.repair_lengths(&mut frame);
        layout.repair_checksums(&mut frame);
        let repaired = check(&frame);
        assert!(!repaired.contains(Depth::BAD_ICRC), "a right ICRC was refused");
        depth |= repaired;
    }
    depth
}

fn check(bytes: &[u8]) -> Depth {
    let frame = match Frame::parse(bytes) {
        Ok(frame) => frame,
        Err(Error::NotRoce) => return Depth::NOT_ROCE,
        Err(Error::Truncated) => return Depth::TRUNCATED,
        Err(Error::Icrc) => return Depth::BAD_ICRC,
        Err(_) => return Depth::MALFORMED,
    };
    // Not zeroes, so that a byte which is never written shows.
    let mut emitted = vec![0xa5; bytes.len()];
    let len = frame.emit(&mut emitted);
    emitted.truncate(len);
    assert_eq!(Frame::parse(&emitted), Ok(frame));

    let mut original = bytes[..len].to_vec();
    let layout = Layout::of(&original).expect("a frame without room for its headers was accepted");
    assert!(original.ends_with(&layout.icrc(&original)), "a wrong ICRC was accepted");
    layout.clear_reserved(&mut original, &frame.packet);
    layout.repair_checksums(&mut original);
    assert_eq!(emitted, original, "{frame:?}");
    depth_of(&frame)
}

fn depth_of(Frame { envelope, packet: Packet { headers, payload } }: &Frame) -> Depth {
    let parts = [
        (Depth::IPV4, matches!(envelope.ip, Ip::V4 { .. })),
        (Depth::IPV6, matches!(envelope.ip, Ip::V6 { .. })),
        (Depth::ROCE_V1, envelope.ip.is_roce_v1()),
        (Depth::VLAN, envelope.vlan.is_some()),
        (Depth::RDETH, headers.rdeth.is_some()),
        (Depth::DETH, headers.deth.is_some()),
        (Depth::XRCETH, headers.xrceth.is_some()),
        (Depth::FETH, headers.feth.is_some()),
        (Depth::RETH, headers.reth.is_some()),
        (Depth::ATOMIC, headers.atomic.is_some()),
        (Depth::AETH, headers.aeth.is_some()),
        (Depth::ATOMIC_ACK, headers.atomic_ack.is_some()),
        (Depth::IMMEDIATE, headers.immediate.is_some()),
        (Depth::IETH, headers.ieth.is_some()),
        (Depth::PAD, !payload.len().is_multiple_of(4)),
    ];
    parts.into_iter().filter_map(|(part, present)| present.then_some(part)).collect()
}

/// Where a frame's headers start.
struct Layout {
    v4: bool,
    ip: usize,
    /// The same as `bth` in RoCEv1.
    udp: usize,
    bth: usize,
}

impl Layout {
    /// `None` unless the frame is IP or RoCEv1, and long enough for a BTH and an ICRC.
    fn of(frame: &[u8]) -> Option<Self> {
        let ip = if frame.get(12..14)? == [0x81, 0] { 18 } else { 14 };
        let (v4, udp, udp_len) = match frame.get(ip - 2..ip)? {
            [0x08, 0x00] => (true, ip + 20, UDP_LEN),
            [0x86, 0xdd] => (false, ip + 40, UDP_LEN),
            [0x89, 0x15] => (false, ip + 40, 0),
            _ => return None,
        };
        let bth = udp + udp_len;
        (bth + Bth::LEN + ICRC_LEN..=0xffff).contains(&frame.len()).then_some(Self {
            v4,
            ip,
            udp,
            bth,
        })
    }

    fn repair_lengths(&self, frame: &mut [u8]) {
        let ip_length = if self.v4 { (self.ip + 2, self.ip) } else { (self.ip + 4, self.udp) };
        let udp_length = (self.udp < self.bth).then_some((self.udp + 4, self.udp));
        for (field, counted_from) in [ip_length].into_iter().chain(udp_length) {
            let len = (frame.len() - counted_from) as u16;
            frame[field..][..2].copy_from_slice(&len.to_be_bytes());
        }
    }

    fn repair_checksums(&self, frame: &mut [u8]) {
        if self.v4 {
            let header = &mut frame[self.ip..self.udp];
            header[10..12].fill(0);
            let words = header.as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
            let sum = words.fold(0u16, |sum, word| {
                let (sum, carry) = sum.overflowing_add(word);
                sum + u16::from(carry)
            });
            header[10..12].copy_from_slice(&(!sum).to_be_bytes());
        }
        let (icrc, at) = (self.icrc(frame), frame.len() - ICRC_LEN);
        frame[at..].copy_from_slice(&icrc);
    }

    fn icrc(&self, frame: &[u8]) -> [u8; ICRC_LEN] {
        let mut masked = frame[..frame.len() - ICRC_LEN].to_vec();
        let variant: &[usize] = if self.v4 { &[1, 8, 10, 11] } else { &[1, 2, 3, 7] };
        let variant = variant.iter().map(|at| self.ip + at);
        for at in variant.chain(self.udp + 6..self.bth).chain([self.bth + 4]) {
            masked[at] = 0xff;
        }
        if !self.v4 {
            masked[self.ip] |= 0x0f;
        }
        let covered = &mut masked[self.ip - 8..];
        covered[..8].fill(0xff);
        crc32fast::hash(covered).to_le_bytes()
    }

    /// Clears the only bits that may differ: those that a receiver ignores and a sender zeroes.
    fn clear_reserved(&self, frame: &mut [u8], packet: &Packet) {
        if self.v4 {
            frame[self.ip + 6] &= 0x7f;
        }
        frame[self.bth + 4] &= 0xc0;
        // A marked request keeps its own opcode there.
        if packet.headers.bth.marks.is_empty() {
            frame[self.bth + 8] &= 0x80;
        }
        if packet.headers.deth.is_some() {
            let deth = self.bth + Bth::LEN + packet.headers.rdeth.map_or(0, |_| 4);
            frame[deth + 4] = 0;
        }
        let (end, pad) = (frame.len() - ICRC_LEN, usize::from(frame[self.bth + 1] >> 4 & 3));
        frame[end - pad..end].fill(0);
    }
}
