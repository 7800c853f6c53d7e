//! The socket on RoCEv2's port, and its options.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP};
use rfx_wire::UDP_PORT;
use socket2::{Domain, Socket, Type};

use super::segmenters::Segmenters;
use crate::{Error, Interface, Private, sys};

/// What each buffer asks for. The kernel doubles it, after capping it at `net.core.rmem_max` or `wmem_max`.
const BUFFER: i32 = 4 << 20;

/// One socket serves both IP versions, so that an empty poll is one system call.
#[derive(Debug)]
pub struct RoceSocket {
    socket: Private<Socket>,
    /// The interface's index.
    pub interface: u32,
    pub segmenters: Segmenters,
}

impl RoceSocket {
    pub fn open(interface: &Interface) -> Result<Self, Error> {
        let bind = |wildcard: IpAddr| Private::open(|| bind(&interface.name, wildcard));
        let socket = match bind(Ipv6Addr::UNSPECIFIED.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                bind(Ipv4Addr::UNSPECIFIED.into())
            }
            outcome => outcome,
        };
        let socket = socket.map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => Error::PortTaken { interface: interface.name.clone() },
            _ => Error::System { action: "open a UDP socket", cause },
        })?;
        Ok(Self { socket, interface: interface.index, segmenters: Segmenters::default() })
    }

    /// The datagrams that found the receive buffer full.
    pub fn dropped(&self) -> u64 {
        const SO_MEMINFO: i32 = 55;
        sys::option::<9>(self.as_fd(), SOL_SOCKET, SO_MEMINFO).map_or(0, |[.., drops]| drops.into())
    }

    /// How many frames of this length the receive buffer holds, if they come one by one.
    pub fn capacity(&self, frame_len: usize) -> usize {
        // Each is charged for its allocation and its `sk_buff`. The kernel gives back the room of those
        // that have been read only once that is a quarter of the buffer.
        let charge = (frame_len + 384).next_power_of_two() + 256;
        self.socket.recv_buffer_size().unwrap_or(0) * 3 / 4 / charge
    }
}

impl AsFd for RoceSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn bind(interface: &str, wildcard: IpAddr) -> io::Result<Socket> {
    let address = SocketAddr::new(wildcard, UDP_PORT);
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    let set = |level, name, value: i32| sys::set_option(socket.as_fd(), level, name, value);
    // With DF set, and the socket not connected, the IPv4 ID is 0. What the kernel believes of the
    // path is ignored, so that no ICMP message can have it refuse our frames.
    set(SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
    // This host's members of a group get their copy over the local link.
    set(SOL_IP, libc::IP_MULTICAST_LOOP, 0)?;
    // Other sockets join the groups. On an IPv6 socket, IPv4's `MULTICAST_ALL` is off by default.
    for name in [libc::IP_MULTICAST_ALL, libc::IP_PKTINFO, libc::IP_RECVTOS, libc::IP_RECVTTL] {
        set(SOL_IP, name, 1)?;
    }
    if address.is_ipv6() {
        set(SOL_IPV6, libc::IPV6_V6ONLY, 0)?;
        set(SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
        set(SOL_IPV6, libc::IPV6_MULTICAST_LOOP, 0)?;
        // RoCEv2 has no UDP checksum even over IPv6. The ICRC is whole there.
        set(SOL_UDP, libc::UDP_NO_CHECK6_RX, 1)?;
        for name in [libc::IPV6_RECVPKTINFO, libc::IPV6_RECVTCLASS, libc::IPV6_RECVHOPLIMIT] {
            set(SOL_IPV6, name, 1)?;
        }
        set(SOL_IPV6, libc::IPV6_DONTFRAG, 1)?;
    }
    // Without it, datagrams come one by one.
    let _ = set(SOL_UDP, libc::UDP_GRO, 1);
    for (forced, capped) in
        [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)]
    {
        set(SOL_SOCKET, forced, BUFFER).or_else(|_| set(SOL_SOCKET, capped, BUFFER))?;
    }
    // Only the same user can share the port this way. `SO_REUSEADDR` would let anybody take it over.
    socket.set_reuse_port(true)?;
    socket.bind_device(Some(interface.as_bytes()))?;
    socket.bind(&address.into())?;
    Ok(socket)
}
