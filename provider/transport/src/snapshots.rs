//! What a staged region held when each READ of it began.
//!
//! Nothing is copied until a write is about to change bytes that an open snapshot shows.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::limits::{SNAPSHOT_BYTES, SNAPSHOT_TIME};
use crate::{Fault, Time};

/// Old bytes are kept in pieces of this size, counted from the snapshot's start.
const PIECE: usize = 16 << 10;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A snapshot's first offset, and a number that no other has.
type Key = (usize, u64);

/// A range of a region as it was at one moment. Dropping it lets the old bytes go.
#[derive(Debug)]
pub struct Snapshot {
    key: Key,
    alive: Arc<()>,
}

/// Why a snapshot could not be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SnapshotError {
    /// The region cannot be reached.
    Fault,
    /// Its old bytes were given up, for their age or for room.
    Lost,
}

impl From<Fault> for SnapshotError {
    fn from(Fault: Fault) -> Self {
        Self::Fault
    }
}

#[derive(Debug)]
struct Kept {
    alive: Weak<()>,
    end: usize,
    /// When it was last read. `None` if it does not age.
    used: Option<Time>,
    /// The pieces that have changed since, by offset in the region.
    old: BTreeMap<usize, Vec<u8>>,
    bytes: usize,
}

impl Kept {
    /// One that nothing has changed costs no memory, so it does not age.
    fn is_wanted(&self, now: Time) -> bool {
        let aged = self.bytes > 0 && self.used.is_some_and(|used| now - used > SNAPSHOT_TIME);
        self.alive.strong_count() > 0 && !aged
    }
}

/// The open snapshots of one region. Its owner keeps it and the region's bytes under one lock.
///
/// Each method that takes `read` calls it to copy the region's present bytes out, by offset.
#[derive(Debug, Default)]
pub struct Snapshots {
    open: BTreeMap<Key, Kept>,
    opened: u64,
    /// No open snapshot is longer, which bounds the search for those that a write touches.
    longest: usize,
    bytes: usize,
    /// Dropped snapshots are found when there are this many entries, or at this time.
    sweep_at: (usize, Time),
}

impl Snapshots {
    /// `ages` puts it under [`SNAPSHOT_TIME`].
    pub fn open(&mut self, now: Time, range: Range<usize>, ages: bool) -> Snapshot {
        if self.open.len() >= self.sweep_at.0 {
            self.sweep(now);
        }
        self.opened += 1;
        self.longest = self.longest.max(range.len());
        let snapshot = Snapshot { key: (range.start, self.opened), alive: Arc::new(()) };
        let (alive, used) = (Arc::downgrade(&snapshot.alive), ages.then_some(now));
        let kept = Kept { alive, end: range.end, used, old: BTreeMap::new(), bytes: 0 };
        self.open.insert(snapshot.key, kept);
        snapshot
    }

    /// Copies out what `snapshot` shows at `offset` of the region.
    pub fn read(
        &mut self,
        now: Time,
        snapshot: &Snapshot,
        mut offset: usize,
        mut into: &mut [u8],
        mut read: impl FnMut(usize, &mut [u8]) -> Result<(), Fault>,
    ) -> Result<(), SnapshotError> {
        let start = snapshot.key.0;
        let kept = self.open.get_mut(&snapshot.key).filter(|kept| {
            // A window's key can come to name another region, or another part of this one.
            let inside = start <= offset && offset + into.len() <= kept.end;
            inside && kept.alive.as_ptr() == Arc::as_ptr(&snapshot.alive) && kept.is_wanted(now)
        });
        let kept = kept.ok_or(SnapshotError::Lost)?;
        kept.used = kept.used.and(Some(now));
        while !into.is_empty() {
            let skip = (offset - start) % PIECE;
            let (part, rest) = into.split_at_mut(into.len().min(PIECE - skip));
            match kept.old.get(&(offset - skip)) {
                Some(old) => part.copy_from_slice(&old[skip..][..part.len()]),
                None => read(offset, part)?,
            }
            (offset, into) = (offset + part.len(), rest);
        }
        Ok(())
    }

