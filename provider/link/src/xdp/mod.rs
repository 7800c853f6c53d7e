//! The AF_XDP link: one socket for each RX queue, of which the first also transmits.
//!
//! A single TX ring keeps frames in order. Lock order: an RX queue, then the TX ring.

mod huge;
mod open;
mod plan;
mod refill;
#[allow(unsafe_code)]
mod rx;
#[allow(unsafe_code)]
mod socket;
#[allow(unsafe_code)]
mod tx;

use std::fmt;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rfx_xdp_prog::{Attachment, Mode, Program, SocketMap};

pub(crate) use self::plan::Plan;
use crate::{Backlog, Claim, Error, Interface, Link, Private, longest_frame, sys};

/// Carries an interface's RoCEv2 frames past the kernel's network stack.
///
/// Dropping it, or the death of the process, leaves nothing on the interface.
pub struct XdpLink {
    // First, so that frames stop being redirected before the sockets close.
    attachment: Private<Attachment>,
    sockets: Private<SocketMap>,
    qpns: RangeInclusive<u32>,
    receivers: Vec<rx::Receiver>,
    transmitter: tx::Transmitter,
    mtu: u32,
    /// How many chunks each RX queue can count on.
    sure_chunks: usize,
    claim: Option<Claim>,
}

impl XdpLink {
    /// The longest frame that the buffers hold; `transmit` loses longer ones, as a wire would.
    ///
    /// It is what one buffer holds, unless the interface's MTU calls for multi-buffer frames and
    /// the kernel has them (Linux 6.6).
    pub(crate) fn frame_limit(&self) -> usize {
        self.transmitter.max_frame()
    }

    /// Whether the steering program runs in the driver rather than in generic mode.
    pub fn is_native(&self) -> bool {
        self.attachment.mode() == Mode::Native
    }

    /// Whether the NIC reads and writes the link's buffers directly.
    pub fn is_zero_copy(&self) -> bool {
        self.transmitter.is_zero_copy()
    }

    /// How many RX queues are served.
    pub fn queues(&self) -> usize {
        self.receivers.len()
    }

    /// Keeps `claim` until the interface is free again.
    pub(crate) fn holding(mut self, claim: Claim) -> Self {
        self.claim = Some(claim);
        self
    }

    /// The descriptors that libxdp owns.
    pub(crate) fn raw_descriptors(&self) -> Vec<RawFd> {
        self.descriptors().iter().map(AsRawFd::as_raw_fd).collect()
    }
}

impl Link for XdpLink {
    fn receive(&self, deliver: &mut dyn FnMut(&[u8])) -> usize {
        self.receivers.iter().map(|receiver| receiver.receive(deliver)).sum()
    }

    fn transmit(
        &self,
        max_len: usize,
        limit: usize,
        build: &mut dyn FnMut(&mut [u8]) -> Option<usize>,
    ) -> usize {
        self.transmitter.transmit(max_len, limit, build)
    }

    fn flush(&self) -> bool {
        self.transmitter.flush()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.receivers.iter().map(AsFd::as_fd).collect()
    }

    fn make_room(&self) {
        self.receivers.iter().for_each(rx::Receiver::deepen);
    }

    fn keep_all_room(&self) {
        self.receivers.iter().for_each(rx::Receiver::stay_deep);
    }

    fn steer(&self, interface: &Interface) -> Result<(), Error> {
        Private::open_holder(|| Program::load(&interface.filter(self.qpns.clone()), &self.sockets))
            .and_then(|program| self.attachment.replace(&program))
            .map_err(Error::system("replace the XDP program"))
    }

    fn backlog(&self) -> Option<Backlog> {
        Some(self.transmitter.backlog())
    }

    fn dropped(&self) -> u64 {
        self.receivers.iter().filter_map(|receiver| sys::rx_drops(receiver.as_fd()).ok()).sum()
    }

    fn max_frame(&self) -> usize {
        longest_frame(self.mtu, self.frame_limit())
    }

    fn capacity(&self, frame_len: usize) -> usize {
        self.sure_chunks / frame_len.div_ceil(plan::CHUNK_DATA).max(1)
    }
}

impl fmt::Debug for XdpLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("XdpLink")
            .field("queues", &self.queues())
            .field("native", &self.is_native())
            .field("zero_copy", &self.is_zero_copy())
            .field("max_frame", &self.max_frame())
            .finish()
    }
}
