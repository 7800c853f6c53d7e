//! Which RX queues a peek looks at, so that its cost does not grow with their number.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const RECENT: usize = 4;

/// Picks the few queues that lately had frames, and one more in turn.
///
/// Threads share it without a lock. An update that is lost only has a queue looked at twice.
pub struct Sampler {
    queues: usize,
    /// A queue's place here is its index modulo `RECENT`.
    recent: [AtomicUsize; RECENT],
    turn: AtomicUsize,
}

impl Sampler {
    pub fn new(queues: usize) -> Self {
        Self { queues, recent: std::array::from_fn(AtomicUsize::new), turn: 0.into() }
    }

    /// Whether any queue of this call's sample has frames.
    #[inline]
    pub fn any(&self, has_frames: impl Fn(usize) -> bool) -> bool {
        if self.queues <= RECENT {
            return (0..self.queues).any(has_frames);
        }
        if self.recent.iter().any(|queue| has_frames(queue.load(Relaxed))) {
            return true;
        }
        let queue = self.turn.load(Relaxed);
        self.turn.store((queue + 1) % self.queues, Relaxed);
        let found = has_frames(queue);
        if found {
            self.note_frames(queue);
        }
        found
    }

    #[inline]
    pub fn note_frames(&self, queue: usize) {
        let place = &self.recent[queue % RECENT];
        // A needless store would take the cache line from every other thread that polls.
        if place.load(Relaxed) != queue {
            place.store(queue, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_peek_looks_at_five_queues_at_most_and_soon_finds_any() {
        for queues in [1, 4, 5, 64, 257] {
            let sampler = Sampler::new(queues);
            for busy in (0..queues).rev() {
                let peek = || {
                    let looks = Cell::new(0);
                    sampler.any(|queue| {
                        looks.set(looks.get() + 1);
                        assert!(queue < queues && looks.get() <= 5);
                        queue == busy
                    })
                };
                assert!((0..queues).any(|_| peek()), "queue {busy} of {queues}");
                assert!(peek() && peek(), "a queue that was found stays in the sample");
            }
        }
    }
}
