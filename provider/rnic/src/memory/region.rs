//! A registered range of bytes.

use std::sync::{Arc, OnceLock};

use rfx_transport::Fault;

use super::foreign::Foreign;
use super::parcels::Parcels;
use super::stage::Stage;
use crate::Access;
use crate::sync::Mutex;

pub(crate) enum Bytes {
    /// Reached only by copying under the lock, so safe code cannot race with the device.
    Owned(Mutex<Box<[u8]>>),
    Foreign(Foreign),
    Parcels(Arc<Parcels>),
}

pub(crate) struct Region {
    pub domain: u64,
    /// Each window that is bound to it holds a clone.
    pub windows: Arc<()>,
    pub stage: OnceLock<Box<Stage>>,
    pub bytes: Bytes,
    pub iova: u64,
    pub len: usize,
    pub access: Access,
}

/// Its methods take offsets that [`Region::offset`] gave.
impl Region {
    /// Where `len` bytes at `addr` start, if they lie inside and `access` is allowed.
    #[inline]
    pub fn offset(&self, addr: u64, len: usize, access: Access) -> Result<usize, Fault> {
        let offset = addr.checked_sub(self.iova).and_then(|offset| usize::try_from(offset).ok());
        let inside = |offset: &usize| offset.checked_add(len).is_some_and(|end| end <= self.len);
        offset.filter(|offset| inside(offset) && self.access.contains(access)).ok_or(Fault)
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Fault> {
        match self.stage.get() {
            None => self.copy_out(offset, into),
            Some(stage) => stage.look(|| self.copy_out(offset, into)),
        }
    }

    pub fn write(&self, offset: usize, from: &[u8]) -> Result<(), Fault> {
        let Some(stage) = self.stage.get() else { return self.copy_in(offset, from) };
        stage.change(self, offset..offset + from.len(), || {
            self.check_writable(offset, from.len())?;
            self.copy_in(offset, from)
        })
    }

    /// Without this right, the program's memory may be a read-only mapping.
    #[inline]
    fn is_writable(&self) -> bool {
        self.access.contains(Access::LOCAL_WRITE)
    }

    #[inline]
    pub fn changing<T>(&self, offset: usize, len: usize, change: impl FnOnce() -> T) -> T {
        match self.stage.get() {
            None => change(),
            Some(stage) => stage.change(self, offset..offset + len, change),
        }
    }

    #[inline]
    pub fn copy_out(&self, offset: usize, into: &mut [u8]) -> Result<(), Fault> {
        match &self.bytes {
            Bytes::Owned(bytes) => into.copy_from_slice(&bytes.lock()[offset..][..into.len()]),
            Bytes::Foreign(foreign) => foreign.read(offset, into)?,
            Bytes::Parcels(parcels) => {
                parcels.inspect(offset, into.len(), |it| into.copy_from_slice(it))?
            }
        }
        Ok(())
    }

    #[inline]
    pub fn copy_in(&self, offset: usize, from: &[u8]) -> Result<(), Fault> {
        match &self.bytes {
            Bytes::Owned(bytes) => bytes.lock()[offset..][..from.len()].copy_from_slice(from),
            Bytes::Foreign(_) if !self.is_writable() => return Err(Fault),
            Bytes::Foreign(foreign) => foreign.write(offset, from)?,
            Bytes::Parcels(parcels) => parcels.write(offset, from)?,
        }
        Ok(())
    }

    /// Fails if writing the range would stop half way.
    pub fn check_writable(&self, offset: usize, len: usize) -> Result<(), Fault> {
        match &self.bytes {
            Bytes::Owned(_) => Ok(()),
            Bytes::Parcels(parcels) => parcels.inspect(offset, len, |_| {}),
            Bytes::Foreign(foreign) => foreign.check_writable(offset, len),
        }
    }

    /// Shows a range to `look`, in multiples of 4096 bytes.
    pub fn inspect(
        &self,
        offset: usize,
        len: usize,
        look: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Fault> {
        match &self.bytes {
            Bytes::Owned(bytes) => look(&bytes.lock()[offset..][..len]),
            Bytes::Parcels(parcels) => parcels.inspect(offset, len, |it| look(it))?,
            Bytes::Foreign(foreign) => {
                let mut piece = [0; 4096];
                for done in (0..len).step_by(piece.len()) {
                    let piece = &mut piece[..(len - done).min(4096)];
                    foreign.read(offset + done, piece)?;
                    look(piece);
                }
            }
        }
        Ok(())
    }

    /// Changes a word atomically, and returns what it was.
    pub fn update(&self, offset: usize, change: impl Fn(u64) -> u64) -> Result<u64, Fault> {
        self.changing(offset, 8, || match &self.bytes {
            Bytes::Owned(bytes) => {
                let mut bytes = bytes.lock();
                let word = bytes[offset..].first_chunk_mut().ok_or(Fault)?;
                let original = u64::from_ne_bytes(*word);
                *word = change(original).to_ne_bytes();
                Ok(original)
            }
            Bytes::Foreign(foreign) => foreign.update(offset, change),
            // No peer is given such a region's key.
            Bytes::Parcels(_) => Err(Fault),
        })
    }
}

impl std::fmt::Debug for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { len, access, .. } = self;
        f.debug_struct("Region").field("len", len).field("access", access).finish_non_exhaustive()
    }
}
