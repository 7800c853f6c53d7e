//! Tells whether any incoming ring has frames, without a lock.
//!
//! A ring is unmapped when its peer goes, so a thread without a lock cannot safely look at it.
//! Instead each ring's page of control words is mapped a second time, over a page of a table that
//! lasts as long as the link. Zeros take its place afterwards, and they read as an empty ring.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::ring::{READ, WRITTEN};
use crate::mapping::{Mapping, page_size};
use crate::sync::Mutex;

pub struct PeekTable {
    pages: Mapping,
    /// For each page, where in `pages` its ring's control words start.
    offsets: Box<[AtomicUsize]>,
    /// No page from this one on is in use.
    end: AtomicUsize,
    in_use: Mutex<Vec<bool>>,
}

/// Keeps a ring in the table.
pub struct PeekEntry {
    table: Arc<PeekTable>,
    page: usize,
}

impl PeekTable {
    pub fn new(rings: usize) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            pages: Mapping::anonymous(rings * page_size())?,
            offsets: (0..rings).map(|page| (page * page_size()).into()).collect(),
            end: 0.into(),
            in_use: Mutex::new(vec![false; rings]),
        }))
    }

    #[inline]
    pub fn has_frames(&self) -> bool {
        self.offsets[..self.end.load(Acquire)].iter().any(|offset| {
            let word = |word| self.pages.word(offset.load(Relaxed) + word).load(Relaxed);
            word(WRITTEN) != word(READ)
        })
    }

    /// Adds the ring that starts at `start` in `file`.
    pub fn add(self: &Arc<Self>, file: BorrowedFd<'_>, start: usize) -> io::Result<PeekEntry> {
        let mut in_use = self.in_use.lock();
        let page = in_use.iter().position(|used| !used).ok_or(io::ErrorKind::QuotaExceeded)?;
        let within = start % page_size();
        // SAFETY: `pages` is only ever read, through atomics.
        unsafe { self.pages.replace_page(page, Some((file, (start - within) as u64))) }?;
        self.offsets[page].store(page * page_size() + within, Relaxed);
        self.set_in_use(&mut in_use, page, true);
        Ok(PeekEntry { table: self.clone(), page })
    }

    fn set_in_use(&self, in_use: &mut [bool], page: usize, used: bool) {
        in_use[page] = used;
        self.end.store(in_use.iter().rposition(|&used| used).map_or(0, |last| last + 1), Release);
    }
}

impl Drop for PeekEntry {
    fn drop(&mut self) {
        let mut in_use = self.table.in_use.lock();
        // SAFETY: as in `add`. After a failure the old ring stays, which at worst causes idle calls.
        let _ = unsafe { self.table.pages.replace_page(self.page, None) };
        self.table.set_in_use(&mut in_use, self.page, false);
    }
}
