//! When the background thread leaves the links to the program, and when it watches them.
//!
//! Watching costs a wake-up for each packet, and standing by costs up to a tick of delay if the
//! program stops polling. So the thread stands by while the program polls, unless that program
//! has lately been caught waiting for the thread.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rfx_transport::Time;

use crate::sync::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

const FIRST_TICK: Duration = Duration::from_micros(50);
const LAST_TICK: Duration = Duration::from_micros(500);
/// Each look can take a busy program's core for 15 µs. So after this many in a row that found it
/// busy, they come more rarely, for as long as each finds that it has only just taken frames in.
const BUSY_LOOKS: u32 = 8;
const BUSY_TICK: Duration = Duration::from_millis(4);
const LONGEST_DISTRUST: Duration = Duration::from_millis(50);
/// After this long without a poll, the thread may spin between frames: the core is its own.
const ABSENCE: Duration = Duration::from_millis(2);
/// A program with an armed queue polls a few times before it sleeps. More than this is spinning.
const SPINNING_POLLS: u32 = 64;
/// A program that moved this many frames in a tick is keeping up by itself.
const BUSY_FRAMES: u32 = 8;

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
pub(super) struct Look {
    polling: bool,
    absent: bool,
    /// It has polled, and moved many frames.
    busy: bool,
    /// It has moved many frames in one call.
    bursts: bool,
    received: Time,
}

