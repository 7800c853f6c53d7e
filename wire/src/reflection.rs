//! The packets of reflection, by which a responder reports "placed" and "committed" apart.

use crate::header::{Field, get, put};
use crate::{Aeth, Bth, Headers, Opcode, Packet, Psn, Qpn};

bitflags::bitflags! {
    /// What the sender of a SEND or WRITE asks for. Every packet of the message carries them.
    #[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
    pub struct Marks: u8 {
        /// Refuse it, unless its ACK would wait for a commit.
        const REQUIRE_COMMIT = 1;
        /// A reject need not end the connection.
        const LONE_REJECT = 2;
        /// Send its [`Times`].
        const TIMED = 4;
        /// Refuse it, unless that commit would be an explicit one. It comes with the first mark.
        const REQUIRE_EXPLICIT = 8;
    }
}

/// A marked packet has this opcode with its marks added. Its own opcode moves to the seven reserved
/// bits before the PSN, so it grows no longer.
const MARKED: u8 = 0xe8;
/// With both requirements, the opcode is this one plus half of the other two marks.
const MARKED_EXPLICIT: u8 = 0xe4;
/// Set among those seven bits.
const MOVED: u8 = 0x20;

impl Marks {
    /// The opcode on the wire, and the reserved bits, for an RC `opcode` with or without a digest.
    #[inline]
    pub(crate) fn wrap(self, opcode: Opcode) -> (u8, u8) {
        if self.is_empty() {
            return (opcode.0, 0);
        }
        let marked = match self.contains(Self::REQUIRE_EXPLICIT) {
            true => MARKED_EXPLICIT | self.bits() >> 1 & 3,
            false => MARKED | self.bits(),
        };
        (marked, opcode.0 & 0x5f | MOVED)
    }

    /// Whether a packet with this opcode on the wire can have marks.
    #[inline]
    pub(crate) const fn fit(opcode: u8) -> bool {
        MARKED_EXPLICIT <= opcode && opcode <= MARKED + 7 && opcode != MARKED
    }

    /// A packet's own opcode and its marks, from its BTH's first byte and the one before the PSN.
    #[inline]
    pub fn unwrap(opcode: u8, reserved: u8) -> (Opcode, Self) {
        if !Self::fit(opcode) || reserved & MOVED == 0 {
            return (Opcode(opcode), Self::empty());
        }
        let family = if reserved & 0x40 == 0 { 0 } else { 0xc0 };
        let marks = match opcode {
            MARKED.. => Self::from_bits_truncate(opcode & 7),
            _ => {
                Self::from_bits_truncate(opcode << 1 & 6)
                    | Self::REQUIRE_COMMIT
                    | Self::REQUIRE_EXPLICIT
            }
        };
        (Opcode(family | reserved & 0x1f), marks)
    }
}

impl Opcode {
    pub const REPORT: Self = Self(0xe0);
    /// A bare BTH from the requester. Its PSN is the oldest that is not acknowledged, and with
    /// AckReq it asks for a [`Report`].
    pub const PROBE: Self = Self(0xe1);
    pub const TIMES: Self = Self(0xe2);

    /// That of a packet which has just been written, with or without marks.
    #[inline]
    pub fn of_packet(packet: &[u8]) -> Self {
        Marks::unwrap(packet[0], packet[8]).0
    }
}

/// An ACK or NAK that says more than its AETH can.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Report {
    /// As in a standard Acknowledge packet.
    pub psn: Psn,
    pub aeth: Aeth,
    /// The responder has the next packet, and the requester is to go on waiting.
    pub waiting: bool,
    /// Every packet before this one is placed.
    pub placed: Psn,
    /// Why a fatal NAK was sent, or 0.
    pub reason: u32,
}

/// A message that failed alone. The [`Report`] that lists it does not mean that it succeeded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rejection {
    /// Of its last packet.
    pub psn: Psn,
    pub reason: u32,
}

impl Report {
    /// So many fit the smallest path MTU.
    pub const MAX_REJECTIONS: usize = 24;
    const LEN: usize = 16;

    /// Also returns its rejections, oldest first.
    pub fn parse<'a>(
        packet: &Packet<'a>,
    ) -> Option<(Self, impl Iterator<Item = Rejection> + use<'a>)> {
        let (bytes, rest) = packet.payload.split_first_chunk::<{ Self::LEN }>()?;
        let report = Self {
            psn: packet.headers.bth.psn,
            aeth: get(bytes, 0),
            waiting: bytes[4] & 1 != 0,
            placed: Psn::new(get(bytes, 4)),
            reason: get(bytes, 8),
        };
        let entries = rest.as_chunks::<8>().0.get(..bytes[12].into())?.iter();
        let entries =
            entries.map(|entry| Rejection { psn: Psn::new(get(entry, 0)), reason: get(entry, 4) });
        (packet.headers.bth.opcode == Opcode::REPORT).then_some((report, entries))
    }

    /// Writes the packet, with at most [`Self::MAX_REJECTIONS`], and returns its length.
    pub fn emit(
        &self,
        to: Qpn,
        rejections: impl ExactSizeIterator<Item = Rejection>,
        buffer: &mut [u8],
    ) -> usize {
        let headers = Headers::from(Bth::new(Opcode::REPORT, to, self.psn));
        let (len, bytes) = headers.emit(Self::LEN + 8 * rejections.len(), buffer);
        bytes[..4].copy_from_slice(&self.aeth.encode());
        put(bytes, 4, u32::from(self.waiting) << 24 | self.placed.get());
        put(bytes, 8, self.reason);
        put(bytes, 12, (rejections.len() as u32) << 24);
        for (entry, rejection) in bytes[Self::LEN..].chunks_mut(8).zip(rejections) {
            put(entry, 0, rejection.psn.get());
            put(entry, 4, rejection.reason);
        }
        len
    }
}

/// When a message passed each stage at the responder, in nanoseconds on the responder's clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Times {
    /// Of its last packet.
    pub psn: Psn,
    /// Placed, seen by the program, and decided.
    pub stages: [Option<u64>; 3],
}

impl Times {
    const LEN: usize = 24;
    const NEVER: u64 = u64::MAX;

    pub fn parse(Packet { headers, payload }: &Packet) -> Option<Self> {
        let bytes = payload.first_chunk::<{ Self::LEN }>()?;
        let stages = [0, 8, 16].map(|at| Some(get(bytes, at)).filter(|&time| time != Self::NEVER));
        (headers.bth.opcode == Opcode::TIMES).then_some(Self { psn: headers.bth.psn, stages })
    }

    /// Writes the packet, and returns its length.
    pub fn emit(&self, to: Qpn, buffer: &mut [u8]) -> usize {
        let headers = Headers::from(Bth::new(Opcode::TIMES, to, self.psn));
        let (len, bytes) = headers.emit(Self::LEN, buffer);
        for (field, time) in bytes.chunks_mut(8).zip(self.stages) {
            put(field, 0, time.unwrap_or(Self::NEVER));
        }
        len
    }
}
