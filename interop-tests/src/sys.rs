//! The system calls that `std` lacks. All of the harness's unsafe code is here.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::ptr::null;

use libc::c_int;

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Moves the calling thread into a new, empty network namespace.
pub(crate) fn unshare_network() -> io::Result<()> {
    // SAFETY: takes no pointers, and changes only this thread's view of the network.
    check(unsafe { libc::unshare(libc::CLONE_NEWNET) })
}

/// Moves the calling thread into `namespace`.
pub(crate) fn join_network(namespace: impl AsFd) -> io::Result<()> {
    // SAFETY: takes no pointers, and the descriptor is borrowed for the call.
    check(unsafe { libc::setns(namespace.as_fd().as_raw_fd(), libc::CLONE_NEWNET) })
}

/// Makes `command` start in `namespace`, with a `/sys` that shows that namespace's interfaces.
pub(crate) fn start_in(command: &mut Command, namespace: OwnedFd) {
    let enter = move || {
        join_network(&namespace)?;
        let (root, sys, sysfs) = (c"/".as_ptr(), c"/sys".as_ptr(), c"sysfs".as_ptr());
        // SAFETY: every pointer is null where the call allows it, or a static C string.
        unsafe {
            check(libc::unshare(libc::CLONE_NEWNS))?;
            check(libc::mount(null(), root, null(), libc::MS_SLAVE | libc::MS_REC, null()))?;
            check(libc::mount(sysfs, sys, sysfs, 0, null()))
        }
    };
    // SAFETY: the closure only makes system calls, which is safe between fork and exec.
    unsafe { command.pre_exec(enter) };
}

/// Has the kernel kill `command`'s process when the thread that starts it ends.
pub(crate) fn die_with_parent(command: &mut Command) {
    // SAFETY: this `prctl` option takes no pointers.
    let arrange = || check(unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) });
    // SAFETY: the closure only makes a system call, which is safe between fork and exec.
    unsafe { command.pre_exec(arrange) };
}

/// Lets SIGINT end `command`'s process. A shell's background job ignores it, as its children do.
pub(crate) fn allow_interrupt(command: &mut Command) {
    let restore = || {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        Ok(())
    };
    // SAFETY: the closure only makes a system call, which is safe between fork and exec.
    unsafe { command.pre_exec(restore) };
}

/// Sends `signal` to `child`, unless it has ended and its id may be someone else's.
pub(crate) fn signal(child: &mut Child, signal: c_int) -> io::Result<()> {
    if child.try_wait()?.is_some() {
        return Ok(());
    }
    // SAFETY: takes no pointers; the child is not reaped, so the id is still its own.
    check(unsafe { libc::kill(child.id().cast_signed(), signal) })
}

/// A socket for all frames on `iface`. It buffers any burst, and its reads time out after 50 ms.
pub(crate) fn packet_socket(iface: &str) -> io::Result<OwnedFd> {
    // SAFETY: takes no pointers.
    let fd = unsafe { libc::socket(libc::AF_PACKET, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0) };
    check(fd)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let socket = unsafe { OwnedFd::from_raw_fd(fd) };
    set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, 64 << 20)?;
    set_option(
        &socket,
        libc::SOL_SOCKET,
        libc::SO_RCVTIMEO,
        libc::timeval { tv_sec: 0, tv_usec: 50_000 },
    )?;

    let name = CString::new(iface)?;
    // SAFETY: `name` is a C string that outlives the call.
    let index = unsafe { libc::if_nametoindex(name.as_ptr()) };
    if index == 0 {
        return Err(io::Error::last_os_error());
    }
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the pointer and the length describe `address`.
    check(unsafe { libc::bind(fd, (&raw const address).cast(), size_of_val(&address) as u32) })?;
    Ok(socket)
}

/// Sets a socket option that holds no address.
pub fn set_option<T>(socket: &impl AsRawFd, level: c_int, name: c_int, value: T) -> io::Result<()> {
    let (pointer, length) = ((&raw const value).cast(), size_of::<T>() as u32);
    // SAFETY: the pointer and the length describe `value`.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, length) })
}
