//! Notes which descriptors are worth a closer look, so that calls on the others cost nothing.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// It is not told when a descriptor closes, so the closer look has the last word.
pub struct FdSet {
    used: AtomicBool,
    words: [AtomicU64; 1024],
    /// Stands for all descriptors beyond the words.
    has_high: AtomicBool,
}

impl FdSet {
    pub const fn new() -> Self {
        Self {
            used: AtomicBool::new(false),
            words: [const { AtomicU64::new(0) }; _],
            has_high: AtomicBool::new(false),
        }
    }

    pub fn insert(&self, fd: c_int) {
        match self.place(fd) {
            Some((word, bit)) => _ = word.fetch_or(bit, Relaxed),
            None if fd < 0 => return,
            None => self.has_high.store(true, Relaxed),
        }
        self.used.store(true, Relaxed);
    }

    pub fn remove(&self, fd: c_int) {
        self.place(fd).inspect(|(word, bit)| _ = word.fetch_and(!bit, Relaxed));
    }

    #[inline]
    pub fn may_contain(&self, fd: c_int) -> bool {
        match self.place(fd) {
            Some((word, bit)) => word.load(Relaxed) & bit != 0,
            None => fd >= 0 && self.has_high.load(Relaxed),
        }
    }

    pub fn was_used(&self) -> bool {
        self.used.load(Relaxed)
    }

    #[inline]
    fn place(&self, fd: c_int) -> Option<(&AtomicU64, u64)> {
        let fd = fd.cast_unsigned() as usize;
        Some((self.words.get(fd / 64)?, 1 << (fd % 64)))
    }
}
