//! Ethernet frames in and out, and their next hops.

#![deny(unsafe_code)]

mod error;
mod interface;
mod memory;
mod netlink;
mod next_hop;
mod port;
#[allow(unsafe_code)]
mod sys;
mod xdp;

use std::os::fd::BorrowedFd;

pub use error::Error;
pub use interface::Interface;
pub use memory::MemoryLink;
pub use xdp::XdpLink;

/// The longest frame of any path MTU: 4096 bytes of payload behind every header.
pub const MAX_FRAME: usize = 4224;

/// Carries whole Ethernet frames. Every method may be called from any thread and none blocks.
pub trait Link: Send + Sync + std::fmt::Debug {
    /// Hands a batch of waiting frames to `deliver`, in order, and returns how many.
    ///
    /// A queue that another thread is draining is skipped. `deliver` may transmit and flush.
    fn receive(&self, deliver: &mut dyn FnMut(&[u8])) -> usize;

    /// Offers `build` buffers of at least `max_len` bytes, and queues each frame whose length it
    /// returns, until it returns `None`, `limit` frames are queued, or the link has no room.
    ///
    /// Returns how many were queued. `build` runs outside the link's locks, and a frame that was
    /// built is always queued, ahead of those of any later call.
    fn transmit(
        &self,
        max_len: usize,
        limit: usize,
        build: &mut dyn FnMut(&mut [u8]) -> Option<usize>,
    ) -> usize;

    /// Starts the queued frames on their way. Returns false if some still need another call.
    fn flush(&self) -> bool;

    /// Descriptors that poll readable while frames wait.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// Frames that reached this link and were lost before `receive`, as for want of room.
    fn dropped(&self) -> u64;
}
