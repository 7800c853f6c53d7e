//! Makes one RX queue of a NIC's many, at a cost for each poll that does not grow with their number.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::{Busy, Deliver, RxQueue};

const RECENT: usize = 4;
/// A batch of this many frames pays for a look at every queue, of which more may be falling behind.
const LARGE_BATCH: usize = 8;

/// A poll samples the few queues that lately had frames, and one more in turn.
///
/// Threads share the sample without a lock. An update that is lost only has a queue looked at twice.
pub struct MultiQueue<Q> {
    queues: Vec<Arc<Q>>,
    /// Indices of `queues`. Each has its place here by its value modulo `RECENT`.
    recent: [AtomicUsize; RECENT],
    turn: AtomicUsize,
}

impl<Q: RxQueue> MultiQueue<Q> {
    pub fn new(queues: Vec<Arc<Q>>) -> Self {
        Self { queues, recent: std::array::from_fn(AtomicUsize::new), turn: 0.into() }
    }

    #[inline]
    fn recent(&self) -> impl Iterator<Item = &Q> {
        self.recent.iter().filter_map(|index| self.queues.get(index.load(Relaxed))).map(|it| &**it)
    }

    /// Looks at the queue whose turn it is, and makes it recent if it has frames.
    #[inline]
    fn take_turn(&self) -> bool {
        if self.queues.len() <= RECENT {
            return false;
        }
        let index = self.turn.load(Relaxed);
        self.turn.store((index + 1) % self.queues.len(), Relaxed);
        self.look_at(index)
    }

    #[inline]
    fn look_at(&self, index: usize) -> bool {
        let has_frames = self.queues[index].has_frames();
        if has_frames {
            self.recent[index % RECENT].store(index, Relaxed);
        }
        has_frames
    }
}

impl<Q: RxQueue> RxQueue for MultiQueue<Q> {
    fn has_frames(&self) -> bool {
        self.recent().any(Q::has_frames) || self.take_turn()
    }

    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        let mut busy = false;
        let mut drain =
            |queue: &Q| queue.receive(deliver).inspect_err(|_| busy = true).unwrap_or(0);
        let mut frames = self.recent().filter(|queue| queue.has_frames()).map(&mut drain).sum();
        if (1..LARGE_BATCH).contains(&frames) {
            // Frames on a few queues must not hide those on the others.
            self.take_turn();
        } else if self.queues.len() > RECENT {
            for (index, queue) in self.queues.iter().enumerate() {
                if self.look_at(index) {
                    frames += drain(queue);
                }
            }
        }
        if busy && frames == 0 { Err(Busy) } else { Ok(frames) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives one frame at a time, which holds its index.
    #[derive(Default)]
    struct Counted {
        index: usize,
        waiting: AtomicUsize,
        peeks: AtomicUsize,
    }

    impl RxQueue for Counted {
        fn has_frames(&self) -> bool {
            self.peeks.fetch_add(1, Relaxed);
            self.waiting.load(Relaxed) > 0
        }

        fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
            self.waiting.fetch_sub(1, Relaxed);
            deliver(&[self.index as u8]);
            Ok(1)
        }
    }

    fn for_each_size(test: impl Fn(&MultiQueue<Counted>, &Counted)) {
        for count in [2, 4, 5, 64, 255] {
            let queues = (0..count).map(|index| Arc::new(Counted { index, ..Counted::default() }));
            let nic = MultiQueue::new(queues.collect());
            nic.queues.iter().rev().for_each(|queue| test(&nic, queue));
        }
    }

    fn peeks(nic: &MultiQueue<Counted>) -> usize {
        nic.queues.iter().map(|queue| queue.peeks.swap(0, Relaxed)).sum()
    }

    #[test]
    fn a_poll_looks_at_five_queues_at_most_and_soon_finds_any() {
        for_each_size(|nic, queue| {
            queue.waiting.store(1, Relaxed);
            let mut polls = (0..nic.queues.len()).map(|_| (nic.has_frames(), peeks(nic)));
            assert!(polls.any(|(found, peeks)| {
                assert!(peeks <= 5);
                found
            }));
            assert_eq!(nic.receive(&mut |_| {}), Ok(1));
            assert!(peeks(nic) <= 5);
        });
    }

    #[test]
    fn receive_finds_any_at_once() {
        for_each_size(|nic, queue| {
            queue.waiting.store(1, Relaxed);
            assert_eq!([(); 2].map(|()| nic.receive(&mut |_| {})), [Ok(1), Ok(0)]);
        });
    }

    #[test]
    fn a_queue_that_never_empties_starves_no_other() {
        for_each_size(|nic, queue| {
            nic.queues[0].waiting.store(usize::MAX / 2, Relaxed);
            queue.waiting.fetch_add(1, Relaxed);
            let mut served = false;
            for _ in 0..=nic.queues.len() {
                nic.receive(&mut |frame| served |= frame == [queue.index as u8]).unwrap();
            }
            assert!(served, "queue {} of {}", queue.index, nic.queues.len());
        });
    }
}
