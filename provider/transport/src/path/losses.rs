//! Telling congestion from a bad cable, which loses frames at any rate of sending.
//!
//! A loss counts as congestion if it comes with a queue, if it is one of a run, which is what a
//! shallow buffer does to a burst, or if there is more loss than a cable explains.

use std::hint::cold_path;

use super::rtt::Rtt;
use super::sent_frames::SentFrame;
use crate::Time;
use crate::congestion::Signal;
use crate::timer::MICROSECOND;

/// A round trip this much longer than the shortest shows a queue. Hosts add less than that.
const QUEUE: u64 = 300 * MICROSECOND;
/// The share of frames that may be lost for other reasons than congestion.
const BAD_CABLE: f32 = 0.12;
/// The share is averaged over about this many frames.
const MEMORY: f32 = 256.0;
/// This many losses in a row are no accident.
const RUN: u32 = 3;
/// The round trips between two drains double from the first to the last.
const FIRST_DRAIN_INTERVAL: u32 = 8;
const LAST_DRAIN_INTERVAL: u32 = 128;

#[derive(Debug, Default)]
pub(super) struct LossFilter {
    /// When the last signal was given. Frames from before then say nothing about the new window.
    signalled: Time,
    /// How many frames have arrived.
    arrived: u64,
    /// The least round trips of the last window's worth of frames, and of those since `arrived` was
    /// `counted`. A host's hiccup delays one window, and only a queue delays the next as well.
    recent: [u64; 2],
    counted: u64,
    share: f32,
    /// The number of the last frame that was lost, and how many in a row were.
    run: (u64, u32),
    /// What `arrived` has to reach before the next drain, and the round trips after that one.
    drain_at: u64,
    drain_interval: u32,
}

impl LossFilter {
    #[inline(always)]
    pub fn on_round_trip(&mut self, rtt: u64, window: u32) {
        if self.arrived - self.counted >= window.into() {
            (self.recent, self.counted) = ([self.recent[1], rtt], self.arrived);
        } else {
            self.recent[1] = self.recent[1].min(rtt);
        }
    }

    #[inline(always)]
    pub fn on_arrival(&mut self, frames: u32) {
        self.arrived += u64::from(frames);
        if self.share > 0.0 {
            cold_path();
            let share = self.share * (1.0 - frames as f32 / MEMORY);
            // Ever smaller numbers would end up as slow subnormals.
            self.share = if share < f32::EPSILON { 0.0 } else { share };
        }
    }

    /// What the controller is to make of a lost frame. There is at most one signal in a round trip.
    pub fn on_loss(
        &mut self,
        now: Time,
        frame: &SentFrame,
        rtt: &Rtt,
        window: u32,
    ) -> Option<Signal> {
        self.share += (1.0 - self.share) / MEMORY;
        let run = if self.run.0 + 1 == frame.number { self.run.1 + 1 } else { 1 };
        self.run = (frame.number, run);
        if frame.time <= self.signalled {
            return None;
        }
        let is_queued = self.recent[0].min(self.recent[1]).saturating_sub(rtt.shortest) > QUEUE;
        let signal = if is_queued || run >= RUN || self.share > BAD_CABLE {
            Signal::Loss
        } else if self.arrived >= self.drain_at {
            self.drain_interval =
                (2 * self.drain_interval).clamp(FIRST_DRAIN_INTERVAL, LAST_DRAIN_INTERVAL);
            self.drain_at = self.arrived + u64::from(window * self.drain_interval);
            Signal::Drain
        } else {
            return None;
        };
        self.signalled = now;
        Some(signal)
    }
}
