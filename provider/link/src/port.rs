//! Holds RoCEv2's UDP port, so that the kernel sends no ICMP error for a frame that reaches it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rfx_xdp_prog::ROCE_PORT;
use socket2::{Domain, SockFilter, Socket, Type};

use crate::fork::Private;
use crate::{Claim, Slot};

/// How many guards a network namespace can have that a UDP link knows of.
const NAMES: u32 = 1024;

/// Sockets that discard whatever arrives for the port. Each device has its own, so that the port
/// stays covered whichever goes first.
///
/// They are bound to no interface, so the kernel prefers a UDP link's socket, which is. That one may
/// be any user's.
#[derive(Debug)]
pub struct PortGuard {
    _sockets: [Option<Private<Socket>>; 2],
    _name: Option<Claim>,
}

impl PortGuard {
    /// Holds what it can. A port that is taken draws no ICMP either, and IPv6 may be absent.
    pub fn hold() -> Self {
        let name = names().find_map(|name| Slot::claim_everywhere(&name).transpose());
        let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let sockets = wildcards.map(|wildcard| Private::open(|| discard(wildcard)).ok());
        let name = name.and_then(Result::ok).filter(|_| sockets.iter().any(Option::is_some));
        Self { _sockets: sockets, _name: name }
    }

    /// Whether any device in this network namespace has one.
    pub fn is_held() -> bool {
        Slot::is_any_claimed_everywhere(names())
    }
}

fn names() -> impl Iterator<Item = String> {
    (0..NAMES).map(|number| format!("guard/{number}"))
}

fn discard(wildcard: IpAddr) -> io::Result<Socket> {
    let address = SocketAddr::new(wildcard, ROCE_PORT);
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    let keep_nothing = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
    socket.attach_filter(&[keep_nothing])?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}
