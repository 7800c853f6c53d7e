//! The program's socket, which leads either to the kernel or to us.

use std::ffi::c_int;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rfx_link::Private;
use rfx_link::descriptors::briefly;
use rustix::fs::{fcntl_getfl, fcntl_setfl};
use rustix::io::{DupFlags, FdFlags, dup3, fcntl_getfd, retry_on_intr};
use rustix::net::netlink::{RDMA, SocketAddrNetlink, USERSOCK};
use rustix::net::sockopt::{socket_domain, socket_protocol};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::message::{self, Body};

const KERNEL: SocketAddrNetlink = SocketAddrNetlink::new(0, 0);

fn new(protocol: Protocol, flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(protocol))?)
}

/// A socket for our answers, with the flags in `kind`.
///
/// Any process may send to a socket of this protocol, so a filter drops all until it is connected.
/// That has to wait, since it would bind the socket before the program does.
pub fn of_our_own(kind: c_int) -> io::Result<OwnedFd> {
    let socket = new(
        USERSOCK,
        SocketFlags::from_bits_truncate(kind.cast_unsigned())
            & (SocketFlags::CLOEXEC | SocketFlags::NONBLOCK),
    )?;
    let mut drop_all =
        libc::sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: 0 };
    set_option(
        &socket,
        libc::SO_ATTACH_FILTER,
        &libc::sock_fprog { len: 1, filter: &raw mut drop_all },
    )?;
    Ok(socket)
}

fn set_option<T>(socket: &OwnedFd, name: c_int, value: &T) -> io::Result<()> {
    let (value, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the value is that long, and the kernel only reads it.
    let result =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, value, len) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn port_of(socket: &OwnedFd) -> io::Result<u32> {
    Ok(SocketAddrNetlink::try_from(net::getsockname(socket)?)?.pid())
}

pub struct Socket {
    fd: ManuallyDrop<OwnedFd>,
    protocol: Protocol,
}

impl Socket {
    /// `None` if the program has since opened something else under this number.
    pub fn at(fd: c_int) -> Option<Self> {
        // SAFETY: it is the caller's for this call, and is never closed here.
        let fd = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
        let protocol = socket_protocol(&*fd).ok()?.filter(|it| [RDMA, USERSOCK].contains(it))?;
        (socket_domain(&*fd) == Ok(AddressFamily::NETLINK)).then_some(Self { fd, protocol })
    }

    /// Fails if the kernel has no RDMA.
    pub fn hand_to_kernel(&mut self) -> io::Result<()> {
        self.switch(RDMA, || new(RDMA, SocketFlags::CLOEXEC))
    }

    /// Queues the datagrams that `reply` makes for the socket's port.
    pub fn deliver(&mut self, reply: impl FnOnce(u32) -> Vec<Vec<u8>>) -> io::Result<()> {
        let known_as = port_of(&self.fd)?;
        self.switch(USERSOCK, || of_our_own(libc::SOCK_CLOEXEC))?;
        // A connected socket takes messages only from its peer. This binds it too, if need be.
        net::connect(&*self.fd, &KERNEL)?;
        let _ = set_option(&self.fd, libc::SO_DETACH_FILTER, &0);
        let port = port_of(&self.fd)?;
        net::connect(&*self.fd, &SocketAddrNetlink::new(port, 0))?;
        let sent = reply(if known_as == 0 { port } else { known_as })
            .iter()
            .try_for_each(|datagram| net::send(&*self.fd, datagram, SendFlags::DONTWAIT).map(drop));
        net::connect(&*self.fd, &KERNEL)?;
        Ok(sent?)
    }

    /// Puts a socket of `protocol` under the same number, with the same flags and port.
    fn switch(
        &mut self,
        protocol: Protocol,
        make: impl FnOnce() -> io::Result<OwnedFd>,
    ) -> io::Result<()> {
        if self.protocol == protocol {
            return Ok(());
        }
        briefly(|| {
            let fresh = make()?;
            // Another socket of that protocol may have the port. The kernel then picks one.
            let _ = net::bind(&fresh, &SocketAddrNetlink::new(port_of(&self.fd)?, 0));
            fcntl_setfl(&fresh, fcntl_getfl(&*self.fd)?)?;
            let mut flags = DupFlags::empty();
            flags.set(DupFlags::CLOEXEC, fcntl_getfd(&*self.fd)?.contains(FdFlags::CLOEXEC));
            dup3(&fresh, &mut self.fd, flags)?;
            self.protocol = protocol;
            Ok(())
        })
    }
}

/// The kernel's own answer to a request: nothing if it has no RDMA.
pub fn ask_kernel(request: &[u8]) -> io::Result<Vec<Body>> {
    let Ok(socket) = Private::open(|| new(RDMA, SocketFlags::CLOEXEC)) else {
        return Ok(Vec::new());
    };
    net::sendto(&socket, request, SendFlags::empty(), &KERNEL)?;
    // The kernel fills no datagram beyond 32 KiB.
    let (mut bodies, mut datagram) = (Vec::new(), vec![0; 1 << 15]);
    loop {
        let (len, _) = retry_on_intr(|| net::recv(&socket, &mut datagram[..], RecvFlags::empty()))?;
        if message::collect(&datagram[..len], &mut bodies)? {
            return Ok(bodies);
        }
    }
}
