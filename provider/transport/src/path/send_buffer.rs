//! What a path's queue pairs have given it to send, kept until the peer has it.
//!
//! It is one run of bytes, in which the streams take turns. A place in that run is the sender's own
//! affair: the peer sees only each stream's offsets. Long payloads of SENDs and WRITEs stay in the
//! program's memory, and are copied from there into each frame that carries them.

use std::collections::VecDeque;
use std::ops::Range;

use rfx_wire::delivery::{MAX_SPAN, record};

use super::Member;
use super::range_set::RangeSet;
use crate::Fault;
use crate::requester::Extent;

const BLOCK: usize = 32 << 10;
const MAX_RECORD: usize = record::PREFIX_LEN + record::MAX_PACKET;

/// A stretch of one stream: bytes that are kept here, and then perhaps some that are not.
#[derive(Debug)]
struct Piece {
    member: Member,
    places: Range<u64>,
    /// The stream offset of its first byte.
    offset: u32,
    /// Where its kept bytes lie, all in one block, counting from the first block there ever was.
    kept: Range<u64>,
    extent: Option<Extent>,
}

/// A place, and the number of a piece that does not start after it.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Cursor {
    pub place: u64,
    piece: u64,
}

#[derive(Debug, Default)]
pub(crate) struct SendBuffer {
    pieces: VecDeque<Piece>,
    blocks: VecDeque<Box<[u8; BLOCK]>>,
    /// How many pieces and blocks have been released from the front.
    first_piece: u64,
    first_block: u64,
    /// The block that was freed last is filled next, while it is still in the cache.
    spares: Vec<Box<[u8; BLOCK]>>,
    kept_end: u64,
    /// All before this place has arrived, and so have the ranges beyond it.
    delivered: u64,
    delivered_beyond: RangeSet,
    end: u64,
}

