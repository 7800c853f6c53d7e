//! A flag that a thread can sleep on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::Private;

/// Polls readable from a [`signal`](Self::signal) until the next [`clear`](Self::clear). Neither
/// blocks, nor acts on a `pthread_cancel`.
#[derive(Debug)]
pub struct EventFd(Private<OwnedFd>);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Private::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?))
    }

    pub fn signal(&self) {
        // It fails only if the counter is full, and then it is readable already.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // It fails only if it is clear already.
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
