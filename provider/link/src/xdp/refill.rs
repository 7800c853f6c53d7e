//! Which spent chunks go back to the kernel, and when.
//!
//! The fill ring is first in, first out, so a deep one takes each frame through memory that has
//! left the caches: on a veth pair that adds a tenth to the latency. A deep one is needed only for
//! bursts, so a long, unbroken trickle of frames is served from a few hundred chunks.

/// How many frames the kernel keeps room for during a trickle: more than a whole window.
const SHALLOW: usize = 160;
/// A batch this large ends the trickle.
const BURST: usize = 8;
/// This many small batches in a row make one.
const TRICKLE: u32 = 256;
/// Chunks go back together, since the fill ring's lines are in another core's cache.
const BATCH: usize = 32;

#[derive(Debug)]
pub struct Refill<T> {
    total: usize,
    /// How many chunks circulate during a trickle.
    shallow: usize,
    spent: Vec<T>,
    /// Chunks that are out of circulation.
    parked: Vec<T>,
    small_batches: u32,
}

impl<T: Copy> Refill<T> {
    /// The kernel starts with all `total` chunks. A frame takes up to `frame_chunks`.
    pub fn new(total: usize, frame_chunks: usize) -> Self {
        let (spent, parked) = (Vec::with_capacity(total), Vec::with_capacity(total));
        Self { total, shallow: SHALLOW * frame_chunks, spent, parked, small_batches: 0 }
    }

    /// The fewest chunks that the kernel has, or has filled, between batches.
    pub fn least(&self) -> usize {
        self.total.min(self.shallow - BURST) - self.batch()
    }

    #[inline]
    fn batch(&self) -> usize {
        BATCH.min(self.total / 8)
    }

    /// Takes the chunks of one batch of frames, and has `give` return any to the kernel.
    #[inline]
    pub fn recycle(&mut self, batch: &[T], give: impl FnMut(&[T])) {
        let park = self.small_batches >= TRICKLE && self.total - self.parked.len() > self.shallow;
        if park { &mut self.parked } else { &mut self.spent }.extend_from_slice(batch);
        self.small_batches = self.small_batches.saturating_add(1);
        if batch.len() >= BURST {
            self.deepen(give);
        } else if self.spent.len() >= self.batch() {
            Self::give_back(&mut self.spent, give);
        }
    }

    /// Returns every chunk, as when nobody will be polling.
    pub fn deepen(&mut self, mut give: impl FnMut(&[T])) {
        self.small_batches = 0;
        Self::give_back(&mut self.spent, &mut give);
        Self::give_back(&mut self.parked, give);
    }

    fn give_back(chunks: &mut Vec<T>, mut give: impl FnMut(&[T])) {
        if !chunks.is_empty() {
            give(chunks);
            chunks.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_trickle_keeps_a_window_and_a_burst_gets_every_chunk_back() {
        let (mut kernel, mut refill) = (VecDeque::from_iter(0..2048), Refill::new(2048, 2));
        let least = refill.least();
        let mut receive = |count| {
            let batch: Vec<u32> = kernel.drain(..count).collect();
            refill.recycle(&batch, |chunks| kernel.extend(chunks));
            kernel.clone()
        };
        let depths: Vec<_> = (0..5000).map(|_| receive(2).len()).collect();
        assert!(depths.iter().all(|&depth| depth >= least.max(256)) && depths[4999] <= 320);
        let mut all = Vec::from(receive(BURST));
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..2048));
    }
}
