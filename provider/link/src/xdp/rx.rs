//! Drains one RX queue of the NIC.
//!
//! A chunk is the kernel's from the fill ring until it appears on the RX ring, and ours otherwise.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::net::sockopt;

use super::refill::Refill;
use super::ring::{Descriptor, Ring, Span, indices};
use super::socket::{RxHalf, Socket};
use crate::{Busy, Deliver, MAX_JUMBO_FRAME, RxQueue, sys};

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

/// On lines of its own, since threads that peek read the fields beside it.
#[repr(align(64))]
struct State {
    /// The index of the next frame to deliver. It is ahead of the ring's consumer index during a
    /// batch, and after a panic in one, so that no frame is delivered twice.
    next: u32,
    /// The chunks from this index up to `next` are spent, and only the ring remembers them. The
    /// kernel cannot overwrite those entries: the ring has one for every chunk, or else they are recycled
    /// before the consumer index passes them.
    recycled: u32,
    refill: Refill,
    /// Holds a frame whose parts are not adjacent.
    joined: Vec<u8>,
}

impl Receiver {
    pub fn new(RxHalf { ring, fill, chunks, spare_chunks, socket }: RxHalf) -> Self {
        let refill = if spare_chunks > 0 { Refill::eager(chunks) } else { Refill::new(chunks) };
        let joined = Vec::with_capacity(MAX_JUMBO_FRAME);
        let state = Mutex::new(State { next: 0, recycled: 0, refill, joined });
        Self { ring, fill, socket, wants_all_room: false.into(), state }
    }

    /// How many chunks the kernel can always fill before the next `receive`.
    pub fn guaranteed_chunks(&self) -> usize {
        self.state.lock().refill.least()
    }

    /// How many frames the kernel could not hand over.
    pub fn dropped(&self) -> u64 {
        sockopt::xdp_statistics(self)
            .map_or(0, |counts| counts.rx_dropped + counts.rx_ring_full.unwrap_or(0))
    }

    /// Makes room for a burst. A thread that is draining the queue will notice one itself.
    pub fn deepen(&self) {
        if let Some(mut state) = self.state.try_lock() {
            state.refill.deepen();
            self.recycle(&mut state, 0);
        }
    }

    /// Keeps that room for good.
    pub fn stay_deep(&self) {
        self.wants_all_room.store(true, Relaxed);
        self.deepen();
    }

    /// Takes the frame that starts at `state.next` and has several parts, if all of them lie before
    /// the index `produced`.
    #[inline(never)]
    fn take_parts<'a>(&'a self, state: &'a mut State, produced: u32) -> Option<&'a [u8]> {
        let parts = |end| indices(state.next, end).map(|index| self.ring.entry(index));
        let count = parts(produced).position(|part| !part.continues())? + 1;
        let end = state.next.wrapping_add(count as u32);
        let spans = indices(state.next, end).map(|index| self.ring.entry(index).span());
        state.next = end;

        // SAFETY: the chunks came off the RX ring, and go back to the kernel only through `state`,
        // which the result borrows.
        let bytes = |span: Span| unsafe { &*self.socket.memory.bytes(span.start, span.len) };
        if let Some(whole) = Span::join(spans.clone()) {
            return Some(bytes(whole));
        }
        state.joined.clear();
        spans.for_each(|span| state.joined.extend_from_slice(bytes(span)));
        Some(&state.joined)
    }

    /// Starts loading the rest of the batch that begins at `first`.
    #[inline(never)]
    fn prefetch_after(&self, first: u32, produced: u32) {
        for index in indices(first, produced).take(BATCH as usize).skip(1) {
            let Span { start, len } = self.ring.entry(index).span();
            sys::prefetch(self.socket.memory.start().wrapping_add(start), len);
        }
    }

    /// Gives the spent chunks to `refill`. `waiting` is how many were filled as the last batch began.
    #[inline(never)]
    fn recycle(&self, state: &mut State, waiting: u32) {
        if self.wants_all_room.load(Relaxed) {
            state.refill.stay_deep();
        }
        let spent = indices(state.recycled, state.next).map(|index| self.ring.entry(index).chunk());
        state.recycled = state.next;
        self.give_to_kernel(state.refill.recycle(spent, waiting as usize));
        self.ring.set_consumed(state.next);
    }

    /// The caller holds `state`. The fill ring has room for every chunk.
    fn give_to_kernel(&self, chunks: &[u64]) {
        let mut index = self.fill.produced();
        for &chunk in chunks {
            self.fill.entry(index).store(chunk, Relaxed);
            index = index.wrapping_add(1);
        }
        self.fill.set_produced(index);
    }
}

impl RxQueue for Receiver {
    #[inline]
    fn has_frames(&self) -> bool {
        self.ring.produced() != self.ring.consumed()
    }

    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        if !self.has_frames() {
            return Ok(0);
        }
        let state = &mut *self.state.try_lock().ok_or(Busy)?;
        let (first, produced) = (state.next, self.ring.produced());
        let (mut next, mut frames) = (first, 0);
        while next != produced && next.wrapping_sub(first) < BATCH {
            let descriptor = self.ring.entry(next);
            let Span { start, len } = descriptor.span();
            if frames == 0 {
                sys::prefetch(self.socket.memory.start().wrapping_add(start), len);
                if next.wrapping_add(1) != produced {
                    self.prefetch_after(first, produced);
                }
            }
            if descriptor.continues() {
                let Some(frame) = self.take_parts(state, produced) else { break };
                deliver(frame);
                next = state.next;
            } else {
                next = next.wrapping_add(1);
                state.next = next;
                // SAFETY: the chunk came off the RX ring, and goes back only after this call.
                deliver(unsafe { self.socket.memory.bytes(start, len) });
            }
            frames += 1;
        }

        if state.refill.end_batch(next.wrapping_sub(state.recycled) as usize) {
            self.recycle(state, produced.wrapping_sub(first));
        } else {
            self.ring.set_consumed(next);
        }
        Ok(frames)
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
