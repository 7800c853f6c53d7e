//! What the latest requests looked like, to tell a true duplicate from an impostor.

use rfx_wire::{Msn, Opcode, PacketView};

use crate::seq::Seq;

/// More packets than rxe, or rfx with standard frames, can have in flight.
const DEPTH: usize = 144;

/// An entry is one word: from the top, a tag for its place, a shape and an MSN.
const MSN_BITS: u32 = 24;
const LEN_BITS: u32 = 13;
const TAG_SHIFT: u32 = MSN_BITS + LEN_BITS + u8::BITS;

/// A packet's opcode and length.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape(u32);

impl Shape {
    #[inline(always)]
    pub fn of(packet: &PacketView) -> Self {
        let Opcode(opcode) = packet.opcode().without_digest();
        let len = packet.payload.len().min((1 << LEN_BITS) - 1) as u32;
        Self(u32::from(opcode) << LEN_BITS | len)
    }
}

#[derive(Debug, Default)]
pub(super) enum History {
    Off,
    /// It is allocated on first use, since many queue pairs never receive.
    #[default]
    Empty,
    Kept(Box<[u64; DEPTH]>),
}

impl History {
    /// `msn` is the MSN once the packet was executed.
    #[inline(never)]
    pub fn record(&mut self, seq: Seq, shape: Shape, msn: Msn) {
        if let Self::Empty = self {
            *self = Self::Kept(Box::new([0; DEPTH]));
        }
        let Self::Kept(entries) = self else { return };
        let (slot, tag) = locate(seq);
        entries[slot] = tag | u64::from(shape.0) << MSN_BITS | u64::from(msn.get());
    }

    pub fn find(&self, seq: Seq) -> Option<(Shape, Msn)> {
        let Self::Kept(entries) = self else { return None };
        let (slot, tag) = locate(seq);
        let rest = entries[slot] ^ tag;
        (rest >> TAG_SHIFT == 0).then(|| (Shape((rest >> MSN_BITS) as u32), Msn::new(rest as u32)))
    }
}

/// No tag is 0, as an empty entry's is. Tags repeat only after two turns of the PSN.
#[inline]
fn locate(seq: Seq) -> (usize, u64) {
    let place = seq.get();
    ((place % DEPTH as u64) as usize, (place / DEPTH as u64) << TAG_SHIFT | 1 << 63)
}
