//! Memory that the program owns and has lent to the device.
//!
//! The program can touch it at any moment, as it can under a hardware NIC, so no reference to it
//! is ever made: bytes are copied in and out through raw pointers.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use std::{io, ptr};

use rfx_transport::Fault;

use super::{Bytes, MemoryRegion, ProtectionDomain};
use crate::{Access, Error};

#[derive(Debug)]
pub(super) struct Foreign {
    base: *mut u8,
    len: usize,
    /// The kernel makes the copies, so that a hole is an error and not a signal.
    pub checked: bool,
}

// SAFETY: `register`'s caller has lent the memory to every thread of the device.
unsafe impl Send for Foreign {}
// SAFETY: as for `Send`, and no method relies on what the bytes hold.
unsafe impl Sync for Foreign {}

impl ProtectionDomain {
    /// Registers `len` bytes of the program's own memory at `base`. Work requests and peers call
    /// its first byte `iova`, which is usually `base`.
    ///
    /// Fails with [`Error::BadAddress`] if the memory is not mapped, or is read-only while
    /// `access` allows writing. Its pages are faulted in, but not pinned.
    ///
    /// # Safety
    ///
    /// Until the region is dropped, the memory must stay mapped with those rights. The device
    /// reads it, and writes it if `access` allows, from any thread at any time; so no Rust
    /// reference to bytes that it may be using can exist.
    pub unsafe fn register(
        &self,
        base: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<MemoryRegion, Error> {
        super::check_request(iova, len, access)?;
        populate(base, len, access.contains(Access::LOCAL_WRITE)).map_err(|error| {
            match error.raw_os_error() {
                _ if populate_is_missing() => {
                    Error::invalid("registering needs Linux 5.14 or later")
                }
                Some(libc::ENOMEM | libc::EINVAL | libc::EFAULT) => Error::BadAddress,
                _ => Error::system("fault the memory in")(error),
            }
        })?;
        let checked = self.device.engine().config.checked_memory;
        self.insert(Bytes::Foreign(Foreign { base, len, checked }), iova, len, access)
    }

    /// As [`Self::register`], but the memory need not be mapped: reaching a hole is an access
    /// error. That costs a system call for each packet.
    ///
    /// # Safety
    ///
    /// The device reads whatever is mapped in the range, and writes it if `access` allows, from
    /// any thread at any time; so no Rust reference to bytes that it may be using can exist. A
    /// page must not be unmapped or protected just while a peer's atomic or ATOMIC WRITE is on it.
    pub unsafe fn register_on_demand(
        &self,
        base: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<MemoryRegion, Error> {
        super::check_request(iova, len, access)?;
        base.addr().checked_add(len).ok_or(Error::BadAddress)?;
        self.insert(Bytes::Foreign(Foreign { base, len, checked: true }), iova, len, access)
    }
}

impl Foreign {
    pub fn prefetch(&self, offset: usize, len: usize, access: Access) -> Result<(), Fault> {
        populate(self.at(offset, len)?, len, access.contains(Access::LOCAL_WRITE)).or(Err(Fault))
    }

    /// The address of `len` bytes at `offset`, if they lie inside.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> Result<*mut u8, Fault> {
        let inside = offset.checked_add(len).is_some_and(|end| end <= self.len);
        if inside { Ok(self.base.wrapping_add(offset)) } else { Err(Fault) }
    }

    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Fault> {
        let from = self.at(offset, into.len())?;
        if self.checked {
            return kernel_copy(into.as_mut_ptr(), from, into.len());
        }
        // SAFETY: the range is inside the lent memory, and `into` is a reference, so it is not.
        unsafe { ptr::copy_nonoverlapping(from, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// The caller has checked that the region may be written.
    ///
    /// Programs poll on a message's last byte or word. So the widest aligned unit that ends the
    /// range is stored whole, and after all the rest.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Fault> {
        let to = self.at(offset, bytes.len())?;
        let end = to.addr().wrapping_add(bytes.len());
        let fits = |&unit: &usize| unit <= bytes.len() && end.is_multiple_of(unit);
        let Some(unit) = [8, 4, 2, 1].into_iter().find(fits) else { return Ok(()) };
        let (body, tail) = bytes.split_at(bytes.len() - unit);
        let last = to.wrapping_add(body.len());
        if self.checked {
            kernel_copy(to, body.as_ptr(), body.len())?;
            std::sync::atomic::fence(Release);
            return kernel_copy(last, tail.as_ptr(), unit);
        }
        // SAFETY: the range is inside the lent memory, which `bytes` is not, and `last` is
        // aligned for a unit of `tail`'s length.
        unsafe {
            ptr::copy_nonoverlapping(body.as_ptr(), to, body.len());
            match *tail {
                [a] => AtomicU8::from_ptr(last).store(a, Release),
                [a, b] => {
                    AtomicU16::from_ptr(last.cast()).store(u16::from_ne_bytes([a, b]), Release)
                }
                [a, b, c, d] => {
                    AtomicU32::from_ptr(last.cast())
                        .store(u32::from_ne_bytes([a, b, c, d]), Release);
                }
                _ => {
                    let word = tail.as_ptr().cast::<u64>().read_unaligned();
                    AtomicU64::from_ptr(last.cast()).store(word, Release);
                }
            }
        }
        Ok(())
    }

    /// The caller has checked that the region may be written.
    pub fn update(&self, offset: usize, change: impl Fn(u64) -> u64) -> Result<u64, Fault> {
        let at = self.at(offset, 8)?;
        let word = at.cast::<u64>();
        // The kernel has no atomic copy, so even checked memory is only probed.
        if !word.is_aligned() || self.checked && populate(at, 8, true).is_err() {
            return Err(Fault);
        }
        // SAFETY: the word is aligned, and inside the lent memory.
        let word = unsafe { AtomicU64::from_ptr(word) };
        let (Ok(original) | Err(original)) =
            word.fetch_update(AcqRel, Acquire, |original| Some(change(original)));
        Ok(original)
    }
}

/// Copies within this process, and fails where a plain copy would crash.
fn kernel_copy(to: *mut u8, from: *const u8, len: usize) -> Result<(), Fault> {
    let mut done = 0;
    // One call moves a little less than 2 GiB at most.
    while done < len {
        let rest = |at: *mut u8| libc::iovec {
            iov_base: at.wrapping_add(done).cast(),
            iov_len: len - done,
        };
        let (to, from) = (rest(to), rest(from.cast_mut()));
        // SAFETY: the kernel checks both ranges, and each caller passes a `to` that it may write.
        match unsafe { libc::process_vm_writev(libc::gettid(), &from, 1, &to, 1, 0) } {
            ..=0 => return Err(Fault),
            copied => done += copied.cast_unsigned(),
        }
    }
    Ok(())
}

/// Faults the range in as a read or a write would, without making one.
fn populate(base: *mut u8, len: usize, write: bool) -> io::Result<()> {
    if len == 0 {
        return Ok(());
    }
    let skew = base.addr() % page_size();
    let len = len.checked_add(skew).ok_or(io::Error::from_raw_os_error(libc::ENOMEM))?;
    let advice = if write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: this advice changes no byte and no mapping.
    match unsafe { libc::madvise(base.wrapping_sub(skew).cast(), len, advice) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn populate_is_missing() -> bool {
    // SAFETY: an empty range touches nothing; only the advice is looked at.
    unsafe { libc::madvise(ptr::null_mut(), 0, libc::MADV_POPULATE_READ) != 0 }
}

fn page_size() -> usize {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_copies_the_longest_message_whole() {
        const LEN: usize = 1 << 31;
        let (mut to, mut from) = (vec![0; LEN], vec![0; LEN]);
        (from[0], from[LEN - 1]) = (1, 2);
        assert!(kernel_copy(to.as_mut_ptr(), from.as_ptr(), LEN).is_ok());
        assert_eq!((to[0], to[LEN - 1]), (1, 2));
    }
}
