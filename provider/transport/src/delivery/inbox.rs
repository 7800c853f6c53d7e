//! The incoming stream: putting its bytes in order, and cutting them into packets.

use std::collections::VecDeque;
use std::ops::Range;

use rfx_wire::delivery::{MAX_SPAN, record};

use super::MAX_SEGMENTS;

/// The stream holds something that is no record, so its framing is lost for good.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Garbled;

#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// The offset of the first byte that is missing.
    next: u64,
    /// What came from beyond it, by offset. These may overlap.
    early: VecDeque<(u64, Vec<u8>)>,
    early_bytes: usize,
    /// The start of a packet that the next frame goes on with, and how much it lacks.
    partial: Vec<u8>,
    lacking: usize,
    /// The rest of the stream is only counted, so that its sender does not repeat it for ever.
    garbled: bool,
}

impl Inbox {
    #[inline]
    pub fn next(&self) -> u64 {
        self.next
    }

    #[inline]
    pub fn has_gaps(&self) -> bool {
        !self.early.is_empty()
    }

    /// Takes the bytes at `offset`, and hands on every packet that they complete.
    #[inline]
    pub fn take(
        &mut self,
        offset: u64,
        bytes: &[u8],
        deliver: &mut impl FnMut(&[u8]),
    ) -> Result<(), Garbled> {
        if offset > self.next {
            self.keep(offset, bytes);
            return Ok(());
        }
        self.advance(offset, bytes, deliver)?;
        while let Some((offset, bytes)) = self.early.pop_front_if(|early| early.0 <= self.next) {
            self.early_bytes -= bytes.len();
            self.advance(offset, &bytes, deliver)?;
        }
        Ok(())
    }

    /// What has come beyond the first gap, lowest first.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let mut pieces =
            self.early.iter().map(|(at, bytes)| *at..at + bytes.len() as u64).peekable();
        std::iter::from_fn(move || {
            let mut range = pieces.next()?;
            while let Some(piece) = pieces.next_if(|piece| piece.start <= range.end) {
                range.end = range.end.max(piece.end);
            }
            Some(range)
        })
    }

    pub fn trim(&mut self) {
        self.early.shrink_to_fit();
        if self.lacking == 0 {
            self.partial = Vec::new();
        }
    }

    #[cold]
    fn keep(&mut self, offset: u64, bytes: &[u8]) {
        let end = offset + bytes.len() as u64;
        let index = self.early.partition_point(|early| early.0 <= offset);
        let before = index.checked_sub(1).map(|index| &self.early[index]);
        let known = before.is_some_and(|(at, bytes)| at + bytes.len() as u64 >= end);
        let fits = end - self.next <= MAX_SPAN as u64
            && self.early_bytes + bytes.len() <= MAX_SPAN
            && self.early.len() < MAX_SEGMENTS;
        if fits && !known {
            self.early_bytes += bytes.len();
            self.early.insert(index, (offset, bytes.to_vec()));
        }
    }

    #[inline]
    fn advance(
        &mut self,
        offset: u64,
        bytes: &[u8],
        deliver: &mut impl FnMut(&[u8]),
    ) -> Result<(), Garbled> {
        let old = usize::try_from(self.next - offset).unwrap_or(usize::MAX);
        let Some(mut rest) = bytes.get(old..) else { return Ok(()) };
        self.next += rest.len() as u64;
        if self.garbled {
            return Ok(());
        }
        if self.lacking > 0 {
            let (head, tail) = rest.split_at(self.lacking.min(rest.len()));
            self.partial.extend_from_slice(head);
            (self.lacking, rest) = (self.lacking - head.len(), tail);
            if self.lacking == 0 {
                deliver(&self.partial);
                self.partial.clear();
            }
        }
        // Everything is a multiple of four bytes long, so no prefix is ever split.
        while let Some((&prefix, body)) = rest.split_first_chunk() {
            let Some(len) = record::packet_len(prefix) else {
                (self.garbled, self.early_bytes) = (true, 0);
                self.next = self.ranges().last().map_or(self.next, |last| last.end.max(self.next));
                self.early.clear();
                return Err(Garbled);
            };
            let Some((packet, tail)) = body.split_at_checked(len) else {
                self.partial.extend_from_slice(body);
                self.lacking = len - body.len();
                break;
            };
            deliver(packet);
            rest = tail;
        }
        Ok(())
    }
}
