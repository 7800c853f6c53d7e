//! The round-trip time of frames. The peer reports them as they arrive, so no hold is part of it.

use std::time::Duration;

#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Rtt {
    latest: Duration,
    /// Zero until the first sample.
    smoothed: Duration,
    deviation: Duration,
}

impl Rtt {
    #[inline]
    pub fn update(&mut self, sample: Duration) {
        let nanos = |duration: Duration| duration.as_nanos() as u64;
        self.latest = sample;
        let (sample, smoothed) = (nanos(sample).max(1), nanos(self.smoothed));
        let (smoothed, deviation) = match smoothed {
            0 => (sample, sample / 2),
            _ => (
                (7 * smoothed + sample) / 8,
                (3 * nanos(self.deviation) + smoothed.abs_diff(sample)) / 4,
            ),
        };
        self.smoothed = Duration::from_nanos(smoothed);
        self.deviation = Duration::from_nanos(deviation);
    }

    #[inline]
    pub fn smoothed(&self) -> Duration {
        self.smoothed
    }

    /// How long the report of a frame is likely to take now.
    pub fn expected(&self) -> Duration {
        self.latest.max(self.smoothed)
    }

    /// How long it is very unlikely to take.
    #[inline]
    pub fn generous(&self) -> Duration {
        self.smoothed + 4 * self.deviation
    }
}
