//! `sendmmsg` and `recvmmsg`, with the control messages that stand for a frame's headers.
//!
//! They are bare system calls, since the C library's are cancellation points.

use std::io;
use std::mem::zeroed;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use arrayvec::ArrayVec;
use libc::{SOL_IP, SOL_IPV6, SOL_UDP, c_int, cmsghdr, in_pktinfo, in6_pktinfo, mmsghdr, msghdr};
use socket2::SockAddr;

/// The most messages in one call.
pub const BATCH: usize = 16;

/// A socket's own hop limit, which needs no control message.
pub const HOP_LIMIT: u8 = 64;

/// Room for all of a message's control messages, aligned for their headers.
type ControlBuffer = [u64; 24];

/// What a datagram's headers say, or are to say. IPv4 addresses are not mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Route {
    pub local: IpAddr,
    pub remote: SocketAddr,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

/// Datagrams of `segment` bytes each, but for the last, which is no longer.
#[derive(Clone, Copy)]
pub struct Outgoing<'a> {
    pub route: Route,
    pub payloads: &'a [u8],
    pub segment: usize,
}

impl<'a> Outgoing<'a> {
    pub fn single(route: Route, payload: &'a [u8]) -> Self {
        Self { route, payloads: payload, segment: payload.len() }
    }
}

/// `len` bytes that hold datagrams of `segment` bytes each, but for the last. What was cut short has none.
#[derive(Clone, Copy)]
pub struct Incoming {
    pub route: Route,
    pub len: usize,
    pub segment: usize,
}

/// What a message's header points to.
struct Parts<Address> {
    payload: libc::iovec,
    address: Address,
    control: ControlBuffer,
}

impl<Address> Parts<Address> {
    fn new(payload: *mut [u8], address: Address) -> Self {
        let payload = libc::iovec { iov_base: payload.cast(), iov_len: payload.len() };
        Self { payload, address, control: [0; _] }
    }

    fn header(&mut self, address_len: u32, control_len: usize) -> mmsghdr {
        let mut header = empty_header();
        let fields = &mut header.msg_hdr;
        (fields.msg_iov, fields.msg_iovlen) = (&raw mut self.payload, 1);
        (fields.msg_name, fields.msg_namelen) = ((&raw mut self.address).cast(), address_len);
        (fields.msg_control, fields.msg_controllen) =
            (self.control.as_mut_ptr().cast(), control_len as _);
        header
    }
}

/// Sends the first few of `messages` on the interface with this index, and returns how many.
pub fn send<'a>(
    socket: BorrowedFd<'_>,
    interface: u32,
    messages: impl Iterator<Item = Outgoing<'a>>,
) -> io::Result<usize> {
    let (mut storage, mut headers) = (ArrayVec::<_, BATCH>::new(), ArrayVec::<_, BATCH>::new());
    let mut lens = [(0, 0); BATCH];
    for (lens, message) in lens.iter_mut().zip(messages) {
        // An IPv6 socket takes an IPv4 address as it is.
        let to = SockAddr::from(message.route.remote);
        let (address_len, payloads) = (to.len(), ptr::from_ref(message.payloads).cast_mut());
        let mut parts = Parts::new(payloads, to.as_storage());
        *lens = (address_len, write_control(&mut parts.control, interface, &message));
        storage.push(parts);
    }
    headers.extend(storage.iter_mut().zip(lens).map(|(parts, lens)| parts.header(lens.0, lens.1)));
    // SAFETY: all that the headers point to outlives the call, and the kernel only reads it.
    unsafe { call(libc::SYS_sendmmsg, socket, &mut headers) }
}

/// Fills the first few of `buffers`, and adds what each holds to `received`.
pub fn receive<'a>(
    socket: BorrowedFd<'_>,
    buffers: impl Iterator<Item = &'a mut [u8]>,
    received: &mut ArrayVec<Incoming, BATCH>,
) {
    const LENS: (u32, usize) = (size_of::<libc::sockaddr_in6>() as u32, size_of::<ControlBuffer>());
    let (mut storage, mut headers) = (ArrayVec::<_, BATCH>::new(), ArrayVec::<_, BATCH>::new());
    // SAFETY: all zeros is an address of no family.
    storage.extend(
        buffers.map(|buffer| Parts::new(buffer, unsafe { zeroed::<libc::sockaddr_in6>() })),
    );
    headers.extend(storage.iter_mut().map(|parts| parts.header(LENS.0, LENS.1)));
    // SAFETY: the headers point to the buffers and to `storage`, which are ours to write for their lengths.
    let count = unsafe { call(libc::SYS_recvmmsg, socket, &mut headers) }.unwrap_or(0);
    // SAFETY: the kernel has filled these in, and `storage` has not been touched since.
    received.extend(headers[..count].iter().map(|header| unsafe { read(header) }));
}

fn empty_header() -> mmsghdr {
    // SAFETY: all zeros is an empty message.
    unsafe { zeroed() }
}

