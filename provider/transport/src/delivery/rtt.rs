//! The round-trip time of frames. The peer reports them as they arrive, so no hold is part of it.

use std::time::Duration;

/// In nanoseconds.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Rtt {
    latest: u64,
    /// Zero until the first sample.
    smoothed: u64,
    deviation: u64,
}

impl Rtt {
    #[inline]
    pub fn update(&mut self, sample: Duration) {
        let sample = (sample.as_nanos() as u64).max(1);
        self.latest = sample;
        (self.smoothed, self.deviation) = match self.smoothed {
            0 => (sample, sample / 2),
            old => ((7 * old + sample) / 8, (3 * self.deviation + old.abs_diff(sample)) / 4),
        };
    }

    #[inline]
    pub fn smoothed(&self) -> Duration {
        Duration::from_nanos(self.smoothed)
    }

    /// How long the report of a frame is likely to take now.
    pub fn expected(&self) -> Duration {
        Duration::from_nanos(self.latest.max(self.smoothed))
    }

    /// How long it is very unlikely to take.
    #[inline]
    pub fn generous(&self) -> Duration {
        Duration::from_nanos(self.smoothed + 4 * self.deviation)
    }
}
