//! System calls that neither the standard library nor our crates wrap.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::ptr;

use crate::Private;

const ETHTOOL_GSET: u32 = 0x01;
const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_GCHANNELS: u32 = 0x3c;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
const CAP_IPC_LOCK: u32 = 14;

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn byte_lock(file: BorrowedFd<'_>, command: i32, kind: i32, offset: i64) -> io::Result<i32> {
    let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
    let mut lock = libc::flock { l_type, l_whence, l_start: offset, l_len: 1, l_pid: 0 };
    // SAFETY: both commands take a `flock`, which outlives the call.
    check(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) })?;
    Ok(lock.l_type.into())
}

/// Takes or gives up a shared lock, which belongs to this opening of the file.
pub fn lock_byte(file: BorrowedFd<'_>, offset: i64, is_wanted: bool) -> io::Result<()> {
    let kind = if is_wanted { libc::F_RDLCK } else { libc::F_UNLCK };
    byte_lock(file, libc::F_OFD_SETLK, kind, offset).map(drop)
}

/// Whether another opening of the file has a lock there.
pub fn is_byte_locked(file: BorrowedFd<'_>, offset: i64) -> io::Result<bool> {
    Ok(byte_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, offset)? != libc::F_UNLCK)
}

/// Sets a socket option that holds no address.
pub fn set_option<T>(socket: BorrowedFd<'_>, level: i32, name: i32, value: T) -> io::Result<()> {
    let (value, len) = ((&raw const value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: `value` is readable for `len` bytes.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) }).map(drop)
}

/// Reads a socket option that consists of `N` 32-bit words.
pub fn option<const N: usize>(
    socket: BorrowedFd<'_>,
    level: i32,
    name: i32,
) -> io::Result<[u32; N]> {
    let mut words = [0; N];
    let (value, mut len) = (words.as_mut_ptr().cast(), size_of_val(&words) as libc::socklen_t);
    // SAFETY: `value` is writable for `len` bytes, and any bytes will do.
    check(unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, value, &mut len) })?;
    Ok(words)
}

/// Sets the program that chooses among the sockets which share this one's port.
pub fn attach_reuseport_program(
    socket: BorrowedFd<'_>,
    code: &[libc::sock_filter],
) -> io::Result<()> {
    /// `sock_fprog` with its padding spelled out, which valgrind wants to be initialised.
    #[repr(C)]
    struct Program(u16, [u16; 3], *const libc::sock_filter);
    const { assert!(size_of::<Program>() == size_of::<libc::sock_fprog>()) };

    let program = Program(code.len() as u16, [0; 3], code.as_ptr());
    let (value, len) = ((&raw const program).cast(), size_of_val(&program) as libc::socklen_t);
    let (level, name) = (libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF);
    // SAFETY: `value` is readable for `len` bytes, and the kernel only reads the code that it names.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) }).map(drop)
}

/// Identifies a socket's network namespace, from Linux 5.14 on.
pub fn namespace(socket: BorrowedFd<'_>) -> Option<[u32; 2]> {
    option(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE).ok()
}

/// Has a packet socket take frames of every protocol from the interface with this index.
pub fn bind_to_interface(socket: BorrowedFd<'_>, index: u32) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: `address` is readable for `len` bytes.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) }).map(drop)
}

/// Sends the first few of `frames` on a bound packet socket, and returns how many it took.
pub fn send_frames<'a>(
    socket: BorrowedFd<'_>,
    frames: impl Iterator<Item = &'a [u8]>,
) -> io::Result<usize> {
    const BATCH: usize = 32;
    let mut parts = [libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 }; BATCH];
    // SAFETY: all zeros is an empty message.
    let mut messages: [libc::mmsghdr; BATCH] = unsafe { std::mem::zeroed() };
    let mut count = 0usize;
    for ((part, message), frame) in parts.iter_mut().zip(&mut messages).zip(frames) {
        *part = libc::iovec { iov_base: frame.as_ptr().cast_mut().cast(), iov_len: frame.len() };
        (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (part, 1);
        count += 1;
    }
    let (socket, messages) = (socket.as_raw_fd(), messages.as_mut_ptr());
    // SAFETY: `count` messages are filled in, and the kernel only reads the frames that they name.
    // Unlike the C library's wrapper, the bare call is no cancellation point.
    let sent =
        unsafe { libc::syscall(libc::SYS_sendmmsg, socket, messages, count, libc::MSG_DONTWAIT) };
    check(sent as libc::c_int).map(|sent| sent as usize)
}

/// Sets the send buffer's size regardless of `net.core.wmem_max`. Needs `CAP_NET_ADMIN`.
pub fn force_send_buffer(socket: BorrowedFd<'_>, bytes: libc::c_int) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, bytes)
}

