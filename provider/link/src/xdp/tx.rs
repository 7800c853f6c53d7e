//! Builds frames in packet memory and hands them to the kernel.
//!
//! A slot is a run of adjacent chunks for one frame. It is on the free list, or with the one
//! thread that is building in it, or the kernel's until all its descriptors have completed.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use xsk_rs::{CompQueue, FrameDesc, TxQueue};

use super::plan::{CHUNK, CHUNK_DATA, HEADROOM, MAX_SLOT_CHUNKS, part, parts};
use super::socket::{Descriptor, Memory, TxHalf};
use crate::sync::Mutex;
use crate::{Backlog, sys};

/// Slots taken in one visit to the lock.
const BATCH: usize = 16;
/// The kernel would discard an empty descriptor without completing it.
const MIN_FRAME: usize = 14;
const XDP_PKT_CONTD: u32 = 1;

/// An index into the slots.
type Slot = u16;

pub struct Transmitter {
    ring: Mutex<Ring>,
    /// Frames may be waiting for a kick. It changes under the lock.
    pending: AtomicBool,
    /// The last kick found the interface down or gone.
    down: AtomicBool,
    memory: Memory,
    socket: Descriptor,
    slot_chunks: usize,
    max_frame: usize,
    zero_copy: bool,
}

#[derive(PartialEq, Eq)]
enum Kick {
    Taken,
    Refused,
    Down,
}

struct Ring {
    queue: TxQueue,
    size: usize,
    completions: CompQueue,
    /// Each slot's chunks, and the slot that each chunk is in.
    slots: Vec<[FrameDesc; MAX_SLOT_CHUNKS]>,
    slot_of: Vec<Slot>,
    /// A stack, so that a few slots stay in the cache.
    free: Vec<Slot>,
    /// For each slot, how many of its descriptors the kernel has.
    in_flight: Vec<u8>,
    /// How many descriptors were ever queued.
    produced: u64,
    scratch: [FrameDesc; BATCH * MAX_SLOT_CHUNKS],
}

impl Transmitter {
    pub fn new(half: TxHalf, slot_chunks: usize, max_frame: usize) -> Self {
        let TxHalf { ring: queue, ring_size: size, completions, chunks, memory, zero_copy } = half;
        let socket = Descriptor::of(queue.fd(), &memory);
        // Copy mode charges frames in flight to the send buffer, whose default holds a few dozen.
        // Without more it is only slower.
        let _ = sys::force_send_buffer(socket.as_fd(), (chunks.len() * CHUNK) as libc::c_int);

        let padded = |slot: &[FrameDesc]| std::array::from_fn(|part| slot[part % slot_chunks]);
        let slots: Vec<_> = chunks.chunks(slot_chunks).map(padded).collect();
        let ring = Ring {
            queue,
            size,
            completions,
            free: (0..slots.len() as Slot).rev().collect(),
            in_flight: vec![0; slots.len()],
            slot_of: (0..chunks.len()).map(|chunk| (chunk / slot_chunks) as Slot).collect(),
            slots,
            produced: 0,
            scratch: [FrameDesc::default(); _],
        };
        let (ring, (pending, down)) = (Mutex::new(ring), Default::default());
        Self { ring, pending, down, memory, socket, slot_chunks, max_frame, zero_copy }
    }

    pub fn max_frame(&self) -> usize {
        self.max_frame
    }

    pub fn backlog(&self) -> Backlog {
        let mut ring = self.ring.lock();
        ring.reclaim();
        let room = ring.in_flight.len();
        Backlog { frames: room - ring.free.len(), room }
    }

    pub fn is_zero_copy(&self) -> bool {
        self.zero_copy
    }

    pub fn transmit(
        &self,
        max_len: usize,
        limit: usize,
        build: &mut dyn FnMut(&mut [u8]) -> Option<usize>,
    ) -> usize {
        assert!(parts(max_len) <= self.slot_chunks, "no buffer holds {max_len} bytes");
        let mut queued = 0;
        while queued < limit {
            let (mut slots, mut lens) = ([0; BATCH], [0; BATCH]);
            let taken = self.ring.lock().take(&mut slots[..BATCH.min(limit - queued)]);
            if taken == 0 {
                if self.down.load(Ordering::Relaxed) {
                    return queued + self.lose(limit - queued, build);
                }
                // Some zero-copy drivers report completions only when they are kicked.
                if self.zero_copy {
                    self.request_kick();
                }
                break;
            }
            let mut built = 0;
            for &slot in &slots[..taken] {
                // SAFETY: the slot came off the free list, so it is this thread's.
                let Some(len) = (unsafe { self.build_in(slot, build) }) else { break };
                lens[built] = len;
                built += 1;
            }
            queued += built;

            let mut ring = self.ring.lock();
            ring.free.extend(slots[built..taken].iter().rev());
            if built > 0 {
                // SAFETY: the slots are this thread's, and it is done with them.
                unsafe { ring.submit(&self.memory, &slots[..built], &lens, self.max_frame) };
                self.pending.store(true, Ordering::Release);
            }
            if built < taken {
                break;
            }
        }
        queued
    }

    /// The ring cannot be emptied while the interface is down, and nobody is to wait for that.
    #[cold]
    fn lose(&self, limit: usize, build: &mut dyn FnMut(&mut [u8]) -> Option<usize>) -> usize {
        let mut buffer = vec![0; self.slot_chunks * CHUNK_DATA];
        (0..limit).map_while(|_| build(&mut buffer)).count()
    }

