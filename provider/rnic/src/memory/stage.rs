//! How a staged region is changed whole, and held still for its readers.

use std::ops::Range;
use std::time::Instant;

use rfx_transport::{Fault, Inspector, Sge, Snapshot, SnapshotError, Snapshots, Time};

use super::region::Region;
use super::{Place, Regions, User};
use crate::Access;
use crate::sync::Mutex;

/// Its lock is held over every copy to or from the region, and never while the program runs.
pub(crate) struct Stage {
    snapshots: Mutex<Snapshots>,
    epoch: Instant,
}

impl Stage {
    pub fn new() -> Self {
        Self { snapshots: Mutex::default(), epoch: Instant::now() }
    }

    fn now(&self) -> Time {
        Time(0) + self.epoch.elapsed()
    }

    /// Runs `read` between two changes.
    pub fn look<T>(&self, read: impl FnOnce() -> T) -> T {
        let _locked = self.snapshots.lock();
        read()
    }

    /// Runs `write`, which changes `range`, so that no reader sees a part of it.
    pub fn change<T>(&self, region: &Region, range: Range<usize>, write: impl FnOnce() -> T) -> T {
        let mut snapshots = self.snapshots.lock();
        if !snapshots.is_empty() {
            snapshots.preserve(self.now(), range, |offset, into| region.copy_out(offset, into));
        }
        write()
    }

    pub fn snapshot(&self, range: Range<usize>, ages: bool) -> Snapshot {
        self.snapshots.lock().open(self.now(), range, ages)
    }
}

impl Region {
    pub fn read_snapshot(
        &self,
        snapshot: &Snapshot,
        offset: usize,
        into: &mut [u8],
    ) -> Result<(), SnapshotError> {
        let stage = self.stage.get().ok_or(SnapshotError::Lost)?;
        let read = |offset, into: &mut [u8]| self.copy_out(offset, into);
        stage.snapshots.lock().read(stage.now(), snapshot, offset, into, read)
    }
}

/// See [`rfx_transport::Host`] for each.
impl Regions {
    #[inline(never)]
    pub fn is_staged(&self, user: User, at: Place) -> bool {
        self.is_staged_for(user, at, Access::REMOTE_WRITE)
    }

    pub fn is_staged_for(&self, user: User, at: Place, access: Access) -> bool {
        let staged = |region: &Region, _| Ok(region.stage.get().is_some());
        let look = || self.reach(user, at.range(0)?, access, staged);
        look() == Ok(true)
    }

    #[inline]
    pub fn snapshot(&self, user: User, range: Sge) -> Option<Snapshot> {
        let open = |region: &Region, offset| {
            Ok(region.stage.get().ok_or(Fault)?.snapshot(offset..offset + range.len as usize, true))
        };
        self.any_staged.then(|| self.reach(user, range, Access::REMOTE_READ, open).ok())?
    }

    pub fn read_snapshot(
        &self,
        user: User,
        snapshot: &Snapshot,
        at: Place,
        into: &mut [u8],
    ) -> Result<(), SnapshotError> {
        self.reach(user, at.range(into.len())?, Access::REMOTE_READ, |region, offset| {
            Ok(region.read_snapshot(snapshot, offset, into))
        })?
    }

    pub fn publish(
        &self,
        user: User,
        at: Place,
        bytes: &[u8],
        inspect: Option<Inspector>,
    ) -> Result<(), Fault> {
        let len = bytes.len();
        self.reach(user, at.range(len)?, Access::REMOTE_WRITE, |region, offset| {
            region.changing(offset, len, || {
                region.check_writable(offset, len)?;
                region.copy_in(offset, bytes)?;
                inspect.map_or(Ok(()), |inspect| region.inspect(offset, len, inspect))
            })
        })
    }
}
