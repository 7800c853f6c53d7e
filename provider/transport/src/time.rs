//! Time, as the caller tells it.

use std::ops::{Add, Sub};
use std::time::Duration;

/// Nanoseconds since a moment of the caller's choosing.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

impl Time {
    /// The deadline of a timer that is not set.
    pub const NEVER: Self = Self(u64::MAX);

    /// As `+`, for nanoseconds. No wait is long enough to overflow: the range is 584 years.
    #[inline]
    pub(crate) fn after(self, nanos: u64) -> Self {
        Self(self.0.wrapping_add(nanos))
    }

    /// As `-`, in nanoseconds.
    #[inline]
    pub(crate) fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero if `earlier` is in fact later.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// The sooner of two deadlines.
#[inline]
pub(crate) fn sooner(a: Option<Time>, b: Option<Time>) -> Option<Time> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}
