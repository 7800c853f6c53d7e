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
const DEEP_BATCHES: u64 = 256;
const DEEP_BATCHES_AFTER_OVERFLOW: u64 = 1 << 22;
/// Chunks go back together, since the fill ring's lines are in another core's cache.
const RETURN_BATCH: usize = 32;

/// Chunks are known by their addresses.
#[derive(Debug)]
pub struct Refill {
    total: usize,
    /// How many spent chunks go back together.
    return_batch: usize,
    /// How many batches of frames there have been, and from which on chunks are parked.
    batches: u64,
    deep_until: u64,
    /// Chunks that are out of circulation.
    parked: Vec<u64>,
    /// The result of the last `recycle`.
    returned: Vec<u64>,
    /// How many chunks that call was given. The kernel lacked them while their frames were delivered.
    last_spent: usize,
}

impl Refill {
    /// The kernel starts with all `total` chunks.
    pub fn new(total: usize) -> Self {
        Self {
            total,
            return_batch: RETURN_BATCH.min(total / 8),
            batches: 0,
            deep_until: DEEP_BATCHES,
            parked: Vec::with_capacity(total),
            returned: Vec::with_capacity(total),
            last_spent: 0,
        }
    }

    /// For a ring that has no entry for some chunks, and so cannot remember spent ones. Each goes back with
    /// its batch, and none is parked.
    pub fn eager(entries: usize) -> Self {
        Self { return_batch: 1, deep_until: u64::MAX, ..Self::new(entries) }
    }

    /// The fewest chunks that the kernel has, or has filled, between batches.
    pub fn least(&self) -> usize {
        self.total.min(SHALLOW) - self.return_batch
    }

    /// Counts a batch of frames, and tells whether `spent` chunks are enough to [`recycle`](Self::recycle).
    #[inline]
    pub fn end_batch(&mut self, spent: usize) -> bool {
        self.batches += 1;
        spent >= self.return_batch
    }

    /// Takes spent chunks, and returns those that the kernel is to get. `waiting` is how many had been
    /// filled when the last batch began.
    pub fn recycle(
        &mut self,
        mut spent: impl ExactSizeIterator<Item = u64>,
        waiting: usize,
    ) -> &[u64] {
        let lacked = waiting + std::mem::replace(&mut self.last_spent, spent.len());
        if waiting >= BEHIND {
            let fits = lacked < self.least();
            self.deepen_for(if fits { DEEP_BATCHES } else { DEEP_BATCHES_AFTER_OVERFLOW });
        }
        let is_deep = self.batches < self.deep_until;
        let surplus = (self.total - self.parked.len()).saturating_sub(SHALLOW);
        if !is_deep && surplus > 0 {
            let is_last = surplus <= spent.len();
            self.parked.extend(spent.by_ref().take(surplus));
            if is_last {
                // A frame whose chunks are not neighbours has to be copied.
                self.parked.sort_unstable();
            }
        }
        self.returned.clear();
        self.returned.extend(spent);
        if is_deep {
            self.returned.append(&mut self.parked);
        }
        &self.returned
    }

    /// Has the next `recycle` return every chunk, as when nobody will be polling.
    pub fn deepen(&mut self) {
        self.deepen_for(DEEP_BATCHES);
    }

    /// As [`deepen`](Self::deepen), and no chunk is ever parked again.
    pub fn stay_deep(&mut self) {
        self.deep_until = u64::MAX;
    }

    fn deepen_for(&mut self, batches: u64) {
        self.deep_until = self.deep_until.max(self.batches + batches);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const TOTAL: usize = 2048;

    struct Queue {
        kernel: VecDeque<u64>,
        spent: Vec<u64>,
        refill: Refill,
    }

    impl Queue {
        fn new() -> Self {
            Self {
                kernel: (0..TOTAL as u64).collect(),
                spent: Vec::new(),
                refill: Refill::new(TOTAL),
            }
        }

        /// Takes `count` of `waiting` chunks, and returns how many the kernel then has.
        fn receive(&mut self, count: usize, waiting: usize) -> usize {
            self.spent.extend(self.kernel.drain(..count));
            if self.refill.end_batch(self.spent.len()) {
                self.kernel.extend(self.refill.recycle(self.spent.drain(..), waiting));
            }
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
        ring.refill.stay_deep();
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
