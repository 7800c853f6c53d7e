//! Builds frames in packet memory and hands them to the kernel.
//!
//! A buffer is a run of adjacent chunks for one frame, which is built in one piece and gets a
//! descriptor for each chunk that it touches. A buffer is free, or else the kernel's until all its
//! descriptors have completed.

use std::mem::replace;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use rustix_futex_sync::Mutex;

use super::plan::{CHUNK, tx_offset};
use super::ring::{Descriptor, Ring, Span, indices};
use super::socket::{Socket, TxHalf};
use crate::{Backlog, Build, ETHERNET_HEADER, TxQueue, sys};

/// Completions are read once this many buffers are in use, rather than before every frame.
const RECLAIM_BATCH: usize = 8;

/// Aligned so that threads on different queues share no cache line.
#[repr(align(128))]
pub struct Transmitter {
    /// Whoever holds this may produce on `ring` and consume `completions`.
    ///
    /// It keeps no track of poisoning. A forked child cannot wait for it, since its links are closed.
    buffers: Mutex<Buffers>,
    ring: Ring<Descriptor>,
    completions: Ring<AtomicU64>,
    socket: Arc<Socket>,
    /// The last kick found the interface down or gone.
    down: AtomicBool,
    buffer_len: usize,
    /// Where in its buffer a frame starts.
    offset: usize,
    max_frame: usize,
}

struct Buffers {
    /// A stack of indices, so that a few buffers stay in the cache.
    free: Vec<u16>,
    /// For each buffer, how many of its descriptors the kernel has.
    in_flight: Vec<u8>,
}

#[derive(PartialEq, Eq)]
enum Kick {
    Taken,
    Refused,
    Down,
}

impl Transmitter {
    pub fn new(half: TxHalf, buffer_chunks: usize, max_frame: usize) -> Self {
        let TxHalf { ring, completions, chunks, socket } = half;
        // Copy mode charges frames in flight to the send buffer, whose default holds a few dozen.
        // Without more it is only slower.
        let _ = sys::force_send_buffer(socket.as_fd(), (chunks * CHUNK) as libc::c_int);

        let count = chunks / buffer_chunks;
        let buffers =
            Buffers { free: (0..count as u16).rev().collect(), in_flight: vec![0; count] };
        Self {
            buffers: Mutex::new(buffers),
            ring,
            completions,
            socket,
            down: false.into(),
            buffer_len: buffer_chunks * CHUNK,
            offset: tx_offset(max_frame),
            max_frame,
        }
    }

    pub fn max_frame(&self) -> usize {
        self.max_frame
    }

    pub fn is_zero_copy(&self) -> bool {
        self.socket.zero_copy
    }

    /// Queues a frame, with a descriptor for each chunk that it touches, and returns how many. The ring
    /// has room for every chunk.
    #[inline(always)]
    fn submit(&self, frame: Span) -> u8 {
        if self.offset + frame.len > CHUNK {
            return self.submit_parts(frame);
        }
        let index = self.ring.produced();
        self.ring.entry(index).set(frame, false);
        self.ring.set_produced(index.wrapping_add(1));
        1
    }

    #[inline(never)]
    fn submit_parts(&self, Span { mut start, mut len }: Span) -> u8 {
        let first = self.ring.produced();
        let (mut index, mut room) = (first, CHUNK - self.offset);
        while len > room {
            self.ring.entry(index).set(Span { start, len: room }, true);
            (index, start, len, room) = (index.wrapping_add(1), start + room, len - room, CHUNK);
        }
        self.ring.entry(index).set(Span { start, len }, false);
        self.ring.set_produced(index.wrapping_add(1));
        index.wrapping_sub(first) as u8 + 1
    }

    /// Frees the buffers that the kernel has finished with.
    #[inline(never)]
    fn reclaim(&self, Buffers { free, in_flight }: &mut Buffers) {
        let completed = self.completions.produced();
        for index in indices(self.completions.consumed(), completed) {
            let buffer = self.completions.entry(index).load(Relaxed) as usize / self.buffer_len;
            in_flight[buffer] -= 1;
            if in_flight[buffer] == 0 {
                free.push(buffer as u16);
            }
        }
        self.completions.set_consumed(completed);
    }

