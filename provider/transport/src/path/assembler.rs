//! An incoming stream: putting its bytes in order, and cutting them into packets.

use std::collections::VecDeque;

use rfx_wire::delivery::{MAX_SPAN, record};

/// What a stretch from beyond a gap is taken to cost beside its bytes.
const ENTRY: usize = 64;
/// Stretches that follow each other are joined up to this length.
const JOINED: usize = 16 << 10;

/// Why bytes were not taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// They lie beyond a gap, and the path keeps too many such bytes already.
    Full,
    /// The stream holds something that is no record, so its framing is lost for good.
    Framing,
}

/// What the assemblers of one path share, so that an idle queue pair has no buffers.
#[derive(Debug, Default)]
pub(crate) struct Reassembly {
    /// The cost of all that they keep from beyond gaps.
    pub kept: usize,
    spare: Vec<u8>,
}

#[derive(Debug, Default)]
pub(crate) struct Assembler {
    /// The offset of the first byte that is missing.
    next: u64,
    /// What came from beyond it, by offset. These may overlap.
    early: VecDeque<(u64, Vec<u8>)>,
    /// The start of a record that the next chunk goes on with, and how much it lacks.
    partial: Vec<u8>,
    lacking: usize,
    state: State,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum State {
    /// It keeps nothing.
    #[default]
    Clear,
    /// A chunk is being read where it lies.
    Direct,
    Keeping,
}

impl Assembler {
    /// Whether the records at `offset` can be read where they lie. If so, [`Self::end_direct`] follows.
    #[inline(always)]
    pub fn begin_direct(&mut self, offset: u32) -> bool {
        let is_direct = self.state == State::Clear && offset == self.next as u32;
        if is_direct {
            self.state = State::Direct;
        }
        is_direct
    }

    /// A chunk of `len` bytes has been read, but for the `rest`.
    #[inline(always)]
    pub fn end_direct(
        &mut self,
        len: usize,
        rest: &[u8],
        shared: &mut Reassembly,
    ) -> Result<(), Refusal> {
        (self.next, self.state) = (self.next + len as u64, State::Clear);
        if rest.is_empty() { Ok(()) } else { self.begin_record(rest, &mut shared.spare) }
    }

    /// Whether a panic has cut the reading of a chunk short, so that the framing is lost.
    pub fn was_interrupted(&self) -> bool {
        self.state == State::Direct
    }

    /// Takes the bytes at `offset`, and hands on the records that they complete.
    ///
    /// `deliver` is given bytes that start with a record, and takes whole ones from their front.
    /// `share` is the cost of what this stream keeps, and [`Reassembly::kept`] that of the others.
    #[inline]
    pub fn take(
        &mut self,
        (offset, bytes): (u32, &[u8]),
        (shared, share): (&mut Reassembly, &mut usize),
        mut deliver: impl FnMut(&[u8]) -> &[u8],
    ) -> Result<(), Refusal> {
        let ahead = offset.wrapping_sub(self.next as u32).cast_signed();
        if ahead > 0 {
            self.state = State::Keeping;
            *share += self.keep(ahead as usize, bytes, 2 * MAX_SPAN - shared.kept - *share)?;
            return Ok(());
        }
        let new = bytes.get(ahead.unsigned_abs() as usize..).unwrap_or_default();
        self.advance(new, &mut shared.spare, &mut deliver)?;
        while let Some((offset, bytes)) = self.early.pop_front_if(|early| early.0 <= self.next) {
            *share -= bytes.len() + ENTRY;
            let new = bytes.get((self.next - offset) as usize..).unwrap_or_default();
            self.advance(new, &mut shared.spare, &mut deliver)?;
            if self.early.is_empty() {
                self.early = VecDeque::new();
            }
        }
        if self.lacking == 0 && self.early.is_empty() {
            self.state = State::Clear;
        }
        Ok(())
    }

    /// Keeps bytes from `ahead` of the first that is missing, and returns what that costs.
    #[cold]
    fn keep(&mut self, ahead: usize, bytes: &[u8], budget: usize) -> Result<usize, Refusal> {
        let offset = self.next + ahead as u64;
        let index = self.early.partition_point(|early| early.0 <= offset);
        let before = index.checked_sub(1).map(|index| &mut self.early[index]);
        let end_before = before.as_ref().map_or(0, |(at, kept)| at + kept.len() as u64);
        if end_before >= offset + bytes.len() as u64 || ahead + bytes.len() > MAX_SPAN {
            return Ok(0);
        }
        if bytes.len() + ENTRY > budget {
            return Err(Refusal::Full);
        }
        match before {
            Some((_, kept)) if end_before == offset && kept.len() + bytes.len() <= JOINED => {
                kept.extend_from_slice(bytes);
                Ok(bytes.len())
            }
            _ => {
                self.early.insert(index, (offset, bytes.to_vec()));
                Ok(bytes.len() + ENTRY)
            }
        }
    }

    /// Takes the next bytes of the stream.
    #[inline(always)]
    fn advance(
        &mut self,
        mut bytes: &[u8],
        spare: &mut Vec<u8>,
        deliver: &mut impl FnMut(&[u8]) -> &[u8],
    ) -> Result<(), Refusal> {
        self.next += bytes.len() as u64;
        if self.lacking > 0 {
            let (head, tail) = bytes.split_at(self.lacking.min(bytes.len()));
            self.partial.extend_from_slice(head);
            (self.lacking, bytes) = (self.lacking - head.len(), tail);
            if self.lacking == 0 {
                deliver(&self.partial);
                *spare = std::mem::take(&mut self.partial);
            }
        }
        let rest = deliver(bytes);
        if rest.is_empty() { Ok(()) } else { self.begin_record(rest, spare) }
    }

    /// Keeps `bytes`, which are less than a record.
    #[cold]
    fn begin_record(&mut self, bytes: &[u8], spare: &mut Vec<u8>) -> Result<(), Refusal> {
        // Everything is a multiple of four bytes long, so no prefix is ever split.
        let packet_len = bytes.first_chunk().copied().and_then(record::packet_len);
        let len = record::PREFIX_LEN + packet_len.ok_or(Refusal::Framing)?;
        self.partial = std::mem::take(spare);
        self.partial.clear();
        self.partial.reserve_exact(len);
        self.partial.extend_from_slice(bytes);
        (self.lacking, self.state) = (len - bytes.len(), State::Keeping);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_streams_of_a_path_keep_a_bounded_amount_from_beyond_their_gaps() {
        let mut shared = Reassembly::default();
        let mut streams: [(Assembler, usize); 3] = Default::default();
        let record = [&record::prefix(4092)[..], &[7; 4092]].concat();
        let (mut refused, mut delivered) = (0, 0);
        for offset in (4096..MAX_SPAN as u32).step_by(4096).chain([0]) {
            for (stream, share) in &mut streams {
                shared.kept -= *share;
                let taken = stream.take((offset, &record), (&mut shared, share), |mut bytes| {
                    while record::take(&mut bytes).is_some() {
                        delivered += 1;
                    }
                    bytes
                });
                shared.kept += *share;
                refused += usize::from(taken == Err(Refusal::Full));
                assert!(shared.kept <= 2 * MAX_SPAN && (offset > 0 || taken.is_ok()));
            }
        }
        assert!(refused > 0 && refused + delivered == 3 * MAX_SPAN / 4096);
        assert_eq!((shared.kept, streams.map(|(_, share)| share)), (0, [0; 3]));
    }
}
