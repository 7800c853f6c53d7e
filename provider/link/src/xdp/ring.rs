//! One of the four rings that an AF_XDP socket shares with the kernel.
//!
//! Each has a producer and a consumer, whose indices only grow and wrap at 2³². Every shared word is
//! an atomic, so any thread may peek at a ring while another, under a lock, works on it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::net::xdp::{
    XSK_UNALIGNED_BUF_ADDR_MASK, XSK_UNALIGNED_BUF_OFFSET_SHIFT, XdpDescOptions, XdpRingOffset,
};

use crate::mapping::Mapping;

const CONTINUES: u32 = XdpDescOptions::XDP_PKT_CONTD.bits();

/// What a ring holds.
///
/// # Safety
///
/// The type must consist of atomics alone, and need an alignment of at most 8.
pub unsafe trait Entry: Sync {}

// SAFETY: it is an atomic of 8 bytes. The fill and completion rings hold these, as addresses.
unsafe impl Entry for AtomicU64 {}
// SAFETY: its fields are atomics of at most 8 bytes.
unsafe impl Entry for Descriptor {}

/// Some bytes of packet memory.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: usize,
    pub len: usize,
}

impl Span {
    /// All of `spans` as one, if each starts where the one before ends.
    pub fn join(mut spans: impl Iterator<Item = Self>) -> Option<Self> {
        let first = spans.next()?;
        spans.try_fold(first, |Self { start, len }, next| {
            (next.start == start + len).then_some(Self { start, len: len + next.len })
        })
    }
}

/// The kernel's `struct xdp_desc`, which the RX and TX rings hold: a frame, or a part of one.
#[repr(C)]
pub struct Descriptor {
    address: AtomicU64,
    len: AtomicU32,
    options: AtomicU32,
}

impl Descriptor {
    /// What to put on the fill ring to have this descriptor's chunk used again.
    #[inline]
    pub fn chunk(&self) -> u64 {
        self.address.load(Relaxed) & XSK_UNALIGNED_BUF_ADDR_MASK
    }

    /// Where its bytes are in packet memory. With unaligned chunks, the address's top bits hold their
    /// offset into the chunk.
    #[inline]
    pub fn span(&self) -> Span {
        let address = self.address.load(Relaxed);
        let start =
            (address & XSK_UNALIGNED_BUF_ADDR_MASK) + (address >> XSK_UNALIGNED_BUF_OFFSET_SHIFT);
        Span { start: start as usize, len: self.len.load(Relaxed) as usize }
    }

    /// Whether the next descriptor holds more of the same frame.
    #[inline]
    pub fn continues(&self) -> bool {
        self.options.load(Relaxed) & CONTINUES != 0
    }

    #[inline]
    pub fn set(&self, span: Span, continues: bool) {
        self.address.store(span.start as u64, Relaxed);
        self.len.store(span.len as u32, Relaxed);
        self.options.store(if continues { CONTINUES } else { 0 }, Relaxed);
    }
}

pub struct Ring<T> {
    producer: *const AtomicU32,
    consumer: *const AtomicU32,
    entries: *const T,
    mask: u32,
    _mapping: Mapping,
}

// SAFETY: the pointers lead only to atomics, in a mapping that the ring owns.
unsafe impl<T: Entry> Send for Ring<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Entry> Sync for Ring<T> {}

impl<T: Entry> Ring<T> {
    /// Maps the ring at `offset` of `socket`, which was given `size` entries.
    pub fn map(
        socket: BorrowedFd<'_>,
        offset: u64,
        layout: XdpRingOffset,
        size: u32,
    ) -> io::Result<Self> {
        assert!(size.is_power_of_two() && layout.desc.is_multiple_of(8));
        let (first, bytes) = (layout.desc as usize, size as usize * size_of::<T>());
        let mapping = Mapping::at(socket, offset, first + bytes)?;
        Ok(Self {
            producer: mapping.word(layout.producer as usize),
            consumer: mapping.word(layout.consumer as usize),
            entries: mapping.pointer(first, bytes).cast(),
            mask: size - 1,
            _mapping: mapping,
        })
    }

    #[inline]
    pub fn entry(&self, index: u32) -> &T {
        // SAFETY: the mask keeps it within the mapping, and any bits make a valid entry.
        unsafe { &*self.entries.add((index & self.mask) as usize) }
    }

    #[inline]
    pub fn produced(&self) -> u32 {
        self.word(self.producer).load(Acquire)
    }

    #[inline]
    pub fn consumed(&self) -> u32 {
        self.word(self.consumer).load(Acquire)
    }

    /// Hands the entries before `index` to the kernel.
    #[inline]
    pub fn set_produced(&self, index: u32) {
        self.word(self.producer).store(index, Release);
    }

    /// Lets the kernel overwrite the entries before `index`.
    #[inline]
    pub fn set_consumed(&self, index: u32) {
        self.word(self.consumer).store(index, Release);
    }

    #[inline]
    fn word(&self, word: *const AtomicU32) -> &AtomicU32 {
        // SAFETY: it is one of this ring's own pointers, which `Mapping::word` has checked.
        unsafe { &*word }
    }
}

/// The indices from `start` up to `end`, which may have wrapped.
#[inline]
pub fn indices(start: u32, end: u32) -> impl ExactSizeIterator<Item = u32> + Clone {
    (0..end.wrapping_sub(start)).map(move |step| start.wrapping_add(step))
}
