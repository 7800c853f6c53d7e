//! The UDP link: an ordinary socket, which needs no privilege and obeys the firewall and the routes.
//!
//! Above it all is Ethernet frames, as on the other links. Their headers are turned into the socket's
//! addresses and control messages, and back.
//!
//! Lock order: the inboxes (only ever tried), then the addresses, or the local link's locks.

#[allow(unsafe_code)]
mod messages;
mod relay;
mod rx;
mod segmenters;
mod socket;
mod tx;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use self::relay::Relay;
use self::rx::Receiver;
use self::socket::RoceSocket;
use self::tx::Sender;
use crate::local::LocalLink;
use crate::queue::Queue;
use crate::{
    Control, Error, Interface, Link, MAX_JUMBO_FRAME, MAX_TX_QUEUES, Slot, between_forks,
    longest_frame,
};

/// The links of a device that has no privilege. In a forked child they are closed, and carry nothing.
#[derive(Debug)]
pub struct UdpLinks {
    /// Leads to other hosts. The host's input rules have accepted all that it receives.
    pub udp: Link,
    /// Leads to every device on the interface, this one included.
    pub local: Link,
    pub slot: Arc<Slot>,
}

impl UdpLinks {
    pub fn open(interface: &Interface) -> Result<Self, Error> {
        interface.device()?;
        let slot = Arc::new(Slot::take(interface)?);
        between_forks(|| {
            let local = LocalLink::open(slot.clone())
                .map(Arc::new)
                .map_err(Error::system("connect to the interface's other rfx devices"))?;
            // The others must know to relay before the kernel gives them any of our frames.
            let relay = Relay::new(slot.clone(), local.clone())
                .map_err(Error::system("announce the UDP link"))?;
            let socket = Arc::new(RoceSocket::open(interface)?);
            let tx =
                [(); MAX_TX_QUEUES].map(|()| Arc::new(Queue::new(Sender::new(socket.clone()))));
            let rx = Arc::new(Receiver::new(socket, interface, relay));
            let max_frame = longest_frame(interface.mtu, MAX_JUMBO_FRAME);
            Ok(Self { udp: Link::new(rx.clone(), &tx, rx, max_frame), local: local.into(), slot })
        })
    }
}

impl Control for Receiver {
    fn frame_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd()]
    }

    fn steer(&self, interface: &Interface) -> Result<(), Error> {
        self.set_addresses(interface);
        Ok(())
    }

    fn dropped(&self) -> u64 {
        self.socket.dropped()
    }

    fn capacity(&self, frame_len: usize) -> usize {
        self.socket.capacity(frame_len)
    }
}
