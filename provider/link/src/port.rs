//! Holds RoCEv2's UDP port, so that the kernel sends no ICMP error for a frame that reaches it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rfx_xdp_prog::ROCE_PORT;
use socket2::{Domain, SockFilter, Socket, Type};

use crate::fork::Private;

/// Sockets that discard whatever arrives for the port on one interface. Each device has its own,
/// so that the port stays covered whichever goes first.
#[derive(Debug)]
pub struct PortGuard {
    _sockets: [Option<Private<Socket>>; 2],
}

impl PortGuard {
    /// Holds what it can. A port that is taken draws no ICMP either, and IPv6 may be absent.
    pub fn hold(interface: &str) -> Self {
        let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        Self {
            _sockets: wildcards.map(|wildcard| Private::open(|| discard(interface, wildcard)).ok()),
        }
    }
}

fn discard(interface: &str, wildcard: IpAddr) -> io::Result<Socket> {
    let address = SocketAddr::new(wildcard, ROCE_PORT);
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    let keep_nothing = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
    socket.attach_filter(&[keep_nothing])?;
    socket.set_reuse_address(true)?;
    socket.bind_device(Some(interface.as_bytes()))?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}
