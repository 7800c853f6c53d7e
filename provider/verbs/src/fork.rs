//! The calls that libibverbs makes with `fork` in mind, or that a fork would break.

use std::ffi::{c_int, c_ulong, c_void};

use crate::attach;
use crate::boundary::Errno;

/// The hook for one of libibverbs' imports.
pub fn replacement(import: &[u8]) -> Option<*const ()> {
    Some(match import {
        b"madvise" => madvise as _,
        b"ioctl" => ioctl as _,
        _ => return None,
    })
}

/// After `ibv_fork_init`, libibverbs keeps each registered page from a child, with all else that
/// lies in it. Only a kernel's device needs that, and only before Linux 5.12.
unsafe extern "C" fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int {
    let is_needed = || attach::has_kernel_devices() && !rfx_link::kernel_is_at_least(5, 12);
    if matches!(advice, libc::MADV_DONTFORK | libc::MADV_DOFORK) && !is_needed() {
        return 0;
    }
    // SAFETY: libibverbs' own call.
    unsafe { libc::madvise(start, len, advice) }
}

/// An inherited context has no `cmd_fd` until the child uses it. The answer is that of the null
/// device, after which libibverbs reads GIDs from sysfs.
// `ioctl` is variadic, but every 64-bit Linux ABI passes `argument` as if it were not.
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    if fd == -1 {
        Errno(libc::ENOTTY).set();
        return -1;
    }
    // SAFETY: libibverbs' own call.
    unsafe { libc::ioctl(fd, request, argument) }
}
