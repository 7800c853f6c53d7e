//! RDMA netlink, through which `rdma` and libibverbs list devices: ours beside the kernel's.
//!
//! A program gets the kernel's socket where there is one. When it sends a request that concerns our
//! devices, that is swapped for a netlink socket of another protocol, on which a process may send
//! to itself, and the answer is put there. So receiving and waiting need no stand-ins.

mod devices;
mod message;
mod socket;

use std::ffi::{c_int, c_void};
use std::os::fd::IntoRawFd;
use std::slice;

use libc::{iovec, msghdr, sockaddr, socklen_t};

use self::message::Request;
use self::socket::Socket;
use crate::attach;
use crate::boundary::{Errno, Result, guard};
use crate::interpose::{FdSet, stand_in_for};

/// The descriptors under which the program has been given an RDMA netlink socket.
static SOCKETS: FdSet = FdSet::new();

/// `kernel` is the program's own call.
#[cold]
fn open(kind: c_int, kernel: impl FnOnce() -> c_int) -> c_int {
    // Every listing of devices starts here, however late libibverbs is loaded.
    let _ = guard(|| {
        attach::adopt_libraries();
        Ok(())
    });
    let mut fd = kernel();
    if fd == -1 && Errno::last().0 == libc::EPROTONOSUPPORT {
        fd = guard(|| Ok(socket::of_our_own(kind)?.into_raw_fd())).unwrap_or(-1);
    }
    SOCKETS.insert(fd);
    fd
}

/// Sends the message that `parts` make up with `kernel`, unless it is a request that we answer.
///
/// # Safety
///
/// The parts are readable.
#[cold]
unsafe fn intercept(fd: c_int, parts: &[iovec], kernel: impl FnOnce() -> isize) -> isize {
    let Some(socket) = Socket::at(fd) else {
        SOCKETS.remove(fd);
        return kernel();
    };
    let answered = guard(|| {
        let parts = parts.iter().filter(|part| !part.iov_base.is_null());
        // SAFETY: the caller's promise.
        let parts =
            parts.map(|it| unsafe { slice::from_raw_parts(it.iov_base.cast(), it.iov_len) });
        let bytes: Vec<u8> = parts.flatten().copied().collect();
        Ok(serve(socket, &bytes)?.then_some(bytes.len().cast_signed()))
    });
    answered.unwrap_or(Some(-1)).unwrap_or_else(kernel)
}

fn whole(bytes: *const c_void, len: usize) -> [iovec; 1] {
    [iovec { iov_base: bytes.cast_mut(), iov_len: len }]
}

/// Whether the request has been answered. If not, the socket is ready for it to go to the kernel.
fn serve(mut socket: Socket, bytes: &[u8]) -> Result<bool> {
    let Some(request) = Request::parse(bytes) else { return Ok(false) };
    let answer = match devices::answer(&request, || socket::ask_kernel(bytes)) {
        Some(answer) => answer,
        None if socket.hand_to_kernel().is_ok() => return Ok(false),
        None => Err(Errno(libc::EOPNOTSUPP)),
    };
    socket.deliver(|port| request.reply(port, answer))?;
    Ok(true)
}

stand_in_for! {
    fn [socket](domain: c_int, kind: c_int, protocol: c_int) -> c_int = |next| {
        let kernel = || next(domain, kind, protocol);
        let is_rdma = (domain, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA);
        if is_rdma && attach::wanted() { open(kind, kernel) } else { kernel() }
    }
    fn [send](fd: c_int, bytes: *const c_void, len: usize, flags: c_int) -> isize = |next| {
        let kernel = move || next(fd, bytes, len, flags);
        if SOCKETS.may_contain(fd) { intercept(fd, &whole(bytes, len), kernel) } else { kernel() }
    }
    fn [sendto](fd: c_int, bytes: *const c_void, len: usize, flags: c_int, to: *const sockaddr, to_len: socklen_t) -> isize = |next| {
        let kernel = move || next(fd, bytes, len, flags, to, to_len);
        if SOCKETS.may_contain(fd) { intercept(fd, &whole(bytes, len), kernel) } else { kernel() }
    }
    fn [sendmsg](fd: c_int, message: *const msghdr, flags: c_int) -> isize = |next| {
        let kernel = move || next(fd, message, flags);
        if !SOCKETS.may_contain(fd) {
            return kernel();
        }
        match message.as_ref() {
            Some(&msghdr { msg_iov: parts, msg_iovlen: count, .. }) if !parts.is_null() => {
                intercept(fd, slice::from_raw_parts(parts, count), kernel)
            }
            _ => kernel(),
        }
    }
}
