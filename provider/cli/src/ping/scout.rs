//! An ordinary UDP socket, for what ICMP tells of the way to a host. It needs no privilege.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::ControlMessageOwned::{Ipv4RecvErr, Ipv6RecvErr};
use nix::sys::socket::{MsgFlags, recvmsg, setsockopt, sockopt};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::{
    Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery, set_ip_mtu_discover, set_ipv6_mtu_discover,
};

/// What came of one datagram.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Silence,
    /// This host's output rules refused it.
    NotSent,
    /// Each names the host that said so.
    PortClosed(IpAddr),
    Prohibited(IpAddr),
    Unreachable(IpAddr),
    TooBig(IpAddr, u32),
}

/// Sends a datagram of `len` bytes in all, which may not be fragmented, and waits for an error.
pub fn send(from: SocketAddr, to: SocketAddr, len: u32, patience: Duration) -> io::Result<Outcome> {
    // A socket for each, so that a late error cannot be taken for the next one's.
    let socket = UdpSocket::bind(from)?;
    let headers = if to.is_ipv4() {
        setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?;
        set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE)?;
        28
    } else {
        setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?;
        set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::PROBE)?;
        48
    };
    match socket.send_to(&vec![0; len.saturating_sub(headers) as usize], to) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            return Ok(Outcome::NotSent);
        }
        // A veth whose peer has a smaller MTU says that it has dropped the frame.
        Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => return Ok(Outcome::Silence),
        outcome => outcome?,
    };
    let patience = patience.try_into().map_err(io::Error::other)?;
    if poll(&mut [PollFd::new(&socket, PollFlags::empty())], Some(&patience))? == 0 {
        return Ok(Outcome::Silence);
    }
    read_error(&socket)
}

fn read_error(socket: &UdpSocket) -> io::Result<Outcome> {
    let (mut control, nothing) = (vec![0; 256], &mut [IoSliceMut::new(&mut [])]);
    let message =
        recvmsg::<()>(socket.as_raw_fd(), nothing, Some(&mut control), MsgFlags::MSG_ERRQUEUE)?;
    let outcome = message.cmsgs()?.find_map(|message| {
        // The codes are those of RFC 792 and RFC 1812, and of RFC 4443.
        let (error, from, is_prohibited): (_, IpAddr, _) = match message {
            Ipv4RecvErr(error, Some(from)) => {
                let from = Ipv4Addr::from(from.sin_addr.s_addr.to_ne_bytes());
                (error, from.into(), matches!((error.ee_type, error.ee_code), (3, 9 | 10 | 13)))
            }
            Ipv6RecvErr(error, Some(from)) => (
                error,
                from.sin6_addr.s6_addr.into(),
                matches!((error.ee_type, error.ee_code), (1, 1 | 5 | 6)),
            ),
            _ => return None,
        };
        Some(match error.ee_errno.cast_signed() {
            _ if is_prohibited => Outcome::Prohibited(from),
            libc::ECONNREFUSED => Outcome::PortClosed(from),
            libc::EMSGSIZE => Outcome::TooBig(from, error.ee_info),
            _ => Outcome::Unreachable(from),
        })
    });
    Ok(outcome.unwrap_or(Outcome::Silence))
}
