//! What a path's queue pairs have given it to send, kept until the peer has it.
//!
//! It is one run of bytes, in which the streams take turns. A place in that run is the sender's own
//! affair: the peer sees only each stream's offsets. Long payloads of SENDs and WRITEs stay in the
//! program's memory, and are copied from there into each frame that carries them.

use std::ops::Range;

use rfx_wire::delivery::{MAX_SPAN, record};

use super::Member;
use super::range_set::RangeSet;
use crate::Fault;
use crate::requester::Extent;
use crate::ring::Ring;

const BLOCK: usize = 32 << 10;
const MAX_RECORD: usize = record::PREFIX_LEN + record::MAX_PACKET;

/// A stretch of one stream: bytes that are kept here, and then perhaps some that are not.
#[derive(Debug)]
struct Piece {
    member: Member,
    places: Range<u64>,
    /// The stream offset of its first byte.
    offset: u32,
    /// Where its kept bytes lie: the number of their block, their start in that, and their length.
    block: u64,
    at: u16,
    kept: u16,
    extent: Option<Extent>,
}

/// Room for records that follow each other in one block. Only the last can have an extent.
#[derive(Debug)]
pub(crate) struct Run<'a> {
    block: &'a mut [u8; BLOCK],
    /// Where the next record starts. None starts at the limit or beyond.
    at: usize,
    limit: usize,
    start: usize,
    answers_end: usize,
    extent: Option<Extent>,
}

/// What a [`Run`] was given.
#[derive(Debug)]
pub(crate) struct Written {
    kept: usize,
    /// How much of that reaches to the end of its last answer.
    urgent: usize,
    extent: Option<Extent>,
}

impl Run<'_> {
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.at < self.limit
    }

    /// Adds the packet that `write` makes, if it makes one. Call it only if there is room.
    ///
    /// `write` returns the length that it wrote, and may say that a payload is to follow from memory.
    #[inline(always)]
    pub fn push(
        &mut self,
        is_answer: bool,
        write: impl FnOnce(&mut [u8], &mut Option<Extent>) -> Option<usize>,
    ) -> bool {
        let Some(record) = self.block.get_mut(self.at..self.at + MAX_RECORD) else { return false };
        let (prefix, packet) = record.split_at_mut(record::PREFIX_LEN);
        let Some(written) = write(packet, &mut self.extent) else { return false };
        let mut len = written;
        if !is_answer && let Some(extent) = &self.extent {
            (len, self.limit) = (written + extent.sge.len as usize, 0);
        }
        prefix.copy_from_slice(&record::prefix(len));
        self.at += record::PREFIX_LEN + written;
        if is_answer {
            self.answers_end = self.at;
        }
        true
    }

    /// For a call that is rare and not inlined, so that only then is the run built in memory.
    #[inline(always)]
    pub fn lend<T>(&mut self, work: impl FnOnce(&mut Run) -> T) -> T {
        let mut lent = Run { block: self.block, ..*self };
        let result = work(&mut lent);
        (self.at, self.limit, self.answers_end) = (lent.at, lent.limit, lent.answers_end);
        self.extent = lent.extent;
        result
    }

    #[inline(always)]
    pub fn close(self) -> Option<Written> {
        let Self { at, start, answers_end, extent, .. } = self;
        (at > start).then_some(Written { kept: at - start, urgent: answers_end - start, extent })
    }
}

/// A place, and the number of a piece that does not start after it.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Cursor {
    pub place: u64,
    piece: u64,
}

#[derive(Debug, Default)]
pub(crate) struct SendBuffer {
    pieces: Ring<Piece>,
    blocks: Ring<Box<[u8; BLOCK]>>,
    /// How many pieces and blocks have been released from the front.
    first_piece: u64,
    first_block: u64,
    /// The block that was freed last is filled next, while it is still in the cache.
    spares: Vec<Box<[u8; BLOCK]>>,
    /// The first byte that has never been sent. Any from there on are one member's.
    pub unsent: Cursor,
    /// Where the next record may start in the newest block.
    at: usize,
    /// None may start here or beyond. It is 0 while there is no block.
    block_limit: usize,
    /// The end of the last answer. The buffer is sent up to here whatever the window.
    urgent: u64,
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

