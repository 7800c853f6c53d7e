//! The round-trip time of frames. The peer reports them as they arrive, so no hold is part of it.

/// In nanoseconds. All are zero until the first sample.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Rtt {
    latest: u64,
    pub smoothed: u64,
    deviation: u64,
    pub shortest: u64,
}

impl Rtt {
    #[inline(always)]
    pub fn update(&mut self, sample: u64) {
        let sample = sample.max(1);
        self.latest = sample;
        if self.smoothed == 0 {
            (self.smoothed, self.deviation, self.shortest) = (sample, sample / 2, sample);
        } else {
            self.deviation = (3 * self.deviation + self.smoothed.abs_diff(sample)) / 4;
            self.smoothed = (7 * self.smoothed + sample) / 8;
            if sample < self.shortest {
                self.shortest = sample;
            }
        }
    }

    /// How long the report of a frame is likely to take now.
    pub fn expected(&self) -> u64 {
        self.latest.max(self.smoothed)
    }

    /// How long it is very unlikely to take.
    #[inline(always)]
    pub fn generous(&self) -> u64 {
        self.smoothed + 4 * self.deviation
    }
}
