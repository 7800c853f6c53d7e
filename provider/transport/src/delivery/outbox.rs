//! The bytes of the outgoing stream, kept until the peer has them.

use std::collections::VecDeque;

use rfx_wire::Mtu;
use rfx_wire::delivery::{MAX_SPAN, record};

/// The most records of full length that a block holds.
const BLOCK_RECORDS: usize = 8;

/// Whole records.
#[derive(Debug)]
struct Block {
    bytes: Box<[u8]>,
    /// The stream offset of its first byte, and how many it holds.
    start: u64,
    len: usize,
}

impl Block {
    #[inline]
    fn end(&self) -> u64 {
        self.start + self.len as u64
    }
}

/// A run of blocks. The one that was freed last is filled next, so a stream goes through only as
/// much memory as it has in flight, where a ring would go through as much as it ever had.
#[derive(Debug)]
pub(super) struct Outbox {
    blocks: VecDeque<Block>,
    spares: Vec<Box<[u8]>>,
    max_record: usize,
    /// The stream offsets that it holds.
    start: u64,
    end: u64,
    /// Its memory is to go as soon as it is empty.
    borrowed: bool,
}

impl Outbox {
    pub fn new(mtu: Mtu) -> Self {
        let max_record = record::PREFIX_LEN + record::MAX_HEADERS + mtu.bytes() as usize;
        let (blocks, spares) = Default::default();
        Self { blocks, spares, max_record, start: 0, end: 0, borrowed: false }
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        (self.end - self.start) as usize + self.max_record <= MAX_SPAN
    }

    /// Adds the packet that `write` makes, if it makes one.
    #[inline]
    pub fn push(&mut self, write: impl FnOnce(&mut [u8]) -> Option<usize>) -> bool {
        let block = match self.blocks.back_mut() {
            Some(last) if last.len + self.max_record <= last.bytes.len() => last,
            _ => self.add_block(),
        };
        let (prefix, packet) = block.bytes[block.len..].split_at_mut(record::PREFIX_LEN);
        let Some(len) = write(packet) else { return false };
        prefix.copy_from_slice(&record::prefix(len));
        block.len += record::PREFIX_LEN + len;
        self.end = block.end();
        true
    }

    /// Fills `into` with the bytes from `offset` on.
    #[inline]
    pub fn read(&self, mut offset: u64, mut into: &mut [u8]) {
        // All but repeats lie in the last few.
        let mut index = self.blocks.len() - 1;
        while self.blocks[index].start > offset {
            index -= 1;
        }
        while !into.is_empty() {
            let block = &self.blocks[index];
            let held = &block.bytes[(offset - block.start) as usize..block.len];
            let (part, rest) = into.split_at_mut(held.len().min(into.len()));
            part.copy_from_slice(&held[..part.len()]);
            (into, offset, index) = (rest, block.end(), index + 1);
        }
    }

    /// Forgets all before `offset`.
    #[inline]
    pub fn release(&mut self, offset: u64) {
        self.start = offset;
        while self.blocks.len() > 1
            && let Some(block) = self.blocks.pop_front_if(|block| block.end() <= offset)
        {
            self.spares.push(block.bytes);
        }
        if offset == self.end {
            if std::mem::take(&mut self.borrowed) {
                self.trim();
            } else if let Some(only) = self.blocks.front_mut() {
                // Starting over keeps a trickle of packets in the same few cache lines.
                (only.start, only.len) = (offset, 0);
            }
        }
    }

    /// Others are waiting to send. Memory that they take turns with stays in the caches.
    pub fn share(&mut self) {
        self.borrowed = true;
    }

    pub fn trim(&mut self) {
        if self.start == self.end {
            (self.blocks, self.spares) = Default::default();
        }
    }

    /// The first is small: many queue pairs never need a second.
    fn add_block(&mut self) -> &mut Block {
        let records = if self.blocks.is_empty() { 2 } else { BLOCK_RECORDS };
        let bytes = self.spares.pop().unwrap_or_else(|| vec![0; records * self.max_record].into());
        self.blocks.push_back_mut(Block { bytes, start: self.end, len: 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_stretch_that_is_held_reads_back_exactly() {
        let (mut random, mut stream) = (fastrand::Rng::with_seed(1), Vec::new());
        let (mut outbox, mut released) = (Outbox::new(Mtu::B256), 0);
        for _ in 0..5000 {
            for _ in 0..random.usize(..12) {
                let len = 4 * random.usize(3..outbox.max_record / 4);
                let packet = Vec::from_iter((0..len).map(|_| random.u8(..)));
                let write = |buffer: &mut [u8]| {
                    buffer[..len].copy_from_slice(&packet);
                    random.bool().then_some(len)
                };
                if outbox.push(write) {
                    stream.extend(record::prefix(len).iter().chain(&packet));
                }
            }
            assert_eq!(outbox.end(), stream.len() as u64);
            if released < stream.len() {
                let from = random.usize(released..stream.len());
                let mut read = vec![0; random.usize(1..=stream.len() - from)];
                outbox.read(from as u64, &mut read);
                assert_eq!(read, stream[from..][..read.len()]);
            }
            released = stream.len().min(released + random.usize(..5000));
            if random.u8(..) < 16 {
                outbox.share();
            }
            outbox.release(released as u64);
        }
    }

    #[test]
    fn a_stream_that_has_shrunk_stays_in_a_few_blocks() {
        let mut outbox = Outbox::new(Mtu::B256);
        let push = |outbox: &mut Outbox| {
            let len = outbox.max_record - record::PREFIX_LEN;
            assert!(outbox.push(|_| Some(len)));
            outbox.blocks.back().map(|block| block.bytes.as_ptr())
        };
        (0..500).for_each(|_| _ = push(&mut outbox));
        let used = std::collections::BTreeSet::from_iter((0..500).map(|_| {
            outbox.release(outbox.end() - 4);
            push(&mut outbox)
        }));
        assert_eq!(used.len(), 2);
    }
}