    /// Call this before `range` of the region changes.
    pub fn preserve(
        &mut self,
        now: Time,
        range: Range<usize>,
        mut read: impl FnMut(usize, &mut [u8]) -> Result<(), Fault>,
    ) {
        if now >= self.sweep_at.1 {
            self.sweep(now);
        }
        let near = (range.start.saturating_sub(self.longest), 0)..(range.end, 0);
        let touched = self.open.range(near).filter(|(_, kept)| kept.end > range.start);
        for key in touched.map(|(&key, _)| key).collect::<Vec<_>>() {
            if self.save(now, key, &range, &mut read).is_none() {
                self.close(key);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Keeps what snapshot `key` shows of `range`, or returns `None` if it is to be given up.
    fn save(
        &mut self,
        now: Time,
        key: Key,
        range: &Range<usize>,
        read: &mut impl FnMut(usize, &mut [u8]) -> Result<(), Fault>,
    ) -> Option<()> {
        let end = self.open.get(&key).filter(|kept| kept.is_wanted(now))?.end;
        let first = key.0 + range.start.saturating_sub(key.0) / PIECE * PIECE;
        for offset in (first..end.min(range.end)).step_by(PIECE) {
            let kept = self.open.get_mut(&key)?;
            let Entry::Vacant(piece) = kept.old.entry(offset) else { continue };
            let mut old = vec![0; PIECE.min(end - offset)];
            read(offset, &mut old).ok()?;
            kept.bytes += old.len();
            self.bytes += old.len();
            piece.insert(old);
            if self.bytes > SNAPSHOT_BYTES {
                self.make_room(now);
            }
        }
        Some(())
    }

    /// Gives up those that were read longest ago, and those that do not age last.
    fn make_room(&mut self, now: Time) {
        self.sweep(now);
        while self.bytes > SNAPSHOT_BYTES {
            let holders = self.open.iter().filter(|(_, kept)| kept.bytes > 0);
            let stalest = holders.min_by_key(|(key, kept)| (kept.used.is_none(), kept.used, key.1));
            let Some((&key, _)) = stalest else { return };
            self.close(key);
        }
    }

    fn close(&mut self, key: Key) {
        self.bytes -= self.open.remove(&key).map_or(0, |kept| kept.bytes);
    }

    fn sweep(&mut self, now: Time) {
        self.open.retain(|_, kept| kept.is_wanted(now));
        self.bytes = self.open.values().map(|kept| kept.bytes).sum();
        self.longest = self.open.iter().map(|(key, kept)| kept.end - key.0).max().unwrap_or(0);
        self.sweep_at = (2 * self.open.len() + 16, now + SWEEP_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Region {
        bytes: Vec<u8>,
        snapshots: Snapshots,
        now: Time,
    }

    fn reader(bytes: &[u8]) -> impl FnMut(usize, &mut [u8]) -> Result<(), Fault> {
        |offset, into| {
            into.copy_from_slice(&bytes[offset..][..into.len()]);
            Ok(())
        }
    }

    impl Region {
        fn new(len: usize) -> Self {
            Self { bytes: vec![0; len], ..Self::default() }
        }

        fn fill(&mut self, range: Range<usize>, byte: u8) {
            self.snapshots.preserve(self.now, range.clone(), reader(&self.bytes));
            self.bytes[range].fill(byte);
            assert!(self.snapshots.bytes <= SNAPSHOT_BYTES);
        }

        fn read(&mut self, of: &Snapshot, range: Range<usize>) -> Result<Vec<u8>, SnapshotError> {
            let mut into = vec![0; range.len()];
            self.snapshots.read(self.now, of, range.start, &mut into, reader(&self.bytes))?;
            Ok(into)
        }
    }

    #[test]
    fn each_snapshot_equals_a_copy_made_when_it_was_opened() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let (mut region, mut open) = (Region::new(5 * PIECE), Vec::new());
        for step in 0..3000 {
            let start = rng.usize(..5 * PIECE);
            let range = start..rng.usize(start + 1..=5 * PIECE);
            if rng.bool() {
                region.fill(range, step as u8);
            } else {
                let snapshot = region.snapshots.open(region.now, range.clone(), true);
                open.push((snapshot, range.clone(), region.bytes[range].to_vec()));
            }
            if open.len() > 8 {
                let (snapshot, range, copy) = open.swap_remove(rng.usize(..open.len()));
                assert!(region.read(&snapshot, range) == Ok(copy), "step {step}");
            }
        }
        assert!(region.snapshots.open.len() < 64, "dropped snapshots are forgotten");
    }

    #[test]
    fn only_a_snapshot_that_keeps_old_bytes_ages() {
        let mut region = Region::new(20);
        let [changed, guard, untouched] = [(0..10, true), (0..10, false), (10..20, true)]
            .map(|(range, ages)| region.snapshots.open(Time(0), range, ages));
        region.fill(0..10, 1);
        region.now = Time(1) + SNAPSHOT_TIME;
        assert_eq!(region.read(&changed, 0..10), Err(SnapshotError::Lost));
        assert_eq!(region.read(&guard, 0..10), Ok(vec![0; 10]));
        assert_eq!(region.read(&untouched, 10..20), Ok(vec![0; 10]));
    }

    #[test]
    fn past_the_size_limit_the_stalest_is_lost() {
        let all = 0..SNAPSHOT_BYTES / 2;
        let mut region = Region::new(all.end);
        let [first, second, third] =
            [1, 2, 3].map(|now| region.snapshots.open(Time(now), all.clone(), true));
        region.fill(all, 1);
        assert_eq!(region.read(&first, 0..1), Err(SnapshotError::Lost));
        assert_eq!(region.read(&second, 0..1), Ok(vec![0]));
        assert_eq!(region.read(&third, 0..1), Ok(vec![0]));
    }

    #[test]
    fn a_snapshot_shows_nothing_of_another_region() {
        let (mut one, mut other) = (Region::new(8), Region::new(8));
        let snapshot = one.snapshots.open(Time(0), 0..8, true);
        let _same_key = other.snapshots.open(Time(0), 0..8, true);
        assert_eq!(other.read(&snapshot, 0..8), Err(SnapshotError::Lost));
    }
}
