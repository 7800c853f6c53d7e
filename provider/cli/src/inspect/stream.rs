//! Rebuilds the byte stream of a connection, and finds the packets in it.
//!
//! A capture can start in the middle or miss frames that the peer got, so unlike a device this
//! skips what will never come, and looks for the next record.

use std::collections::BTreeMap;

use rfx_wire::delivery::{MAX_SPAN, record};

#[derive(Debug)]
pub struct Stream {
    pub tag: u32,
    /// The offset of the first byte that is missing, and the end of the furthest frame.
    next: u64,
    furthest: u64,
    /// Bytes in order, of which the first `read` have been handed out.
    bytes: Vec<u8>,
    read: usize,
    ahead: BTreeMap<u64, Vec<u8>>,
    ahead_weight: usize,
    /// What is missing before this offset will never come.
    skip_to: Option<u64>,
    /// How many frames of its path the capture was last known to have missed.
    misses: u32,
}

impl Stream {
    /// One whose first byte of interest is at `start`.
    pub fn new(tag: u32, start: u32) -> Self {
        let (next, (bytes, ahead, skip_to)) = (start.into(), Default::default());
        Self {
            tag,
            next,
            furthest: next,
            bytes,
            read: 0,
            ahead,
            ahead_weight: 0,
            skip_to,
            misses: 0,
        }
    }

    pub fn weight(&self) -> usize {
        self.bytes.capacity() + self.ahead_weight
    }

    fn widen(&self, offset: u32) -> Option<u64> {
        self.next.checked_add_signed(offset.wrapping_sub(self.next as u32).cast_signed().into())
    }

    /// Returns whether the frame was sent before, or overtaken.
    pub fn take(&mut self, offset: u32, body: &[u8]) -> bool {
        let Some(start) = self.widen(offset) else { return true };
        let repeated = start < self.furthest;
        self.furthest = self.furthest.max(start + body.len() as u64);
        let kept = self.ahead.entry(start).or_insert_with(|| {
            self.ahead_weight += ENTRY;
            Vec::new()
        });
        if kept.len() < body.len() {
            self.ahead_weight += body.len() - kept.len();
            *kept = body.into();
        }
        // The sender runs no further ahead than this.
        self.give_up_before(self.furthest.saturating_sub(MAX_SPAN as u64));
        repeated
    }

    /// The peer has all before `offset`, so none of that will be sent again.
    pub fn acknowledge(&mut self, offset: u32) {
        self.give_up_before(self.widen(offset).unwrap_or(0).min(self.furthest));
    }

    /// The capture has missed so many frames of its path. If that is news, any gap may be for good.
    pub fn note_misses(&mut self, misses: u32) {
        if std::mem::replace(&mut self.misses, misses) != misses {
            self.close();
        }
    }

    /// The capture has ended.
    pub fn close(&mut self) {
        self.give_up_before(self.furthest);
    }

    fn give_up_before(&mut self, offset: u64) {
        self.skip_to = self.skip_to.max(Some(offset));
    }

    pub fn next_packet(&mut self) -> Option<&[u8]> {
        loop {
            while let Some(&prefix) = self.bytes[self.read..].first_chunk() {
                let start = self.read + record::PREFIX_LEN;
                match record::packet_len(prefix) {
                    None => self.read = start,
                    Some(len) if start + len > self.bytes.len() => break,
                    Some(len) => {
                        self.read = start + len;
                        return Some(&self.bytes[start..self.read]);
                    }
                }
            }
            self.bytes.drain(..std::mem::take(&mut self.read));
            let first = self.ahead.first_entry()?;
            let start = *first.key();
            if start > self.next {
                if self.skip_to < Some(start) {
                    return None;
                }
                self.bytes.clear();
                self.next = start;
            }
            let body = first.remove();
            self.ahead_weight -= body.len() + ENTRY;
            let new = body.get((self.next - start) as usize..).unwrap_or_default();
            self.bytes.extend(new);
            self.next += new.len() as u64;
        }
    }
}

/// About what a waiting frame takes beside its bytes.
const ENTRY: usize = 96;

#[cfg(test)]
mod tests {
    use super::*;

    /// Five records of 16 bytes, each filled with its number, in frames of 12 bytes.
    fn read(frames: &[usize], acknowledged: u32) -> Vec<u8> {
        let records = (0..5).flat_map(|number| record::prefix(12).into_iter().chain([number; 12]));
        let (bytes, mut stream): (Vec<_>, _) = (records.collect(), Stream::new(0, 0));
        for &frame in frames {
            stream.take(12 * frame as u32, bytes.chunks(12).nth(frame).unwrap());
        }
        stream.acknowledge(acknowledged);
        std::iter::from_fn(|| Some(stream.next_packet()?[11])).collect()
    }

    #[test]
    fn frames_may_be_late_repeated_or_missed() {
        assert_eq!(read(&[1, 0, 0, 3, 4, 2, 6, 5, 3], 0), [0, 1, 2, 3, 4]);
        assert_eq!(read(&[0, 1, 3, 4, 5, 6], 24), [0]);
        assert_eq!(read(&[0, 1, 3, 4, 5, 6], 80), [0, 3, 4]);
    }
}
