//! When a path sends its frames to the peer's offload socket.
//!
//! That way is several times as fast for bulk, and slower for a lone frame. A firewall may close it,
//! so it is tried first, and left as soon as it falls silent. Frames that overtake others look like
//! a loss, so a path returns to the wire, which the peer reads first, only when none is in flight.

use std::time::Duration;

use rfx_transport::Time;

/// The pause between trials doubles from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LAST_PAUSE: Duration = Duration::from_secs(10);
/// Bulk that pauses for longer than this is over.
const LULL: Duration = Duration::from_micros(200);
/// Once so many frames have been offloaded, the way has worked. Silence then means a stall as likely
/// as a fault, and the next trial need not wait long.
const PROOF: usize = 4096;

#[derive(Debug, Clone)]
pub(in crate::worker) struct OffloadUse {
    state: State,
    next_trial: Time,
    pause: Duration,
    /// How many frames have been offloaded since the way was last found open.
    frames: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Unproven,
    Open,
    /// It holds the time of the last turn that was bulk.
    InUse(Time),
}

impl Default for OffloadUse {
    fn default() -> Self {
        Self { state: State::Unproven, next_trial: Time(0), pause: FIRST_PAUSE, frames: 0 }
    }
}

impl OffloadUse {
    pub fn is_open(&self) -> bool {
        self.state != State::Unproven
    }

    /// Whether to send a trial now, given that there is bulk.
    pub fn begin_trial(&mut self, now: Time) -> bool {
        let is_due = !self.is_open() && now >= self.next_trial;
        if is_due {
            self.wait(now);
        }
        is_due
    }

    /// The peer has had a trial.
    pub fn on_open(&mut self) {
        if !self.is_open() {
            (self.state, self.frames) = (State::Open, 0);
        }
    }

    /// The way is open, and there is bulk for it.
    pub fn on_bulk(&mut self, now: Time) {
        self.state = State::InUse(now);
    }

    pub fn on_sent(&mut self, frames: usize) {
        self.frames = self.frames.saturating_add(frames);
    }

    /// Whether the next turn is offloaded. The path `is_settled` if it has no frame in flight, and
    /// `is_silent` if none has arrived for a long time.
    pub fn goes_on(&mut self, now: Time, is_settled: bool, is_silent: bool) -> bool {
        match self.state {
            State::InUse(_) if is_silent => {
                if self.frames >= PROOF {
                    self.pause = FIRST_PAUSE;
                }
                self.state = State::Unproven;
                self.wait(now);
            }
            State::InUse(last) if is_settled && now - last > LULL => self.state = State::Open,
            _ => {}
        }
        matches!(self.state, State::InUse(_))
    }

    fn wait(&mut self, now: Time) {
        (self.next_trial, self.pause) = (now + self.pause, LAST_PAUSE.min(self.pause * 2));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn milliseconds(count: u64) -> impl Iterator<Item = Time> {
        (0..count).map(|ms| Time(0) + Duration::from_millis(ms))
    }

    #[test]
    fn a_closed_way_gets_a_trial_every_ten_seconds_in_the_end() {
        let mut offload = OffloadUse::default();
        let trials = Vec::from_iter(milliseconds(60_000).filter(|&now| offload.begin_trial(now)));
        assert_eq!((trials.len(), trials[17] - trials[16]), (18, LAST_PAUSE));
    }

    #[test]
    fn a_way_that_passes_only_trials_is_used_ever_more_seldom_unlike_one_whose_peer_stalls() {
        let uses = |frames| {
            let mut offload = OffloadUse::default();
            let is_used = |&now: &Time| {
                offload.begin_trial(now) && {
                    offload.on_open();
                    offload.on_bulk(now);
                    offload.on_sent(frames);
                    !offload.goes_on(now, false, true)
                }
            };
            milliseconds(1000).filter(is_used).count()
        };
        assert_eq!([uses(64), uses(PROOF)], [5, 500]);
    }

    #[test]
    fn a_path_returns_to_the_wire_after_a_lull_with_nothing_in_flight() {
        let (mut offload, later) = (OffloadUse::default(), Time(1) + LULL);
        offload.on_open();
        offload.on_bulk(Time(0));
        let turns = [(Time(1), true), (later, false), (later, true)];
        assert_eq!(
            turns.map(|(now, is_settled)| offload.goes_on(now, is_settled, false)),
            [true, true, false]
        );
        assert!(offload.is_open());
    }
}