    /// No buffer is free. Returns how many frames were built and lost: the ring cannot drain while
    /// the interface is down, and nobody is to wait for that.
    #[cold]
    fn when_full(&self, limit: usize, build: Build) -> usize {
        if self.down.load(Relaxed) {
            let mut nowhere = vec![0; self.buffer_len];
            return (0..limit).map_while(|_| build(&mut nowhere)).count();
        }
        // Some zero-copy drivers report completions only when they are kicked.
        if self.socket.zero_copy {
            self.wake_driver();
        }
        0
    }

    /// In zero-copy mode the driver drains the ring by itself, once it is awake.
    #[inline(never)]
    fn wake_driver(&self) -> bool {
        self.kick() != Kick::Refused
    }

    /// In copy mode each kick sends a few dozen frames, or stops at one that the device drops. The
    /// error does not tell that from a device that takes nothing, but the ring does.
    ///
    /// What other threads queue beyond the index `goal` is theirs to flush.
    #[inline(never)]
    fn kick_until(&self, goal: u32) -> bool {
        self.kick() == Kick::Down
            || has_reached(self.ring.consumed(), goal)
            || self.kick_again(goal)
    }

    #[inline(never)]
    fn kick_again(&self, goal: u32) -> bool {
        let mut last_sent = self.ring.consumed();
        while self.kick() != Kick::Down {
            let sent = self.ring.consumed();
            if has_reached(sent, goal) {
                break;
            }
            if replace(&mut last_sent, sent) == sent {
                return false;
            }
        }
        true
    }

    /// Has the kernel look at the ring.
    #[inline(always)]
    fn kick(&self) -> Kick {
        let kick = match send(&*self.socket, &[], SendFlags::DONTWAIT) {
            Ok(_) => Kick::Taken,
            Err(Errno::NETDOWN | Errno::NXIO) => Kick::Down,
            Err(_) => Kick::Refused,
        };
        self.down.store(kick == Kick::Down, Relaxed);
        kick
    }
}

/// Whether a ring's index, which wraps, has come as far as `goal`.
#[inline]
fn has_reached(index: u32, goal: u32) -> bool {
    index.wrapping_sub(goal).cast_signed() >= 0
}

impl TxQueue for Transmitter {
    fn transmit(&self, _: u32, max_len: usize, limit: usize, build: Build) -> usize {
        let room = self.buffer_len - self.offset;
        assert!(max_len <= room, "no buffer holds that many bytes");
        let buffers = &mut *self.buffers.lock();
        if buffers.free.len() + RECLAIM_BATCH <= buffers.in_flight.len() {
            self.reclaim(buffers);
        }
        let mut queued = 0;
        while queued < limit {
            let Some(&buffer) = buffers.free.last() else {
                std::hint::cold_path();
                self.reclaim(buffers);
                if buffers.free.is_empty() {
                    return queued + self.when_full(limit - queued, build);
                }
                continue;
            };
            let start = usize::from(buffer) * self.buffer_len + self.offset;
            // SAFETY: the buffer is free, and this thread holds the lock.
            let Some(len) = build(unsafe { self.socket.memory.bytes(start, room) }) else { break };
            // The kernel would discard an empty descriptor without completing it.
            if (ETHERNET_HEADER..=self.max_frame).contains(&len) {
                buffers.free.pop();
                buffers.in_flight[usize::from(buffer)] = self.submit(Span { start, len });
            }
            queued += 1;
        }
        queued
    }

    /// Takes no lock: the ring's indices tell whether frames wait, and the kernel serialises kicks.
    fn flush(&self) -> bool {
        let queued = self.ring.produced();
        if self.ring.consumed() == queued {
            true
        } else if self.socket.zero_copy {
            self.wake_driver()
        } else {
            self.kick_until(queued)
        }
    }

    fn backlog(&self) -> Option<Backlog> {
        let buffers = &mut *self.buffers.lock();
        self.reclaim(buffers);
        let room = buffers.in_flight.len();
        Some(Backlog { frames: room - buffers.free.len(), room })
    }
}
