//! Spacing out the repeated asks of a worker's queue pairs.
//!
//! No round trip is known before the first hello is answered. On a long or slow path, thousands of
//! queue pairs that connect together would each ask again several times, and draw as many replies.

use crate::Time;
use crate::timer::{MICROSECOND, MILLISECOND};

/// The time between two repeated asks. It is short once they wait long, since there are thousands.
const INTERVAL: u64 = 4 * MILLISECOND;
const CROWDED_INTERVAL: u64 = 200 * MICROSECOND;
const CROWDED: u64 = 256 * MILLISECOND;
/// So many can go at once.
const BURST: u64 = 4;
/// No ask waits longer, however many places were given to queue pairs that have since gone.
const LONGEST_WAIT: u64 = 16_000 * MILLISECOND;

#[derive(Debug, Default)]
pub(crate) struct AskPacer {
    /// When the places that have been given would end if there were no burst.
    taken_until: Time,
}

impl AskPacer {
    /// Returns when the caller may ask again.
    pub fn reserve(&mut self, now: Time) -> Time {
        let interval =
            if self.taken_until.since(now) < CROWDED { INTERVAL } else { CROWDED_INTERVAL };
        self.taken_until = self.taken_until.clamp(now, now.after(LONGEST_WAIT)).after(interval);
        now.after(self.taken_until.since(now).saturating_sub(BURST * INTERVAL))
    }
}
