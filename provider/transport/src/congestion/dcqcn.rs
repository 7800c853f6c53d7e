//! DCQCN's reaction point: the rate of a queue pair that has met congestion.
//!
//! It has no timers. What they would have done is worked out when the rate is next needed.
//!
//! Hardware's rules assume a sender near its line rate. These additions matter only below that:
//!
//! - A rate that is far from being used is halved, whatever alpha is.
//! - A slow flow gets at most one CNP for each frame. So its alpha ages by frames and its steps
//!   are smaller, or in a large incast the increases would outrun the cuts.
//! - Only time spent sending earns increases, or flows would come out of a timeout too fast.

use std::time::Duration;

use super::{CongestionSettings, Controller, Signal};
use crate::Time;

/// After a cut, this many increases only return towards the rate before it.
const RECOVERY_STEPS: u32 = 1;
/// The additive step is then taken this often at the least, and until this many frames have left.
const ADDITIVE_STEPS: u32 = 5;
const ADDITIVE_FRAMES: u32 = 64;
/// The additive step is at most this times the root of the rate in Mbit/s, and the hyper step at
/// most this share of the rate. At the default settings, neither binds above 1 Gbit/s.
const ADDITIVE_ROOT: f64 = 0.2;
const HYPER_SHARE: f64 = 0.05;
/// A rate is far from being used at this many times what is sent, over so many increase periods.
const SURPLUS: f64 = 1.15;
const METERED_PERIODS: f64 = 3.0;
/// The share of the rate that a loss takes.
const LOSS_CUT: f64 = 0.3;
/// After this long without a frame, what it knew of the network is out of date.
const IDLE: Duration = Duration::from_millis(250);

/// Rates are in Mbit/s and spans in microseconds, so that their product is in bits.
#[derive(Debug)]
pub(super) struct Dcqcn {
    pub settings: CongestionSettings,
    rate: f64,
    target: f64,
    /// How congested the path has lately been, from 0 to 1, as of the last CNP.
    alpha: f64,
    last_cnp: Time,
    last_cut: Option<Time>,
    /// The increases and the frames since the last cut.
    increases: u32,
    frames: u32,
    period_start: Time,
    /// How many more increases there may be before the next frame.
    earned: u64,
    last_frame: Time,
    longest_frame_bits: f64,
    /// The bits sent since `metered_from`, and the rate in the stretch before that.
    bits: f64,
    metered_from: Time,
    used: f64,
}

impl Dcqcn {
    pub fn new(now: Time, rate: f64, settings: CongestionSettings) -> Self {
        Self {
            settings,
            rate,
            target: rate,
            alpha: 1.0,
            last_cnp: now,
            last_cut: None,
            increases: 0,
            frames: 0,
            period_start: now,
            earned: 0,
            last_frame: now,
            longest_frame_bits: 0.0,
            bits: 0.0,
            metered_from: now,
            used: f64::INFINITY,
        }
    }

    pub fn is_outdated(&self, now: Time) -> bool {
        now - self.last_frame >= IDLE
    }

    fn frame_time(&self) -> f64 {
        self.longest_frame_bits / self.rate
    }

    fn on_cnp(&mut self, now: Time) {
        let period = f64::from(self.settings.dcqcn_alpha_period_us).max(self.frame_time() / 2.0);
        let periods = (micros(self.last_cnp, now) / period).floor();
        if periods > 0.0 {
            let gain = f64::from(self.settings.dcqcn_alpha_gain) / 1024.0;
            self.alpha = self.alpha * (1.0 - gain).powf(periods) + gain;
            self.last_cnp = now;
        }
        if self.may_cut(now) {
            // Cuts in a row answer one spell of congestion, and keep the target from before it.
            if self.increases > 0 {
                self.target = self.rate;
            }
            self.cut(now, self.alpha / 2.0);
        }
    }

    /// Frames were dropped, so the rate before was too high to return to.
    fn on_loss(&mut self, now: Time) {
        if self.may_cut(now) {
            self.cut(now, LOSS_CUT);
            self.target = self.rate;
        }
    }

    fn may_cut(&self, now: Time) -> bool {
        self.last_cut.is_none_or(|at| micros(at, now) >= self.settings.dcqcn_cut_interval_us.into())
    }

    fn cut(&mut self, now: Time, share: f64) {
        let least = f64::from(self.settings.dcqcn_min_rate_mbps).min(self.rate);
        let needed = (self.used * SURPLUS).max(self.rate / 2.0).max(least);
        if needed < self.rate {
            self.target = needed;
        }
        self.rate = (self.rate * (1.0 - share)).min(needed).max(least);
        (self.last_cut, self.period_start, self.increases, self.frames) = (Some(now), now, 0, 0);
    }

    /// Makes the increases that have fallen due.
    #[inline]
    pub fn advance(&mut self, now: Time) {
        let period = u64::from(self.settings.dcqcn_increase_period_us) * 1000;
        let elapsed = now.0.saturating_sub(self.period_start.0);
        if elapsed >= period {
            self.period_start.0 += elapsed / period * period;
            let due = self.earned.min(elapsed / period);
            self.earned -= due;
            (0..due).for_each(|_| self.increase());
        }
    }

    fn increase(&mut self) {
        self.increases = self.increases.saturating_add(1);
        let additive =
            f64::from(self.settings.dcqcn_additive_step_mbps).min(self.rate.sqrt() * ADDITIVE_ROOT);
        if self.increases > RECOVERY_STEPS + ADDITIVE_STEPS && self.frames >= ADDITIVE_FRAMES {
            let hyper = f64::from(self.settings.dcqcn_hyper_step_mbps).min(self.rate * HYPER_SHARE);
            self.target += hyper.max(additive);
        } else if self.increases > RECOVERY_STEPS {
            self.target += additive;
        }
        self.rate = self.rate.midpoint(self.target);
    }
}

impl Controller for Dcqcn {
    type Limit = f64;

    fn limit(&self) -> f64 {
        self.rate
    }

    fn on_sent(&mut self, now: Time, bytes: usize) {
        let (bits, period) =
            (bytes as f64 * 8.0, f64::from(self.settings.dcqcn_increase_period_us));
        self.longest_frame_bits = self.longest_frame_bits.max(bits);
        let (frame_time, metered) = (self.frame_time(), micros(self.metered_from, now));
        if metered >= METERED_PERIODS * period.max(frame_time) {
            (self.used, self.bits, self.metered_from) = (self.bits / metered, 0.0, now);
        }
        self.bits += bits;
        (self.frames, self.last_frame) = (self.frames.saturating_add(1), now);
        self.earned = 2 + (frame_time / period) as u64;
    }

    fn on_congestion(&mut self, now: Time, signal: Signal) {
        if signal == Signal::Mark { self.on_cnp(now) } else { self.on_loss(now) }
    }
}

fn micros(from: Time, to: Time) -> f64 {
    to.0.saturating_sub(from.0) as f64 / 1000.0
}
