//! A table of timers, whose deadline takes one load.

use crate::Time;

/// Nanoseconds. The data path counts in them, since arithmetic on a `Duration` is slow.
pub(crate) const MICROSECOND: u64 = 1000;
pub(crate) const MILLISECOND: u64 = 1000 * MICROSECOND;

/// `N` timers, which their owner names by an enum.
#[derive(Debug)]
pub(crate) struct Timers<const N: usize> {
    at: [Time; N],
    /// No timer is sooner. It is left as it is when one is stopped or put off, which most are.
    deadline: Time,
}

impl<const N: usize> Default for Timers<N> {
    fn default() -> Self {
        Self { at: [Time::NEVER; N], deadline: Time::NEVER }
    }
}

impl<const N: usize> Timers<N> {
    /// When [`Self::expire`] is next needed. It may be early.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.deadline_before(Time::NEVER)
    }

    #[inline]
    pub fn deadline_before(&self, limit: Time) -> Option<Time> {
        (self.deadline < limit).then_some(self.deadline)
    }

    #[inline]
    pub fn is_set(&self, timer: impl Into<usize>) -> bool {
        self.at[timer.into()] != Time::NEVER
    }

    #[inline]
    pub fn set(&mut self, timer: impl Into<usize>, at: Time) {
        self.at[timer.into()] = at;
        if at < self.deadline {
            std::hint::cold_path();
            self.deadline = at;
        }
    }

    /// Sets the timer, unless it is set for sooner.
    pub fn hasten(&mut self, timer: impl Into<usize> + Copy, at: Time) {
        self.set(timer, at.min(self.at[timer.into()]));
    }

    #[inline]
    pub fn stop(&mut self, timer: impl Into<usize>) {
        self.at[timer.into()] = Time::NEVER;
    }

    /// Stops the timers that have run out, and says which they are.
    pub fn expire(&mut self, now: Time) -> [bool; N] {
        let expired = self.at.map(|at| at <= now);
        self.at = self.at.map(|at| if at <= now { Time::NEVER } else { at });
        self.deadline = self.at.into_iter().fold(Time::NEVER, Ord::min);
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_is_never_late_and_exact_after_an_expiry() {
        let mut timers = Timers::<3>::default();
        for (timer, at) in [(0_usize, 10), (1, 20), (2, 30), (0, 40)] {
            timers.set(timer, Time(at));
        }
        assert_eq!(timers.deadline(), Some(Time(10)));
        assert_eq!(
            (timers.expire(Time(20)), timers.deadline()),
            ([false, true, false], Some(Time(30)))
        );
        timers.stop(0_usize);
        assert_eq!((timers.expire(Time(50)), timers.deadline()), ([false, false, true], None));
    }
}
