//! A pool of shadow buffers.

use std::collections::VecDeque;

use crate::sync::Mutex;

/// Shadow buffers between uses, for all of a device's queue pairs. The allocator would hand
/// large ones back to the kernel, and each WRITE would fault its pages in again.
#[derive(Debug, Default)]
pub(crate) struct Spares(Mutex<Pile>);

#[derive(Debug, Default)]
struct Pile {
    /// The newest is last, and likeliest to be in a cache.
    buffers: VecDeque<Vec<u8>>,
    bytes: usize,
}

impl Spares {
    /// The allocator reuses smaller buffers well enough.
    const SMALLEST: usize = 4 << 10;
    const MAX_BYTES: usize = 32 << 20;
    /// How many are looked at for one that fits.
    const SEARCH: usize = 8;

    /// An empty buffer, with room for about `len` bytes or for none.
    pub fn take(&self, len: usize) -> Vec<u8> {
        if len < Self::SMALLEST {
            return Vec::new();
        }
        let Pile { buffers, bytes } = &mut *self.0.lock();
        let fits = |&index: &usize| (len..=len + len / 8).contains(&buffers[index].capacity());
        let index = (0..buffers.len()).rev().take(Self::SEARCH).find(fits);
        let buffer = index.and_then(|index| buffers.remove(index)).unwrap_or_default();
        *bytes -= buffer.capacity();
        buffer
    }

    pub fn put(&self, mut buffer: Vec<u8>) {
        if !(Self::SMALLEST..=Self::MAX_BYTES).contains(&buffer.capacity()) {
            return;
        }
        buffer.clear();
        let Pile { buffers, bytes } = &mut *self.0.lock();
        *bytes += buffer.capacity();
        buffers.push_back(buffer);
        while let Some(oldest) = buffers.pop_front_if(|_| *bytes > Self::MAX_BYTES) {
            *bytes -= oldest.capacity();
        }
    }
}
