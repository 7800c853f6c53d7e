//! Copying to and from lent memory.

use std::ptr;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::{Lent, Unreachable};

impl Lent {
    /// # Safety
    ///
    /// As many bytes at `from` as `into` holds are lent.
    #[inline(always)]
    pub unsafe fn read(&self, from: *const u8, into: &mut [u8]) -> Result<(), Unreachable> {
        // SAFETY: the caller's promise. `into` is a reference, so it is not lent.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if let Some(result) = self.copy_short(from, (into.as_mut_ptr(), from), into.len(), 0) {
                return result;
            }
            self.read_with_checkpoint(from, into)
        }
    }

    /// Programs poll on a message's last byte or word. So its [`last_unit`] is stored whole, and
    /// after all the rest.
    ///
    /// # Safety
    ///
    /// As many bytes at `to` as `bytes` holds are lent, and may be written.
    #[inline(always)]
    pub unsafe fn write(&self, to: *mut u8, bytes: &[u8]) -> Result<(), Unreachable> {
        // SAFETY: the caller's promise. `bytes` is a reference, so it is not lent.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if let Some(result) =
                self.copy_short(to, (to, bytes.as_ptr()), bytes.len(), last_unit(to, bytes.len()))
            {
                return result;
            }
            self.write_with_checkpoint(to, bytes)
        }
    }

    #[inline(never)]
    unsafe fn read_with_checkpoint(
        &self,
        from: *const u8,
        into: &mut [u8],
    ) -> Result<(), Unreachable> {
        let (to, len) = (into.as_mut_ptr(), into.len());
        // SAFETY: `into` is a reference, so it is not lent. A copy can be abandoned.
        unsafe { self.access(from, len, move || ptr::copy_nonoverlapping(from, to, len)) }
    }

    #[inline(never)]
    unsafe fn write_with_checkpoint(&self, to: *mut u8, bytes: &[u8]) -> Result<(), Unreachable> {
        // SAFETY: `bytes` is a reference, so it is not lent, and `unit` ends up aligned for its
        // length. A copy can be abandoned.
        unsafe {
            self.access(to, bytes.len(), move || {
                let (body, unit) = bytes.split_at(bytes.len() - last_unit(to, bytes.len()));
                ptr::copy_nonoverlapping(body.as_ptr(), to, body.len());
                store_whole(to.add(body.len()), unit);
            })
        }
    }
}

/// The length of the widest aligned unit of 1, 2, 4 or 8 bytes that ends the `len` bytes at `at`.
#[inline]
pub fn last_unit(at: *const u8, len: usize) -> usize {
    let end = at.addr().wrapping_add(len) | 8;
    let aligned = end & end.wrapping_neg();
    if aligned > len {
        std::hint::cold_path();
        return len.checked_ilog2().map_or(0, |bits| 1 << bits);
    }
    aligned
}

/// Stores a unit at once, after everything that this thread has stored before.
///
/// # Safety
///
/// `to` is writable, and aligned for the unit.
#[inline]
unsafe fn store_whole(to: *mut u8, unit: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Ok(word) = unit.try_into() {
            AtomicU64::from_ptr(to.cast()).store(u64::from_ne_bytes(word), Release);
        } else if let Ok(word) = unit.try_into() {
            AtomicU32::from_ptr(to.cast()).store(u32::from_ne_bytes(word), Release);
        } else if let Ok(word) = unit.try_into() {
            AtomicU16::from_ptr(to.cast()).store(u16::from_ne_bytes(word), Release);
        } else if let [byte] = *unit {
            AtomicU8::from_ptr(to).store(byte, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_unit_is_the_widest_that_is_aligned_and_fits() {
        for (at, len) in (0..16).flat_map(|at| (0..20).map(move |len| (at, len))) {
            let fits = |&unit: &usize| unit <= len && (at + len).is_multiple_of(unit);
            let widest = [8, 4, 2, 1].into_iter().find(fits).unwrap_or(0);
            assert_eq!(last_unit(ptr::without_provenance(at), len), widest);
        }
    }
}
