//! Ethernet frames in and out, and their next hops.

#![deny(unsafe_code)]

mod error;
#[allow(unsafe_code)]
mod fork;
mod interface;
mod links;
mod local;
#[allow(unsafe_code)]
mod mapping;
mod memory;
mod multicast;
mod netlink;
mod next_hop;
mod packet;
mod port;
mod slot;
pub mod sync;
#[allow(unsafe_code)]
mod sys;
mod xdp;

use std::os::fd::BorrowedFd;

pub use error::Error;
pub use fork::{Origin, PerProcess, between_forks};
pub use interface::Interface;
pub use links::{Links, XdpUse};
pub use memory::MemoryLink;
pub use multicast::{Membership, Tee};
pub use packet::PacketLink;
pub use slot::{Claim, Slot};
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

    /// As [`transmit`](Self::transmit), for frames that all go to the queue pair `qpn`. A link that
    /// has a queue for each receiver can then find no room, where it would have lost a frame.
    fn transmit_to(
        &self,
        qpn: u32,
        max_len: usize,
        limit: usize,
        build: &mut dyn FnMut(&mut [u8]) -> Option<usize>,
    ) -> usize {
        let _ = qpn;
        self.transmit(max_len, limit, build)
    }

    /// Starts the queued frames on their way. Returns false if some still need another call.
    fn flush(&self) -> bool;

    /// Descriptors that poll readable while frames wait.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// A descriptor that polls readable when the link wants [`attend`](Self::attend), even if
    /// other threads are taking its frames.
    fn bell(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Has the next frame ring the bell, on a link whose descriptors do not show frames. Returns
    /// false if one waits already.
    fn arm(&self) -> bool {
        true
    }

    /// Does the work that takes system calls: answers the bell, and clears a descriptor's error.
    /// Only the thread that arms the link may call it.
    fn attend(&self) {}

    /// Frames that reached this link and were lost before `receive`, as for want of room.
    fn dropped(&self) -> u64;
}