/// # Safety
///
/// The kernel may read, or for `recvmmsg` write, all that `headers` point to.
unsafe fn call(
    number: libc::c_long,
    socket: BorrowedFd<'_>,
    headers: &mut [mmsghdr],
) -> io::Result<usize> {
    let (socket, no_timeout) = (socket.as_raw_fd(), ptr::null::<libc::timespec>());
    // SAFETY: the caller's promise. `sendmmsg` ignores the last argument.
    let count = unsafe {
        libc::syscall(number, socket, headers.as_mut_ptr(), headers.len(), 0, no_timeout)
    };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

/// Returns the length.
fn write_control(buffer: &mut ControlBuffer, interface: u32, message: &Outgoing) -> usize {
    let Route { local, traffic_class, hop_limit, .. } = message.route;
    let hop_limit = (hop_limit != HOP_LIMIT).then_some(c_int::from(hop_limit));
    let traffic_class = c_int::from(traffic_class);
    let mut writer = ControlWriter { buffer, len: 0 };
    match local {
        IpAddr::V4(local) => {
            let address = |ip: Ipv4Addr| libc::in_addr { s_addr: ip.to_bits().to_be() };
            let (ipi_spec_dst, ipi_addr) = (address(local), address(Ipv4Addr::UNSPECIFIED));
            let info = in_pktinfo { ipi_ifindex: interface.cast_signed(), ipi_spec_dst, ipi_addr };
            writer.push(SOL_IP, libc::IP_PKTINFO, info);
            writer.push(SOL_IP, libc::IP_TOS, traffic_class);
            hop_limit.inspect(|&limit| writer.push(SOL_IP, libc::IP_TTL, limit));
        }
        IpAddr::V6(local) => {
            let ipi6_addr = libc::in6_addr { s6_addr: local.octets() };
            let info = in6_pktinfo { ipi6_addr, ipi6_ifindex: interface };
            writer.push(SOL_IPV6, libc::IPV6_PKTINFO, info);
            writer.push(SOL_IPV6, libc::IPV6_TCLASS, traffic_class);
            hop_limit.inspect(|&limit| writer.push(SOL_IPV6, libc::IPV6_HOPLIMIT, limit));
        }
    }
    if message.payloads.len() > message.segment {
        writer.push(SOL_UDP, libc::UDP_SEGMENT, message.segment as u16);
    }
    writer.len
}

struct ControlWriter<'a> {
    buffer: &'a mut ControlBuffer,
    len: usize,
}

impl ControlWriter<'_> {
    fn push<T>(&mut self, level: c_int, name: c_int, value: T) {
        let size = size_of::<T>() as u32;
        // SAFETY: the message lies within the buffer, as is asserted. It is aligned, since the buffer is
        // and so is the space of each message before it.
        unsafe {
            let start = self.len;
            self.len += libc::CMSG_SPACE(size) as usize;
            assert!(self.len <= size_of::<ControlBuffer>());
            let header = self.buffer.as_mut_ptr().byte_add(start).cast::<cmsghdr>();
            ((*header).cmsg_level, (*header).cmsg_type) = (level, name);
            (*header).cmsg_len = libc::CMSG_LEN(size) as _;
            libc::CMSG_DATA(header).cast::<T>().write_unaligned(value);
        }
    }
}

/// # Safety
///
/// The kernel has filled in `header`, whose name has room for a `sockaddr_in6`.
unsafe fn read(mmsghdr { msg_hdr: header, msg_len }: &mmsghdr) -> Incoming {
    let is_cut = header.msg_flags & (libc::MSG_TRUNC | libc::MSG_CTRUNC) != 0;
    let (len, mut local) =
        (if is_cut { 0 } else { *msg_len as usize }, Ipv4Addr::UNSPECIFIED.into());
    let (mut segment, mut traffic_class, mut hop_limit) = (len, 0, 0);
    // SAFETY: the caller's promise. Each control message holds the type that its name stands for.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(header);
        while let Some(message) = next.as_ref() {
            let data = libc::CMSG_DATA(next);
            let int = || data.cast::<c_int>().read_unaligned();
            match (message.cmsg_level, message.cmsg_type) {
                (SOL_IP, libc::IP_PKTINFO) => {
                    let address = data.cast::<in_pktinfo>().read_unaligned().ipi_addr;
                    local = IpAddr::from(address.s_addr.to_ne_bytes());
                }
                (SOL_IPV6, libc::IPV6_PKTINFO) => {
                    let address = data.cast::<in6_pktinfo>().read_unaligned().ipi6_addr;
                    local = Ipv6Addr::from(address.s6_addr).to_canonical();
                }
                (SOL_IP, libc::IP_TOS) => traffic_class = *data,
                (SOL_IPV6, libc::IPV6_TCLASS) => traffic_class = int() as u8,
                (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_HOPLIMIT) => hop_limit = int() as u8,
                (SOL_UDP, libc::UDP_GRO) => segment = int() as usize,
                _ => {}
            }
            next = libc::CMSG_NXTHDR(header, next);
        }
        let route = Route { local, remote: sender(header), traffic_class, hop_limit };
        Incoming { route, len, segment }
    }
}

/// # Safety
///
/// As for [`read`].
unsafe fn sender(header: &msghdr) -> SocketAddr {
    // SAFETY: the caller's promise. A `sockaddr_in` is shorter, and all bytes are valid for both.
    let (v4, v6) = unsafe {
        (
            *header.msg_name.cast::<libc::sockaddr_in>(),
            *header.msg_name.cast::<libc::sockaddr_in6>(),
        )
    };
    match c_int::from(v4.sin_family) {
        libc::AF_INET => (v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into(),
        _ => {
            (Ipv6Addr::from(v6.sin6_addr.s6_addr).to_canonical(), u16::from_be(v6.sin6_port)).into()
        }
    }
}
