//! How long messages wait for their commit, counted only while somebody looks.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Each doubling of the time has 2^`PRECISION` buckets.
const PRECISION: u32 = 3;
const BUCKETS: usize = bucket(u64::MAX) + 1;

#[derive(Debug, Default)]
pub(crate) struct CommitTimes {
    viewers: AtomicU32,
    buckets: OnceLock<Box<[AtomicU64]>>,
}

/// Commits are counted while one exists.
pub(crate) struct Stopwatch<'a> {
    times: &'a CommitTimes,
    start: Vec<u64>,
}

impl CommitTimes {
    #[inline]
    pub fn add(&self, waited: Duration) {
        if self.viewers.load(Relaxed) > 0
            && let Some(buckets) = self.buckets.get()
        {
            buckets[bucket(waited.as_nanos() as u64)].fetch_add(1, Relaxed);
        }
    }

    pub fn start(&self) -> Stopwatch<'_> {
        self.viewers.fetch_add(1, Relaxed);
        Stopwatch { times: self, start: self.counts().collect() }
    }

    fn counts(&self) -> impl Iterator<Item = u64> {
        let buckets = self.buckets.get_or_init(|| (0..BUCKETS).map(|_| 0.into()).collect());
        buckets.iter().map(|count| count.load(Relaxed))
    }
}

impl Stopwatch<'_> {
    /// How many commits there were, if any, and `percentiles` of their times in seconds. Each time
    /// is at most an eighth too long.
    pub fn read<const N: usize>(&self, percentiles: [u64; N]) -> Option<(u64, [f64; N])> {
        let mut commits = 0;
        let up_to = self.times.counts().zip(&self.start).map(|(count, start)| {
            commits += count - start;
            commits
        });
        let up_to: Vec<_> = up_to.collect();
        let percentile = |percent: u64| {
            let bucket = up_to.partition_point(|count| count * 100 < commits * percent);
            longest_in(bucket) / 1e9
        };
        (commits > 0).then(|| (commits, percentiles.map(percentile)))
    }
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        self.times.viewers.fetch_sub(1, Relaxed);
    }
}

const fn bucket(nanoseconds: u64) -> usize {
    let shift = (nanoseconds | 1).ilog2().saturating_sub(PRECISION);
    (shift << PRECISION) as usize + (nanoseconds >> shift) as usize
}

fn longest_in(bucket: usize) -> f64 {
    let shift = (bucket >> PRECISION).saturating_sub(1);
    (bucket - (shift << PRECISION) + 1) as f64 * (shift as f64).exp2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_cover_what_happened_while_it_ran() {
        let times = CommitTimes::default();
        drop(times.start());
        times.add(Duration::from_secs(9));
        let stopwatch = times.start();
        assert!(stopwatch.read([50]).is_none());
        (1..=1000).for_each(|micros| times.add(Duration::from_micros(micros)));
        let (commits, seconds) = stopwatch.read([50, 99, 100]).unwrap();
        assert_eq!(commits, 1000);
        for (shown, real) in seconds.into_iter().zip([500e-6, 990e-6, 1e-3]) {
            assert!((1.0..=1.125).contains(&(shown / real)), "{shown} for {real}");
        }
    }
}
