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
    let known = if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
        next.found()
    } else {
        next.get()
    };
    // SAFETY: the caller's promise.
    unsafe {
        match known {
            Some(next) => next(number, a, b, c, d, e, f),
            None => enter_kernel(number, arguments),
        }
    }
}

/// # Safety
///
/// As for the system call.
#[cold]
unsafe fn enter_kernel(number: c_long, [a, b, c, d, e, f]: [c_long; 6]) -> c_long {
    let result: c_long;
    cfg_select! {
        target_arch = "x86_64" => {
            // SAFETY: the kernel's calling convention, and the caller's promise.
            unsafe {
                std::arch::asm!(
                    "syscall",
                    inlateout("rax") number => result,
                    in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
                    lateout("rcx") _, lateout("r11") _,
                    options(nostack),
                );
            }
        }
        target_arch = "aarch64" => {
            // SAFETY: the kernel's calling convention, and the caller's promise.
            unsafe {
                std::arch::asm!(
                    "svc 0",
                    in("x8") number,
                    inlateout("x0") a => result,
                    in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
                    options(nostack),
                );
            }
        }
        _ => {
            let _ = (number, a, b, c, d, e, f);
            result = -c_long::from(libc::ENOSYS);
        }
    }
    // The kernel returns an errno negated, and has 4095 of them at most.
    if (-4095..0).contains(&result) {
        crate::boundary::Errno(-result as _).set();
        return -1;
    }
    result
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
