//! Not overrunning the peer's receive ring.
//!
//! The peer's credit is how many of our frames may lie unread in its ring. On a short path, that is
//! nearly all that are in flight. On a long one most of those are on the wire, so as many more may
//! be in flight as the peer takes in a round trip, and a pacer keeps them from coming in a burst.

use super::rtt::Rtt;
use crate::Time;
use crate::congestion::{Controller, Cubic};
use crate::timer::MICROSECOND;

/// What a peer is assumed to allow until it has said more.
const FIRST_CREDIT: u16 = 32;
/// A path is long if its shortest round trip is. Hosts alone take less.
const LONG: u64 = 500 * MICROSECOND;
/// The pacer's bursts are half of the credit, within these bounds.
const LEAST_BURST: u64 = 2;
const MOST_BURST: u64 = 128;

#[derive(Debug)]
pub(super) struct Credit {
    pub frames: u16,
    pub is_known: bool,
    /// How many frames a long path holds on the wire: the most that have lately arrived in its
    /// shortest round trip. So many have arrived towards the next sample, since then.
    pub on_wire: u32,
    arrived: u32,
    sampled: Time,
    /// The time until which the frames sent so far have used up the pacer's rate.
    paid_until: Time,
}

impl Default for Credit {
    fn default() -> Self {
        Self {
            frames: FIRST_CREDIT,
            is_known: false,
            on_wire: 0,
            arrived: 0,
            sampled: Time(0),
            paid_until: Time(0),
        }
    }
}

#[inline]
pub(super) fn is_long(rtt: &Rtt) -> bool {
    rtt.shortest >= LONG
}

impl Credit {
    #[inline(always)]
    pub fn update(&mut self, frames: u16) {
        (self.frames, self.is_known) = (frames.max(1), true);
    }

    /// How many frames may be in flight.
    #[inline(always)]
    pub fn limit(&self, cubic: &Cubic) -> u32 {
        match self.on_wire {
            0 => self.frames.into(),
            // Slow start doubles what the last round trip carried.
            on_wire => u32::from(self.frames) + (on_wire << u32::from(cubic.is_in_slow_start())),
        }
    }

    #[inline(always)]
    pub fn on_arrival(&mut self, now: Time, frames: u32, rtt: &Rtt) {
        if !is_long(rtt) {
            self.on_wire = 0;
        } else {
            self.sample(now, frames, rtt);
        }
    }

    #[cold]
    fn sample(&mut self, now: Time, frames: u32, rtt: &Rtt) {
        self.arrived += frames;
        let elapsed = now.since(self.sampled);
        if elapsed >= rtt.shortest {
            let sample = (u64::from(self.arrived) * rtt.shortest / elapsed) as u32;
            self.on_wire = sample.max(self.on_wire - self.on_wire.div_ceil(8));
            (self.arrived, self.sampled) = (0, now);
        }
    }

    /// Pays for a frame on a long path. Returns until when the next must wait, if it must.
    #[cold]
    pub fn pace(&mut self, now: Time, rtt: &Rtt, cubic: &Cubic) -> Option<Time> {
        // The rate is ahead of a window in each round trip, so that the window can grow.
        let spread =
            if cubic.is_in_slow_start() { rtt.smoothed * 2 / 5 } else { rtt.smoothed * 3 / 4 };
        let interval = spread / u64::from(cubic.limit());
        let burst = (u64::from(self.frames) / 2).clamp(LEAST_BURST, MOST_BURST);
        let earliest = Time(now.0.saturating_sub(burst * interval));
        self.paid_until = self.paid_until.max(earliest).after(interval);
        // Waking for a quarter of a burst leaves the rest to make up for a late timer.
        (self.paid_until > now)
            .then(|| self.paid_until.after(burst.min(cubic.limit().into()) / 4 * interval))
    }
}
