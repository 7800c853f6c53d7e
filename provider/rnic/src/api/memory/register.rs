//! Registering the program's own memory.

use super::{MemoryRegion, ProtectionDomain};
use crate::memory::{Bytes, Foreign};
use crate::{Access, Error};

impl ProtectionDomain {
    /// Registers `len` bytes of the program's own memory at `base`. Work requests and peers call
    /// its first byte `iova`, which is usually `base`.
    ///
    /// Fails with [`Error::BadAddress`] if the memory is not mapped, or is read-only while
    /// `access` allows writing.
    ///
    /// A page that is unmapped, replaced or discarded through the C library or its allocator is
    /// lost to the region for good, and reaching it is an access error. So is reaching one that is
    /// protected, or beyond the end of its file. To that end, the first call
    /// [hooks the C library](crate::hook_memory_calls) and installs fault handlers. Where that is
    /// not possible, every call fails with [`Error::Unhooked`].
    ///
    /// # Safety
    ///
    /// Until the region is dropped, the device reads the memory, and writes it if `access` allows,
    /// from any thread at any time; so no Rust reference to bytes that it may be using can exist.
    /// That holds too for whatever comes to lie there without rfx seeing the pages go:
    ///
    /// - An allocator gives out freed memory again, mostly without unmapping it.
    /// - A system call that bypasses the C library, as those of `rustix` do, is not seen.
    pub unsafe fn register(
        &self,
        base: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<MemoryRegion, Error> {
        super::check_request(iova, len, access)?;
        // SAFETY: the caller's promise.
        let foreign = unsafe { Foreign::pages(base, len, access) }?;
        self.insert(Bytes::Foreign(foreign), iova, len, access)
    }

    /// As [`Self::register`], but the memory need not be mapped: reaching a hole is an access
    /// error. That costs a system call for each packet.
    ///
    /// # Safety
    ///
    /// The device reads whatever is mapped in the range, and writes it if `access` allows, from
    /// any thread at any time; so no Rust reference to bytes that it may be using can exist.
    pub unsafe fn register_on_demand(
        &self,
        base: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<MemoryRegion, Error> {
        super::check_request(iova, len, access)?;
        // SAFETY: the caller's promise.
        let foreign = unsafe { Foreign::on_demand(base, len) }?;
        self.insert(Bytes::Foreign(foreign), iova, len, access)
    }
}
