//! What the program's threads have lately done, from which the background thread chooses its part.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use rfx_transport::Time;
use rfx_transport::progress::{self, Look};

use crate::sync::{AtomicU32, AtomicU64, AtomicUsize};

/// A program with an armed queue polls a few times before it sleeps. More than this is spinning.
const SPINNING_POLLS: u32 = 64;

/// What the program has been doing. These are hints, so a lost update does no harm.
#[derive(Debug, Default)]
pub(crate) struct Activity {
    polls: AtomicU32,
    busy_until: AtomicU64,
    armed_queues: AtomicUsize,
    /// How often it has armed one.
    arms: AtomicU32,
    wire_batches: AtomicU8,
}

impl Activity {
    #[inline]
    pub fn polled(&self) {
        // Written only until it saturates, so that threads which spin do not fight over the line.
        let polls = self.polls.load(Relaxed);
        if polls < SPINNING_POLLS {
            self.polls.store(polls + 1, Relaxed);
        }
    }

    /// Counts a poll that has taken frames from the wire, and returns true for every eighth.
    ///
    /// Were they counted by completion queue, queues that are polled in turn would all have their
    /// eighth in the same round.
    #[inline]
    pub fn count_wire_batch(&self) -> bool {
        let count = self.wire_batches.load(Relaxed);
        self.wire_batches.store(count.wrapping_add(1), Relaxed);
        count.is_multiple_of(8)
    }

    /// A call of the program's has taken in this many frames, or is about to send them.
    #[inline]
    pub fn moved(&self, now: Time, frames: usize) {
        if let Some(until) = progress::earn(Time(self.busy_until.load(Relaxed)), now, frames) {
            self.busy_until.store(until.0, Relaxed);
        }
    }

    #[inline]
    pub fn arms(&self) -> u32 {
        self.arms.load(Relaxed)
    }

    pub fn armed(&self) {
        self.arms.fetch_add(1, Relaxed);
        self.armed_queues.fetch_add(1, Relaxed);
        self.polls.store(1, Relaxed);
    }

    pub fn disarmed(&self) {
        self.armed_queues.fetch_sub(1, Relaxed);
    }

    pub fn look(&self) -> Look {
        let polls = self.polls.swap(0, Relaxed);
        let waits = polls < SPINNING_POLLS && self.armed_queues.load(Relaxed) > 0;
        Look { polled: polls > 0, waits, busy_until: Time(self.busy_until.load(Relaxed)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_polls_only_a_few_times_with_a_queue_armed_is_waiting() {
        let activity = Activity::default();
        activity.armed();
        activity.polled();
        assert!(activity.look().waits);
        (0..SPINNING_POLLS).for_each(|_| activity.polled());
        assert!(!activity.look().waits);
    }
}
