//! Which spent chunks go back to the kernel, and when.
//!
//! The fill ring is first in, first out, so a deep one takes each frame through memory that has
//! left the caches: on a veth pair that costs a tenth to a fifth of the rate. Depth is needed only
//! for a backlog, so a receiver that has long kept up is served from a few hundred chunks.

/// How many chunks circulate in a shallow ring: more than a stock requester's window, at two for each
/// frame.
const SHALLOW: usize = 336;
/// With this many waiting, the receiver is falling behind.
const BEHIND: usize = SHALLOW / 2;
/// For how many batches the ring then stays deep: usually, and if a shallow one could have overflowed.
const DEEP_BATCHES: u32 = 256;
const DEEP_BATCHES_AFTER_OVERFLOW: u32 = 1 << 22;
/// Chunks go back together, since the fill ring's lines are in another core's cache.
const RETURN_BATCH: usize = 32;

/// Chunks are known by their addresses.
#[derive(Debug)]
pub struct Refill {
    total: usize,
    /// Chunks that are about to go back.
    spent: Vec<u64>,
    /// Chunks that are out of circulation.
    parked: Vec<u64>,
    /// How many batches are left before chunks are parked. With `None`, none ever are.
    deep_batches: Option<u32>,
    /// The length of the batch that is being collected, and of the one before. The kernel lacked
    /// those chunks while they were being delivered.
    this_batch: usize,
    last_batch: usize,
}

impl Refill {
    /// The kernel starts with all `total` chunks.
    pub fn new(total: usize) -> Self {
        let (spent, parked) = (Vec::with_capacity(total), Vec::with_capacity(total));
        Self {
            total,
            spent,
            parked,
            deep_batches: Some(DEEP_BATCHES),
            this_batch: 0,
            last_batch: 0,
        }
    }

    /// The fewest chunks that the kernel has, or has filled, between batches.
    pub fn least(&self) -> usize {
        self.total.min(SHALLOW) - self.return_batch()
    }

    #[inline]
    fn return_batch(&self) -> usize {
        RETURN_BATCH.min(self.total / 8)
    }

    /// Takes the chunks of one batch of frames.
    #[inline]
    pub fn collect(&mut self, batch: impl ExactSizeIterator<Item = u64>) {
        self.this_batch = batch.len();
        batch.for_each(|chunk| self.spent.push(chunk));
    }

    /// Has `give` return chunks to the kernel, if any are due. `waiting` is how many had been filled,
    /// the batch's among them.
    #[inline]
    pub fn end_batch(&mut self, waiting: usize, give: impl FnMut(&[u64])) {
        let taken = waiting + std::mem::replace(&mut self.last_batch, self.this_batch);
        match &mut self.deep_batches {
            Some(0) if self.total - self.parked.len() > SHALLOW => self.park(),
            Some(left) => *left = left.saturating_sub(1),
            None => {}
        }
        if waiting >= BEHIND {
            let fits = taken < self.least();
            self.deepen_for(if fits { DEEP_BATCHES } else { DEEP_BATCHES_AFTER_OVERFLOW }, give);
        } else if self.spent.len() >= self.return_batch() {
            Self::give_back(&mut self.spent, give);
        }
    }

    /// Takes as much of this batch out of circulation as the shallow ring can spare.
    #[cold]
    fn park(&mut self) {
        let surplus = self.total - self.parked.len() - SHALLOW;
        let start = self.spent.len() - self.this_batch;
        self.parked.extend(self.spent.drain(start..start + surplus.min(self.this_batch)));
        if surplus <= self.this_batch {
            // A frame whose chunks are not neighbours has to be copied.
            self.parked.sort_unstable();
        }
    }

    /// Returns every chunk, as when nobody will be polling.
    pub fn deepen(&mut self, give: impl FnMut(&[u64])) {
        self.deepen_for(DEEP_BATCHES, give);
    }

    pub fn never_park(&mut self) {
        self.deep_batches = None;
    }

    #[cold]
    fn deepen_for(&mut self, batches: u32, mut give: impl FnMut(&[u64])) {
        self.deep_batches = self.deep_batches.map(|left| left.max(batches));
        Self::give_back(&mut self.spent, &mut give);
        Self::give_back(&mut self.parked, give);
    }

    fn give_back(chunks: &mut Vec<u64>, mut give: impl FnMut(&[u64])) {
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

    const TOTAL: usize = 2048;

    struct Queue {
        kernel: VecDeque<u64>,
        refill: Refill,
    }

    impl Queue {
        fn new() -> Self {
            Self { kernel: (0..TOTAL as u64).collect(), refill: Refill::new(TOTAL) }
        }

        /// Takes `count` of `waiting` chunks, and returns how many the kernel then has.
        fn receive(&mut self, count: usize, waiting: usize) -> usize {
            self.refill.collect(self.kernel.drain(..count));
            self.refill.end_batch(waiting, |chunks| self.kernel.extend(chunks));
            assert!(self.kernel.len() >= self.refill.least());
            self.kernel.len()
        }

        /// Returns whether that left the ring shallow.
        fn keep_up(&mut self) -> bool {
            let depths = Vec::from_iter((0..5000).map(|n| self.receive(1 + n % 64, 64)));
            depths[4999] <= SHALLOW
        }
    }

    #[test]
    fn a_receiver_that_falls_behind_gets_every_chunk_back() {
        let mut ring = Queue::new();
        for _ in 0..3 {
            assert!(ring.keep_up());
            ring.receive(64, BEHIND);
            let mut all = Vec::from(ring.kernel.clone());
            all.sort_unstable();
            assert_eq!(all, Vec::from_iter(0..TOTAL as u64));
        }
    }

    #[test]
    fn one_window_fits_and_more_keeps_the_ring_deep() {
        let mut ring = Queue::new();
        ring.receive(64, 2 * 128);
        assert!(ring.keep_up());
        ring.receive(64, ring.refill.least());
        assert!(!ring.keep_up());
    }

    #[test]
    fn an_overflow_in_the_middle_of_a_batch_keeps_it_deep_too() {
        let mut ring = Queue::new();
        assert!(ring.keep_up());
        ring.receive(64, 64);
        ring.receive(64, ring.refill.least() - 64);
        assert!(!ring.keep_up());
    }

    #[test]
    fn it_can_be_told_to_stay_deep() {
        let mut ring = Queue::new();
        assert!(ring.keep_up());
        ring.refill.never_park();
        ring.refill.deepen(|chunks| ring.kernel.extend(chunks));
        assert!(!ring.keep_up());
    }

    #[test]
    fn chunks_stay_neighbours_however_often_the_depth_changes() {
        let mut ring = Queue::new();
        for _ in 0..200 {
            ring.keep_up();
            ring.receive(7, BEHIND);
        }
        let chunks = Vec::from(ring.kernel);
        assert!(chunks.windows(2).filter(|pair| pair[0] + 1 != pair[1]).count() < TOTAL / 20);
    }
}
