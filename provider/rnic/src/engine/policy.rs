//! When the background thread leaves the links to the program, and when it watches them.
//!
//! Watching costs a wake-up for each packet, and standing by costs up to a tick of delay if the
//! program stops polling. So the thread stands by while the program polls, unless that program
//! has lately been caught waiting for the thread.

use std::time::Duration;

use rfx_transport::Time;

use crate::nic::{BUSY_FRAMES, Look};

const FIRST_TICK: Duration = Duration::from_micros(50);
const LAST_TICK: Duration = Duration::from_micros(500);
/// Each look can take a busy program's core for 15 µs. So after this many in a row that found it
/// busy, they come more rarely, for as long as each finds that it has only just taken frames in.
const BUSY_LOOKS: u32 = 8;
const BUSY_TICK: Duration = Duration::from_millis(4);
const LONGEST_DISTRUST: Duration = Duration::from_millis(50);
/// After this long without a poll, the thread may spin between frames: the core is its own.
const ABSENCE: Duration = Duration::from_millis(2);
#[derive(Debug, Default)]
pub(super) struct ProgressPolicy {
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

impl ProgressPolicy {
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
            // The program gets this benefit of the doubt once. If the next look finds no poll
            // either, the thread keeps the stream.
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
        let mut policy = ProgressPolicy::default();
        let ticks = [0; 6].map(|_| policy.stand_by(Time(0), POLLING, 0, 0).unwrap().as_micros());
        assert_eq!(ticks, [50, 100, 200, 400, 500, 500]);
        assert_eq!(policy.stand_by(Time(0), GONE, 0, 0), None);
        let ticks = [0; 9].map(|_| policy.stand_by(Time(0), BUSY, 0, 0).unwrap());
        assert_eq!(ticks[7..], [LAST_TICK, BUSY_TICK]);
        assert_eq!(policy.stand_by(Time(0), POLLING, 0, 0), Some(LAST_TICK));
    }

    #[test]
    fn it_soon_looks_again_if_a_stream_ended_during_a_long_tick() {
        let mut policy = ProgressPolicy::default();
        while policy.stand_by(Time(0), BUSY, 0, 0) != Some(BUSY_TICK) {}
        assert_eq!(policy.stand_by(Time(0) + BUSY_TICK, BUSY, 0, 0), Some(LAST_TICK));
    }

    #[test]
    fn it_mostly_watches_for_a_program_that_spins_on_memory() {
        let (mut policy, mut now, mut stood_by) =
            (ProgressPolicy::default(), Time(0), Duration::ZERO);
        while now < Time(1_000_000_000) {
            let tick = policy.stand_by(now, POLLING, 1, 0);
            stood_by += tick.unwrap_or_default();
            now = now + tick.unwrap_or(Duration::from_micros(20));
        }
        assert!(stood_by < Duration::from_millis(5), "{stood_by:?}");
    }

    #[test]
    fn it_gives_a_stream_back_to_a_program_that_has_just_polled() {
        let (mut policy, start) = (ProgressPolicy::default(), Time(1_000_000_000));
        while policy.stand_by(start, POLLING, 1, 0).is_some() {}
        assert_eq!(policy.stand_by(start + FIRST_TICK, GONE, 1, 32), Some(LAST_TICK));
        assert_eq!(policy.stand_by(start + 2 * LAST_TICK, GONE, 1, 32), None);
    }

    #[test]
    fn it_leaves_a_program_alone_that_is_too_busy_posting_to_poll() {
        let (mut policy, posting) = (ProgressPolicy::default(), Look { bursts: true, ..GONE });
        policy.stand_by(Time(0), BUSY, 0, 0);
        assert!(policy.leaves_alone(Time(0) + LAST_TICK, posting));
        assert!(!policy.leaves_alone(Time(0) + ABSENCE, posting));
    }
}
