//! Which spent chunks go back to the kernel, and when.
//!
//! The fill ring is first in, first out, so a deep one takes each frame through memory that has
//! left the caches: on a veth pair that costs a tenth to a fifth of the rate. Depth is needed only
//! for a backlog, so a receiver that has long kept up is served from a few hundred chunks.

/// How many chunks circulate then: more than a stock requester's window, at two for each frame.
const SHALLOW: usize = 336;
/// With this many waiting, the receiver is falling behind.
const BEHIND: usize = SHALLOW / 2;
/// How many batches it must then keep up for: usually, and if the shallow ring could have overflowed.
const PROBATION: u32 = 256;
const LONG_PROBATION: u32 = 1 << 22;
/// Chunks go back together, since the fill ring's lines are in another core's cache.
const BATCH: usize = 32;

#[derive(Debug)]
pub struct Refill<T> {
    total: usize,
    spent: Vec<T>,
    /// Chunks that are out of circulation.
    parked: Vec<T>,
    address: fn(&T) -> usize,
    /// How many batches are left before chunks are parked. With `None`, none ever are.
    probation: Option<u32>,
    /// The length of the last batch, whose chunks the kernel lacked while it was being delivered.
    last: usize,
}

impl<T: Copy> Refill<T> {
    /// The kernel starts with all `total` chunks.
    pub fn new(total: usize, address: fn(&T) -> usize) -> Self {
        let (spent, parked) = (Vec::with_capacity(total), Vec::with_capacity(total));
        Self { total, spent, parked, address, probation: Some(PROBATION), last: 0 }
    }

    /// The fewest chunks that the kernel has, or has filled, between batches.
    pub fn least(&self) -> usize {
        self.total.min(SHALLOW) - self.batch()
    }

    #[inline]
    fn batch(&self) -> usize {
        BATCH.min(self.total / 8)
    }

    /// Takes the chunks of one batch of frames, and has `give` return any to the kernel. `waiting`
    /// is how many had been filled, these among them.
    #[inline]
    pub fn recycle(&mut self, mut batch: &[T], waiting: usize, give: impl FnMut(&[T])) {
        let surplus = (self.total - self.parked.len()).saturating_sub(SHALLOW);
        let taken = waiting + std::mem::replace(&mut self.last, batch.len());
        match &mut self.probation {
            Some(0) if surplus > 0 => batch = self.park(batch, surplus),
            Some(left) => *left = left.saturating_sub(1),
            None => {}
        }
        self.spent.extend_from_slice(batch);
        if waiting >= BEHIND {
            self.deepen_for(if taken < self.least() { PROBATION } else { LONG_PROBATION }, give);
        } else if self.spent.len() >= self.batch() {
            Self::give_back(&mut self.spent, give);
        }
    }

    /// Returns what is left of `batch`.
    fn park<'a>(&mut self, batch: &'a [T], surplus: usize) -> &'a [T] {
        let (parked, rest) = batch.split_at(surplus.min(batch.len()));
        self.parked.extend_from_slice(parked);
        if parked.len() == surplus {
            // A frame whose chunks are not neighbours has to be copied.
            self.parked.sort_unstable_by_key(self.address);
        }
        rest
    }

    /// Returns every chunk, as when nobody will be polling.
    pub fn deepen(&mut self, give: impl FnMut(&[T])) {
        self.deepen_for(PROBATION, give);
    }

    /// Returns every chunk, and never parks one again.
    pub fn stay_deep(&mut self, give: impl FnMut(&[T])) {
        self.probation = None;
        self.deepen(give);
    }

    fn deepen_for(&mut self, batches: u32, mut give: impl FnMut(&[T])) {
        self.probation = self.probation.map(|left| left.max(batches));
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

    const TOTAL: usize = 2048;

    struct Ring {
        kernel: VecDeque<usize>,
        refill: Refill<usize>,
    }

    impl Ring {
        fn new() -> Self {
            Self { kernel: (0..TOTAL).collect(), refill: Refill::new(TOTAL, |&chunk| chunk) }
        }

        /// Takes `count` of `waiting` chunks, and returns how many the kernel then has.
        fn receive(&mut self, count: usize, waiting: usize) -> usize {
            let batch = Vec::from_iter(self.kernel.drain(..count));
            self.refill.recycle(&batch, waiting, |chunks| self.kernel.extend(chunks));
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
        let mut ring = Ring::new();
        for _ in 0..3 {
            assert!(ring.keep_up());
            ring.receive(64, BEHIND);
            let mut all = Vec::from(ring.kernel.clone());
            all.sort_unstable();
            assert_eq!(all, Vec::from_iter(0..TOTAL));
        }
    }

    #[test]
    fn one_window_fits_and_more_keeps_the_ring_deep() {
        let mut ring = Ring::new();
        ring.receive(64, 2 * 128);
        assert!(ring.keep_up());
        ring.receive(64, ring.refill.least());
        assert!(!ring.keep_up());
    }

    #[test]
    fn an_overflow_in_the_middle_of_a_batch_keeps_it_deep_too() {
        let mut ring = Ring::new();
        assert!(ring.keep_up());
        ring.receive(64, 64);
        ring.receive(64, ring.refill.least() - 64);
        assert!(!ring.keep_up());
    }

    #[test]
    fn it_can_be_told_to_stay_deep() {
        let mut ring = Ring::new();
        assert!(ring.keep_up());
        ring.refill.stay_deep(|chunks| ring.kernel.extend(chunks));
        assert!(!ring.keep_up());
    }

    #[test]
    fn chunks_stay_neighbours_however_often_the_depth_changes() {
        let mut ring = Ring::new();
        for _ in 0..200 {
            ring.keep_up();
            ring.receive(7, BEHIND);
        }
        let chunks = Vec::from(ring.kernel);
        assert!(chunks.windows(2).filter(|pair| pair[0] + 1 != pair[1]).count() < TOTAL / 20);
    }
}
