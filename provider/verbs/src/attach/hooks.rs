//! The calls by which libibverbs goes to the kernel without asking the provider.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use crate::abi::kernel::*;
use crate::boundary::guard;
use crate::events;
use crate::files::NULL_DEVICE;

/// The hook for one of libibverbs' imports.
pub fn replacement(import: &[u8]) -> Option<*const ()> {
    Some(match import {
        b"write" => write as _,
        b"close" => close as _,
        _ => return crate::fork::replacement(import),
    })
}

fn is_null_device(fd: c_int) -> bool {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` fills `status` when it succeeds.
    fd >= 0
        && unsafe {
            libc::fstat(fd, status.as_mut_ptr()) == 0 && status.assume_init().st_rdev == NULL_DEVICE
        }
}

/// No provider operation creates a completion channel: libibverbs writes the kernel's command.
unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize {
    #[repr(C)]
    struct Request(ib_uverbs_cmd_hdr, ib_uverbs_create_comp_channel);

    // A context that a forked child has inherited has no descriptor until it is used.
    if len == size_of::<Request>() && (fd == -1 || is_null_device(fd)) {
        // SAFETY: `len` bytes are readable, and any bytes make a valid request.
        let Request(header, body) = unsafe { bytes.cast::<Request>().read_unaligned() };
        if header.command == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL {
            let Ok(fd) = guard(events::open_channel) else { return -1 };
            let response = ib_uverbs_create_comp_channel_resp { fd: fd.cast_unsigned() };
            // SAFETY: the command says where libibverbs awaits the response.
            unsafe { std::ptr::write(body.response as *mut _, response) };
            return len.cast_signed();
        }
    }
    // SAFETY: libibverbs' own call.
    unsafe { libc::write(fd, bytes, len) }
}

/// Nor does one destroy it.
unsafe extern "C" fn close(fd: c_int) -> c_int {
    events::forget_channel(fd);
    // SAFETY: libibverbs' own call.
    unsafe { libc::close(fd) }
}
