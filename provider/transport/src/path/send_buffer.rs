//! What a path's queue pairs have given it to send, kept until the peer has it.
//!
//! It is one run of bytes, in which the streams take turns. A place in that run is the sender's own
//! affair: the peer sees only each stream's offsets. Long payloads of SENDs and WRITEs stay in the
//! program's memory, and are copied from there into each frame that carries them.

use std::hint::cold_path;
use std::ops::Range;

use rfx_wire::delivery::{MAX_SPAN, record};

use super::Member;
use super::range_set::RangeSet;
use crate::Fault;
use crate::requester::Extent;
use crate::ring::Ring;

const BLOCK: usize = 32 << 10;
const MAX_RECORD: usize = record::PREFIX_LEN + record::MAX_PACKET;

/// A stretch of one stream.
#[derive(Debug, Clone, Copy)]
struct Piece {
    member: Member,
    /// Its places.
    start: u64,
    end: u64,
    /// The stream offset of its first byte.
    offset: u32,
    source: Source,
}

#[derive(Debug, Clone, Copy)]
enum Source {
    /// The bytes are kept here: in the block with this number, from `at` on.
    Block {
        number: u32,
        at: u32,
    },
    Memory(Extent),
}

/// Records that are being written one after the other into the newest block. Only the last can
/// leave its payload in memory.
#[derive(Debug, Default)]
struct Run {
    start: usize,
    /// Where the next record starts. None starts at the limit or beyond.
    at: usize,
    limit: usize,
    /// How much of it reaches to the end of its last answer.
    answers: usize,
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
    pieces: Ring<Piece>,
    /// The block that is being filled, which is empty until one is needed, and those before it.
    newest: Box<[u8]>,
    older: Ring<Box<[u8]>>,
    newest_number: u32,
    /// How many pieces have been released from the front.
    first_piece: u64,
    /// The block that was freed last is filled next, while it is still in the cache.
    spares: Vec<Box<[u8]>>,
    run: Run,
    /// The first byte that has never been sent. Any from there on are one member's.
    pub unsent: Cursor,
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

    /// Begins a run of records that start within the next `wanted` bytes. Call it only if the buffer
    /// [has room](Self::has_room) and nothing unsent.
    #[inline(always)]
    pub fn begin_run(&mut self, wanted: usize) {
        if self.run.at + MAX_RECORD >= self.newest.len() {
            self.add_block();
        }
        let at = self.run.at;
        let limit = (at + wanted).min(BLOCK - MAX_RECORD);
        self.run = Run { start: at, at, limit, answers: 0, extent: None };
    }

    #[cold]
    fn add_block(&mut self) {
        let block = self.spares.pop().unwrap_or_else(|| vec![0; BLOCK].into());
        let full = std::mem::replace(&mut self.newest, block);
        if !full.is_empty() {
            self.older.push_back(full);
        }
        (self.newest_number, self.run.at) = (self.newest_number.wrapping_add(1), 0);
    }

    #[inline(always)]
    pub fn run_has_room(&self) -> bool {
        self.run.at < self.run.limit
    }

    #[inline(always)]
    pub fn run_is_empty(&self) -> bool {
        self.run.at == self.run.start
    }

    /// Adds the packet that `write` makes to a run that has room, and says whether it made one.
    ///
    /// `write` returns the length that it wrote, and may say that a payload is to follow from memory.
    #[inline(always)]
    pub fn push(
        &mut self,
        is_answer: bool,
        write: impl FnOnce(&mut [u8], &mut Option<Extent>) -> Option<usize>,
    ) -> bool {
        let Self { newest, run, .. } = self;
        // A block is shorter than 64 KiB. Told so, the compiler needs no test for an overflow below.
        let at = usize::from(run.at as u16);
        let (prefix, packet) = newest[at..at + MAX_RECORD].split_at_mut(record::PREFIX_LEN);
        let Some(written) = write(packet, &mut run.extent) else { return false };
        let mut len = written;
        if !is_answer && let Some(extent) = &run.extent {
            cold_path();
            (len, run.limit) = (written + extent.sge.len as usize, 0);
        }
        prefix.copy_from_slice(&record::prefix(len));
        run.at += record::PREFIX_LEN + written;
        if is_answer {
            run.answers = run.at - run.start;
        }
        true
    }

    /// Keeps the run, which is not empty, at `offset` of a member's stream. Sends as much of it as
    /// `into` takes, and returns how much that is.
    ///
    /// `read` copies from the start of an extent.
    #[inline(always)]
    pub fn end_run(
        &mut self,
        (member, offset): (Member, &mut u32),
        into: &mut [u8],
        read: impl FnOnce(&Extent, &mut [u8]) -> Result<(), Fault>,
    ) -> Result<usize, Fault> {
        let (start, kept) = (self.end, self.run.at - self.run.start);
        if self.run.answers > 0 {
            self.urgent = start + self.run.answers as u64;
        }
        let source = Source::Block { number: self.newest_number, at: self.run.start as u32 };
        self.append((member, offset), kept as u32, source);
        let mut sent = kept.min(into.len());
        into[..sent].copy_from_slice(&self.newest[self.run.start..][..sent]);
        if self.run.extent.is_some() || sent < kept {
            cold_path();
            sent += self.end_long_run((member, offset), &mut into[sent..], read)?;
        }
        self.unsent.place = start + sent as u64;
        Ok(sent)
    }

