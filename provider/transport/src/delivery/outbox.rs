//! The bytes of the outgoing stream, kept until the peer has them.

use std::ops::Range;

use rfx_wire::Mtu;
use rfx_wire::delivery::{MAX_SPAN, record};

/// A ring that grows as it needs to, with room past its end to write any record in one piece.
#[derive(Debug)]
pub(super) struct Outbox {
    bytes: Vec<u8>,
    /// The ring's size: a power of two, or 0 while it has no memory.
    size: usize,
    max_record: usize,
    /// The stream offsets that it holds, and the one that index 0 stands for.
    held: Range<u64>,
    origin: u64,
    /// Its memory is to go as soon as it is empty, and the size to come back with.
    borrowed: bool,
    usual_size: usize,
}

impl Outbox {
    pub fn new(mtu: Mtu) -> Self {
        let max_record = record::PREFIX_LEN + record::MAX_HEADERS + mtu.bytes() as usize;
        Self {
            bytes: Vec::new(),
            size: 0,
            max_record,
            held: 0..0,
            origin: 0,
            borrowed: false,
            usual_size: 0,
        }
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.held.end
    }

    #[inline]
    fn len(&self) -> usize {
        (self.held.end - self.held.start) as usize
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.len() + self.max_record <= MAX_SPAN
    }

    /// Adds the packet that `write` makes, if it makes one.
    #[inline]
    pub fn push(&mut self, write: impl FnOnce(&mut [u8]) -> Option<usize>) -> bool {
        if self.len() + self.max_record > self.size {
            self.grow();
        }
        let at = self.index(self.held.end);
        let (prefix, packet) = self.bytes[at..][..self.max_record].split_at_mut(record::PREFIX_LEN);
        let Some(len) = write(packet) else { return false };
        prefix.copy_from_slice(&record::prefix(len));
        let len = record::PREFIX_LEN + len;
        if at + len > self.size {
            self.bytes.copy_within(self.size..at + len, 0);
        }
        self.held.end += len as u64;
        true
    }

    /// Fills `into` with the bytes from `offset` on.
    #[inline]
    pub fn read(&self, offset: u64, into: &mut [u8]) {
        let at = self.index(offset);
        let (front, back) = into.split_at_mut(into.len().min(self.size - at));
        front.copy_from_slice(&self.bytes[at..][..front.len()]);
        if !back.is_empty() {
            back.copy_from_slice(&self.bytes[..back.len()]);
        }
    }

    /// Forgets all before `offset`.
    #[inline]
    pub fn release(&mut self, offset: u64) {
        self.held.start = offset;
        if self.held.is_empty() {
            // Starting over keeps a trickle of packets in the same few cache lines.
            self.origin = offset;
            if std::mem::take(&mut self.borrowed) && self.size > 0 {
                self.usual_size = std::mem::take(&mut self.size);
                self.bytes = Vec::new();
            }
        }
    }

    /// Others are waiting to send. Memory that they take turns with stays in the caches.
    pub fn share(&mut self) {
        self.borrowed = true;
    }

    pub fn trim(&mut self) {
        if self.held.is_empty() {
            (self.bytes, self.size, self.usual_size) = (Vec::new(), 0, 0);
        }
    }

    #[inline]
    fn index(&self, offset: u64) -> usize {
        (offset - self.origin) as usize & (self.size - 1)
    }

    #[cold]
    fn grow(&mut self) {
        let size = (self.len() + self.max_record).next_power_of_two().max(self.usual_size);
        let mut bytes = vec![0; size + self.max_record];
        if !self.held.is_empty() {
            self.read(self.held.start, &mut bytes[..self.len()]);
        }
        (self.bytes, self.size, self.origin) = (bytes, size, self.held.start);
    }
}
