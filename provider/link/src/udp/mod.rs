//! The links through ordinary UDP sockets, which need no privilege and obey the firewall and the routes.
//!
//! Above them all is Ethernet frames, as on the other links. Their headers are turned into a socket's
//! addresses and control messages, and back.
//!
//! Lock order: the inboxes (only ever tried), then the addresses, or the local link's locks. The
//! steering's lock comes before the addresses.

mod inboxes;
#[allow(unsafe_code)]
mod messages;
mod offload;
mod relay;
mod rx;
mod socket;
mod steering;
mod tx;

use std::sync::Arc;

pub use self::offload::Offload;
use self::rx::Receiver;
use self::socket::UdpSocket;
use self::steering::{Enrolment, Steering};
use self::tx::{Port, Sender};
use crate::local::LocalLink;
use crate::{Error, Interface, Link, MAX_JUMBO_FRAME, Slot, between_forks, longest_frame};

/// The links of a device that has UDP port 4791. In a forked child they are closed, and carry nothing.
#[derive(Debug)]
pub struct UdpLinks {
    /// Leads to other hosts. The host's input rules have accepted all that it receives.
    ///
    /// Every frame leaves from port 4791. Those that name it as their source port already may be
    /// sent as segments of one datagram, which only a UDP socket is sure to take.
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
            let unshared = Error::system("share UDP port 4791 with other rfx devices");
            // The others must know of us before the kernel gives them any of our frames.
            let enrolment = Enrolment::new(&slot).map_err(unshared)?;
            let socket = Arc::new(UdpSocket::on_roce_port(interface)?);
            let steering = Steering::new(socket.clone(), enrolment, slot.clone(), local.clone());
            let rx = Arc::new(Receiver::new(
                socket.clone(),
                steering.map_err(unshared)?,
                slot.clone(),
                local.clone(),
            ));
            let udp =
                Link::new(rx.clone(), &Sender::all(&socket, Port::Roce), rx, max_frame(interface));
            Ok(Self { udp, local: local.into(), slot })
        })
    }
}

fn max_frame(interface: &Interface) -> usize {
    longest_frame(interface.mtu, MAX_JUMBO_FRAME)
}
