//! Staged regions: writes that appear whole, and the readers that rely on it.

use std::ops::{Range, RangeBounds};

use rfx_transport::{Snapshot, SnapshotError};

use super::{MemoryRegion, ProtectionDomain};
use crate::Error;
use crate::memory::Stage;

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
        self.domain.device.nic().refuse_if_inherited()?;
        self.domain.device.workers().change_regions(|regions| {
            regions.any_staged = true;
            self.region.stage.get_or_init(|| Box::new(Stage::new()));
        });
        Ok(())
    }

    /// Whether [`Self::stage`] has been called.
    pub fn is_staged(&self) -> bool {
        self.region.stage.get().is_some()
    }

    /// Holds `range` of a staged region still, for a reader that needs several looks at it.
    pub fn guard(&self, range: impl RangeBounds<usize>) -> Result<ReadGuard, Error> {
        self.domain.device.nic().refuse_if_inherited()?;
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
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let region = domain.allocate(64, Access::LOCAL_WRITE)?;
/// region.stage()?;
/// region.write(0, b"old")?;
/// let guard = region.guard(..)?;
/// region.write(0, b"new")?;
///
/// let mut seen = [0; 3];
/// guard.read(0, &mut seen)?;
/// assert_eq!(&seen, b"old");
/// # Ok::<(), Error>(())
/// ```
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
        let workers = self.domain.device.workers();
        self.domain.device.nic().refuse_if_inherited()?;
        let (range, end) = (&self.range, offset.saturating_add(into.len()));
        if offset < range.start || end > range.end {
            return Err(Error::invalid(format!("{offset}..{end} is outside a guard of {range:?}")));
        }
        let regions = workers.regions();
        let region = regions.region(self.domain.id, self.key).or(Err(Error::BadAddress))?;
        region.read_snapshot(&self.snapshot, offset, into).map_err(|error| match error {
            SnapshotError::Fault => Error::BadAddress,
            SnapshotError::Lost => Error::Stale,
        })?;
        drop(regions);
        workers.acknowledge_seen();
        Ok(())
    }
}

impl std::fmt::Debug for ReadGuard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ReadGuard").field("range", &self.range).finish_non_exhaustive()
    }
}