    #[inline(always)]
    pub fn has_unsent(&self) -> bool {
        self.unsent.place < self.end
    }

    #[inline]
    pub fn urgent(&self) -> u64 {
        self.urgent
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.end - self.delivered <= (MAX_SPAN - BLOCK - MAX_RECORD) as u64
    }

    /// Room for records that start within the next so many bytes, if there is any. [`Self::append`] keeps them.
    #[inline(always)]
    pub fn open(&mut self, wanted: usize) -> Option<Run<'_>> {
        if wanted == 0 || !self.has_room() {
            return None;
        }
        if self.at >= self.block_limit {
            self.add_block();
        }
        let (block, at) = (self.blocks.back_mut()?, self.at);
        let limit = (at + wanted).min(BLOCK - MAX_RECORD);
        Some(Run { block, at, limit, start: at, answers_end: at, extent: None })
    }

    /// Adds what the last run was given, at `offset` of a member's stream, when all before it has
    /// been sent. Sends as much of it as `into` takes, and returns how much that is.
    ///
    /// `read` copies from the start of an extent.
    #[inline(always)]
    pub fn append(
        &mut self,
        (member, offset): (Member, &mut u32),
        Written { kept, urgent, extent }: Written,
        into: &mut [u8],
        read: impl FnOnce(&Extent, &mut [u8]) -> Result<(), Fault>,
    ) -> Result<usize, Fault> {
        let len = kept + extent.map_or(0, |extent| extent.sge.len as usize);
        let (start, end, at) = (self.end, self.end + len as u64, self.at);
        if urgent > 0 {
            self.urgent = start + urgent as u64;
        }
        let block = self.first_block + self.blocks.len() as u64 - 1;
        self.pieces.push_with(|| {
            let (at, kept) = (at as u16, kept as u16);
            Piece { member, places: start..end, offset: *offset, block, at, kept, extent }
        });
        (self.at, self.end, *offset) = (at + kept, end, offset.wrapping_add(len as u32));

        let mut sent = kept.min(into.len());
        into[..sent].copy_from_slice(&self.blocks.back_mut().ok_or(Fault)?[at..at + sent]);
        if let Some(extent) = extent.filter(|_| sent < into.len()) {
            sent = len.min(into.len());
            read(&extent, &mut into[kept..sent])?;
        }
        self.unsent.place = start + sent as u64;
        if sent < len {
            self.unsent.piece = self.first_piece + self.pieces.len() as u64 - 1;
        }
        Ok(sent)
    }

    #[cold]
    fn add_block(&mut self) {
        (self.at, self.block_limit) = (0, BLOCK - MAX_RECORD);
        let new = || vec![0; BLOCK].try_into().expect("it has the length of a block");
        self.blocks.push_back(self.spares.pop().unwrap_or_else(new));
    }

    /// A cursor at `place`, which must not have been released.
    pub fn seek(&self, place: u64) -> Cursor {
        let index = self.pieces.partition_point(|piece| piece.places.end <= place);
        Cursor { place, piece: self.first_piece + index as u64 }
    }

    #[inline(always)]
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

    /// Whose byte lies at `cursor`.
    #[inline]
    pub fn owner(&self, cursor: &mut Cursor) -> Option<Member> {
        self.piece_at(cursor).map(|piece| piece.member)
    }

    /// Fills as much of `into` as `member` has bytes at `cursor`. Returns their offset in its stream,
    /// and how many they are.
    ///
    /// `read` copies from the given offset of an extent.
    #[inline(always)]
    pub fn copy(
        &self,
        member: Member,
        cursor: &mut Cursor,
        into: &mut [u8],
        mut read: impl FnMut(&Extent, u32, &mut [u8]) -> Result<(), Fault>,
    ) -> Result<(u32, usize), Fault> {
        let (mut offset, mut done) = (0, 0);
        while done < into.len()
            && let Some(piece) = self.piece_at(cursor).filter(|piece| piece.member == member)
        {
            let skip = (cursor.place - piece.places.start) as usize;
            let len = (into.len() - done).min((piece.places.end - cursor.place) as usize);
            let kept = len.min(usize::from(piece.kept).saturating_sub(skip));
            offset = piece.offset.wrapping_add(skip as u32).wrapping_sub(done as u32);
            let (head, tail) = into[done..][..len].split_at_mut(kept);
            if !head.is_empty() {
                let block = &self.blocks[(piece.block - self.first_block) as usize];
                head.copy_from_slice(&block[usize::from(piece.at) + skip..][..kept]);
            }
            if !tail.is_empty()
                && let Some(extent) = &piece.extent
            {
                read(extent, skip.saturating_sub(piece.kept.into()) as u32, tail)?;
            }
            cursor.place += len as u64;
            done += len;
        }
        Ok((offset, done))
    }

    /// The owner of the first byte that has never been sent.
    #[inline(always)]
    pub fn next_owner(&self) -> Option<Member> {
        if self.has_unsent() { self.owner(&mut { self.unsent }) } else { None }
    }

    /// Passes over what `member` has not sent.
    pub fn skip_unsent(&mut self, member: Member) {
        let mut cursor = self.unsent;
        self.skip(member, &mut cursor, u64::MAX);
        self.unsent = cursor;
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
    #[inline(always)]
    pub fn on_delivered(&mut self, places: Range<u64>) {
        if places.start == self.delivered && self.delivered_beyond.is_empty() {
            self.delivered = places.end;
        } else {
            self.on_delivered_out_of_order(places);
        }
    }

    #[cold]
    fn on_delivered_out_of_order(&mut self, places: Range<u64>) {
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
    #[inline(always)]
    pub fn release(&mut self) {
        let is_delivered = |piece: &Piece| (piece.places.end <= self.delivered).then_some(());
        while !self.pieces.is_empty() && self.pieces.consume_front(is_delivered).is_some() {
            self.first_piece += 1;
        }
        if self.pieces.is_empty() {
            // Starting over keeps a trickle of packets in the same few cache lines.
            self.at = 0;
        }
        if self.blocks.len() > 1 {
            self.release_blocks();
        }
    }

    /// Frees all but the newest block, as far as they hold nothing.
    #[inline(never)]
    fn release_blocks(&mut self) {
        let newest = self.first_block + self.blocks.len() as u64 - 1;
        while self.first_block < self.pieces.front().map_or(newest, |piece| piece.block) {
            self.spares.extend(self.blocks.pop_front_if(|_| true));
            self.first_block += 1;
        }
    }

    /// Gives back all memory, if it holds nothing.
    pub fn trim(&mut self) {
        if self.pieces.is_empty() {
            (self.pieces, self.blocks, self.spares, self.delivered_beyond) = Default::default();
            self.block_limit = 0;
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
        Member::new(Qpn::new(2), serial)
    }

    impl SendBuffer {
        /// A run of one packet, if `write` makes one.
        fn push(
            &mut self,
            member: Member,
            offset: &mut u32,
            write: impl FnOnce(&mut [u8]) -> Option<(usize, Option<Extent>)>,
        ) -> bool {
            let mut run = self.open(1).unwrap();
            run.push(false, |bytes, extent| {
                write(bytes).map(|(len, referred)| (len, *extent = referred).0)
            });
            let Some(written) = run.close() else { return false };
            self.append((member, offset), written, &mut [], |_, _| Err(Fault)) == Ok(0)
        }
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
            assert_eq!(buffer.owner(&mut cursor), Some(owner));
            let mut into = vec![0; random.usize(1..9000)];
            let copied = buffer.copy(owner, &mut cursor, &mut into, |extent, skip, into| {
                let memory = &bytes[extent.sge.addr as usize + skip as usize..];
                into.iter_mut().zip(memory).for_each(|(byte, source)| *byte = source.2);
                Ok(())
            });
            let expected = bytes[from..].iter().take_while(|it| it.0 == owner).take(into.len());
            let (copied_from, len) = copied.unwrap();
            assert_eq!(copied_from, offset);
            assert!(into[..len].iter().eq(expected.map(|it| &it.2)));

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
            buffer.blocks.back_mut().map(|block| block.as_ptr())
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
