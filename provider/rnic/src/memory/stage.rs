//! Staged regions: writes that appear whole, and the readers that rely on it.

use std::collections::VecDeque;
use std::ops::{Range, RangeBounds};
use std::time::Instant;

use rfx_transport::{Fault, Inspector, Sge, Snapshot, SnapshotError, Snapshots, Time};

use super::region::Region;
use super::{MemoryRegion, Place, ProtectionDomain, Regions, User};
use crate::sync::Mutex;
use crate::{Access, Error};

/// Its lock is held over every copy to or from the region, and never while the program runs.
pub(super) struct Stage {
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
    fn read_snapshot(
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
    #[inline]
    pub fn is_staged(&self, user: User, at: Place) -> bool {
        let staged = |region: &Region, _| Ok(region.stage.get().is_some());
        let look = || self.reach(user, at.range(0)?, Access::REMOTE_WRITE, staged);
        self.any_staged && look() == Ok(true)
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
                region.probe(offset, len)?;
                region.copy_in(offset, bytes)?;
                inspect.map_or(Ok(()), |inspect| region.inspect(offset, len, inspect))
            })
        })
    }
}

/// Staging.
impl MemoryRegion {
    /// Makes every WRITE to the region appear whole or not at all, for the rest of its life. Call
    /// it before a peer has the key.
    ///
    /// A WRITE lands in a shadow buffer. In [`CommitMode::Explicit`](crate::CommitMode::Explicit)
    /// the program reads it through its [`Arrival`](crate::Arrival), and only a commit publishes
    /// it. In the other modes it is published when its last packet arrives.
    ///
    /// A peer's READ, [`Self::read`] and a [`ReadGuard`] each see the region as it was at one
    /// moment, and [`Self::write`] is as whole as a WRITE.
    pub fn stage(&self) -> Result<(), Error> {
        let engine = self.domain.device.engine();
        engine.refuse_if_inherited()?;
        let mut regions = engine.regions.write();
        regions.any_staged = true;
        self.region.stage.get_or_init(|| Box::new(Stage::new()));
        Ok(())
    }

    /// Whether [`Self::stage`] has been called.
    pub fn is_staged(&self) -> bool {
        self.region.stage.get().is_some()
    }

    /// Holds `range` of a staged region still, for a reader that needs several looks at it.
    pub fn guard(&self, range: impl RangeBounds<usize>) -> Result<ReadGuard, Error> {
        self.domain.device.engine().refuse_if_inherited()?;
        let range = self.resolve(range)?;
        let unstaged = || Error::invalid("only a staged region can be guarded");
        let snapshot = self.region.stage.get().ok_or_else(unstaged)?.snapshot(range.clone(), false);
        Ok(ReadGuard { domain: self.domain.clone(), key: self.key, range, snapshot })
    }
}

/// Part of a staged region, as it was when [`MemoryRegion::guard`] was called.
///
/// It is no lock: commits go on, also from the thread that holds it, and the bytes that they
/// replace are kept for it.
pub struct ReadGuard {
    domain: ProtectionDomain,
    key: u32,
    range: Range<usize>,
    snapshot: Snapshot,
}

impl ReadGuard {
    /// Copies out the bytes at `offset` of the region.
    ///
    /// Fails with [`Error::Stale`] once more old bytes would have to be kept than
    /// [`SNAPSHOT_BYTES`](crate::limits::SNAPSHOT_BYTES), and with [`Error::BadAddress`] once the
    /// region is dropped.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        let engine = self.domain.device.engine();
        engine.refuse_if_inherited()?;
        let (range, end) = (&self.range, offset.saturating_add(into.len()));
        if offset < range.start || end > range.end {
            return Err(Error::invalid(format!("{offset}..{end} is outside a guard of {range:?}")));
        }
        let regions = engine.regions.read();
        let region = regions.region(self.domain.id, self.key).or(Err(Error::BadAddress))?;
        region.read_snapshot(&self.snapshot, offset, into).map_err(|error| match error {
            SnapshotError::Fault => Error::BadAddress,
            SnapshotError::Lost => Error::Stale,
        })?;
        drop(regions);
        engine.acknowledge_seen();
        Ok(())
    }
}

impl std::fmt::Debug for ReadGuard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ReadGuard").field("range", &self.range).finish_non_exhaustive()
    }
}

/// Shadow buffers between uses, for all of a device's queue pairs. The allocator would hand
/// large ones back to the kernel, and each WRITE would fault its pages in again.
#[derive(Debug, Default)]
pub(crate) struct Spares(Mutex<Pile>);

#[derive(Debug, Default)]
struct Pile {
    /// The newest is last, and likeliest to be in a cache.
    buffers: VecDeque<Vec<u8>>,
    bytes: usize,
}

impl Spares {
    /// The allocator reuses smaller buffers well enough.
    const SMALLEST: usize = 4 << 10;
    const MAX_BYTES: usize = 32 << 20;
    /// How many are looked at for one that fits.
    const SEARCH: usize = 8;

    /// An empty buffer, with room for about `len` bytes or for none.
    pub fn take(&self, len: usize) -> Vec<u8> {
        if len < Self::SMALLEST {
            return Vec::new();
        }
        let Pile { buffers, bytes } = &mut *self.0.lock();
        let fits = |&index: &usize| (len..=len + len / 8).contains(&buffers[index].capacity());
        let index = (0..buffers.len()).rev().take(Self::SEARCH).find(fits);
        let buffer = index.and_then(|index| buffers.remove(index)).unwrap_or_default();
        *bytes -= buffer.capacity();
        buffer
    }

    pub fn put(&self, mut buffer: Vec<u8>) {
        if !(Self::SMALLEST..=Self::MAX_BYTES).contains(&buffer.capacity()) {
            return;
        }
        buffer.clear();
        let Pile { buffers, bytes } = &mut *self.0.lock();
        *bytes += buffer.capacity();
        buffers.push_back(buffer);
        while let Some(oldest) = buffers.pop_front_if(|_| *bytes > Self::MAX_BYTES) {
            *bytes -= oldest.capacity();
        }
    }
}
