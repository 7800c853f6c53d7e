//! The calls that close descriptors. They leave rfx's open, since it would go on using the numbers.

use std::ffi::{c_int, c_long, c_uint};

use rfx_link::descriptors::{self, Listed};

use super::syscall::pass_on;
use super::{missing, next};
use crate::boundary::Errno;

/// A thread can be cancelled in it, which unwinds through its callers.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    let next = next!(c"close" as unsafe extern "C-unwind" fn(c_int) -> c_int);
    // SAFETY: the caller's own call.
    close_one(fd, || next.get().map_or_else(missing, |next| unsafe { next(fd) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    let next = next!(c"close_range" as unsafe extern "C" fn(c_uint, c_uint, c_int) -> c_int);
    // SAFETY: the program's own call, for part of its range.
    close_many(first, last, |first, last| unsafe {
        match next.get() {
            Some(next) => next(first, last, flags),
            None => close_range_in_kernel(first, last, flags.into()),
        }
    })
}

/// It cannot fail, even where the kernel or a seccomp filter refuses `close_range`.
#[unsafe(no_mangle)]
unsafe extern "C" fn closefrom(first: c_int) {
    let (listed, mut rest) = (Listed::now(), first.max(0));
    if let Some(listed) = &listed {
        let above_ours = listed.iter().last().map_or(0, |highest| highest.cast_signed() + 1);
        for fd in (rest..above_ours).filter(|&fd| !listed.contains(fd)) {
            // SAFETY: the program has asked for it.
            unsafe { pass_on(libc::SYS_close, [fd.into(), 0, 0, 0, 0, 0]) };
        }
        rest = rest.max(above_ours);
    }
    // SAFETY: the program's own call, for part of its range.
    unsafe {
        match next!(c"closefrom" as unsafe extern "C" fn(c_int)).get() {
            Some(next) => next(rest),
            None => _ = close_range_in_kernel(rest.cast_unsigned(), c_uint::MAX, 0),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dup2(from: c_int, to: c_int) -> c_int {
    let next = next!(c"dup2" as unsafe extern "C" fn(c_int, c_int) -> c_int);
    // SAFETY: the program's own call.
    replace(to, || next.get().map_or_else(missing, |next| unsafe { next(from, to) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dup3(from: c_int, to: c_int, flags: c_int) -> c_int {
    let next = next!(c"dup3" as unsafe extern "C" fn(c_int, c_int, c_int) -> c_int);
    // SAFETY: the program's own call.
    replace(to, || next.get().map_or_else(missing, |next| unsafe { next(from, to, flags) }))
}

/// Makes the system call, if it is one that closes descriptors.
///
/// # Safety
///
/// As for that system call.
#[inline]
pub unsafe fn system_call(number: c_long, arguments: [c_long; 6]) -> Option<c_long> {
    let [a, b, flags, ..] = arguments;
    // SAFETY: the caller's promise.
    let call = || unsafe { pass_on(number, arguments) } as c_int;
    let result = match number {
        libc::SYS_close => close_one(a as c_int, call),
        // SAFETY: the caller's call, for part of its range.
        libc::SYS_close_range => close_many(a as c_uint, b as c_uint, |first, last| unsafe {
            close_range_in_kernel(first, last, flags)
        }),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_dup2 => replace(b as c_int, call),
        libc::SYS_dup3 => replace(b as c_int, call),
        _ => return None,
    };
    Some(result.into())
}

/// Closing one of rfx's succeeds, since the program may have found it in `/proc/self/fd`.
fn close_one(fd: c_int, close: impl FnOnce() -> c_int) -> c_int {
    if descriptors::is_own_call() {
        return descriptors::close_own(fd, close);
    }
    if let Some(listed) = Listed::now() {
        if listed.contains(fd) {
            return 0;
        }
        // A free number could be rfx's a moment later.
        if is_free(fd) {
            return -1;
        }
    }
    // It can take long, so rfx is not kept waiting.
    close()
}

/// Has `close` close each stretch of `first..=last` that lies between rfx's descriptors.
fn close_many(mut first: c_uint, last: c_uint, close: impl Fn(c_uint, c_uint) -> c_int) -> c_int {
    let listed = Listed::now();
    let range = first..=last;
    for ours in listed.iter().flat_map(Listed::iter).filter(|ours| range.contains(ours)) {
        if first < ours && close(first, ours - 1) != 0 {
            return -1;
        }
        if ours == last {
            // No descriptor has this number, but the flags are still checked and obeyed.
            return close(c_uint::MAX, c_uint::MAX);
        }
        first = ours + 1;
    }
    close(first, last)
}

/// One of rfx's numbers is refused as one beyond the limit is. `EBUSY` would invite endless retries.
fn replace(fd: c_int, duplicate: impl FnOnce() -> c_int) -> c_int {
    let listed = Listed::now();
    if listed.as_ref().is_some_and(|listed| listed.contains(fd)) {
        Errno(libc::EBADF).set();
        return -1;
    }
    duplicate()
}

/// If so, `errno` is `EBADF`.
fn is_free(fd: c_int) -> bool {
    // SAFETY: takes no pointers, and changes nothing.
    unsafe { libc::fcntl(fd, libc::F_GETFD) == -1 && *libc::__errno_location() == libc::EBADF }
}

/// # Safety
///
/// Nothing may go on using a descriptor in the range.
unsafe fn close_range_in_kernel(first: c_uint, last: c_uint, flags: c_long) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { pass_on(libc::SYS_close_range, [first.into(), last.into(), flags, 0, 0, 0]) as c_int }
}