impl Activity {
    #[inline]
    pub fn polled(&self, frames: usize) {
        // Written only until it saturates, so that threads which spin do not fight over the line.
        let polls = self.polls.load(Relaxed);
        if polls < SPINNING_POLLS {
            self.polls.store(polls + 1, Relaxed);
        }
        self.moved(frames);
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
        if now > Time(self.received.load(Relaxed)) + FIRST_TICK {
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

    pub(super) fn look(&self) -> Look {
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

#[derive(Debug, Default)]
pub(super) struct Watch {
    /// How long the thread last stood by, if it did.
    tick: Option<Duration>,
    /// How many ticks in a row found frames that the program seemed to be waiting for.
    suspicion: u8,
    busy_looks: u32,
    distrust: Duration,
    distrust_until: Time,
    last_poll: Time,
    last_seen_polling: Option<Time>,
}

impl Watch {
    /// How long to stand by, or `None` to watch. The thread itself has just taken `frames`, and
    /// `sent` others.
    pub fn stand_by(
        &mut self,
        now: Time,
        program: Look,
        frames: usize,
        sent: u64,
    ) -> Option<Duration> {
        if !program.absent {
            self.last_poll = now;
        }
        if program.polling {
            self.last_seen_polling = Some(now);
        }
        // A program seems idle while the thread takes its turns and holds its locks.
        let gives_back = sent >= u64::from(BUSY_FRAMES) && self.has_polled(now, program);
        if gives_back || program.bursts && self.has_polled(now, program) {
            self.distrust_until = self.distrust_until.min(now);
        }
        let leaves_alone = self.leaves_alone(now, program);
        let streams = leaves_alone && now - program.received < LAST_TICK;
        self.busy_looks = if streams { self.busy_looks.saturating_add(1) } else { 0 };

        // A program that polls for its send and then spins on memory looks like one that polls.
        let waited = self.tick.is_some() && frames > 0 && !program.busy && !gives_back;
        self.suspicion = if waited { self.suspicion + 1 } else { 0 };
        if self.suspicion == 2 {
            self.suspicion = 0;
            self.distrust = (self.distrust * 4).clamp(LAST_TICK, LONGEST_DISTRUST);
            self.distrust_until = now + self.distrust;
        } else if self.tick >= Some(LAST_TICK) {
            self.distrust /= 2;
        }

        self.tick = match self.tick {
            _ if self.busy_looks > BUSY_LOOKS => Some(BUSY_TICK),
            // One call that sends a burst can outlast a short tick.
            _ if leaves_alone || gives_back => Some(LAST_TICK),
            _ if !(program.polling && self.trusts(now)) => None,
            Some(tick) if !waited => Some(LAST_TICK.min(tick * 2)),
            _ => Some(FIRST_TICK),
        };
        if gives_back && !program.polling {
            // If it seems idle again, it is.
            self.last_seen_polling = None;
        }
        self.tick
    }

    /// Whether the thread would only get in the way. Two senders are slower than one: they wait
    /// for each other in the kernel, and take the core of a receiver on the same machine.
    pub fn leaves_alone(&self, now: Time, program: Look) -> bool {
        program.busy && self.trusts(now) || program.bursts && self.has_polled(now, program)
    }

    /// Posting a window of large frames takes longer than a tick.
    fn has_polled(&self, now: Time, program: Look) -> bool {
        program.polling || self.last_seen_polling.is_some_and(|at| now - at < ABSENCE)
    }

    fn trusts(&self, now: Time) -> bool {
        now >= self.distrust_until
    }

    pub fn program_is_absent(&self, now: Time) -> bool {
        now - self.last_poll >= ABSENCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GONE: Look =
        Look { polling: false, absent: true, busy: false, bursts: false, received: Time(0) };
    const POLLING: Look = Look { polling: true, absent: false, ..GONE };
    const BUSY: Look = Look { busy: true, ..POLLING };

    #[test]
    fn it_stands_by_ever_longer_while_the_program_polls() {
        let mut watch = Watch::default();
        let ticks = [0; 6].map(|_| watch.stand_by(Time(0), POLLING, 0, 0).unwrap().as_micros());
        assert_eq!(ticks, [50, 100, 200, 400, 500, 500]);
        assert_eq!(watch.stand_by(Time(0), GONE, 0, 0), None);
        let ticks = [0; 9].map(|_| watch.stand_by(Time(0), BUSY, 0, 0).unwrap());
        assert_eq!(ticks[7..], [LAST_TICK, BUSY_TICK]);
        assert_eq!(watch.stand_by(Time(0), POLLING, 0, 0), Some(LAST_TICK));
    }

    #[test]
    fn it_soon_looks_again_if_a_stream_ended_during_a_long_tick() {
        let mut watch = Watch::default();
        while watch.stand_by(Time(0), BUSY, 0, 0) != Some(BUSY_TICK) {}
        assert_eq!(watch.stand_by(Time(0) + BUSY_TICK, BUSY, 0, 0), Some(LAST_TICK));
    }

    #[test]
    fn it_mostly_watches_for_a_program_that_spins_on_memory() {
        let (mut watch, mut now, mut stood_by) = (Watch::default(), Time(0), Duration::ZERO);
        while now < Time(1_000_000_000) {
            let tick = watch.stand_by(now, POLLING, 1, 0);
            stood_by += tick.unwrap_or_default();
            now = now + tick.unwrap_or(Duration::from_micros(20));
        }
        assert!(stood_by < Duration::from_millis(5), "{stood_by:?}");
    }

    #[test]
    fn it_gives_a_stream_back_to_a_program_that_has_just_polled() {
        let (mut watch, start) = (Watch::default(), Time(1_000_000_000));
        while watch.stand_by(start, POLLING, 1, 0).is_some() {}
        assert_eq!(watch.stand_by(start + FIRST_TICK, GONE, 1, 32), Some(LAST_TICK));
        assert_eq!(watch.stand_by(start + 2 * LAST_TICK, GONE, 1, 32), None);
    }

    #[test]
    fn it_leaves_a_program_alone_that_is_too_busy_posting_to_poll() {
        let (mut watch, posting) = (Watch::default(), Look { bursts: true, ..GONE });
        watch.stand_by(Time(0), BUSY, 0, 0);
        assert!(watch.leaves_alone(Time(0) + LAST_TICK, posting));
        assert!(!watch.leaves_alone(Time(0) + ABSENCE, posting));
    }

    #[test]
    fn a_few_polls_with_a_queue_armed_are_not_polling() {
        let activity = Activity::default();
        activity.armed();
        activity.polled(0);
        assert!(!activity.look().polling);
        (0..SPINNING_POLLS).for_each(|_| activity.polled(0));
        assert!(activity.look().polling);
    }
}
