//! The AF_XDP link: a socket for each RX queue of the NIC. The first few also transmit.
//!
//! Lock order: an RX queue (only ever tried), then a TX queue.

mod huge;
mod multi_queue;
mod offloads;
mod open;
mod plan;
mod refill;
#[allow(unsafe_code)]
mod ring;
#[allow(unsafe_code)]
mod rx;
mod socket;
#[allow(unsafe_code)]
mod tx;

use std::fmt;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rfx_xdp_prog::{Attachment, Mode, Program, ProgramSlot, SocketMap};

use self::multi_queue::MultiQueue;
use self::offloads::Offloads;
pub(crate) use self::plan::Plan;
use self::rx::Receiver;
use self::tx::Transmitter;
use crate::{Claim, Control, Error, Interface, Link, Private, RxQueue, TxQueue, longest_frame};

/// Carries an interface's RoCEv2 frames past the kernel's network stack.
///
/// Dropping it leaves the interface as it was. So does the death of the process, but for the offloads
/// that the program has turned off.
pub struct XdpLink {
    // First, so that frames stop being redirected before the sockets close.
    attachment: Private<Attachment>,
    _offloads: Option<Offloads>,
    slot: Private<ProgramSlot>,
    sockets: Private<SocketMap>,
    qpns: RangeInclusive<u32>,
    receivers: Vec<Arc<Receiver>>,
    transmitters: Vec<Arc<Transmitter>>,
    mtu: u32,
    /// How many chunks each RX queue can count on.
    guaranteed_chunks: usize,
    claim: Option<Claim>,
}

/// How AF_XDP runs, from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum XdpMode {
    Generic,
    NativeCopy,
    ZeroCopy,
}

impl fmt::Display for XdpMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Generic => "generic XDP, copy mode",
            Self::NativeCopy => "native XDP, copy mode",
            Self::ZeroCopy => "native XDP, zero-copy",
        })
    }
}

impl XdpLink {
    pub fn mode(&self) -> XdpMode {
        match self.attachment.mode() {
            Mode::Generic => XdpMode::Generic,
            Mode::Native if self.transmitters[0].is_zero_copy() => XdpMode::ZeroCopy,
            Mode::Native => XdpMode::NativeCopy,
        }
    }

    /// The longest frame that the buffers hold; `transmit` loses longer ones, as a wire would.
    ///
    /// It is what one chunk holds, unless the interface's MTU calls for multi-buffer frames and
    /// the kernel has them (Linux 6.6).
    pub(crate) fn frame_limit(&self) -> usize {
        self.transmitters[0].max_frame()
    }

    /// Keeps `claim` until the interface is free again.
    pub(crate) fn holding(mut self, claim: Claim) -> Self {
        self.claim = Some(claim);
        self
    }
}

impl From<XdpLink> for Link {
    fn from(xdp: XdpLink) -> Self {
        let rx: Arc<dyn RxQueue> = match &xdp.receivers[..] {
            [only] => only.clone(),
            several => Arc::new(MultiQueue::new(several.into())),
        };
        let (tx, max_frame) = (xdp.transmitters.clone(), longest_frame(xdp.mtu, xdp.frame_limit()));
        Self::new(rx, &tx, Arc::new(xdp), max_frame)
    }
}

impl Control for XdpLink {
    fn frame_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.receivers.iter().map(AsFd::as_fd).collect()
    }

    fn make_room(&self) {
        self.receivers.iter().for_each(|receiver| receiver.deepen());
    }

    fn keep_all_room(&self) {
        self.receivers.iter().for_each(|receiver| receiver.stay_deep());
    }

    /// In zero-copy a flush only wakes the driver, and closing would reset the NIC under the last frames.
    fn drain(&self) {
        /// Some drivers report a completion only with later ones.
        const PATIENCE: Duration = Duration::from_millis(20);
        let deadline = Instant::now() + PATIENCE;
        for queue in self.transmitters.iter().filter(|it| it.is_zero_copy()) {
            while queue.backlog().is_some_and(|it| it.frames > 0) && Instant::now() < deadline {
                queue.flush();
                thread::sleep(PATIENCE / 100);
            }
        }
    }

    fn steer(&self, interface: &Interface) -> Result<(), Error> {
        Private::open_holder(|| Program::load(&interface.filter(self.qpns.clone()), &self.sockets))
            .and_then(|program| self.slot.set(&program))
            .map_err(Error::system("replace the XDP program"))
    }

    fn dropped(&self) -> u64 {
        self.receivers.iter().map(|receiver| receiver.dropped()).sum()
    }

    fn capacity(&self, frame_len: usize) -> usize {
        self.guaranteed_chunks / frame_len.div_ceil(plan::CHUNK_DATA).max(1)
    }
}

impl fmt::Debug for XdpLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("XdpLink")
            .field("rx_queues", &self.receivers.len())
            .field("tx_queues", &self.transmitters.len())
            .field("mode", &self.mode())
            .finish()
    }
}
