//! A protection domain's regions by key: every access by the device is checked here.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rfx_transport::{Atomic, Fault};
use rustc_hash::FxHashMap;

use super::foreign::Foreign;
use crate::limits::MAX_REGIONS;
use crate::sync::Mutex;
use crate::{Access, Error, sys};

pub(super) enum Bytes {
    /// Reached only by copying under the lock, so safe code cannot race with the device.
    Owned(Mutex<Box<[u8]>>),
    Foreign(Foreign),
}

pub(crate) struct Region {
    pub(super) bytes: Bytes,
    pub(super) iova: u64,
    pub(super) len: usize,
    pub(super) access: Access,
}

/// Its methods take offsets that [`Region::offset`] gave.
impl Region {
    /// Where `len` bytes at `addr` start, if they lie inside and `access` is allowed.
    #[inline]
    pub(super) fn offset(&self, addr: u64, len: usize, access: Access) -> Result<usize, Fault> {
        let offset = addr.checked_sub(self.iova).and_then(|offset| usize::try_from(offset).ok());
        let inside = |offset: &usize| offset.checked_add(len).is_some_and(|end| end <= self.len);
        offset.filter(|offset| inside(offset) && self.access.contains(access)).ok_or(Fault)
    }

    #[inline]
    pub(super) fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Fault> {
        match &self.bytes {
            Bytes::Owned(bytes) => into.copy_from_slice(&bytes.lock()[offset..][..into.len()]),
            Bytes::Foreign(foreign) => foreign.read(offset, into)?,
        }
        Ok(())
    }

    #[inline]
    pub(super) fn write(&self, offset: usize, from: &[u8]) -> Result<(), Fault> {
        match &self.bytes {
            Bytes::Owned(bytes) => bytes.lock()[offset..][..from.len()].copy_from_slice(from),
            // Without this right, it may be a read-only mapping.
            Bytes::Foreign(_) if !self.access.contains(Access::LOCAL_WRITE) => return Err(Fault),
            Bytes::Foreign(foreign) => foreign.write(offset, from)?,
        }
        Ok(())
    }

    fn atomic(&self, offset: usize, op: Atomic) -> Result<u64, Fault> {
        match &self.bytes {
            Bytes::Owned(bytes) => {
                let mut bytes = bytes.lock();
                let word = bytes[offset..].first_chunk_mut().ok_or(Fault)?;
                let original = u64::from_ne_bytes(*word);
                *word = op.apply(original).to_ne_bytes();
                Ok(original)
            }
            Bytes::Foreign(foreign) => foreign.atomic(offset, op),
        }
    }
}

impl std::fmt::Debug for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { len, access, .. } = self;
        f.debug_struct("Region").field("len", len).field("access", access).finish_non_exhaustive()
    }
}

/// The device holds this table's read lock for as long as it touches any region, so a region is
/// out of its reach as soon as it is removed.
#[derive(Debug, Default)]
pub(crate) struct Regions(FxHashMap<u32, Arc<Region>>);

impl Regions {
    /// Returns the region's key, which is random: it is all that guards the memory from a peer.
    pub(super) fn insert(&mut self, region: Arc<Region>) -> Result<u32, Error> {
        if self.0.len() >= MAX_REGIONS as usize {
            return Err(Error::Exhausted("the protection domain has its limit of regions"));
        }
        loop {
            let key = sys::random();
            // Programs take 0 and all ones to mean "no key".
            if key != 0
                && key != u32::MAX
                && let Entry::Vacant(entry) = self.0.entry(key)
            {
                entry.insert(region);
                return Ok(key);
            }
        }
    }

    pub(super) fn remove(&mut self, key: u32) {
        self.0.remove(&key);
    }

    #[inline]
    fn find(
        &self,
        key: u32,
        addr: u64,
        len: usize,
        access: Access,
    ) -> Result<(&Region, usize), Fault> {
        let region = self.0.get(&key).ok_or(Fault)?;
        Ok((region, region.offset(addr, len, access)?))
    }

    #[inline]
    pub fn check(&self, key: u32, addr: u64, len: u32, access: Access) -> Result<(), Fault> {
        self.find(key, addr, len as usize, access).map(drop)
    }

    #[inline]
    pub fn read(&self, key: u32, addr: u64, into: &mut [u8], access: Access) -> Result<(), Fault> {
        let (region, offset) = self.find(key, addr, into.len(), access)?;
        region.read(offset, into)
    }

    #[inline]
    pub fn write(&self, key: u32, addr: u64, bytes: &[u8], access: Access) -> Result<(), Fault> {
        let (region, offset) = self.find(key, addr, bytes.len(), access)?;
        region.write(offset, bytes)
    }

    pub fn atomic(&self, key: u32, addr: u64, op: Atomic) -> Result<u64, Fault> {
        let (region, offset) = self.find(key, addr, 8, Access::REMOTE_ATOMIC)?;
        region.atomic(offset, op)
    }

    /// Copies out what a WRITE placed, for the program itself.
    pub fn read_back(&self, key: u32, addr: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.read(key, addr, into, Access::empty())
    }

    /// Where `addr` lies in the program's own memory.
    pub fn pointer(&self, key: u32, addr: u64, len: u32) -> Option<*mut u8> {
        match self.find(key, addr, len as usize, Access::empty()).ok()? {
            (Region { bytes: Bytes::Foreign(foreign), .. }, offset) => foreign.at(offset, 0).ok(),
            _ => None,
        }
    }
}
