//! Sharing the receive ring, so that rfx peers do not overrun it.
//!
//! A device divides its ring among the paths that are in use, and each tells its peer its share.

use std::sync::atomic::Ordering::Relaxed;

use rfx_transport::Time;

use crate::nic::Nic;
use crate::sync::{AtomicU32, Mutex};

const LEAST_CREDIT: u32 = 2;
/// A path counts for one or two periods of 2^28 ns after its last frame. By then its peer has gone
/// back to its first, small window.
const PERIOD_BITS: u32 = 28;

#[derive(Debug, Default)]
pub(crate) struct PeerCredits {
    census: Mutex<Census>,
    credit: AtomicU32,
}

#[derive(Debug, Default)]
struct Census {
    period: u64,
    /// How many paths were in use in the period before, and in this one.
    paths: [u32; 2],
}

impl PeerCredits {
    /// How many frames each path's peer may have in the ring.
    #[inline]
    pub fn share(&self) -> u16 {
        self.credit.load(Relaxed) as u16
    }

    /// Notes that a path is in use. `recount_at` is when that next has to be counted.
    #[inline]
    pub fn note_use(&self, nic: &Nic, now: Time, recount_at: &mut Time) {
        if now >= *recount_at {
            *recount_at = self.count(nic, now);
        }
    }

    /// Returns the end of the period in which it has counted the path.
    #[cold]
    fn count(&self, nic: &Nic, now: Time) -> Time {
        // The rest is for reports, for peers that have only just started, and for stock ones.
        let frames = nic.links().capacity() * 3 / 4;
        Time((self.count_in(now.0 >> PERIOD_BITS, frames) + 1) << PERIOD_BITS)
    }

    /// Returns the period in which it has counted the path. Threads read the clock at different
    /// times, so `period` may be over.
    fn count_in(&self, period: u64, frames: usize) -> u64 {
        let census = &mut *self.census.lock();
        if period > census.period {
            census.paths = [if period == census.period + 1 { census.paths[1] } else { 0 }, 0];
            census.period = period;
        }
        census.paths[1] += 1;
        let each = frames.min(u16::MAX.into()) as u32 / census.paths[0].max(census.paths[1]);
        self.credit.store(each.max(LEAST_CREDIT), Relaxed);
        census.period
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_ring_is_divided_among_the_paths_of_the_last_two_periods() {
        let credits = PeerCredits::default();
        let shares = [5, 5, 5, 6, 7, 7, 9].map(|period| {
            credits.count_in(period, 120);
            credits.credit.load(Relaxed)
        });
        assert_eq!(shares, [120, 60, 40, 40, 120, 60, 120]);
    }
}
