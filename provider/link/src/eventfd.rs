//! A flag that a thread can sleep on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

use crate::Private;

/// Polls readable from a [`signal`](Self::signal) until the next [`clear`](Self::clear). Neither
/// blocks, nor acts on a `pthread_cancel`, and in a forked child they do nothing.
#[derive(Debug)]
pub struct EventFd(Private<OwnedFd>);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Private::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?))
    }

    pub fn signal(&self) {
        // It fails only if the counter is full, and then it is readable already.
        let _ = self.0.own().map(|fd| rustix::io::write(fd, &1u64.to_ne_bytes()));
    }

    /// Returns whether it was signalled.
    pub fn clear(&self) -> bool {
        self.0.own().is_some_and(|fd| rustix::io::read(fd, &mut [0; 8]).is_ok())
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
