//! Memory that the program owns and has lent to the device.
//!
//! The program can touch it at any moment, as it can under a hardware NIC, so no reference to it
//! is ever made: bytes are copied in and out through raw pointers.

use std::hint::cold_path;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::{io, ptr};

use rfx_transport::Fault;
use rfx_usermem::checkers::memcheck;
use rfx_usermem::{Lent, last_unit, page_size};

use crate::{Access, Error};

#[derive(Debug, Clone)]
pub(crate) struct Foreign {
    base: *mut u8,
    len: usize,
    lent: Lent,
    /// A peer may name any address in the range, mapped or not, so the kernel makes the copies.
    on_demand: bool,
    /// A read is nothing but a copy. One test thus passes over all the rare cases.
    reads_plainly: bool,
}

// SAFETY: `register`'s caller has lent the memory to every thread of the device.
unsafe impl Send for Foreign {}
// SAFETY: as for `Send`, and no method relies on what the bytes hold.
unsafe impl Sync for Foreign {}

impl Foreign {
    /// # Safety
    ///
    /// As for [`ProtectionDomain::register`](crate::ProtectionDomain::register).
    pub unsafe fn pages(base: *mut u8, len: usize, access: Access) -> Result<Self, Error> {
        populate(base, len, access.contains(Access::LOCAL_WRITE)).map_err(|error| {
            match error.raw_os_error() {
                _ if populate_is_missing() => {
                    Error::invalid("registering needs Linux 5.14 or later")
                }
                Some(libc::ENOMEM | libc::EINVAL | libc::EFAULT) => Error::BadAddress,
                _ => Error::system("fault the memory in")(error),
            }
        })?;
        let lent = Lent::pages(base.addr()..base.addr() + len).map_err(Error::Unhooked)?;
        Ok(Self { base, len, lent, on_demand: false, reads_plainly: !memcheck::is_running() })
    }

    /// # Safety
    ///
    /// As for [`ProtectionDomain::register_on_demand`](crate::ProtectionDomain::register_on_demand).
    pub unsafe fn on_demand(base: *mut u8, len: usize) -> Result<Self, Error> {
        base.addr().checked_add(len).ok_or(Error::BadAddress)?;
        Ok(Self { base, len, lent: Lent::on_demand(), on_demand: true, reads_plainly: false })
    }

    #[inline(always)]
    pub fn is_on_demand(&self) -> bool {
        self.on_demand
    }

    pub fn prefetch(&self, offset: usize, len: usize, access: Access) -> Result<(), Fault> {
        populate(self.at(offset, len)?, len, access.contains(Access::LOCAL_WRITE)).or(Err(Fault))
    }

    /// The address of `len` bytes at `offset`, if they lie inside.
    #[inline(always)]
    pub fn at(&self, offset: usize, len: usize) -> Result<*mut u8, Fault> {
        if self.len.checked_sub(offset).is_none_or(|room| room < len) {
            cold_path();
            return Err(Fault);
        }
        Ok(self.base.wrapping_add(offset))
    }

    #[inline(always)]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Fault> {
        let from = self.at(offset, into.len())?;
        if !self.reads_plainly {
            return self.read_with_care(from, into);
        }
        // SAFETY: the range is inside the lent memory.
        unsafe { self.lent.read(from, into) }.or(Err(Fault))
    }

    /// `from` is the result of [`Self::at`].
    #[inline(never)]
    fn read_with_care(&self, from: *const u8, into: &mut [u8]) -> Result<(), Fault> {
        let result = match self.on_demand {
            true => kernel_copy(into.as_mut_ptr(), from, into.len()),
            // SAFETY: the range is inside the lent memory.
            false => unsafe { self.lent.read(from, into) }.or(Err(Fault)),
        };
        memcheck::accept(into);
        result
    }

    /// The caller has checked that the region may be written. The [`last_unit`] is stored last.
    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Fault> {
        let to = self.at(offset, bytes.len())?;
        if self.on_demand {
            return kernel_write(to, bytes);
        }
        // SAFETY: the range is inside the lent memory.
        unsafe { self.lent.write(to, bytes) }.or(Err(Fault))
    }

    /// Fails if writing the range would stop half way, at a page that is gone or protected.
    pub fn check_writable(&self, offset: usize, len: usize) -> Result<(), Fault> {
        if self.on_demand {
            return self.prefetch(offset, len, Access::LOCAL_WRITE);
        }
        let at = self.at(offset, len)?;
        // SAFETY: each byte is inside the lent memory and keeps its value, so the loop can be
        // abandoned.
        unsafe {
            self.lent.access(at, len, move || {
                for offset in (0..len).step_by(page_size()).chain(len.checked_sub(1)) {
                    // A store of a byte's own value, which undoes no one else's store.
                    AtomicU8::from_ptr(at.add(offset)).update(
                        Relaxed,
                        Relaxed,
                        std::hint::black_box,
                    );
                }
            })
        }
        .or(Err(Fault))
    }

    /// The caller has checked that the region may be written. `change` only computes.
    pub fn update(&self, offset: usize, change: impl Fn(u64) -> u64) -> Result<u64, Fault> {
        let at = self.at(offset, 8)?;
        let (word, change) = (at.cast::<u64>(), &change);
        // The kernel has no atomic copy, so it is only asked whether the word can be written.
        if !word.is_aligned() || self.on_demand && populate(at, 8, true).is_err() {
            return Err(Fault);
        }
        // SAFETY: the word is aligned and inside the lent memory, and an update can be abandoned.
        unsafe {
            self.lent
                .access(at, 8, move || AtomicU64::from_ptr(word).update(AcqRel, Acquire, change))
        }
        .or(Err(Fault))
    }
}

#[inline(never)]
fn kernel_write(to: *mut u8, bytes: &[u8]) -> Result<(), Fault> {
    let (body, tail) = bytes.split_at(bytes.len() - last_unit(to, bytes.len()));
    kernel_copy(to, body.as_ptr(), body.len())?;
    std::sync::atomic::fence(Release);
    kernel_copy(to.wrapping_add(body.len()), tail.as_ptr(), tail.len())
}

/// Copies within this process, and fails where a plain copy would crash. The call is a read, since
/// memcheck knows only of what happens on the local side.
#[inline(never)]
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
        match unsafe { libc::process_vm_readv(libc::gettid(), &to, 1, &from, 1, 0) } {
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
