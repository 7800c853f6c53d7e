//! Memory that is shared with the kernel or another process, and withheld from forked children: a
//! mapping would keep its socket open there.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::{io, ptr};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use crate::descriptors::read_file;
use crate::fork::Change;

#[derive(Debug)]
pub struct Mapping {
    base: usize,
    len: usize,
}

impl Mapping {
    /// `file` must never hold fewer than `len` bytes.
    pub fn new(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let _change = Change::begin();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
        let mapping = Self { base: base.expose_provenance(), len };
        withhold(mapping.base..mapping.base + len)?;
        Ok(mapping)
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4));
        // SAFETY: the word is aligned and mapped, and any bits will do.
        unsafe { AtomicU32::from_ptr(self.pointer(offset, 4).cast()) }
    }

    /// Copies out bytes that another process could be changing.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let from = self.pointer(offset, into.len());
        // SAFETY: the bytes are mapped, and any will do.
        unsafe { ptr::copy_nonoverlapping(from, into.as_mut_ptr(), into.len()) };
    }

    /// # Safety
    ///
    /// The bytes must be the caller's alone while the result lives.
    #[allow(clippy::mut_from_ref)]
    #[inline]
    pub unsafe fn bytes(&self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: the bytes are mapped, and the caller has them.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(offset, len), len) }
    }

    #[inline]
    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        ptr::with_exposed_provenance_mut(self.base + offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        let _ = unsafe { munmap(self.pointer(0, 0).cast(), self.len) };
    }
}

/// Leaves `range` out of forked children.
pub fn withhold(range: Range<usize>) -> io::Result<()> {
    let start = ptr::with_exposed_provenance_mut(range.start);
    // SAFETY: this advice changes nothing in this process.
    Ok(unsafe { madvise(start, range.len(), Advice::LinuxDontFork) }?)
}

/// Withholds the rings that libxdp has mapped from `sockets`. Only `/proc` tells where they are;
/// without it, a child keeps the queues busy until it execs or exits.
pub fn withhold_mappings_of(sockets: &[BorrowedFd<'_>]) {
    let inodes = sockets.iter().flat_map(rustix::fs::fstat).map(|status| status.st_ino);
    let names: Vec<_> = inodes.map(|inode| format!(" socket:[{inode}]")).collect();
    let maps = read_file("/proc/thread-self/maps").unwrap_or_default();
    for line in maps.lines() {
        if names.iter().any(|name| line.ends_with(name))
            && let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16))
            && let (Some(Ok(start)), Some(Ok(end))) = (bounds.next(), bounds.next())
        {
            let _ = withhold(start..end);
        }
    }
}
