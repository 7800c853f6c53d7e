//! Hears from the kernel when an interface, its addresses, routes or neighbours change.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{NetlinkBuffer, Parseable};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

use crate::fork::Private;
use crate::{Error, Interface};

const GROUPS: libc::c_int = libc::RTMGRP_LINK
    | libc::RTMGRP_NEIGH
    | libc::RTMGRP_IPV4_IFADDR
    | libc::RTMGRP_IPV4_ROUTE
    | libc::RTMGRP_IPV6_IFADDR
    | libc::RTMGRP_IPV6_ROUTE;
/// How many messages one call reads, so that it returns even while changes keep coming.
const BATCH: usize = 1024;

/// What may have changed, and so must be read again.
#[derive(Debug, Default)]
pub struct Changed {
    /// The interface's state, MAC, MTU or addresses.
    pub interface: bool,
    pub routes: bool,
    pub neighbours: Vec<IpAddr>,
}

/// A subscription in the calling thread's network namespace. It polls readable while messages wait.
#[derive(Debug)]
pub struct Changes(Private<Socket>);

impl Changes {
    pub fn subscribe() -> Result<Self, Error> {
        let open = || {
            let mut socket = Socket::new(NETLINK_ROUTE)?;
            socket.bind(&SocketAddr::new(0, GROUPS.cast_unsigned()))?;
            socket.set_non_blocking(true)?;
            Ok(socket)
        };
        Private::open(open).map(Self).map_err(Error::system("watch the network interfaces"))
    }

    /// Reads the waiting messages, and keeps what concerns `interface`.
    pub fn take(&self, interface: &Interface) -> Changed {
        let mut changed = Changed::default();
        for _ in 0..BATCH {
            match self.0.recv_from_full() {
                Ok((datagram, _)) => changed.note(&datagram, interface),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // The socket overflowed, so anything may have happened.
                Err(_) => (changed.interface, changed.routes) = (true, true),
            }
        }
        changed
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Changed {
    fn note(&mut self, mut datagram: &[u8], interface: &Interface) {
        while let Ok(message) = NetlinkBuffer::new_checked(datagram) {
            let payload = message.payload();
            // Links, addresses and neighbours all have their interface here.
            let is_ours = payload.get(4..8) == Some(&interface.index.to_ne_bytes());
            match message.message_type() {
                libc::RTM_NEWROUTE | libc::RTM_DELROUTE => self.routes = true,
                libc::RTM_NEWNEIGH if is_ours => self.neighbours.extend(neighbour(payload)),
                libc::RTM_NEWLINK | libc::RTM_DELLINK | libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                    self.interface |= is_ours;
                }
                _ => {}
            }
            let len = (message.length() as usize).next_multiple_of(4);
            datagram = datagram.get(len..).unwrap_or_default();
        }
    }
}

fn neighbour(payload: &[u8]) -> Option<IpAddr> {
    NeighbourMessage::parse(payload).ok()?.attributes.iter().find_map(|attribute| match attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => Some((*ip).into()),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => Some((*ip).into()),
        _ => None,
    })
}
