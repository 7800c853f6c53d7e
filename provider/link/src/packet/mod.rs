//! The packet-socket link: slower than AF_XDP, but any number can share an interface.
//!
//! Lock order: the RX ring (only ever tried), then a TX queue's `sending`, then its `state`.

#[allow(unsafe_code)]
mod rx;
mod tx;

use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use libc::{PACKET_IGNORE_OUTGOING, PACKET_STATISTICS, SOL_PACKET};
use socket2::{Domain, SockFilter, Socket, Type};

use self::tx::Queue;
use crate::fork::Private;
use crate::port::PortGuard;
use crate::{
    Busy, Control, Deliver, Error, Interface, Link, MAX_FRAME, MAX_JUMBO_FRAME, MAX_TX_QUEUES,
    RxQueue, longest_frame, sys,
};

/// Carries RoCE frames through the kernel's network stack, with only `CAP_NET_RAW`.
pub struct PacketLink {
    ring: rx::CellRing,
    socket: Arc<Private<Socket>>,
    qpns: RangeInclusive<u32>,
    max_frame: usize,
    /// The sum of the kernel's counts, each of which starts again when it is read.
    dropped: AtomicU64,
    unsent: Arc<AtomicU64>,
    _port: PortGuard,
}

impl PacketLink {
    /// Receives the frames for `qpns` and QP1 at `interface`'s GIDs, and all RoCE multicast. Its
    /// ring holds at least `capacity` of them.
    pub fn open(
        interface: &Interface,
        qpns: RangeInclusive<u32>,
        capacity: usize,
    ) -> Result<Self, Error> {
        let device = interface.device()?;
        Self::bind(interface, device.index, qpns, capacity).map_err(|cause| {
            match cause.raw_os_error() {
                // A security module, or a service's list of address families, says the other two.
                Some(libc::EPERM | libc::EACCES | libc::EAFNOSUPPORT) => {
                    Error::NoRawFrames { interface: device.name }
                }
                _ => Error::System { action: "open a packet socket", cause },
            }
        })
    }

    fn bind(
        interface: &Interface,
        device: u32,
        qpns: RangeInclusive<u32>,
        capacity: usize,
    ) -> io::Result<Self> {
        // With no protocol, it receives nothing until it is bound, and by then it has its filter.
        let socket = Private::open(|| Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None))?;
        attach_filter(&socket, interface, qpns.clone())?;
        sys::set_option(socket.as_fd(), SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)?;
        let max_frame = longest_frame(interface.mtu, MAX_JUMBO_FRAME);
        // The kernel caps it at `net.core.wmem_max`. With less, frames wait in our queue.
        socket.set_send_buffer_size(tx::CAPACITY * MAX_FRAME.max(max_frame))?;
        socket.set_recv_buffer_size(tx::CAPACITY * MAX_JUMBO_FRAME)?;
        let ring = rx::CellRing::new(socket.as_fd(), max_frame, capacity)?;
        let port = PortGuard::hold();
        sys::bind_to_interface(socket.as_fd(), device)?;
        Ok(Self {
            ring,
            socket: Arc::new(socket),
            qpns,
            max_frame,
            dropped: 0.into(),
            unsent: Arc::default(),
            _port: port,
        })
    }
}

fn attach_filter(
    socket: &Socket,
    interface: &Interface,
    qpns: RangeInclusive<u32>,
) -> io::Result<()> {
    let filter = interface.filter(qpns).for_packet_socket();
    let filter = filter.iter().map(|step| SockFilter::new(step.code, step.jt, step.jf, step.k));
    socket.attach_filter(&filter.collect::<Vec<_>>())
}

impl From<PacketLink> for Link {
    /// Each sender gets a queue of its own in front of the one socket.
    fn from(packet: PacketLink) -> Self {
        let tx = [(); MAX_TX_QUEUES]
            .map(|()| Arc::new(Queue::new(packet.socket.clone(), packet.unsent.clone())));
        let (max_frame, packet) = (packet.max_frame, Arc::new(packet));
        Self::new(packet.clone(), &tx, packet, max_frame)
    }
}

impl RxQueue for PacketLink {
    fn has_frames(&self) -> bool {
        self.ring.has_frames()
    }

    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        if self.has_frames() { self.ring.drain(self.socket.as_fd(), deliver) } else { Ok(0) }
    }
}

impl Control for PacketLink {
    fn frame_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd()]
    }

    /// An interface that goes down leaves an error on the socket, even once it is up again.
    fn attend(&self) {
        let _ = self.socket.take_error();
    }

    fn steer(&self, interface: &Interface) -> Result<(), Error> {
        attach_filter(&self.socket, interface, self.qpns.clone())
            .map_err(Error::system("change the packet socket's filter"))
    }

    fn dropped(&self) -> u64 {
        let [_, lately] =
            sys::option(self.socket.as_fd(), SOL_PACKET, PACKET_STATISTICS).unwrap_or_default();
        self.dropped.fetch_add(lately.into(), Relaxed) + u64::from(lately)
    }

    fn unsent(&self) -> u64 {
        self.unsent.load(Relaxed)
    }

    fn capacity(&self, _: usize) -> usize {
        self.ring.cells()
    }
}

impl fmt::Debug for PacketLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PacketLink").field("socket", &self.socket).finish_non_exhaustive()
    }
}