impl SendBuffer {
    #[inline]
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.end - self.delivered <= (MAX_SPAN - MAX_RECORD) as u64
    }

    /// Adds the packet that `write` makes, if it makes one, at `offset` of a member's stream.
    ///
    /// `write` returns the length that it wrote, and any payload that is to follow from memory.
    #[inline]
    pub fn push(
        &mut self,
        member: Member,
        offset: &mut u32,
        write: impl FnOnce(&mut [u8]) -> Option<(usize, Option<Extent>)>,
    ) -> bool {
        let mut at = self.kept_end as usize % BLOCK;
        if self.blocks.is_empty() || at + MAX_RECORD >= BLOCK {
            self.add_block();
            at = 0;
        }
        let Some(block) = self.blocks.back_mut() else { return false };
        let (prefix, packet) = block[at..at + MAX_RECORD].split_at_mut(record::PREFIX_LEN);
        let Some((written, extent)) = write(packet) else { return false };
        let packet_len = written + extent.map_or(0, |extent| extent.sge.len as usize);
        prefix.copy_from_slice(&record::prefix(packet_len));

        let kept = self.kept_end..self.kept_end + (record::PREFIX_LEN + written) as u64;
        let places = self.end..self.end + (record::PREFIX_LEN + packet_len) as u64;
        (self.kept_end, self.end) = (kept.end, places.end);
        match self.pieces.back_mut() {
            Some(last) if last.member == member && last.extent.is_none() && at != 0 => {
                (last.places.end, last.kept.end, last.extent) = (places.end, kept.end, extent);
            }
            _ => self.pieces.push_back(Piece { member, places, offset: *offset, kept, extent }),
        }
        *offset = offset.wrapping_add((record::PREFIX_LEN + packet_len) as u32);
        true
    }

    fn add_block(&mut self) {
        self.kept_end = (self.first_block + self.blocks.len() as u64) * BLOCK as u64;
        let new = || vec![0; BLOCK].try_into().expect("it has the length of a block");
        self.blocks.push_back(self.spares.pop().unwrap_or_else(new));
    }

    /// A cursor at `place`, which must not have been released.
    pub fn seek(&self, place: u64) -> Cursor {
        let index = self.pieces.partition_point(|piece| piece.places.end <= place);
        Cursor { place, piece: self.first_piece + index as u64 }
    }

    #[inline]
    fn piece_at(&self, cursor: &mut Cursor) -> Option<&Piece> {
        if cursor.place == self.end {
            return None;
        }
        cursor.piece = cursor.piece.max(self.first_piece);
        loop {
            let piece = self.pieces.get((cursor.piece - self.first_piece) as usize)?;
            if cursor.place < piece.places.end {
                return Some(piece);
            }
            cursor.piece += 1;
        }
    }

    /// Whose byte lies at `cursor`, and its offset in that stream.
    #[inline]
    pub fn owner(&self, cursor: &mut Cursor) -> Option<(Member, u32)> {
        let piece = self.piece_at(cursor)?;
        Some((piece.member, piece.offset.wrapping_add((cursor.place - piece.places.start) as u32)))
    }

    /// Fills as much of `into` as `member` has bytes at `cursor`, and returns how much that is.
    ///
    /// `read` copies from the given offset of an extent.
    #[inline]
    pub fn copy(
        &self,
        member: Member,
        cursor: &mut Cursor,
        into: &mut [u8],
        mut read: impl FnMut(&Extent, u32, &mut [u8]) -> Result<(), Fault>,
    ) -> Result<usize, Fault> {
        let mut done = 0;
        while done < into.len()
            && let Some(piece) = self.piece_at(cursor).filter(|piece| piece.member == member)
        {
            let len = (into.len() - done).min((piece.places.end - cursor.place) as usize);
            let from = piece.kept.start + (cursor.place - piece.places.start);
            let kept = len.min(piece.kept.end.saturating_sub(from) as usize);
            let (head, tail) = into[done..done + len].split_at_mut(kept);
            if !head.is_empty() {
                let block = &self.blocks[(from / BLOCK as u64 - self.first_block) as usize];
                head.copy_from_slice(&block[from as usize % BLOCK..][..kept]);
            }
            if let Some(extent) = piece.extent.as_ref().filter(|_| !tail.is_empty()) {
                read(extent, from.saturating_sub(piece.kept.end) as u32, tail)?;
            }
            cursor.place += len as u64;
            done += len;
        }
        Ok(done)
    }

    /// Moves `cursor` past the bytes that `member` has there, but not beyond `end`.
    pub fn skip(&self, member: Member, cursor: &mut Cursor, end: u64) {
        while cursor.place < end
            && let Some(piece) = self.piece_at(cursor).filter(|piece| piece.member == member)
        {
            cursor.place = piece.places.end.min(end);
        }
    }

    /// The peer has the bytes at `places`, or will never need them.
    #[inline]
    pub fn on_delivered(&mut self, places: Range<u64>) {
        if places.start > self.delivered {
            return self.delivered_beyond.insert(places);
        }
        self.delivered = self.delivered.max(places.end);
        while let Some(next) = self.delivered_beyond.first().filter(|it| it.start <= self.delivered)
        {
            self.delivered = self.delivered.max(next.end);
            self.delivered_beyond.pop_first();
        }
    }

    /// Frees what has been delivered.
    #[inline]
    pub fn release(&mut self) {
        while self.pieces.pop_front_if(|piece| piece.places.end <= self.delivered).is_some() {
            self.first_piece += 1;
        }
        let needed = match self.pieces.front() {
            Some(piece) => piece.kept.start,
            None => {
                // Starting over keeps a trickle of packets in the same few cache lines.
                self.kept_end -= self.kept_end % BLOCK as u64;
                self.kept_end
            }
        };
        while self.first_block < needed / BLOCK as u64 {
            self.spares.extend(self.blocks.pop_front());
            self.first_block += 1;
        }
    }

    /// Gives back all memory, if it holds nothing.
    pub fn trim(&mut self) {
        if self.pieces.is_empty() {
            (self.pieces, self.blocks, self.spares, self.delivered_beyond) = Default::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use rfx_wire::{Psn, Qpn};

    use super::*;
    use crate::Sge;
    use crate::seq::Seq;

    fn member(serial: u32) -> Member {
        Member { qpn: Qpn::new(2), serial }
    }

    #[test]
    fn any_stretch_that_is_held_reads_back_exactly() {
        let mut random = fastrand::Rng::with_seed(1);
        // Each byte with its owner and offset. An extent's address is a place in this.
        let mut bytes: Vec<(Member, u32, u8)> = Vec::new();
        let (mut buffer, mut offsets) = (SendBuffer::default(), [0; 2]);
        for _ in 0..2000 {
            for _ in 0..random.usize(..6) {
                let (serial, len) = (random.u32(..2), 4 * random.usize(4..700));
                let packet = Vec::from_iter((0..len).map(|_| random.u8(..)));
                let written = if random.bool() { len } else { 12 };
                let addr = (bytes.len() + record::PREFIX_LEN + written) as u64;
                let sge = Sge { addr, len: (len - written) as u32, key: 0 };
                let extent =
                    (written < len).then_some(Extent { sge, seq: Seq::start(Psn::new(0)) });
                let offset = offsets[serial as usize];
                if buffer.push(member(serial), &mut offsets[serial as usize], |into| {
                    into[..written].copy_from_slice(&packet[..written]);
                    (random.u8(..4) > 0).then_some((written, extent))
                }) {
                    let record = record::prefix(len).into_iter().chain(packet).zip(offset..);
                    bytes.extend(record.map(|(byte, offset)| (member(serial), offset, byte)));
                }
            }
            assert_eq!(buffer.end(), bytes.len() as u64);
            let held = buffer.delivered() as usize..bytes.len();
            if held.is_empty() {
                buffer.trim();
                continue;
            }
            let from = random.usize(held.clone());
            let (mut cursor, (owner, offset, _)) = (buffer.seek(from as u64), bytes[from]);
            assert_eq!(buffer.owner(&mut cursor), Some((owner, offset)));
            let mut into = vec![0; random.usize(1..9000)];
            let len = buffer.copy(owner, &mut cursor, &mut into, |extent, skip, into| {
                let memory = &bytes[extent.sge.addr as usize + skip as usize..];
                into.iter_mut().zip(memory).for_each(|(byte, source)| *byte = source.2);
                Ok(())
            });
            let expected = bytes[from..].iter().take_while(|it| it.0 == owner).take(into.len());
            assert!(into[..len.unwrap()].iter().eq(expected.map(|it| &it.2)));

            let start = if random.bool() { held.start } else { from };
            buffer.on_delivered(start as u64..held.end.min(start + random.usize(1..20_000)) as u64);
            buffer.release();
        }
    }

    #[test]
    fn a_stream_that_has_shrunk_stays_in_a_few_blocks() {
        let mut buffer = SendBuffer::default();
        let push = |buffer: &mut SendBuffer| {
            assert!(buffer.push(member(0), &mut 0, |_| Some((4096, None))));
            buffer.blocks.back().map(|block| block.as_ptr())
        };
        (0..500).for_each(|_| _ = push(&mut buffer));
        let used = std::collections::BTreeSet::from_iter((0..500).map(|_| {
            buffer.on_delivered(0..buffer.end() - 4);
            buffer.release();
            push(&mut buffer)
        }));
        assert_eq!(used.len(), 2);
    }
}
