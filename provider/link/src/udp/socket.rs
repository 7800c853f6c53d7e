//! A UDP socket on one interface, and its options.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP, sock_filter};
use rfx_wire::UDP_PORT;
use socket2::{Domain, Socket, Type};

use super::messages::HOP_LIMIT;
use crate::port::PortGuard;
use crate::sync::Mutex;
use crate::{Error, Interface, Nic, Private, sys};

/// What each buffer asks for. The kernel doubles it, after capping it at `net.core.rmem_max` or `wmem_max`.
pub const BUFFER: usize = 4 << 20;

/// One socket serves both IP versions, so that an empty poll is one system call.
#[derive(Debug)]
pub struct UdpSocket {
    socket: Private<Socket>,
    /// The interface's index.
    pub interface: u32,
    pub port: u16,
    pub may_segment: bool,
    /// The frames that the kernel has refused, as for a rule or for want of a route.
    pub unsent: AtomicU64,
    addresses: Mutex<Arc<[IpAddr]>>,
}

impl UdpSocket {
    /// It shares the port with the sockets of the same user's other devices.
    pub fn on_roce_port(interface: &Interface) -> Result<Self, Error> {
        let bind = |socket: &Socket, wildcard| {
            let address = SocketAddr::new(wildcard, UDP_PORT).into();
            socket.set_reuse_port(true)?;
            match socket.bind(&address) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && PortGuard::is_held() => {
                    // With this left on, any user could take the port from us in turn.
                    socket.set_reuse_address(true)?;
                    socket.bind(&address).and_then(|()| socket.set_reuse_address(false))
                }
                outcome => outcome,
            }
        };
        Self::open(interface, bind).map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => Error::PortTaken { interface: interface.name.clone() },
            _ => Error::System { action: "open a UDP socket", cause },
        })
    }

    pub fn on_any_port(interface: &Interface) -> io::Result<Self> {
        Self::open(interface, |socket, wildcard| socket.bind(&SocketAddr::new(wildcard, 0).into()))
    }

    fn open(
        interface: &Interface,
        bind: impl Fn(&Socket, IpAddr) -> io::Result<()>,
    ) -> io::Result<Self> {
        let create = |wildcard: IpAddr| {
            Private::open(|| create(&interface.name, wildcard.is_ipv6())).map(|it| (it, wildcard))
        };
        let (socket, wildcard) = match create(Ipv6Addr::UNSPECIFIED.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                create(Ipv4Addr::UNSPECIFIED.into())
            }
            outcome => outcome,
        }?;
        bind(&socket, wildcard)?;
        Ok(Self {
            port: socket.local_addr()?.as_socket().map_or(0, |address| address.port()),
            socket,
            interface: interface.index,
            may_segment: !interface.device().is_ok_and(|it| Nic::of(&it).wants_single_datagrams()),
            unsent: 0.into(),
            addresses: Mutex::new(interface.addresses.as_slice().into()),
        })
    }

    /// Those of the interface. The socket also gets what is sent to the host's others, and broadcasts.
    pub fn addresses(&self) -> Arc<[IpAddr]> {
        self.addresses.lock().clone()
    }

    pub fn set_addresses(&self, interface: &Interface) {
        *self.addresses.lock() = interface.addresses.as_slice().into();
    }

    /// Lets the kernel hand over a run of datagrams as one. Otherwise, or if it refuses, they come
    /// one by one.
    pub fn take_merged(&self, is_allowed: bool) {
        let _ = sys::set_option(self.as_fd(), SOL_UDP, libc::UDP_GRO, i32::from(is_allowed));
    }

    /// As [`Self::take_merged`], but it does not stop while any wait, which would then be read as
    /// one. Returns whether it has had its way. No other thread may be receiving.
    pub fn set_merging(&self, is_allowed: bool) -> bool {
        self.take_merged(is_allowed);
        let is_safe = is_allowed || rustix::io::ioctl_fionread(self) == Ok(0);
        if !is_safe {
            self.take_merged(true);
        }
        is_safe
    }

    /// Gives all the sockets on the port a new program, which chooses among them.
    pub fn steer_port(&self, program: &[sock_filter]) -> io::Result<()> {
        sys::attach_reuseport_program(self.as_fd(), program)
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

    /// What the kernel would grant of [`BUFFER`], for receiving and for sending.
    pub fn buffers(interface: &Interface) -> io::Result<[usize; 2]> {
        let socket = create(&interface.name, false)?;
        Ok([socket.recv_buffer_size()? / 2, socket.send_buffer_size()? / 2])
    }
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn create(interface: &str, has_ipv6: bool) -> io::Result<Socket> {
    let domain = if has_ipv6 { Domain::IPV6 } else { Domain::IPV4 };
    let socket = Socket::new(domain, Type::DGRAM.nonblocking(), None)?;
    let set = |level, name, value: i32| sys::set_option(socket.as_fd(), level, name, value);
    // With DF set, and the socket not connected, the IPv4 ID is 0. What the kernel believes of the
    // path is ignored, so that no ICMP message can have it refuse our frames.
    set(SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
    // This host's members of a group get their copy over the local link.
    set(SOL_IP, libc::IP_MULTICAST_LOOP, 0)?;
    // Other sockets join the groups. On an IPv6 socket, IPv4's `MULTICAST_ALL` is off by default.
    for name in [libc::IP_MULTICAST_ALL, libc::IP_RECVTOS, libc::IP_RECVTTL] {
        set(SOL_IP, name, 1)?;
    }
    for name in [libc::IP_TTL, libc::IP_MULTICAST_TTL] {
        set(SOL_IP, name, HOP_LIMIT.into())?;
    }
    if has_ipv6 {
        set(SOL_IPV6, libc::IPV6_V6ONLY, 0)?;
        set(SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
        set(SOL_IPV6, libc::IPV6_MULTICAST_LOOP, 0)?;
        // RoCEv2 has no UDP checksum even over IPv6. The ICRC is whole there.
        set(SOL_UDP, libc::UDP_NO_CHECK6_RX, 1)?;
        // The first of these also tells where an IPv4 datagram was sent.
        for name in [libc::IPV6_RECVPKTINFO, libc::IPV6_RECVTCLASS, libc::IPV6_RECVHOPLIMIT] {
            set(SOL_IPV6, name, 1)?;
        }
        for name in [libc::IPV6_UNICAST_HOPS, libc::IPV6_MULTICAST_HOPS] {
            set(SOL_IPV6, name, HOP_LIMIT.into())?;
        }
        set(SOL_IPV6, libc::IPV6_DONTFRAG, 1)?;
    } else {
        set(SOL_IP, libc::IP_PKTINFO, 1)?;
    }
    for (forced, capped) in
        [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)]
    {
        set(SOL_SOCKET, forced, BUFFER as i32)
            .or_else(|_| set(SOL_SOCKET, capped, BUFFER as i32))?;
    }
    socket.bind_device(Some(interface.as_bytes()))?;
    Ok(socket)
}
