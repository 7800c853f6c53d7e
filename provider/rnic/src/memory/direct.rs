//! The regions that a plain copy reaches, each with all that the copy checks in one place.
//!
//! [`Regions`](super::Regions) has them too, and answers for every access that is not found here.

use std::sync::Arc;

use super::foreign::Foreign;
use super::region::{Bytes, Region};
use crate::Access;

#[derive(Debug, Default)]
pub(super) struct DirectRegions {
    /// By the bits of a key above its low byte. Their number is a power of two.
    slots: Box<[Option<Direct>]>,
    mask: u32,
}

#[derive(Debug)]
pub(super) struct Direct {
    key: u32,
    access: Access,
    domain: u64,
    iova: u64,
    pub memory: Foreign,
    pub region: Arc<Region>,
}

impl DirectRegions {
    /// Takes a region if it is the program's own memory. No other may have the top 24 bits of `key`.
    pub fn insert(&mut self, key: u32, region: &Arc<Region>) {
        let Bytes::Foreign(memory) = &region.bytes else { return };
        while !matches!(self.slots.get(self.index(key)), Some(None)) {
            self.grow();
        }
        let (Region { access, domain, iova, .. }, region) = (&**region, region.clone());
        let (access, domain, iova, memory) = (*access, *domain, *iova, memory.clone());
        self.slots[self.index(key)] = Some(Direct { key, access, domain, iova, memory, region });
    }

    /// This ends at the length of the table of keys, in which no two share a slot.
    fn grow(&mut self) {
        let len = (2 * self.slots.len()).max(1);
        self.mask = len as u32 - 1;
        let old = std::mem::replace(&mut self.slots, (0..len).map(|_| None).collect());
        for direct in old.into_iter().flatten() {
            let index = self.index(direct.key);
            self.slots[index] = Some(direct);
        }
    }

    pub fn remove(&mut self, key: u32) {
        if let Some(slot) = self.slots.get_mut(self.index(key)) {
            slot.take_if(|direct| direct.key >> 8 == key >> 8);
        }
    }

    #[inline(always)]
    fn index(&self, key: u32) -> usize {
        (key >> 8 & self.mask) as usize
    }

    /// The region that `key` names, if `domain` has `access` to it.
    #[inline(always)]
    pub fn get(&self, domain: u64, key: u32, access: Access) -> Option<&Direct> {
        let direct = self.slots.get(self.index(key))?.as_ref()?;
        let is_allowed = !direct.memory.is_on_demand()
            && direct.key == key
            && direct.domain == domain
            && direct.access.contains(access);
        is_allowed.then_some(direct)
    }
}

impl Direct {
    /// An address below the region gives an offset beyond its end, since no region wraps around.
    #[inline(always)]
    pub fn offset(&self, addr: u64) -> usize {
        addr.wrapping_sub(self.iova) as usize
    }
}
