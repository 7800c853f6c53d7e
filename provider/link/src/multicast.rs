//! Joining multicast groups, and sending to them.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use crate::fork::Private;
use crate::{Build, Error, Interface, Link, MULTICAST_QP, TxQueue};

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

impl Link {
    /// A link for multicast. It sends each frame as this one does, and a copy on `local`, since the
    /// wire does not lead back to this host.
    pub fn with_copies_to(&self, local: &Self) -> Self {
        let mut both = self.clone();
        both.wrap_tx(|wire| Tee { wire, local: local.clone() });
        both
    }
}

struct Tee {
    wire: Arc<dyn TxQueue>,
    local: Link,
}

impl TxQueue for Tee {
    fn transmit(&self, qpn: u32, max_len: usize, limit: usize, build: Build) -> usize {
        self.wire.transmit(qpn, max_len, limit, &mut |frame| {
            let len = build(frame)?;
            self.local.tx(0).transmit(MULTICAST_QP, len, 1, &mut |copy| {
                copy[..len].copy_from_slice(&frame[..len]);
                Some(len)
            });
            Some(len)
        })
    }

    fn flush(&self) -> bool {
        self.wire.flush()
    }
}