/// # Safety
///
/// The struct that `command` writes must fit in `N` words.
unsafe fn ethtool<const N: usize>(interface: &str, command: u32) -> io::Result<[u32; N]> {
    let mut words = [0; N];
    words[0] = command;
    // SAFETY: all zeros is a valid request. The kernel reads the whole of its union.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = from as libc::c_char;
    }
    // Any socket will do; it selects the network namespace.
    let socket = Private::open(UnixDatagram::unbound)?;
    // SAFETY: the name is terminated, and the caller vouches for the size of `words`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) })?;
    Ok(words)
}

/// How many of a NIC's queues are in use.
#[derive(Clone, Copy)]
pub struct Queues {
    pub rx: u32,
    pub tx: u32,
}

impl Queues {
    /// If the driver tells.
    pub fn of(interface: &str) -> Option<Self> {
        // SAFETY: `struct ethtool_channels` is nine words.
        let [.., rx, tx, _, both] = unsafe { ethtool::<9>(interface, ETHTOOL_GCHANNELS) }.ok()?;
        Some(Self { rx: rx + both, tx: tx + both }).filter(|queues| queues.rx > 0)
    }

    /// For a driver that does not. The kernel would silently ignore a TX queue that is not in use.
    pub fn guess(max_rx_queues: u32) -> Self {
        Self { rx: max_rx_queues.max(1), tx: 1 }
    }
}

/// How many buffers the NIC holds for each RX queue, if the driver tells.
pub fn rx_ring(interface: &str) -> Option<u32> {
    // SAFETY: `struct ethtool_ringparam` is nine words.
    let [.., rx, _, _, _] = unsafe { ethtool::<9>(interface, ETHTOOL_GRINGPARAM) }.ok()?;
    (rx > 0).then_some(rx)
}

/// The driver's name, its version and the firmware's.
pub fn driver_strings(interface: &str) -> Option<[String; 3]> {
    // SAFETY: `struct ethtool_drvinfo` is 49 words.
    let words = unsafe { ethtool::<49>(interface, ETHTOOL_GDRVINFO) }.ok()?;
    Some([1, 9, 17].map(|start| {
        let bytes = words[start..start + 8].iter().flat_map(|word| word.to_ne_bytes());
        String::from_utf8_lossy(&bytes.take_while(|&byte| byte != 0).collect::<Vec<_>>()).into()
    }))
}

/// The link's speed in Mbit/s, if the driver tells.
pub fn speed(interface: &str) -> Option<u32> {
    // SAFETY: `struct ethtool_cmd` is eleven words.
    let words = unsafe { ethtool::<11>(interface, ETHTOOL_GSET) }.ok()?;
    let leading_half = |word: u32| {
        let [a, b, ..] = word.to_ne_bytes();
        u32::from(u16::from_ne_bytes([a, b]))
    };
    let speed = leading_half(words[7]) << 16 | leading_half(words[3]);
    (speed != 0 && speed != u32::MAX).then_some(speed)
}

/// Whether Linux's release is this one or a later.
pub fn kernel_is_at_least(major: u32, minor: u32) -> bool {
    let name = rustix::system::uname();
    let release = name.release().to_string_lossy();
    let numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    numbers.take(2).ge([major, minor])
}

/// How many bytes this thread's user may lock, unless no limit applies.
pub fn locked_memory_limit() -> Option<usize> {
    let mut header = [CAPABILITY_VERSION_3, 0];
    let mut sets = [0u32; 6];
    // SAFETY: version 3 takes a header of two words, and writes two sets of three.
    unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) };
    let [effective, ..] = sets;
    if effective & 1 << CAP_IPC_LOCK != 0 {
        return None;
    }
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is writable.
    check(unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) }).ok()?;
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as usize)
}

/// Starts loading the first few cache lines of a frame together: another core has them.
#[inline]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch(frame: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch is only a hint, and every x86-64 processor has the instruction.
        let fetch = |line: usize| unsafe {
            _mm_prefetch::<_MM_HINT_T0>(frame.wrapping_add(64 * line).cast())
        };
        (0..2).for_each(fetch);
        if len > 128 {
            (2..4).for_each(fetch);
        }
    }
}

/// Runs `work`, which may reach a cancellation point of the C library. Cancelling the thread there
/// would unwind through Rust, and so abort the process.
pub fn without_cancellation<T>(work: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: libc::c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: libc::c_int, old: &mut libc::c_int) -> libc::c_int;
    }
    struct Restore(libc::c_int);

    impl Drop for Restore {
        fn drop(&mut self) {
            pthread_setcancelstate(self.0, &mut 0);
        }
    }

    let mut old = Restore(0);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old.0);
    work()
}
