//! A raw UDP socket, which gets the start of each datagram that the input rules have accepted.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{io, mem, ptr};

use rfx_xdp_prog::Filter;
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::fingerprint::{COMPARED, split_ipv4};
use crate::fork::Private;
use crate::sys;

/// Room for as many datagrams as the packet link's ring holds. The kernel charges each one's whole
/// buffer, but only while it waits.
const BUFFER: libc::c_int = 8 << 20;
/// How many datagrams one system call reads, and how many calls one `read` makes.
const BATCH: usize = 16;
const MAX_BATCHES: usize = 16;
const IPV4_HEADER: usize = 20;

pub struct RawSocket {
    socket: Private<Socket>,
    ipv6: bool,
}

/// What the kernel writes for one datagram. IPv6 gives the addresses in place of its header.
#[derive(Clone, Copy)]
struct Received {
    bytes: [u8; IPV4_HEADER + COMPARED],
    source: libc::sockaddr_in6,
    control: PacketInfo,
}

/// The only control message that the socket asks for.
#[derive(Clone, Copy)]
#[repr(C)]
struct PacketInfo {
    header: libc::cmsghdr,
    info: libc::in6_pktinfo,
}

impl RawSocket {
    /// There is none if the host lacks the IP version.
    pub fn open(interface: &str, filter: &Filter, ipv6: bool) -> io::Result<Option<Self>> {
        let domain = if ipv6 { Domain::IPV6 } else { Domain::IPV4 };
        let create = || Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::UDP));
        let socket = match Private::open(create) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => return Ok(None),
            socket => socket?,
        };
        socket.bind_device(Some(interface.as_bytes()))?;
        let filter = filter.for_raw_socket(ipv6);
        let filter = filter.iter().map(|step| SockFilter::new(step.code, step.jt, step.jf, step.k));
        socket.attach_filter(&filter.collect::<Vec<_>>())?;
        if ipv6 {
            sys::set_option(socket.as_fd(), libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        }
        // Without `CAP_NET_ADMIN`, the kernel caps it at `net.core.rmem_max`.
        sys::set_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, BUFFER)
            .or_else(|_| socket.set_recv_buffer_size(BUFFER as usize))?;
        Ok(Some(Self { socket, ipv6 }))
    }

    /// Gives `accepted` the source, the destination and the start of the UDP datagram, for each of
    /// a batch. Returns how many there were.
    pub fn read(&self, mut accepted: impl FnMut(IpAddr, IpAddr, &[u8])) -> usize {
        // SAFETY: it holds only integers.
        let mut batch: [Received; BATCH] = unsafe { mem::zeroed() };
        let mut total = 0;
        for _ in 0..MAX_BATCHES {
            let (lens, count) = self.receive(&mut batch);
            for (Received { bytes, source, control }, len) in batch.iter().zip(lens).take(count) {
                let bytes = &bytes[..len.min(bytes.len())];
                if self.ipv6 {
                    let destination = control.info.ipi6_addr.s6_addr;
                    accepted(source.sin6_addr.s6_addr.into(), destination.into(), bytes);
                } else if let Some((source, destination, udp)) = split_ipv4(bytes) {
                    accepted(source, destination, udp);
                }
            }
            total += count;
            if count < BATCH {
                break;
            }
        }
        total
    }

    /// Returns the datagrams' lengths, and how many came.
    fn receive(&self, batch: &mut [Received; BATCH]) -> ([usize; BATCH], usize) {
        let mut parts = [libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 }; BATCH];
        // SAFETY: all zeros is an empty message.
        let mut messages: [libc::mmsghdr; BATCH] = unsafe { mem::zeroed() };
        for ((into, part), message) in batch.iter_mut().zip(&mut parts).zip(&mut messages) {
            let (Received { bytes, source, control }, header) = (into, &mut message.msg_hdr);
            *part = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
            (header.msg_iov, header.msg_iovlen) = (part, 1);
            (header.msg_namelen, header.msg_controllen) =
                (size_of_val(source) as _, size_of_val(control) as _);
            (header.msg_name, header.msg_control) =
                (ptr::from_mut(source).cast(), ptr::from_mut(control).cast());
        }
        let (socket, first) = (self.as_fd().as_raw_fd(), messages.as_mut_ptr());
        let (flags, no_timeout) = (libc::MSG_DONTWAIT, ptr::null::<libc::timespec>());
        // SAFETY: each message points into `batch` and `parts`, which outlive the call, with their
        // true sizes. Unlike the C library's wrapper, the bare call is no cancellation point.
        let count =
            unsafe { libc::syscall(libc::SYS_recvmmsg, socket, first, BATCH, flags, no_timeout) };
        (messages.map(|message| message.msg_len as usize), count.try_into().unwrap_or(0))
    }
}

impl AsFd for RawSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
