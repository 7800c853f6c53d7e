//! Probing a peer whose reports stay away. A probe is a status that asks for a report, which shows
//! a lost tail or a lost report, and resends no data.

use std::hint::cold_path;

use super::rtt::Rtt;
use super::{Path, REPORT_DELAY, Timer};
use crate::Time;
use crate::timer::{MICROSECOND, MILLISECOND};

/// The least silence after which the peer is probed: usually, and soon after a loss.
const PATIENCE: u64 = MILLISECOND;
const PATIENCE_AFTER_LOSS: u64 = 100 * MICROSECOND;
/// The same while no round trip is known. Hosts are at their busiest when a job starts, and every
/// path is new then. It is less than a requester's shortest timeout.
const FIRST_PATIENCE: u64 = 10 * MILLISECOND;
/// How long after a loss the next is expected.
const LOSS_MEMORY: u64 = 100 * MILLISECOND;
/// Each probe waits twice as long as the one before, up to this.
const LONGEST_WAIT: u64 = 64 * MILLISECOND;
/// After so many, it probes only when a queue pair or the peer calls for it.
const PROBES: u8 = 14;
/// A requester's timeout draws a probe, but no more often than the shortest timeout.
const PROMPTED_WAIT: u64 = 16 * MILLISECOND;
/// For how long frames from the peer excuse a byte that does not arrive. A path that is too narrow,
/// or open only one way, has to fail although the peer is heard.
const GRACE: u64 = 1000 * MILLISECOND;
/// After so many probes, and this long beyond a few round trips, each tries another source port.
const PROBES_OF_A_ROUTE: u8 = 3;
const SILENCE_OF_A_ROUTE: u64 = 50 * MILLISECOND;

#[derive(Debug, Default)]
pub(super) struct Liveness {
    /// How many probes there have been since a data frame last arrived, and when the last was.
    probes: u8,
    probed: Time,
    lossy_until: Time,
    /// When the oldest byte that has not arrived became that.
    awaited_since: Time,
    /// That, or when the peer was last heard within the [`GRACE`].
    pub stuck_since: Time,
}

impl Liveness {
    #[inline(always)]
    pub fn on_arrival(&mut self) {
        self.probes = 0;
    }

    /// Another byte has become the oldest that has not arrived.
    #[inline(always)]
    pub fn on_progress(&mut self, now: Time) {
        (self.awaited_since, self.stuck_since) = (now, now);
    }

    /// A frame has come from the peer. A repeat waits for its report, and so takes a round trip more
    /// than a requester's own resend. That must not cost the requester its retries.
    #[inline(always)]
    pub fn on_frame(&mut self, now: Time) {
        if now < self.awaited_since.after(GRACE) {
            self.stuck_since = now;
        }
    }

    pub fn on_loss(&mut self, now: Time) {
        self.lossy_until = now.after(LOSS_MEMORY);
    }

    #[inline(always)]
    pub fn expects_loss(&self, now: Time) -> bool {
        now < self.lossy_until
    }

    /// Counts a probe, and says whether it should try another route.
    pub fn on_probe(&mut self, now: Time, rtt: &Rtt) -> bool {
        (self.probes, self.probed) = (self.probes.saturating_add(1), now);
        self.probes > PROBES_OF_A_ROUTE
            && now.since(self.awaited_since) > SILENCE_OF_A_ROUTE + 4 * rtt.smoothed
    }
}

impl Path {
    /// Whether the way that its frames take has had its probes, and no data frame has arrived.
    #[inline]
    pub fn doubts_its_route(&self) -> bool {
        self.liveness.probes >= PROBES_OF_A_ROUTE && self.probe_due
    }

    /// Starts the wait after which the peer is probed.
    #[inline(always)]
    pub(super) fn await_report(&mut self, now: Time) {
        let probes = self.liveness.probes;
        if self.sent.in_flight() == 0 {
            self.timers.stop(Timer::Probe);
            (self.probe_due, self.unasked) = (false, 0);
        } else if self.is_steady(now) {
            self.timers.set(Timer::Probe, now.after(self.patience(PATIENCE)));
        } else if probes < PROBES {
            cold_path();
            let wait = self.patience(match self.rtt.smoothed {
                _ if self.liveness.expects_loss(now) => PATIENCE_AFTER_LOSS,
                0 => FIRST_PATIENCE,
                _ => PATIENCE,
            });
            self.timers.set(Timer::Probe, now.after((wait << probes).min(wait.max(LONGEST_WAIT))));
        }
    }

    /// Whether it knows the round trip, and has had neither loss nor silence lately.
    #[inline(always)]
    fn is_steady(&self, now: Time) -> bool {
        if self.liveness.probes > 0 || self.rtt.smoothed == 0 {
            cold_path();
            return false;
        }
        !self.liveness.expects_loss(now)
    }

    /// How long a report can take, if that is `least` or more.
    #[inline(always)]
    fn patience(&self, least: u64) -> u64 {
        self.rtt.generous().max(least) + if self.unasked > 0 { 2 * REPORT_DELAY } else { 0 }
    }

    /// A requester has timed out on a stuck path. The path's own wait may be longer than all of the
    /// requester's retries, if a host's stall has made a round trip look long.
    pub(super) fn prompt(&mut self, now: Time) {
        self.timers.hasten(Timer::Probe, now.max(self.liveness.probed.after(PROMPTED_WAIT)));
    }

    /// Has a path that has stopped probing try once more.
    #[inline(always)]
    pub(super) fn revive(&mut self, now: Time) {
        if self.liveness.probes >= PROBES && !self.timers.is_set(Timer::Probe) {
            cold_path();
            self.timers.set(Timer::Probe, now.max(self.liveness.probed.after(LONGEST_WAIT)));
        }
    }
}
