//! The AF_XDP link: one socket for each RX queue, of which the first also transmits.
//!
//! A single TX ring keeps frames in order. Lock order: an RX queue, then the TX ring.

mod huge;
mod open;
mod plan;
mod refill;
#[allow(unsafe_code)]
mod ring;
#[allow(unsafe_code)]
mod rx;
mod sampler;
mod socket;
#[allow(unsafe_code)]
mod tx;

use std::fmt;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};

use rfx_xdp_prog::{Attachment, Mode, Program, SocketMap};

pub(crate) use self::plan::Plan;
use self::sampler::Sampler;
use crate::{Backlog, Busy, Claim, Error, Interface, Link, Private, longest_frame};

/// Carries an interface's RoCEv2 frames past the kernel's network stack.
///
/// Dropping it, or the death of the process, leaves nothing on the interface.
pub struct XdpLink {
    // First, so that frames stop being redirected before the sockets close.
    attachment: Private<Attachment>,
    sockets: Private<SocketMap>,
    qpns: RangeInclusive<u32>,
    receivers: Vec<rx::Receiver>,
    sampler: Sampler,
    transmitter: tx::Transmitter,
    mtu: u32,
    /// How many chunks each RX queue can count on.
    guaranteed_chunks: usize,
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
}

impl Link for XdpLink {
    #[inline]
    fn has_frames(&self) -> bool {
        self.sampler.any(|queue| self.receivers[queue].has_frames())
    }

    #[inline]
    fn receive(&self, deliver: &mut dyn FnMut(&[u8])) -> Result<usize, Busy> {
        let (mut frames, mut busy) = (0, false);
        for (queue, receiver) in self.receivers.iter().enumerate() {
            if receiver.has_frames() {
                self.sampler.note_frames(queue);
                match receiver.receive(deliver) {
                    Ok(count) => frames += count,
                    Err(Busy) => busy = true,
                }
            }
        }
        if busy && frames == 0 { Err(Busy) } else { Ok(frames) }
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
        self.receivers.iter().map(rx::Receiver::dropped).sum()
    }

    fn max_frame(&self) -> usize {
        longest_frame(self.mtu, self.frame_limit())
    }

    fn capacity(&self, frame_len: usize) -> usize {
        self.guaranteed_chunks / frame_len.div_ceil(plan::CHUNK_DATA).max(1)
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
