//! Protection domains and registered memory.

#[allow(unsafe_code)]
mod register;
mod staging;
mod window;

use std::ops::{Bound, Range, RangeBounds};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

pub use self::staging::ReadGuard;
pub use self::window::MemoryWindow;
use crate::memory::{Bytes, Parcels, Region};
use crate::sync::Mutex;
use crate::{Access, Device, Error, QpOptions, QpType, QueuePair, Remote, Slice};

/// The address of every allocated region. It is aligned, and tells a peer nothing about ours.
const ALLOCATED_IOVA: u64 = 1 << 32;

/// Queue pairs, and the memory that they and their peers may use. Clones share the domain.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let cq = device.completion_queue(16)?;
/// let qp = domain.queue_pair(&QpOptions::new(&cq, &cq))?;
/// let readable_by_its_peer = domain.allocate(4096, Access::REMOTE_READ)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct ProtectionDomain {
    pub(crate) device: Device,
    pub(crate) id: u64,
}

impl ProtectionDomain {
    pub(crate) fn new(device: Device) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { device, id: NEXT_ID.fetch_add(1, Relaxed) }
    }

    /// Creates a queue pair, in the reset state.
    pub fn queue_pair(&self, options: &QpOptions) -> Result<QueuePair, Error> {
        if options.kind == QpType::XrcReceive {
            return Err(Error::invalid("an XRC domain creates the receiving queue pair"));
        }
        QueuePair::new(self, options, None)
    }

    /// Allocates and registers `len` bytes of zeros.
    ///
    /// Remote writes and atomics need [`Access::LOCAL_WRITE`] as well.
    pub fn allocate(&self, len: usize, access: Access) -> Result<MemoryRegion, Error> {
        check_request(ALLOCATED_IOVA, len, access)?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| Error::Exhausted("out of memory"))?;
        bytes.resize(len, 0);
        self.insert(Bytes::Owned(Mutex::new(bytes.into())), ALLOCATED_IOVA, len, access)
    }

    /// A region in which each parcel's address is its offset.
    pub(crate) fn register_parcels(
        &self,
        parcels: Arc<Parcels>,
        access: Access,
    ) -> Result<MemoryRegion, Error> {
        self.insert(Bytes::Parcels(parcels), 0, Parcels::SPAN, access)
    }

    /// Faults `slice` of an on-demand region in ahead of its use, for writing if `write`.
    pub fn prefetch(&self, slice: Slice, write: bool) -> Result<(), Error> {
        let access = if write { Access::LOCAL_WRITE } else { Access::empty() };
        let regions = self.device.workers().regions();
        regions.prefetch(self.id, slice.0, access).or(Err(Error::BadAddress))
    }

    fn release(&self, key: u32) {
        if !self.device.nic().is_inherited() {
            self.device.workers().change_regions(|regions| regions.remove(key));
        }
    }

    fn insert(
        &self,
        bytes: Bytes,
        iova: u64,
        len: usize,
        access: Access,
    ) -> Result<MemoryRegion, Error> {
        self.device.nic().refuse_if_inherited()?;
        let (windows, stage) = (Arc::default(), OnceLock::new());
        let region = Arc::new(Region { domain: self.id, windows, stage, bytes, iova, len, access });
        let key = self.device.workers().change_regions(|all| all.insert_region(region.clone()))?;
        Ok(MemoryRegion { domain: self.clone(), region, key })
    }
}

fn check_request(iova: u64, len: usize, access: Access) -> Result<(), Error> {
    if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
        && !access.contains(Access::LOCAL_WRITE)
    {
        return Err(Error::invalid("remote writes and atomics need local write access too"));
    }
    match iova.checked_add(len as u64) {
        Some(_) => Ok(()),
        None => Err(Error::invalid("the region runs past the end of the address space")),
    }
}

/// Registered memory.
///
/// A peer can write it at any time, so it lends no references: bytes are copied in and out.
/// Dropping it waits for the device to finish any copy. Work that still names it then fails.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let region = domain.allocate(4096, Access::LOCAL_WRITE)?;
/// region.write(8, b"hello")?;
/// assert_eq!(region.to_vec(8..13)?, b"hello");
/// # Ok::<(), Error>(())
/// ```
pub struct MemoryRegion {
    domain: ProtectionDomain,
    region: Arc<Region>,
    key: u32,
}

impl MemoryRegion {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.region.len
    }

    /// Whether its length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its key, both local and remote.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// Whether a window is bound to it. Such a window shows nothing once the region is dropped.
    pub fn has_windows(&self) -> bool {
        Arc::strong_count(&self.region.windows) > 1
    }

    /// Becomes `new`, but keeps its key. An access by the device sees one or the other, whole.
    ///
    /// Fails with [`Error::Busy`] while a window is bound to either, or if either is staged.
    pub fn replace(&mut self, mut new: Self) -> Result<(), Error> {
        self.domain.device.nic().refuse_if_inherited()?;
        if !new.domain.device.is(&self.domain.device) {
            return Err(Error::invalid("the new region belongs to another device"));
        }
        self.domain.device.workers().change_regions(|regions| {
            if self.has_windows() || new.has_windows() {
                return Err(Error::Busy("a memory window is bound to the region".into()));
            }
            if self.is_staged() || new.is_staged() {
                return Err(Error::Busy("the region is staged".into()));
            }
            regions.replace_region(self.key, new.region.clone());
            Ok(())
        })?;
        std::mem::swap(&mut self.region, &mut new.region);
        std::mem::swap(&mut self.domain, &mut new.domain);
        Ok(())
    }

    /// What a peer needs in order to reach the byte at `offset`.
    pub fn remote(&self, offset: usize) -> Remote {
        Remote { addr: self.region.iova.wrapping_add(offset as u64), key: self.key }
    }

    /// Names `range` of the region, for a work request.
    ///
    /// # Panics
    ///
    /// If the range is not inside the region, or is longer than `u32::MAX`.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice {
        let range = self.resolve(range).expect("the range is inside the region");
        let len = range.len().try_into().expect("a slice is shorter than 4 GiB");
        Slice::new(self.remote(range.start).addr, len, self.key)
    }

    /// Copies the bytes at `offset` out.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.resolve(offset..offset.saturating_add(into.len()))?;
        self.region.read(offset, into).map_err(|_| Error::BadAddress)?;
        self.domain.device.workers().acknowledge_seen();
        Ok(())
    }

    /// Copies `range` out.
    pub fn to_vec(&self, range: impl RangeBounds<usize>) -> Result<Vec<u8>, Error> {
        let range = self.resolve(range)?;
        let mut bytes = vec![0; range.len()];
        self.read(range.start, &mut bytes).map(|()| bytes)
    }

    /// Copies `bytes` in at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.resolve(offset..offset.saturating_add(bytes.len()))?;
        self.region.write(offset, bytes).map_err(|_| Error::BadAddress)
    }

    fn resolve(&self, range: impl RangeBounds<usize>) -> Result<Range<usize>, Error> {
        let len = self.len();
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        if start > end || end > len {
            return Err(Error::invalid(format!(
                "{start}..{end} is outside a region of {len} bytes"
            )));
        }
        Ok(start..end)
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        self.domain.release(self.key);
    }
}

impl std::fmt::Debug for MemoryRegion {
    /// The key is a secret, so it is left out.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.region.fmt(f)
    }
}
