//! Memory that is shared with the kernel or another process, and withheld from forked children: a
//! mapping would keep its socket open there.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::{io, ptr};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::fork::Change;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A file, and an offset into it. `None` stands for fresh zeros.
type Source<'a> = Option<(BorrowedFd<'a>, u64)>;

#[derive(Debug)]
pub struct Mapping {
    base: usize,
    len: usize,
}

impl Mapping {
    /// Maps `len` bytes of `file` from `offset` on. It must never hold fewer.
    pub fn at(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        Self::new(Some((file, offset)), len, MapFlags::empty())
    }

    pub fn anonymous(len: usize) -> io::Result<Self> {
        Self::new(None, len, MapFlags::empty())
    }

    /// As [`anonymous`](Self::anonymous), on reserved huge pages.
    pub fn huge(len: usize) -> io::Result<Self> {
        Self::new(None, len, MapFlags::HUGETLB)
    }

    fn new(source: Source<'_>, len: usize, flags: MapFlags) -> io::Result<Self> {
        let _change = Change::begin();
        // SAFETY: without `FIXED`, the kernel picks an unused address.
        let base = unsafe { map(ptr::null_mut(), len, flags, source) }?;
        let mapping = Self { base: base.expose_provenance(), len };
        withhold_from_children(base, len)?;
        Ok(mapping)
    }

    /// Maps `source` over the page with this index. Other threads see the old page or the new.
    ///
    /// # Safety
    ///
    /// No reference into the page may exist, other than to atomics.
    pub unsafe fn replace_page(&self, index: usize, source: Source<'_>) -> io::Result<()> {
        let (_change, len) = (Change::begin(), page_size());
        // SAFETY: the page is within this mapping, and the caller vouches for its users.
        let page = unsafe { map(self.pointer(index * len, len), len, MapFlags::FIXED, source) }?;
        withhold_from_children(page, len)
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.base)
    }

    pub fn len(&self) -> usize {
        self.len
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
    pub fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= self.len.checked_sub(offset).expect("it starts within the mapping"));
        self.start().wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        let _ = unsafe { munmap(self.start().cast(), self.len) };
    }
}

/// # Safety
///
/// As for `mmap`.
unsafe fn map(at: *mut u8, len: usize, flags: MapFlags, source: Source<'_>) -> io::Result<*mut u8> {
    let flags = flags | MapFlags::SHARED;
    // SAFETY: the caller vouches for the address and the flags.
    let base = unsafe {
        match source {
            Some((file, offset)) => mmap(at.cast(), len, READ_WRITE, flags, file, offset),
            None => mmap_anonymous(at.cast(), len, READ_WRITE, flags),
        }
    };
    Ok(base?.cast())
}

fn withhold_from_children(start: *mut u8, len: usize) -> io::Result<()> {
    // SAFETY: this advice changes nothing in this process.
    Ok(unsafe { madvise(start.cast(), len, Advice::LinuxDontFork) }?)
}

pub fn page_size() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