    /// The rest of [`Self::end_run`], for a run that has an extent or does not fit the frame.
    #[inline(never)]
    fn end_long_run(
        &mut self,
        (member, offset): (Member, &mut u32),
        into: &mut [u8],
        read: impl FnOnce(&Extent, &mut [u8]) -> Result<(), Fault>,
    ) -> Result<usize, Fault> {
        self.unsent.piece = self.first_piece + self.pieces.len() as u64 - 1;
        let Some(extent) = self.run.extent else { return Ok(0) };
        self.append((member, offset), extent.sge.len, Source::Memory(extent));
        let sent = into.len().min(extent.sge.len as usize);
        if sent > 0 {
            read(&extent, &mut into[..sent])?;
        }
        Ok(sent)
    }

    #[inline(always)]
    fn append(&mut self, (member, offset): (Member, &mut u32), len: u32, source: Source) {
        let (start, end) = (self.end, self.end + u64::from(len));
        self.end = end;
        self.pieces.push_with(|| Piece { member, start, end, offset: *offset, source });
        *offset = offset.wrapping_add(len);
    }

    fn block(&self, number: u32) -> &[u8] {
        match self.newest_number.wrapping_sub(number) as usize {
            0 => &self.newest,
            age => &self.older[self.older.len() - age],
        }
    }

    /// A cursor at `place`, which must not have been released.
    pub fn seek(&self, place: u64) -> Cursor {
        let index = self.pieces.partition_point(|piece| piece.end <= place);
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
            if cursor.place < piece.end {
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
            let skip = (cursor.place - piece.start) as usize;
            let len = (into.len() - done).min((piece.end - cursor.place) as usize);
            offset = piece.offset.wrapping_add(skip as u32).wrapping_sub(done as u32);
            let into = &mut into[done..][..len];
            match &piece.source {
                &Source::Block { number, at } => {
                    into.copy_from_slice(&self.block(number)[at as usize + skip..][..len]);
                }
                Source::Memory(extent) => read(extent, skip as u32, into)?,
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
            cursor.place = piece.end.min(end);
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
        let is_delivered = |piece: &Piece| (piece.end <= self.delivered).then_some(());
        while !self.pieces.is_empty() && self.pieces.consume_front(is_delivered).is_some() {
            self.first_piece += 1;
        }
        if self.pieces.is_empty() {
            // Starting over keeps a trickle of packets in the same few cache lines.
            self.run.at = 0;
        }
        if !self.older.is_empty() {
            cold_path();
            self.release_blocks();
        }
    }

    /// The peer has every byte.
    #[inline(always)]
    pub fn release_all(&mut self) {
        self.first_piece += self.pieces.len() as u64;
        self.pieces.forget_all();
        (self.delivered, self.run.at) = (self.end, 0);
        if !self.older.is_empty() || !self.delivered_beyond.is_empty() {
            cold_path();
            self.delivered_beyond = RangeSet::default();
            self.release_blocks();
        }
    }

    /// Frees the older blocks, as far as they hold nothing.
    #[inline(never)]
    fn release_blocks(&mut self) {
        let needed = self.pieces.iter().find_map(|piece| match piece.source {
            Source::Block { number, .. } => Some(self.newest_number.wrapping_sub(number) as usize),
            Source::Memory(_) => None,
        });
        while self.older.len() > needed.unwrap_or(0) {
            self.spares.extend(self.older.pop_front_if(|_| true));
        }
    }

    /// Gives back all memory, if it holds nothing.
    pub fn trim(&mut self) {
        if self.pieces.is_empty() {
            (self.pieces, self.newest, self.older, self.spares) = Default::default();
            self.delivered_beyond = RangeSet::default();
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
        fn add(
            &mut self,
            member: Member,
            offset: &mut u32,
            write: impl FnOnce(&mut [u8]) -> Option<(usize, Option<Extent>)>,
        ) -> bool {
            self.begin_run(1);
            self.push(false, |bytes, extent| {
                write(bytes).map(|(len, referred)| (len, *extent = referred).0)
            }) && self.end_run((member, offset), &mut [], |_, _| Err(Fault)) == Ok(0)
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
                if buffer.add(member(serial), &mut offsets[serial as usize], |into| {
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
            assert!(buffer.add(member(0), &mut 0, |_| Some((4096, None))));
            buffer.newest.as_ptr()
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
