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
    /// Its list leaves out messages before this packet, which earlier reports have listed. A
    /// requester that has not completed all of those must not act on it.
    pub lists_from: Option<Psn>,
    /// The requester is to confirm what has been listed, by a probe.
    pub wants_confirmation: bool,
}

/// How a message ended, where an ACK cannot tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome<Bytes> {
    /// It failed alone, for this reason.
    Rejected(u32),
    /// It was committed with a reply, of 1 to [`Report::MAX_REPLY`] bytes.
    Replied(Bytes),
}

impl<Bytes: AsRef<[u8]>> Outcome<Bytes> {
    pub fn is_rejection(&self) -> bool {
        matches!(self, Self::Rejected(_))
    }

    pub fn borrowed(&self) -> Outcome<&[u8]> {
        match self {
            Self::Rejected(reason) => Outcome::Rejected(*reason),
            Self::Replied(bytes) => Outcome::Replied(bytes.as_ref()),
        }
    }

    /// How many bytes it takes in a report's list.
    pub fn listed_len(&self) -> usize {
        match self {
            Self::Rejected(_) => 8,
            Self::Replied(bytes) => 4 + bytes.as_ref().len().next_multiple_of(4),
        }
    }
}

/// A message in a [`Report`]'s list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Listed<'a> {
    /// Of its last packet.
    pub psn: Psn,
    pub outcome: Outcome<&'a [u8]>,
}

impl<'a> Listed<'a> {
    /// Takes one off the start of `bytes`.
    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let (head, rest) = bytes.split_first_chunk::<4>()?;
        let outcome = match head[0].into() {
            0 => Outcome::Rejected(u32::from_be_bytes(*rest.first_chunk()?)),
            len @ ..=Report::MAX_REPLY => Outcome::Replied(rest.get(..len)?),
            _ => return None,
        };
        *bytes = bytes.get(outcome.listed_len()..)?;
        Some(Self { psn: Psn::new(get(head, 0)), outcome })
    }

    /// `into` has just its length.
    fn write(&self, into: &mut [u8]) {
        put(into, 0, self.psn.get());
        match self.outcome {
            Outcome::Rejected(reason) => put(into, 4, reason),
            Outcome::Replied(bytes) => {
                into[0] = bytes.len() as u8;
                let (reply, pad) = into[4..].split_at_mut(bytes.len());
                reply.copy_from_slice(bytes);
                pad.fill(0);
            }
        }
    }
}

impl Report {
    /// So many fit the smallest path MTU.
    pub const MAX_REJECTIONS: usize = 24;
    /// The most messages in a list that has replies.
    pub const MAX_LISTED: usize = u8::MAX as usize;
    /// The longest reply. One fits the smallest path MTU.
    pub const MAX_REPLY: usize = 128;
    /// Its length without the list.
    pub const LEN: usize = 16;

    const WAITING: u8 = 1;
    const CONTINUES: u8 = 2;
    const WANTS_CONFIRMATION: u8 = 4;

    /// Also returns its list, oldest first. A report whose list is cut short is none at all.
    pub fn parse<'a>(
        packet: &Packet<'a>,
    ) -> Option<(Self, impl Iterator<Item = Listed<'a>> + use<'a>)> {
        let (bytes, mut rest) = packet.payload.split_first_chunk::<{ Self::LEN }>()?;
        let has = |flag: u8| bytes[4] & flag != 0;
        let report = Self {
            psn: packet.headers.bth.psn,
            aeth: get(bytes, 0),
            waiting: has(Self::WAITING),
            placed: Psn::new(get(bytes, 4)),
            reason: get(bytes, 8),
            lists_from: has(Self::CONTINUES).then(|| Psn::new(get(bytes, 12))),
            wants_confirmation: has(Self::WANTS_CONFIRMATION),
        };
        let list = (0..bytes[12]).map_while(move |_| Listed::take(&mut rest));
        let is_whole = || list.clone().count() == bytes[12].into();
        (packet.headers.bth.opcode == Opcode::REPORT && is_whole()).then_some((report, list))
    }

    /// Writes the packet, with a list of at most [`Self::MAX_LISTED`], and returns its length.
    pub fn emit<'a>(
        &self,
        to: Qpn,
        list: impl ExactSizeIterator<Item = Listed<'a>> + Clone,
        buffer: &mut [u8],
    ) -> usize {
        let headers = Headers::from(Bth::new(Opcode::REPORT, to, self.psn));
        let list_len: usize = list.clone().map(|listed| listed.outcome.listed_len()).sum();
        let (len, bytes) = headers.emit(Self::LEN + list_len, buffer);
        let flag = |flag: u8, is_set: bool| if is_set { flag } else { 0 };
        bytes[..4].copy_from_slice(&self.aeth.encode());
        put(bytes, 4, self.placed.get());
        bytes[4] = flag(Self::WAITING, self.waiting)
            | flag(Self::CONTINUES, self.lists_from.is_some())
            | flag(Self::WANTS_CONFIRMATION, self.wants_confirmation);
        put(bytes, 8, self.reason);
        put(bytes, 12, self.lists_from.map_or(0, Psn::get));
        bytes[12] = list.len() as u8;
        let mut at = Self::LEN;
        for listed in list {
            let end = at + listed.outcome.listed_len();
            listed.write(&mut bytes[at..end]);
            at = end;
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
