//! The C library's `syscall`, through which a program can go round every other function here.

use std::ffi::c_long;

use super::next;

type Syscall = unsafe extern "C-unwind" fn(c_long, ...) -> c_long;

/// `syscall` is variadic, but every 64-bit Linux ABI passes integers as if it were not. Arguments
/// that the caller left out are garbage, which the kernel ignores.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: c_long,
    b: c_long,
    c: c_long,
    d: c_long,
    e: c_long,
    f: c_long,
) -> c_long {
    let arguments = [a, b, c, d, e, f];
    // SAFETY: the program's own call.
    if let Some(result) = unsafe { super::close::system_call(number, arguments) } {
        return result;
    }
    // SAFETY: the program's own call.
    let call = || unsafe { pass_on(number, arguments) };
    if super::exit::leaves(number, arguments) { crate::leaving::after_acks(call) } else { call() }
}

/// Makes a system call that this library does not look at.
///
/// # Safety
///
/// As for that system call.
#[inline(always)]
pub unsafe fn pass_on(number: c_long, arguments: [c_long; 6]) -> c_long {
    let [a, b, c, d, e, f] = arguments;
    let next = next!(c"syscall" as Syscall);
    // Allocators use `syscall` while they start, and before glibc 2.34 `dlsym` allocates.
    // SAFETY: the caller's promise.
    unsafe {
        match next.found() {
            Some(next) => next(number, a, b, c, d, e, f),
            None => enter_kernel(number, arguments),
        }
    }
}

/// # Safety
///
/// As for the system call.
#[cold]
unsafe fn enter_kernel(number: c_long, arguments: [c_long; 6]) -> c_long {
    // SAFETY: the caller's promise.
    let result = unsafe { rfx_usermem::system_call(number, arguments.map(|it| it as usize)) };
    // The kernel returns an errno negated, and has 4095 of them at most.
    if (-4095..0).contains(&result) {
        crate::boundary::Errno(-result as _).set();
        return -1;
    }
    result as c_long
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::boundary::Errno;

    #[test]
    fn results_and_errors_are_those_of_the_c_library() {
        for call in [pass_on, enter_kernel] {
            // SAFETY: neither call takes a pointer.
            unsafe {
                assert_eq!(call(libc::SYS_getpid, [0; 6]), c_long::from(std::process::id()));
                assert_eq!(call(libc::SYS_dup, [-1; 6]), -1);
            }
            assert_eq!(Errno::last(), Errno(libc::EBADF));
        }
    }
}
