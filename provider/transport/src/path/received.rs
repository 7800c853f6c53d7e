//! The numbers of the peer's frames that have arrived, and the report of them.

use std::hint::cold_path;
use std::ops::Range;

use rfx_wire::delivery::{self as wire, Header, PathFrame, RANGE_LEN};

use super::range_set::RangeSet;
use crate::Time;

/// A frame this far behind the newest is dropped, since its stream offsets may have wrapped.
pub(super) const STALE: u64 = 1 << 16;
/// The most older ranges that are kept. A status with all of them fits the smallest path MTU.
const MAX_RANGES: usize = 64;
/// After this many probes in a row that seem old, it is the newest number that is wrong.
const OLD_PROBES: u8 = 3;

#[derive(Debug, Default)]
pub(super) struct ReceivedFrames {
    /// The newest frames that have arrived in a row, and when the last of them did.
    run: Range<u64>,
    arrived: Time,
    older: RangeSet,
    old_probes: u8,
}

impl ReceivedFrames {
    #[inline(always)]
    pub fn is_newest(&self, number: u64) -> bool {
        number >= self.run.end
    }

    #[inline(always)]
    pub fn is_next(&self, number: u64) -> bool {
        number == self.run.end || {
            cold_path();
            self.run.is_empty()
        }
    }

    pub fn is_stale(&self, number: u64) -> bool {
        number + STALE < self.run.end
    }

    /// Whether a report needs more than a header.
    #[inline(always)]
    pub fn has_gaps(&self) -> bool {
        !self.older.is_empty()
    }

    /// One damaged frame with a high number must not make all later frames seem old for good.
    #[cold]
    pub fn on_old_probe(&mut self) {
        self.old_probes += 1;
        if self.old_probes == OLD_PROBES {
            *self = Self::default();
        }
    }

    #[inline(always)]
    pub fn insert(&mut self, now: Time, frame: &PathFrame) {
        let number = frame.number();
        if number != self.run.end {
            cold_path();
            if !self.is_newest(number) {
                return self.insert_late(number);
            }
            let before = std::mem::replace(&mut self.run, number..number);
            self.keep(before);
        }
        (self.run.end, self.arrived, self.old_probes) = (number + 1, now, 0);
        if self.has_gaps() {
            cold_path();
            self.older.remove_below(number.saturating_sub(frame.horizon().into()));
        }
    }

    #[cold]
    fn insert_late(&mut self, number: u64) {
        self.older.insert(self.run.clone());
        self.keep(number..number + 1);
        self.run = self.older.pop_last().unwrap_or_default();
    }

    #[cold]
    fn keep(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.older.insert(range);
        }
        if self.older.len() > MAX_RANGES {
            self.older.pop_first();
        }
    }

    /// Puts the newest run into `header`.
    #[inline(always)]
    pub fn report(&self, now: Time, header: &mut Header) {
        header.largest = self.run.end.wrapping_sub(1) as u32;
        header.run = (self.run.end - self.run.start).try_into().unwrap_or(u16::MAX);
        header.delay =
            (now.since(self.arrived) / Header::DELAY_UNIT_NS).try_into().unwrap_or(u8::MAX);
    }

    /// Writes the body of a status, and returns its length.
    pub fn list_older(&self, body: &mut [u8]) -> usize {
        let mut above = self.run.start;
        let ranges = self.older.iter().rev().map_while(|range| {
            wire::encode_range(std::mem::replace(&mut above, range.start), range)
        });
        // The header's run was cut short, so the gaps would count from the wrong place.
        let listed = if self.run.end - self.run.start > u16::MAX.into() { 0 } else { MAX_RANGES };
        let slots = body.as_chunks_mut().0.iter_mut().take(listed);
        slots.zip(ranges).map(|(slot, range)| *slot = range).count() * RANGE_LEN
    }
}
