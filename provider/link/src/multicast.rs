//! Joining multicast groups, and sending to them.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use crate::fork::Private;
use crate::{Busy, Error, Interface, Link};

/// Keeps the host in a group. The default is for a link that has no groups to join.
#[derive(Debug, Default)]
#[must_use = "dropping it leaves the group"]
pub struct Membership {
    _socket: Option<Private<Socket>>,
}

impl Interface {
    /// Has the kernel announce `group` by IGMP or MLD, and open the interface's MAC filter to it.
    /// An IPv4 group may be mapped. Needs no privilege.
    pub fn join(&self, group: IpAddr) -> Result<Membership, Error> {
        let socket = Private::open(|| member(self.index, group.to_canonical()));
        Ok(Membership { _socket: Some(socket.map_err(Error::system("join the multicast group"))?) })
    }
}

/// The socket has no port, so nothing arrives on it.
fn member(interface: u32, group: IpAddr) -> io::Result<Socket> {
    let domain = if group.is_ipv4() { Domain::IPV4 } else { Domain::IPV6 };
    let socket = Socket::new(domain, Type::DGRAM, None)?;
    match &group {
        IpAddr::V4(group) => {
            socket.join_multicast_v4_n(group, &InterfaceIndexOrAddress::Index(interface))?;
        }
        IpAddr::V6(group) => socket.join_multicast_v6(group, interface)?,
    }
    Ok(socket)
}

/// Sends each frame on the wire, and a copy to this host, which the wire does not lead back to.
#[derive(Debug)]
pub struct Tee {
    pub wire: Arc<dyn Link>,
    pub local: Arc<dyn Link>,
}

impl Link for Tee {
    fn has_frames(&self) -> bool {
        false
    }

    fn receive(&self, _: &mut dyn FnMut(&[u8])) -> Result<usize, Busy> {
        Ok(0)
    }

    fn transmit(
        &self,
        max_len: usize,
        limit: usize,
        build: &mut dyn FnMut(&mut [u8]) -> Option<usize>,
    ) -> usize {
        self.wire.transmit(max_len, limit, &mut |frame| {
            let len = build(frame)?;
            self.local.transmit(len, 1, &mut |copy| {
                copy[..len].copy_from_slice(&frame[..len]);
                Some(len)
            });
            Some(len)
        })
    }

    fn flush(&self) -> bool {
        self.wire.flush() & self.local.flush()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn dropped(&self) -> u64 {
        0
    }

    fn max_frame(&self) -> usize {
        self.wire.max_frame().min(self.local.max_frame())
    }

    fn capacity(&self, _: usize) -> usize {
        0
    }
}
