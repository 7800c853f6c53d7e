//! Frames that wait in user space for a socket, so that a batch of them takes one system call.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use socket2::Socket;

use crate::sync::Mutex;
use crate::{Backlog, Build, MAX_FRAME, Private, TxQueue, sys};

/// Frames that can wait.
pub const CAPACITY: usize = 256;
/// A full queueing discipline is waited for, as `fq` keeps only 100 frames of a flow. One that takes nothing
/// for this long is dropping frames on purpose.
const PATIENCE: Duration = Duration::from_millis(20);

pub struct Queue {
    socket: Arc<Private<Socket>>,
    state: Mutex<State>,
    /// The frames being sent. Holding it keeps them in order.
    sending: Mutex<Sending>,
    /// How many frames the kernel has refused.
    unsent: Arc<AtomicU64>,
    /// Frames are waiting or being sent. It changes under the `state` lock.
    pending: AtomicBool,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Frame>,
    spare: Vec<Vec<u8>>,
    /// Buffers are made on demand, so a link that only receives has none.
    buffers: usize,
}

#[derive(Default)]
struct Sending {
    frames: VecDeque<Frame>,
    refused_since: Option<Instant>,
}

struct Frame {
    buffer: Vec<u8>,
    len: usize,
}

impl TxQueue for Queue {
    fn transmit(&self, _: u32, max_len: usize, limit: usize, build: Build) -> usize {
        let mut state = self.state.lock();
        for queued in 0..limit {
            let Some(mut buffer) = state.take_buffer() else { return queued };
            drop(state);
            buffer.resize(max_len.max(MAX_FRAME).max(buffer.len()), 0);
            let built = build(&mut buffer);
            state = self.state.lock();
            let Some(len) = built else {
                state.spare.push(buffer);
                return queued;
            };
            state.waiting.push_back(Frame { buffer, len });
            self.pending.store(true, Ordering::Release);
        }
        limit
    }

    fn backlog(&self) -> Option<Backlog> {
        let state = self.state.lock();
        Some(Backlog { frames: state.buffers - state.spare.len(), room: CAPACITY })
    }

    fn flush(&self) -> bool {
        !self.pending.load(Ordering::Acquire) || self.send()
    }
}

impl Queue {
    pub fn new(socket: Arc<Private<Socket>>, unsent: Arc<AtomicU64>) -> Self {
        Self {
            socket,
            unsent,
            state: Mutex::default(),
            sending: Mutex::default(),
            pending: false.into(),
        }
    }

    /// Waits for any other sender, so that the caller's frames are out when this returns true.
    fn send(&self) -> bool {
        let Sending { frames: sending, refused_since } = &mut *self.sending.lock();
        sending.append(&mut self.state.lock().waiting);
        let mut done = 0;
        while done < sending.len() {
            let frames = sending.range(done..).map(|frame| &frame.buffer[..frame.len]);
            match sys::send_frames(self.socket.as_fd(), frames)
                .map_err(|error| error.raw_os_error())
            {
                Ok(sent) => (done, *refused_since) = (done + sent, None),
                Err(Some(libc::EAGAIN | libc::EINTR)) => break,
                Err(Some(libc::ENOBUFS))
                    if refused_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
                {
                    break;
                }
                // Lost as on a wire: it is too long, the interface is down, or a queue dropped it.
                Err(_) => {
                    self.unsent.fetch_add(1, Ordering::Relaxed);
                    done += 1;
                }
            }
        }
        let mut state = self.state.lock();
        state.spare.extend(sending.drain(..done).map(|frame| frame.buffer));
        self.pending.store(!sending.is_empty() || !state.waiting.is_empty(), Ordering::Release);
        sending.is_empty()
    }
}

impl State {
    fn take_buffer(&mut self) -> Option<Vec<u8>> {
        if self.spare.is_empty() && self.buffers < CAPACITY {
            self.buffers += 1;
            return Some(Vec::new());
        }
        self.spare.pop()
    }
}
