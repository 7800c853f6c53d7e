//! Links that never leave the process, and need no privilege.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, mem};

use crate::sync::Mutex;
use crate::{
    Build, Busy, Control, Deliver, Error, EventFd, Link, MAX_FRAME, MAX_JUMBO_FRAME, RxQueue,
    TxQueue, VLAN_TAG,
};

/// Frames in flight in one direction.
const CAPACITY: usize = 1024;
const RECEIVE_BATCH: usize = 64;

/// A lossless link in memory: when it is full, `transmit` finds no room.
pub struct MemoryLink {
    incoming: Arc<Channel>,
    outgoing: Arc<Channel>,
}

impl MemoryLink {
    /// The two ends of a cable. Frames for an end that has been dropped vanish.
    pub fn pair() -> Result<(Link, Link), Error> {
        let (left, right) = (Channel::new()?, Channel::new()?);
        Ok((Self::link(left.clone(), right.clone()), Self::link(right, left)))
    }

    /// A link that receives what it transmits.
    pub fn looped() -> Result<Link, Error> {
        let channel = Channel::new()?;
        Ok(Self::link(channel.clone(), channel))
    }

    fn link(incoming: Arc<Channel>, outgoing: Arc<Channel>) -> Link {
        let end = Arc::new(Self { incoming, outgoing });
        Link::new(end.clone(), std::slice::from_ref(&end), end.clone(), MAX_JUMBO_FRAME - VLAN_TAG)
    }
}

impl RxQueue for MemoryLink {
    fn has_frames(&self) -> bool {
        self.incoming.ready.load(Ordering::Acquire)
    }

    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        if !self.has_frames() {
            return Ok(0);
        }
        let channel = &*self.incoming;
        let mut batch = channel.draining.try_lock().ok_or(Busy)?;
        channel.pop(&mut batch);
        for frame in batch.iter() {
            deliver(&frame.buffer[..frame.len]);
        }
        let count = batch.len();
        channel.recycle(&mut batch);
        Ok(count)
    }
}

impl TxQueue for MemoryLink {
    fn transmit(&self, _: u32, max_len: usize, limit: usize, build: Build) -> usize {
        let channel = &*self.outgoing;
        for queued in 0..limit {
            let Some(mut buffer) = channel.take_buffer() else { return queued };
            buffer.resize(max_len.max(MAX_FRAME).max(buffer.len()), 0);
            match build(&mut buffer) {
                Some(len) => channel.push(Frame { buffer, len }),
                None => {
                    channel.state.lock().spare.push(buffer);
                    return queued;
                }
            }
        }
        limit
    }
}

impl Control for MemoryLink {
    fn frame_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.incoming.event.as_fd()]
    }

    fn capacity(&self, _: usize) -> usize {
        CAPACITY
    }
}

impl Drop for MemoryLink {
    fn drop(&mut self) {
        let state = &mut *self.incoming.state.lock();
        state.closed = true;
        state.spare.extend(mem::take(&mut state.waiting).into_iter().map(|frame| frame.buffer));
    }
}

impl fmt::Debug for MemoryLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let looped = Arc::ptr_eq(&self.incoming, &self.outgoing);
        f.debug_struct("MemoryLink").field("looped", &looped).finish_non_exhaustive()
    }
}

struct Frame {
    buffer: Vec<u8>,
    len: usize,
}

/// One direction. Lock order: `draining`, then `state`.
struct Channel {
    state: Mutex<State>,
    /// The frames being delivered. Holding it keeps them in order.
    draining: Mutex<Vec<Frame>>,
    /// Whether frames wait or are being delivered. It changes together with `event`, under the `state` lock.
    ready: AtomicBool,
    event: EventFd,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Frame>,
    spare: Vec<Vec<u8>>,
    /// Buffers are made on demand, so an unused link costs nothing.
    buffers: usize,
    closed: bool,
}

impl Channel {
    fn new() -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            state: Mutex::default(),
            draining: Mutex::default(),
            ready: AtomicBool::new(false),
            event: EventFd::new().map_err(Error::system("create an eventfd"))?,
        }))
    }

    fn take_buffer(&self) -> Option<Vec<u8>> {
        let mut state = self.state.lock();
        if state.spare.is_empty() && state.buffers < CAPACITY {
            state.buffers += 1;
            return Some(Vec::new());
        }
        state.spare.pop()
    }

    fn push(&self, frame: Frame) {
        let mut state = self.state.lock();
        if state.closed {
            return state.spare.push(frame.buffer);
        }
        state.waiting.push_back(frame);
        self.set_ready(true);
    }

    fn pop(&self, batch: &mut Vec<Frame>) {
        let mut state = self.state.lock();
        let count = state.waiting.len().min(RECEIVE_BATCH);
        batch.clear();
        batch.extend(state.waiting.drain(..count));
    }

    /// Readiness is lowered only now, so that frames sent by `deliver` cost no system call.
    fn recycle(&self, batch: &mut Vec<Frame>) {
        let mut state = self.state.lock();
        state.spare.extend(batch.drain(..).map(|frame| frame.buffer));
        self.set_ready(!state.waiting.is_empty());
    }

    /// The caller holds the `state` lock.
    fn set_ready(&self, ready: bool) {
        if self.ready.load(Ordering::Relaxed) == ready {
            return;
        }
        self.ready.store(ready, Ordering::Release);
        if ready { self.event.signal() } else { _ = self.event.clear() }
    }
}
