//! Drains one RX queue.
//!
//! A chunk is the kernel's from the fill ring until it appears on the RX ring, and ours otherwise.

use std::mem;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};
use xsk_rs::FrameDesc;

use super::plan::CHUNK;
use super::refill::Refill;
use super::socket::{Descriptor, Memory, RxHalf};
use crate::sys;

/// Chunks taken at a time. It exceeds the most fragments that the kernel allows a frame.
const BATCH: usize = 64;

/// Aligned so that threads on different queues share no cache line.
#[repr(align(128))]
pub struct Receiver {
    queue: Mutex<Queue>,
    socket: Descriptor,
    /// Whoever next holds the queue is to make it deep for good. Nobody may wait for that lock.
    wants_depth: AtomicBool,
}

struct Queue {
    half: RxHalf,
    batch: [FrameDesc; BATCH],
    /// How many chunks at the front of `batch` begin a frame that the last batch cut short.
    carried: usize,
    refill: Refill<FrameDesc>,
    bounce: Vec<u8>,
}

impl Receiver {
    pub fn new(mut half: RxHalf, frame_chunks: usize) -> Self {
        let chunks = mem::take(&mut half.chunks);
        // SAFETY: the chunks are this socket's and unused.
        unsafe { half.fill.produce(&chunks) };
        let socket = Descriptor::of(half.ring.fd(), &half.memory);
        let mut queue = Queue {
            half,
            batch: [FrameDesc::default(); BATCH],
            carried: 0,
            refill: Refill::new(chunks.len(), FrameDesc::addr),
            bounce: Vec::with_capacity(frame_chunks * CHUNK),
        };
        queue.wake_driver();
        Self { queue: Mutex::new(queue), socket, wants_depth: AtomicBool::new(false) }
    }

    /// How many chunks can always be filled before the next [`receive`](Self::receive).
    pub fn sure_chunks(&self) -> usize {
        self.queue.lock().refill.least()
    }

    #[inline]
    pub fn receive(&self, deliver: &mut dyn FnMut(&[u8])) -> usize {
        let Some(mut guard) = self.try_lock() else { return 0 };
        let queue = &mut *guard;
        // SAFETY: the descriptors are only written to.
        let taken = unsafe { queue.half.ring.consume(&mut queue.batch[queue.carried..]) };
        let frames = if taken == 0 { 0 } else { queue.deliver(taken, deliver) };
        // Even when idle: the driver may have run dry just before the last refill.
        queue.wake_driver();
        frames
    }

    /// Makes room for a burst. A thread that is draining the queue will notice one itself.
    pub fn deepen(&self) {
        if let Some(Queue { half, refill, .. }) = self.try_lock().as_deref_mut() {
            // SAFETY: as in `deliver`.
            refill.deepen(|chunks| _ = unsafe { half.fill.produce(chunks) });
        }
    }

    /// Keeps that room for good.
    pub fn stay_deep(&self) {
        self.wants_depth.store(true, Relaxed);
        self.deepen();
    }

    #[inline]
    fn try_lock(&self) -> Option<MutexGuard<'_, Queue>> {
        let mut queue = self.queue.try_lock()?;
        if self.wants_depth.load(Relaxed) {
            self.wants_depth.store(false, Relaxed);
            let Queue { half, refill, .. } = &mut *queue;
            // SAFETY: as in `deliver`.
            refill.stay_deep(|chunks| _ = unsafe { half.fill.produce(chunks) });
        }
        Some(queue)
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Queue {
    /// Delivers the whole frames in the batch, and gives their chunks back to the kernel.
    fn deliver(&mut self, taken: usize, deliver: &mut dyn FnMut(&[u8])) -> usize {
        // Cleared first, so that a panic in `deliver` leaks chunks rather than reusing them.
        let held = mem::take(&mut self.carried) + taken;
        let ends_frame = |chunk: &FrameDesc| !chunk.has_more_frames();
        let whole = self.batch[..held].iter().rposition(ends_frame).map_or(0, |last| last + 1);

        // A backlog shows first as a full batch.
        let waiting =
            held + if held == BATCH { self.half.ring.nb_avail_exact() as usize } else { 0 };

        for chunk in &self.batch[..whole] {
            // SAFETY: the chunk came off the RX ring.
            sys::prefetch(unsafe { self.half.memory.bytes(span(chunk)) });
        }

        let mut frames = 0;
        for parts in self.batch[..whole].split_inclusive(ends_frame) {
            // SAFETY: the chunks came off the RX ring, and each is in one frame only.
            deliver(unsafe { join(&self.half.memory, parts, &mut self.bounce) });
            frames += 1;
        }
        self.refill.recycle(&self.batch[..whole], waiting, |chunks| {
            // SAFETY: the chunks are ours, and no reference into them remains. The ring has room
            // for every chunk.
            unsafe { self.half.fill.produce(chunks) };
        });
        self.batch.copy_within(whole..held, 0);
        self.carried = held - whole;
        frames
    }

    /// A zero-copy driver that found no buffer sleeps until it is told of more.
    #[inline]
    fn wake_driver(&mut self) {
        let RxHalf { ring, fill, zero_copy, .. } = &mut self.half;
        if *zero_copy && fill.needs_wakeup() {
            // On failure the flag stays set, and the next call tries again.
            let _ = fill.wakeup(ring.fd_mut(), 0);
        }
    }
}

fn span(chunk: &FrameDesc) -> Range<usize> {
    chunk.addr()..chunk.addr() + chunk.lengths().data()
}

/// Makes one slice of a frame's parts.
///
/// # Safety
///
/// Nothing else may use the chunks of `parts` while the result lives.
#[inline]
unsafe fn join<'a>(memory: &'a Memory, parts: &[FrameDesc], bounce: &'a mut Vec<u8>) -> &'a [u8] {
    match parts {
        // SAFETY: the caller has the chunk.
        [only] => unsafe { memory.bytes(span(only)) },
        // Chunks circulate in order, so a frame's are nearly always neighbours. Closing the gaps
        // between them leaves the first in place.
        [head, rest @ ..]
            if parts.is_sorted_by(|a, b| a.addr() / CHUNK + 1 == b.addr() / CHUNK) =>
        {
            let (head, end) = (span(head), span(&parts[rest.len()]).end);
            // SAFETY: the caller has the chunks, and the range lies within them.
            let bytes = unsafe { memory.bytes(head.start..end) };
            let mut len = head.len();
            for part in rest.iter().map(span) {
                bytes.copy_within(part.start - head.start..part.end - head.start, len);
                len += part.len();
            }
            &bytes[..len]
        }
        _ => {
            bounce.clear();
            for part in parts {
                // SAFETY: the caller has the chunk.
                bounce.extend_from_slice(unsafe { memory.bytes(span(part)) });
            }
            bounce
        }
    }
}
