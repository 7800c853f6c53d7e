//! A region whose bytes are buffers that move in and out of it, so that none has to be copied.

use rfx_transport::Fault;

use crate::sync::Mutex;

/// Each parcel has 4 GiB of the region's addresses, of which only its own length can be reached.
#[derive(Debug, Default)]
pub(crate) struct Parcels {
    slots: Mutex<slab::Slab<Vec<u8>>>,
    /// A write at a parcel's end makes it longer.
    is_elastic: bool,
}

impl Parcels {
    /// The length of the region.
    pub const SPAN: usize = 1 << 56;

    pub fn elastic() -> Self {
        Self { is_elastic: true, ..Self::default() }
    }

    /// Returns the offset at which `bytes` now lie.
    pub fn insert(&self, bytes: Vec<u8>) -> usize {
        self.slots.lock().insert(bytes) << 32
    }

    /// Takes out the parcel that starts at `offset`.
    pub fn remove(&self, offset: usize) -> Option<Vec<u8>> {
        self.slots.lock().try_remove(offset >> 32)
    }

    /// Shows `look` the `len` bytes at `offset`.
    pub fn inspect(
        &self,
        offset: usize,
        len: usize,
        look: impl FnOnce(&mut [u8]),
    ) -> Result<(), Fault> {
        let (mut slots, start) = (self.slots.lock(), offset as u32 as usize);
        let parcel = slots.get_mut(offset >> 32).ok_or(Fault)?;
        parcel.get_mut(start..start + len).map(look).ok_or(Fault)
    }

    pub fn write(&self, offset: usize, from: &[u8]) -> Result<(), Fault> {
        let (mut slots, start) = (self.slots.lock(), offset as u32 as usize);
        let parcel = slots.get_mut(offset >> 32).ok_or(Fault)?;
        if self.is_elastic && start == parcel.len() {
            parcel.try_reserve(from.len()).or(Err(Fault))?;
            parcel.extend_from_slice(from);
        } else {
            parcel.get_mut(start..start + from.len()).ok_or(Fault)?.copy_from_slice(from);
        }
        Ok(())
    }
}
