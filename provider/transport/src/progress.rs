//! Who makes progress: the program's own calls, or the background thread.
//!
//! A thread that watches the links is woken for every frame, and gets in the way of a program that
//! polls. So a program that polls is given a *lease* for a term, during which the thread sleeps.
//!
//! One rule decides whenever the thread wakes. Each frame that the program moves buys it a little
//! time. If it has time left, its lease is renewed, for twice as long. Otherwise the thread does the
//! work, and if frames were waiting, the lease has *lapsed*: the program is then *barred* from the
//! next for a while, which grows with each lapse.

use std::time::Duration;

use crate::Time;
use crate::timer::MICROSECOND;

/// The time that a frame buys, and the most that a program can have left. The first is more than
/// moving a frame takes even on a slow host, so a long call pays for itself.
const FRAME_CREDIT: u64 = 50 * MICROSECOND;
const MOST_CREDIT: u64 = 500 * MICROSECOND;
/// Each of the thread's looks can take a program's core for 15 µs, so terms grow while they can.
const SHORTEST_TERM: Duration = Duration::from_micros(50);
const LONGEST_TERM: Duration = Duration::from_millis(4);
/// The longest term of a program that polls in vain.
const IDLE_TERM: Duration = Duration::from_micros(500);
/// After this long without a poll, a program is elsewhere, even if it goes on posting.
const ABSENCE: Duration = Duration::from_millis(2);
/// Each lapse multiplies the bar by this.
const BAR_GROWTH: u32 = 8;
const LONGEST_BAR: Duration = Duration::from_millis(50);

/// The new [`Look::busy_until`] of a program that moves `frames`. It is `None` while enough time is
/// left, which spares the program's threads most writes to a cache line that they share.
#[inline]
pub fn earn(busy_until: Time, now: Time, frames: usize) -> Option<Time> {
    let left = busy_until.since(now);
    (frames > 0 && left < MOST_CREDIT - FRAME_CREDIT)
        .then(|| now.after(MOST_CREDIT.min(left + frames as u64 * FRAME_CREDIT)))
}

/// What the thread sees of the program.
#[derive(Debug, Default, Clone, Copy)]
pub struct Look {
    /// It has polled since the last look.
    pub polled: bool,
    /// It has armed a queue, and seems to sleep until the event.
    pub waits: bool,
    /// When the time that it has [earned](earn) runs out.
    pub busy_until: Time,
}

/// What the thread has done at one look.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    LeftToProgram,
    FoundNothing,
    TookFrames,
}

/// At each look, the thread calls [`Self::leaves_to_program`], takes its turn unless that says so,
/// and calls [`Self::next_term`].
#[derive(Debug, Default)]
pub struct ProgressPolicy {
    /// The term of the lease, while the program has one.
    term: Option<Duration>,
    /// How long a bar lasts, and when the last one ends.
    bar: Duration,
    barred_until: Time,
    last_poll: Option<Time>,
}

impl ProgressPolicy {
    /// Whether the program has a lease and is at work. Two senders are slower than one: they wait
    /// for each other in the kernel.
    pub fn leaves_to_program(&self, now: Time, program: Look) -> bool {
        self.term.is_some()
            && now < program.busy_until
            && !program.waits
            && (program.polled || !self.program_is_absent(now))
    }

    /// How long the thread is to stand by, or `None` if it is to watch the links.
    pub fn next_term(&mut self, now: Time, program: Look, turn: Turn) -> Option<Duration> {
        if program.polled {
            self.last_poll = Some(now);
        }
        self.term = match (self.term, turn) {
            _ if program.waits => None,
            (Some(term), Turn::LeftToProgram) => Some(self.renew(term, LONGEST_TERM)),
            (Some(_), Turn::TookFrames) => {
                self.bar = (self.bar * BAR_GROWTH).clamp(SHORTEST_TERM, LONGEST_BAR);
                self.barred_until = now + self.bar;
                None
            }
            _ if !program.polled || now < self.barred_until => None,
            (Some(term), _) => Some(self.renew(term, IDLE_TERM)),
            (None, _) => Some(SHORTEST_TERM),
        };
        self.term
    }

    fn renew(&mut self, term: Duration, longest: Duration) -> Duration {
        // A program that has since begun to spin on memory can live off its credit for shorter terms.
        if term.as_nanos() >= MOST_CREDIT.into() {
            self.bar /= 2;
        }
        longest.min(2 * term)
    }

    /// The thread is going to watch the links whatever the term, since a queue has just been armed.
    pub fn end_lease(&mut self) {
        self.term = None;
    }

    pub fn program_is_absent(&self, now: Time) -> bool {
        self.last_poll.is_none_or(|at| now - at >= ABSENCE)
    }
}