    /// Has `build` write a frame in one piece, then moves what overflows each chunk behind the next
    /// chunk's headroom. The first chunk's share is never copied.
    ///
    /// # Safety
    ///
    /// The caller must have `slot` to itself.
    #[inline]
    unsafe fn build_in(
        &self,
        slot: Slot,
        build: &mut dyn FnMut(&mut [u8]) -> Option<usize>,
    ) -> Option<usize> {
        let start = usize::from(slot) * self.slot_chunks * CHUNK;
        // SAFETY: the range is within the caller's slot.
        let bytes =
            unsafe { self.memory.bytes(start + HEADROOM..start + self.slot_chunks * CHUNK) };
        let len = build(&mut bytes[..self.slot_chunks * CHUNK_DATA])?;
        for index in (1..parts(len).min(self.slot_chunks)).rev() {
            bytes.copy_within(part(index, len), index * CHUNK);
        }
        Some(len)
    }

    #[inline]
    pub fn flush(&self) -> bool {
        if !self.pending.load(Ordering::Acquire) {
            return true;
        }
        if self.zero_copy { self.wake_driver() } else { self.push_through() }
    }

    /// In zero-copy mode the driver drains the ring by itself, once it is awake.
    fn wake_driver(&self) -> bool {
        let asleep = {
            let ring = self.ring.lock();
            self.pending.store(false, Ordering::Release);
            ring.queue.needs_wakeup()
        };
        if (asleep || self.down.load(Ordering::Relaxed)) && self.kick() != Kick::Taken {
            self.request_kick();
            return self.down.load(Ordering::Relaxed);
        }
        true
    }

    fn kick(&self) -> Kick {
        let kick = match sys::kick(self.socket.as_fd()).map_err(|error| error.raw_os_error()) {
            Ok(()) => Kick::Taken,
            Err(Some(libc::ENETDOWN | libc::ENXIO)) => Kick::Down,
            Err(_) => Kick::Refused,
        };
        self.down.store(kick == Kick::Down, Ordering::Relaxed);
        kick
    }

    fn request_kick(&self) {
        let _ring = self.ring.lock();
        self.pending.store(true, Ordering::Release);
    }

    /// In copy mode each kick sends a few dozen frames, or stops at one that the device drops. The
    /// error does not tell that from a device that takes nothing, but the ring does.
    fn push_through(&self) -> bool {
        let (mut goal, mut last_sent) = (None, None);
        loop {
            // Outside the lock, since the kernel does all the work of sending in this call.
            if self.kick() == Kick::Down {
                return true;
            }

            let mut ring = self.ring.lock();
            ring.reclaim();
            let sent = ring.consumed();
            if sent == ring.produced {
                self.pending.store(false, Ordering::Release);
            }
            // What other threads queue from here on is theirs to flush.
            if sent >= *goal.get_or_insert(ring.produced) {
                return true;
            }
            if last_sent.replace(sent) == Some(sent) {
                return false;
            }
        }
    }
}

impl Ring {
    /// Fills `slots` from the free list as far as it can, and returns how far.
    #[inline]
    fn take(&mut self, slots: &mut [Slot]) -> usize {
        if self.free.len() < slots.len() {
            self.reclaim();
        }
        let count = slots.len().min(self.free.len());
        let rest = self.free.len() - count;
        for (to, from) in slots.iter_mut().zip(self.free[rest..].iter().rev()) {
            *to = *from;
        }
        self.free.truncate(rest);
        count
    }

    /// Queues the frame in each slot.
    ///
    /// # Safety
    ///
    /// The caller must have `slots` to itself, and gives them up.
    unsafe fn submit(&mut self, memory: &Memory, slots: &[Slot], lens: &[usize], max_frame: usize) {
        let mut count = 0;
        for (&slot, &len) in slots.iter().zip(lens) {
            if !(MIN_FRAME..=max_frame).contains(&len) {
                self.free.push(slot);
                continue;
            }
            let parts = parts(len);
            self.in_flight[usize::from(slot)] = parts as u8;
            for (index, chunk) in self.slots[usize::from(slot)][..parts].iter().enumerate() {
                let descriptor = &mut self.scratch[count];
                *descriptor = *chunk;
                descriptor.set_options(if index + 1 < parts { XDP_PKT_CONTD } else { 0 });
                // SAFETY: the chunk is in the caller's slot.
                let mut data = unsafe { memory.umem().data_mut(descriptor) };
                data.cursor().set_pos(part(index, len).len());
                count += 1;
            }
        }
        // SAFETY: the chunks are this socket's, and stay unused until they complete.
        let produced = unsafe { self.queue.produce(&self.scratch[..count]) };
        debug_assert_eq!(produced, count, "the ring has room for every chunk");
        self.produced += produced as u64;
    }

    /// Frees the slots that the kernel has finished with.
    fn reclaim(&mut self) {
        loop {
            // SAFETY: the descriptors are only written to.
            let count = unsafe { self.completions.consume(&mut self.scratch) };
            if count == 0 {
                return;
            }
            for chunk in &self.scratch[..count] {
                let slot = usize::from(self.slot_of[chunk.addr() / CHUNK]);
                self.in_flight[slot] -= 1;
                if self.in_flight[slot] == 0 {
                    self.free.push(slot as Slot);
                }
            }
        }
    }

    /// How many descriptors the kernel has ever taken.
    fn consumed(&mut self) -> u64 {
        self.produced - (self.size as u64 - u64::from(self.queue.nb_free_exact()))
    }
}
