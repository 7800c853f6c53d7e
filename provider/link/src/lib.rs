//! Ethernet frames in and out, and their next hops.

#![deny(unsafe_code)]

mod capture;
mod changes;
pub mod descriptors;
mod driver;
mod error;
mod eventfd;
mod file_limit;
mod firewall;
#[allow(unsafe_code)]
mod fork;
mod icmp;
mod interface;
mod links;
mod local;
#[allow(unsafe_code)]
mod mapping;
mod memory;
mod multicast;
mod netlink;
mod next_hop;
#[allow(unsafe_code)]
mod numa;
mod packet;
mod port;
mod slot;
mod survey;
pub mod sync;
#[allow(unsafe_code)]
mod sys;
mod vlan;
mod xdp;

use std::os::fd::BorrowedFd;

pub use capture::Capture;
pub use changes::{Changed, Changes};
pub use driver::Driver;
pub use error::Error;
pub use eventfd::EventFd;
pub use file_limit::check_file_limit;
pub use firewall::Firewall;
pub use fork::{Origin, PerProcess, Private, between_forks};
pub use icmp::{Icmp, Report};
pub use interface::Interface;
pub use links::{Links, XdpUse};
pub use memory::MemoryLink;
pub use multicast::{Membership, Tee};
pub use next_hop::{Effort, Way};
pub use numa::Node;
pub use packet::PacketLink;
pub use slot::{Claim, Slot};
pub use survey::{Channels, LockedMemory, Survey, XdpSupport};
pub use vlan::Vlan;
pub use xdp::XdpLink;

/// The longest frame of any path MTU: 4096 bytes of payload behind every header.
pub const MAX_FRAME: usize = 4224;
/// The longest frame of any link: an MTU of 9216, behind an Ethernet header with a VLAN tag.
pub const MAX_JUMBO_FRAME: usize = 9216 + ETHERNET_HEADER + VLAN_TAG;

const ETHERNET_HEADER: usize = 14;
const VLAN_TAG: usize = 4;

/// The longest untagged frame within `mtu` that still fits `room` bytes once it has a tag.
fn longest_frame(mtu: u32, room: usize) -> usize {
    (mtu as usize + ETHERNET_HEADER).min(room - VLAN_TAG)
}

/// The frames that a link has taken and the kernel has not finished with, and how many there can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backlog {
    pub frames: usize,
    pub room: usize,
}

/// Frames wait, but another thread is taking them in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Busy;

/// Carries whole Ethernet frames. Every method may be called from any thread, and none waits for
/// frames or for room.
///
/// `has_frames`, `receive`, `transmit` and `flush` never act on a `pthread_cancel`.
pub trait Link: Send + Sync + std::fmt::Debug {
    /// Whether [`receive`](Self::receive) has something to do: a peek with no locked operation.
    ///
    /// Of many RX queues it looks only at those that lately had frames, and one more in turn. So it
    /// can take as many calls as there are queues to notice a frame. A caller that is about to sleep
    /// must call `receive`, which overlooks none.
    fn has_frames(&self) -> bool;

    /// Hands a batch of waiting frames to `deliver`, in order, and returns how many. It takes no lock
    /// if none waits.
    ///
    /// A queue that another thread is draining is skipped, and if only such queues have frames, the
    /// result is [`Busy`]. `deliver` may transmit and flush.
    fn receive(&self, deliver: &mut dyn FnMut(&[u8])) -> Result<usize, Busy>;

    /// Offers `build` buffers of at least `max_len` bytes, and queues each frame whose length it
    /// returns, until it returns `None`, `limit` frames are queued, or the link has no room.
    ///
    /// Returns how many were queued. A frame that was built is always queued, ahead of those of any
    /// later call. `build` may run under the lock of the TX queue, so it must not call this link.
    ///
    /// `max_len` may be up to [`MAX_FRAME`], or [`max_frame`](Self::max_frame) and a VLAN tag.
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
    ///
    /// An interface that is down loses frames, or keeps a few for the first call once it is up.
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

    /// Frames have stopped coming, and nobody polls. The link takes back any room that it has given
    /// up for speed.
    fn make_room(&self) {}

    /// From now on, a lost frame may not be sent again. So the link gives up no room for speed.
    fn keep_all_room(&self) {}

    /// Does the work that takes system calls: answers the bell, and clears a descriptor's error.
    /// Only the thread that arms the link may call it.
    fn attend(&self) {}

    /// Takes the frames for the MAC and addresses that `interface` has now.
    fn steer(&self, interface: &Interface) -> Result<(), Error> {
        let _ = interface;
        Ok(())
    }

    /// Frames that reached this link and were lost before `receive`, as for want of room.
    fn dropped(&self) -> u64;

    /// How full its TX ring is, if it has one.
    fn backlog(&self) -> Option<Backlog> {
        None
    }

    /// The longest frame that crosses in either direction, from its Ethernet header on. A VLAN tag
    /// may come on top.
    fn max_frame(&self) -> usize;

    /// How many frames of `frame_len` bytes can always wait for `receive` without loss: even if all
    /// come at once, on one queue, after a lull.
    fn capacity(&self, frame_len: usize) -> usize;
}
