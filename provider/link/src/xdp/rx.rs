//! Drains one RX queue.
//!
//! A chunk is the kernel's from the fill ring until it appears on the RX ring, and ours otherwise.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;

use super::refill::Refill;
use super::ring::{Descriptor, Ring, indices};
use super::socket::{RxHalf, Socket};
use crate::{Busy, MAX_JUMBO_FRAME, sys};

/// A batch ends with the frame that brings it to this many chunks.
const BATCH: u32 = 64;

/// Aligned so that threads on different queues share no cache line.
#[repr(align(128))]
pub struct Receiver {
    /// A frame stays on it until it has been delivered.
    ring: Ring<Descriptor>,
    fill: Ring<AtomicU64>,
    socket: Arc<Socket>,
    /// Tells whoever holds `state` to keep every chunk in use. Nobody may wait for that lock.
    wants_all_room: AtomicBool,
    state: Mutex<State>,
}

struct State {
    /// The index of the next frame to deliver. It is ahead of the ring's consumer index during a
    /// batch, and after a panic in one, so that no frame is delivered twice.
    next: u32,
    refill: Refill,
    /// Holds a frame whose parts are not adjacent.
    joined: Vec<u8>,
}

impl Receiver {
    pub fn new(RxHalf { ring, fill, chunks, socket }: RxHalf) -> Self {
        let (refill, joined) = (Refill::new(chunks.len()), Vec::with_capacity(MAX_JUMBO_FRAME));
        let state = Mutex::new(State { next: 0, refill, joined });
        let receiver = Self { ring, fill, socket, wants_all_room: false.into(), state };
        receiver.give_to_kernel(&chunks);
        receiver.wake_driver();
        receiver
    }

    /// How many chunks the kernel can always fill before the next [`receive`](Self::receive).
    pub fn guaranteed_chunks(&self) -> usize {
        self.state.lock().refill.least()
    }

    /// How many frames the kernel could not hand over.
    pub fn dropped(&self) -> u64 {
        sockopt::xdp_statistics(self)
            .map_or(0, |counts| counts.rx_dropped + counts.rx_ring_full.unwrap_or(0))
    }

    /// A zero-copy driver that has run out of chunks counts too, since frames wait in the NIC until
    /// [`receive`](Self::receive) wakes it.
    #[inline]
    pub fn has_frames(&self) -> bool {
        self.ring.produced() != self.ring.consumed() || self.fill.needs_wakeup()
    }

    pub fn receive(&self, deliver: &mut dyn FnMut(&[u8])) -> Result<usize, Busy> {
        let state = &mut *self.state.try_lock().ok_or(Busy)?;
        let (first, produced) = (self.ring.consumed(), self.ring.produced());
        for index in indices(first, produced).take(BATCH as usize) {
            let span = self.ring.entry(index).span();
            sys::prefetch(self.socket.memory.pointer(span.start, 0), span.len());
        }

        let mut frames = 0;
        while state.next.wrapping_sub(first) < BATCH
            && let Some(frame) = self.next_frame(state, produced)
        {
            deliver(frame);
            frames += 1;
        }

        let spent = indices(first, state.next).map(|index| self.ring.entry(index).chunk());
        state.refill.collect(spent);
        // First, so that the RX ring has room for every chunk that the kernel can fill.
        self.ring.set_consumed(state.next);
        let waiting = produced.wrapping_sub(first) as usize;
        state.refill.end_batch(waiting, |chunks| self.give_to_kernel(chunks));
        if self.wants_all_room.load(Relaxed) {
            self.deepen_locked(state);
        }
        self.wake_driver();
        Ok(frames)
    }

    /// Takes the next frame, if all of it lies before the index `produced`.
    #[inline]
    fn next_frame<'a>(&'a self, state: &'a mut State, produced: u32) -> Option<&'a [u8]> {
        let mut parts = indices(state.next, produced).map(|index| self.ring.entry(index));
        let mut part = parts.next()?;
        let (mut span, mut count, mut adjacent) = (part.span(), 1, true);
        while part.continues() {
            part = parts.next()?;
            adjacent &= part.span().start == span.end;
            (span.end, count) = (part.span().end, count + 1);
        }
        let start = state.next;
        state.next = start.wrapping_add(count);

        // SAFETY: the bytes are in chunks on the RX ring, which go back to the kernel only through
        // `state`, and the result borrows that.
        let bytes =
            |span: Range<usize>| unsafe { &*self.socket.memory.bytes(span.start, span.len()) };
        if adjacent {
            return Some(bytes(span));
        }
        state.joined.clear();
        for index in indices(start, state.next) {
            state.joined.extend_from_slice(bytes(self.ring.entry(index).span()));
        }
        Some(&state.joined)
    }

    /// Makes room for a burst. A thread that is draining the queue will notice one itself.
    pub fn deepen(&self) {
        if let Some(mut state) = self.state.try_lock() {
            self.deepen_locked(&mut state);
            self.wake_driver();
        }
    }

    /// Keeps that room for good.
    pub fn stay_deep(&self) {
        self.wants_all_room.store(true, Relaxed);
        self.deepen();
    }

    #[cold]
    fn deepen_locked(&self, state: &mut State) {
        if self.wants_all_room.swap(false, Relaxed) {
            state.refill.never_park();
        }
        state.refill.deepen(|chunks| self.give_to_kernel(chunks));
    }

    /// The caller holds `state`, or is the constructor. The fill ring has room for every chunk.
    fn give_to_kernel(&self, chunks: &[u64]) {
        let mut index = self.fill.produced();
        for &chunk in chunks {
            self.fill.entry(index).store(chunk, Relaxed);
            index = index.wrapping_add(1);
        }
        self.fill.set_produced(index);
    }

    /// A zero-copy driver that found no chunk sleeps until it is told of more.
    #[inline]
    fn wake_driver(&self) {
        if self.fill.needs_wakeup() {
            // On failure the flag stays set, and the next call tries again.
            let _ = poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Timespec::default()));
        }
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
