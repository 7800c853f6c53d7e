//! The wall clock's time for a moment on the monotonic clock.
//!
//! The two run at the same rate, so they differ by a constant until someone sets the time. No two
//! measurements of it agree to the nanosecond, so one is kept for as long as it holds. That makes a
//! timestamp the same each time that it is read, and keeps timestamps in order.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use crate::sys::monotonic_nanos;

/// A measurement that took longer has been interrupted.
const PRECISION_NANOS: u64 = 100_000;
/// A difference of more than this is no error of measurement.
const STEP_NANOS: u64 = 1_000_000;

/// The time since the Unix epoch.
pub fn at(monotonic_nanos: u64) -> Duration {
    static OFFSET: AtomicU64 = AtomicU64::new(0);
    let _ = OFFSET.try_update(Relaxed, Relaxed, |kept| settle(kept, measure_offset));
    Duration::from_nanos(monotonic_nanos.wrapping_add(OFFSET.load(Relaxed)))
}

/// The offset that is to replace `kept`, if that no longer holds.
fn settle(kept: u64, mut measure: impl FnMut() -> (u64, u64)) -> Option<u64> {
    let (mut offset, mut error) = measure();
    if offset.abs_diff(kept) <= error + STEP_NANOS {
        return None;
    }
    for _ in 0..16 {
        if error > PRECISION_NANOS {
            (offset, error) = measure();
        }
    }
    Some(offset)
}

/// The offset, and by how much that may be wrong.
fn measure_offset() -> (u64, u64) {
    let before = monotonic_nanos();
    let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let after = monotonic_nanos();
    (wall.wrapping_sub(before.midpoint(after)), after - before)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_offset_follows_a_step_of_the_clock_and_no_slow_measurement() {
        const SECOND: u64 = 1_000_000_000;
        assert_eq!(settle(SECOND, || (SECOND + 40, 50)), None);
        assert_eq!(settle(SECOND, || (SECOND + SECOND / 4, SECOND / 2)), None);
        let mut measurements = [(9 * SECOND, SECOND), (8 * SECOND, 50)].into_iter();
        assert_eq!(settle(SECOND, || measurements.next().unwrap()), Some(8 * SECOND));
    }
}
