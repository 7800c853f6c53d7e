//! What the relay knows about a frame. It shares no code with the parser under test.

use std::ops::{Add, Sub};

const ROCE_PORT: [u8; 2] = 4791_u16.to_be_bytes();

/// A packet sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Psn(pub u32);

impl Psn {
    const MASK: u32 = 0xff_ffff;

    fn wrapping(number: u32) -> Self {
        Self(number & Self::MASK)
    }

    /// Whether this is `other` or follows it, allowing for the wrap.
    pub(crate) fn reaches(self, other: Self) -> bool {
        (self - other.0).0 <= Self::MASK / 2
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    fn add(self, packets: u32) -> Self {
        Self::wrapping(self.0.wrapping_add(packets))
    }
}

impl Sub<u32> for Psn {
    type Output = Self;

    fn sub(self, packets: u32) -> Self {
        Self::wrapping(self.0.wrapping_sub(packets))
    }
}

/// What an Acknowledge packet says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Syndrome {
    Ack,
    NotReady,
    OutOfSequence,
    Fatal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Request,
    ReadResponse,
    AtomicAck,
    Acknowledge(Syndrome),
    /// A frame of the delivery layer, which may hold any of the others.
    Delivery,
}

/// A packet of the RC transport.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    /// The relay's port that it came in on: 0 from rfx, 1 from the peer.
    pub port: usize,
    pub kind: Kind,
    pub opcode: u8,
    pub qpn: u32,
    pub psn: Psn,
}

impl Frame {
    /// Yields nothing for all other traffic.
    pub(crate) fn parse(port: usize, ethernet: &[u8]) -> Option<Self> {
        let udp = match ethernet.get(12..)? {
            [0x08, 0x00, ip @ ..] if ip.get(9) == Some(&17) => ip.get(20..)?,
            [0x86, 0xdd, ip @ ..] if ip.get(6) == Some(&17) => ip.get(40..)?,
            _ => return None,
        };
        if udp.get(2..4)? != ROCE_PORT {
            return None;
        }
        let &[opcode, _, _, _, _, q0, q1, q2, _, p0, p1, p2, syndrome, ..] = udp.get(8..)? else {
            return None;
        };
        let kind = match (opcode, syndrome) {
            (0x00..=0x0c | 0x13 | 0x14, _) => Kind::Request,
            (0x0d..=0x10, _) => Kind::ReadResponse,
            (0x11, 0x00..=0x1f) => Kind::Acknowledge(Syndrome::Ack),
            (0x11, 0x20..=0x3f) => Kind::Acknowledge(Syndrome::NotReady),
            (0x11, 0x60) => Kind::Acknowledge(Syndrome::OutOfSequence),
            (0x11, _) => Kind::Acknowledge(Syndrome::Fatal),
            (0x12, _) => Kind::AtomicAck,
            (0xf4..=0xf6, _) => Kind::Delivery,
            _ => return None,
        };
        let (qpn, psn) = (u32::from_be_bytes([0, q0, q1, q2]), u32::from_be_bytes([0, p0, p1, p2]));
        Some(Self { port, kind, opcode, qpn, psn: Psn(psn) })
    }

    pub(crate) fn is_request(&self, psn: Psn) -> bool {
        self.kind == Kind::Request && self.psn == psn
    }

    pub(crate) fn is_response(&self) -> bool {
        !matches!(self.kind, Kind::Request | Kind::Delivery)
    }

    pub(crate) fn says(&self, syndrome: Syndrome) -> bool {
        self.kind == Kind::Acknowledge(syndrome)
    }

    /// Whether a requester may take this frame to mean that `psn` succeeded.
    pub(crate) fn acknowledges(&self, psn: Psn) -> bool {
        match self.kind {
            Kind::Request => false,
            Kind::ReadResponse | Kind::AtomicAck | Kind::Acknowledge(Syndrome::Ack) => {
                self.psn.reaches(psn)
            }
            Kind::Acknowledge(_) => self.psn.reaches(psn + 1),
            Kind::Delivery => false,
        }
    }
}
