//! What the program's threads have lately done, from which the background thread chooses its part.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rfx_transport::Time;

use crate::sync::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

/// The time of the last receive is stored only this often, to keep its cache line shared.
const RESOLUTION: Duration = Duration::from_micros(50);
/// A program with an armed queue polls a few times before it sleeps. More than this is spinning.
const SPINNING_POLLS: u32 = 64;
/// A program that moved this many frames in a tick is keeping up by itself.
pub(crate) const BUSY_FRAMES: u32 = 8;

/// What the program has been doing. These are hints, so a lost update does no harm.
#[derive(Debug, Default)]
pub(crate) struct Activity {
    polls: AtomicU32,
    frames: AtomicU32,
    burst: AtomicBool,
    /// About when it last took frames in.
    received: AtomicU64,
    armed_queues: AtomicUsize,
    /// How often it has armed one.
    arms: AtomicU32,
}

/// The program's activity between two looks.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Look {
    pub polling: bool,
    pub absent: bool,
    /// It has polled, and moved many frames.
    pub busy: bool,
    /// It has moved many frames in one call.
    pub bursts: bool,
    pub received: Time,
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

    /// The program has sent or received this many frames.
    #[inline]
    pub fn moved(&self, frames: usize) {
        let before = self.frames.load(Relaxed);
        if frames > 0 && before < BUSY_FRAMES {
            self.frames.store(before + frames as u32, Relaxed);
        }
        if frames >= BUSY_FRAMES as usize && !self.burst.load(Relaxed) {
            self.burst.store(true, Relaxed);
        }
    }

    #[inline]
    pub fn received(&self, now: Time) {
        if now > Time(self.received.load(Relaxed)) + RESOLUTION {
            self.received.store(now.0, Relaxed);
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
        let enough = if self.armed_queues.load(Relaxed) > 0 { SPINNING_POLLS } else { 1 };
        let (polling, frames) = (polls >= enough, self.frames.swap(0, Relaxed));
        let (busy, bursts) = (polling && frames >= BUSY_FRAMES, self.burst.swap(false, Relaxed));
        Look {
            polling,
            absent: polls == 0,
            busy,
            bursts,
            received: Time(self.received.load(Relaxed)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_polls_with_a_queue_armed_are_not_polling() {
        let activity = Activity::default();
        activity.armed();
        activity.polled();
        assert!(!activity.look().polling);
        (0..SPINNING_POLLS).for_each(|_| activity.polled());
        assert!(activity.look().polling);
    }
}
