//! CUBIC (RFC 9438): how many frames of a path the network is trusted with.
//!
//! After a loss, the window grows along a cubic curve that flattens at the size where the loss
//! came. On a short path Reno would grow faster than that, and the window then follows Reno.

use super::{Acknowledged, Controller, Signal};
use crate::Time;

const INITIAL: f64 = 32.0;
const LEAST: f64 = 2.0;
const MOST: f64 = 16384.0;

/// The RFC's C, in frames for each second cubed, and its β: the share that a loss leaves.
const C: f64 = 0.4;
const BETA: f64 = 0.7;
/// The frames to add in each round trip for Reno's average rate at that β.
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

#[derive(Debug)]
pub(crate) struct Cubic {
    window: f64,
    /// The whole part of `window`.
    frames: u32,
    /// Where slow start ends.
    threshold: f64,
    /// The window before the last cut, and where the curve flattens: `cwnd_prior` and `W_max`.
    prior: f64,
    plateau: f64,
    /// Frames from before then earn no growth.
    shrunk: Time,
    epoch: Option<Epoch>,
}

/// An unbroken stretch of congestion avoidance.
#[derive(Debug)]
struct Epoch {
    start: Time,
    /// The seconds from the start to the plateau: K.
    k: f64,
    /// The window that Reno would have: `W_est`.
    reno: f64,
}

impl Default for Cubic {
    fn default() -> Self {
        let (window, frames) = (INITIAL, INITIAL as u32);
        Self {
            window,
            frames,
            threshold: MOST,
            prior: 0.0,
            plateau: 0.0,
            shrunk: Time(0),
            epoch: None,
        }
    }
}

impl Cubic {
    pub fn is_in_slow_start(&self) -> bool {
        self.window < self.threshold
    }

    fn resize(&mut self, window: f64) {
        self.window = window.clamp(LEAST, MOST);
        self.frames = self.window as u32;
    }

    #[cold]
    fn grow(&mut self, now: Time, count: u32, rtt: u64) {
        let (count, window) = (f64::from(count), self.window);
        if self.is_in_slow_start() {
            return self.resize(self.threshold.min(window + count));
        }
        self.plateau = if self.epoch.is_none() { self.plateau.max(window) } else { self.plateau };
        let k = || ((self.plateau - window) / C).cbrt();
        let epoch = self.epoch.get_or_insert_with(|| Epoch { start: now, k: k(), reno: window });
        epoch.reno += if epoch.reno >= self.prior { 1.0 } else { ALPHA } * count / window;
        let curve = |nanos: u64| C * (nanos as f64 / 1e9 - epoch.k).powi(3) + self.plateau;
        let elapsed = now.since(epoch.start);
        let grown = if curve(elapsed) < epoch.reno {
            epoch.reno.max(window)
        } else {
            let target = curve(elapsed + rtt).clamp(window, 1.5 * window);
            target.min(window + (target - window) * count / window)
        };
        self.resize(grown);
    }
}

impl Controller for Cubic {
    type Limit = u32;

    #[inline]
    fn limit(&self) -> u32 {
        self.frames
    }

    #[inline]
    fn on_acknowledged(&mut self, now: Time, acknowledged: Acknowledged) {
        if 2 * acknowledged.in_flight < self.frames {
            // A window that is not used has not been tested, so the curve waits.
            self.epoch = None;
        } else if acknowledged.sent >= self.shrunk {
            self.grow(now, acknowledged.count, acknowledged.rtt);
        }
    }

    fn on_congestion(&mut self, now: Time, signal: Signal) {
        let window = self.window;
        (self.shrunk, self.epoch) = (now, None);
        if signal == Signal::Drain {
            // Slow start brings it back.
            self.threshold = window;
            return self.resize(window / 4.0);
        }
        // Fast convergence: a flow that is losing ground leaves more room for the newcomer.
        self.plateau = if window < self.plateau { window * (1.0 + BETA) / 2.0 } else { window };
        self.prior = window;
        self.resize(window * BETA);
        self.threshold = self.window;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The window after each round trip that follows a loss at a window of 1024.
    fn recovery(rtt: u64) -> impl Iterator<Item = u32> {
        let mut cubic = Cubic::default();
        cubic.resize(1024.0);
        cubic.on_congestion(Time(0), Signal::Loss);
        (0..).map(move |round| {
            let (now, count) = (Time(round * rtt), cubic.limit());
            cubic.on_acknowledged(now, Acknowledged { count, in_flight: count, sent: now, rtt });
            cubic.limit()
        })
    }

    #[test]
    fn on_a_long_path_it_flattens_at_the_old_window_after_k_seconds() {
        // K is the cube root of 1024 × 0.3 ÷ 0.4, or 9.16 s.
        let windows = Vec::from_iter(recovery(100_000_000).take(184));
        assert!(windows[45] > 980 && (1023..=1024).contains(&windows[91]) && windows[182] > 1320);
    }

    #[test]
    fn on_a_short_path_it_grows_as_reno_does() {
        let windows = Vec::from_iter(recovery(100_000).take(800));
        assert_eq!((windows[99], windows[799] - windows[699]), (716 + 53, 100));
    }
}
