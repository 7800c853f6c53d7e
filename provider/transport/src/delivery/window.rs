//! How many frames the network is trusted with.
//!
//! Loss alone is no sign of congestion: a bad cable loses frames at any rate of sending. The window
//! is cut for a loss that comes with a queue, for a run of losses, which is what a shallow buffer
//! does to a burst, and for more loss than a cable explains.

use std::time::Duration;

use crate::Time;
use crate::seq::Seq;

pub(super) const INITIAL: u32 = 32;
const LEAST: u32 = 2;
const MOST: u32 = 1024;

/// A round trip this much longer than the shortest shows a queue. Hosts add less than that.
const QUEUE: Duration = Duration::from_micros(300);
/// The share of frames that may be lost for other reasons than congestion.
const BAD_CABLE: f32 = 0.12;
/// The share is averaged over about this many frames.
const MEMORY: f32 = 256.0;
/// This many losses in a row are no accident.
const RUN: u32 = 3;
/// The most round trips between two dips.
const DIP_INTERVAL: u32 = 128;

#[derive(Debug)]
pub(super) struct Window {
    frames: u32,
    /// Where it stops doubling each round trip, and starts to add a frame.
    threshold: u32,
    /// Frames that have arrived towards the next one to add.
    earned: u32,
    /// The last loss was congestion. It then grows as TCP does after a cut of that size.
    crowded: bool,
    /// It last shrank then. Frames from before say nothing about its present size.
    shrunk_at: Time,
    shortest: Duration,
    /// The least round trips of the last window's worth of frames, and of the `counted` since. A
    /// host's hiccup delays one window, and only a queue delays the next as well.
    recent: [Duration; 2],
    counted: u32,
    loss: f32,
    /// The last frame that was lost, and how many in a row were.
    run: Option<(Seq, u32)>,
    /// The frames that have to arrive before the next dip, and the round trips before the one after.
    until_dip: u32,
    dip_interval: u32,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            frames: INITIAL,
            threshold: MOST,
            earned: 0,
            crowded: false,
            shrunk_at: Time(0),
            shortest: Duration::MAX,
            recent: [Duration::ZERO; 2],
            counted: 0,
            loss: 0.0,
            run: None,
            until_dip: 0,
            dip_interval: 8,
        }
    }
}

impl Window {
    #[inline]
    pub fn frames(&self) -> u32 {
        self.frames
    }

    #[inline]
    pub fn on_round_trip(&mut self, rtt: Duration) {
        self.shortest = self.shortest.min(rtt);
        if self.counted >= self.frames {
            (self.recent, self.counted) = ([self.recent[1], rtt], 0);
        } else {
            self.recent[1] = self.recent[1].min(rtt);
        }
    }

    /// `arrived` of the `in_flight` frames have been reported. The newest of them left at `sent`.
    #[inline]
    pub fn on_arrival(&mut self, arrived: u32, in_flight: u32, sent: Option<Time>) {
        self.loss *= (1.0 - arrived as f32 / MEMORY).max(0.0);
        if self.loss < f32::EPSILON {
            // Ever smaller numbers would end up as slow subnormals.
            self.loss = 0.0;
        }
        self.counted = self.counted.saturating_add(arrived);
        self.until_dip = self.until_dip.saturating_sub(arrived);
        if 2 * in_flight < self.frames {
            return;
        }
        if self.frames >= self.threshold {
            let price = self.frames << u32::from(self.crowded);
            self.earned += arrived;
            self.frames = MOST.min(self.frames + self.earned / price);
            self.earned %= price;
        } else if sent.is_some_and(|sent| sent >= self.shrunk_at) {
            self.frames = self.threshold.min(self.frames + arrived);
        }
    }

    /// Frame `number`, which left at `sent`, has not arrived.
    pub fn on_loss(&mut self, now: Time, number: Seq, sent: Time) {
        self.loss += (1.0 - self.loss) / MEMORY;
        let run = self.run.filter(|&(last, _)| last + 1 == number).map_or(1, |(_, run)| run + 1);
        self.run = Some((number, run));
        if sent <= self.shrunk_at {
            return;
        }
        let queued = self.recent[0].min(self.recent[1]).saturating_sub(self.shortest) > QUEUE;
        self.crowded = queued || run >= RUN;
        if self.crowded || self.loss > BAD_CABLE {
            self.frames = LEAST.max(self.frames * 7 / 10);
            (self.threshold, self.earned, self.shrunk_at) = (self.frames, 0, now);
        } else if self.until_dip == 0 {
            self.dip(now);
        }
    }

    /// Sends little for a round trip. A queue that was there from the start is part of the shortest
    /// round trip, and shows only by draining.
    fn dip(&mut self, now: Time) {
        self.until_dip = self.frames * self.dip_interval;
        self.dip_interval = DIP_INTERVAL.min(self.dip_interval * 2);
        (self.threshold, self.shrunk_at) = (self.frames, now);
        self.frames = LEAST.max(self.frames / 4);
    }

    /// What it knew of the network is out of date.
    pub fn on_idle(&mut self) {
        *self = Self { shortest: self.shortest, ..Self::default() };
    }
}
