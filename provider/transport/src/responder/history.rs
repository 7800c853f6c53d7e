//! What the latest requests looked like, to tell a true duplicate from an impostor.

use rfx_wire::{Msn, Opcode, Packet};

use crate::seq::Seq;

/// Twice the packets that rxe or rfx can have in flight.
const DEPTH: usize = 256;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    opcode: Opcode,
    len: u16,
}

impl Shape {
    #[inline]
    pub fn of(packet: &Packet) -> Self {
        let len = packet.payload.len().try_into().unwrap_or(u16::MAX);
        Self { opcode: packet.headers.bth.opcode, len }
    }
}

#[derive(Debug, Default, Clone, Copy)]
struct Entry {
    /// 0 if the entry is empty.
    tag: u32,
    shape: Shape,
    /// The MSN once this packet was executed.
    msn: Msn,
}

/// Allocated on first use, since many queue pairs never receive.
#[derive(Debug, Default)]
pub(super) struct History(Option<Box<[Entry; DEPTH]>>);

impl History {
    #[inline]
    pub fn record(&mut self, seq: Seq, shape: Shape, msn: Msn) {
        let entries = self.0.get_or_insert_with(|| Box::new([Entry::default(); DEPTH]));
        let (slot, tag) = locate(seq);
        entries[slot] = Entry { tag, shape, msn };
    }

    pub fn find(&self, seq: Seq) -> Option<(Shape, Msn)> {
        let (slot, tag) = locate(seq);
        let entry = self.0.as_ref()?[slot];
        (entry.tag == tag).then_some((entry.shape, entry.msn))
    }
}

#[inline]
fn locate(seq: Seq) -> (usize, u32) {
    let place = seq.get();
    (place as usize % DEPTH, (place / DEPTH as u64) as u32 | 1 << 31)
}
