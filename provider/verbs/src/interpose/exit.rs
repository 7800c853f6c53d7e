//! The calls by which a program leaves without running its exit handlers. Each has the ACKs that are
//! owed sent first.

use std::ffi::{CStr, c_char, c_int, c_long, c_uint, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{process, ptr};

use libc::{pid_t, pthread_t, sigval};

use super::syscall::pass_on;
use super::{missing, next};
use crate::leaving::{after_acks, after_hanging_up, is_watched};

type Text = *const c_char;
type List = *const Text;

/// Whether the program can be expected to leave through these calls.
pub fn sees_every_exit() -> bool {
    // Go's runtime makes its own system calls. A program that links C with it exports this.
    static GO: AtomicBool = AtomicBool::new(false);
    extern "C" fn look_for_go() {
        // SAFETY: the name is a C string. The program must not find our failure.
        let found = unsafe {
            let found = !libc::dlsym(libc::RTLD_DEFAULT, c"_cgo_topofstack".as_ptr()).is_null();
            libc::dlerror();
            found
        };
        GO.store(found, Relaxed);
    }
    #[used]
    // SAFETY: the section holds functions of this type.
    #[unsafe(link_section = ".init_array")]
    static AT_LOAD: extern "C" fn() = look_for_go;

    cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) && !GO.load(Relaxed)
}

/// Defines functions that do not return. They unwind if a signal handler or an exit handler throws.
macro_rules! ending {
    ($after:ident: $($symbol:literal fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> ! {
            let next = next!($symbol as unsafe extern "C-unwind" fn($($type),*));
            // SAFETY: the program's own call. Ending the process takes no pointers.
            $after(|| unsafe {
                next.get().inspect(|next| next($($argument),*));
                loop {
                    pass_on(libc::SYS_exit_group, [127; 6]);
                }
            })
        }
    )*};
}

ending! {
    after_hanging_up:
    c"_exit" fn _exit(status: c_int);
    c"_Exit" fn _Exit(status: c_int);
    c"quick_exit" fn quick_exit(status: c_int);
}

// A signal handler may yet keep the process going, and its connections with it.
ending! {
    after_acks:
    c"abort" fn abort();
    // These call the C library's `abort` without passing ours.
    c"__assert_fail" fn __assert_fail(test: Text, file: Text, line: c_uint, function: Text);
    c"__assert_perror_fail" fn __assert_perror_fail(error: c_int, file: Text, line: c_uint, function: Text);
}

/// Defines functions that may return, and that leave only under a condition.
macro_rules! leaving {
    ($($symbol:literal $(@ $version:ident)? fn $name:ident($($argument:ident: $type:ty),*) if $leaves:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> c_int {
            let next = next!($symbol $(@ $version)? as unsafe extern "C-unwind" fn($($type),*) -> c_int);
            // SAFETY: the program's own call.
            let call = || next.get().map_or_else(missing, |next| unsafe { next($($argument),*) });
            if $leaves { after_acks(call) } else { call() }
        }
    )*};
}

/// Programs that were built before glibc 2.34 count on this version's `ESRCH` for a thread that has
/// ended. Later ones can count on neither answer.
pub const FIRST_GLIBC: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

leaving! {
    c"execv" fn execv(path: Text, arguments: List) if true;
    c"execvp" fn execvp(file: Text, arguments: List) if true;
    c"execve" fn execve(path: Text, arguments: List, environment: List) if true;
    c"execvpe" fn execvpe(file: Text, arguments: List, environment: List) if true;
    c"fexecve" fn fexecve(fd: c_int, arguments: List, environment: List) if true;
    c"execveat" fn execveat(at: c_int, path: Text, arguments: List, environment: List, flags: c_int) if true;
    c"daemon" fn daemon(keep_directory: c_int, keep_streams: c_int) if true;

    c"raise" fn raise(signal: c_int) if halts(signal);
    c"kill" fn kill(target: pid_t, signal: c_int) if may_be_us(target) && halts(signal);
    c"killpg" fn killpg(group: pid_t, signal: c_int) if halts(signal);
    c"sigqueue" fn sigqueue(target: pid_t, signal: c_int, value: sigval) if may_be_us(target) && halts(signal);
    c"tgkill" fn tgkill(target: pid_t, thread: pid_t, signal: c_int) if may_be_us(target) && halts(signal);
    c"pthread_kill" @ FIRST_GLIBC fn pthread_kill(thread: pthread_t, signal: c_int) if halts(signal);
    c"pthread_sigqueue" fn pthread_sigqueue(thread: pthread_t, signal: c_int, value: sigval) if halts(signal);
    c"pidfd_send_signal" fn pidfd_send_signal(fd: c_int, signal: c_int, info: *const c_void, flags: c_uint) if halts(signal);
}

/// Whether a system call may end or stop this process.
#[inline]
pub fn leaves(number: c_long, arguments: [c_long; 6]) -> bool {
    let [a, b, c, ..] = arguments.map(|argument| argument as c_int);
    match number {
        libc::SYS_exit_group | libc::SYS_execve | libc::SYS_execveat => true,
        libc::SYS_kill | libc::SYS_rt_sigqueueinfo => may_be_us(a) && halts(b),
        libc::SYS_tgkill | libc::SYS_rt_tgsigqueueinfo => may_be_us(a) && halts(c),
        libc::SYS_tkill | libc::SYS_pidfd_send_signal => halts(b),
        _ => false,
    }
}

/// A target that is not positive is a group of processes.
fn may_be_us(target: pid_t) -> bool {
    target <= 0 || target.cast_unsigned() == process::id()
}

/// Whether the signal ends or stops the process. A handler that leaves has to make another call.
fn halts(signal: c_int) -> bool {
    let harmless = [0, libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH];
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    if harmless.contains(&signal) || !is_watched() {
        return false;
    }
    // SAFETY: this changes nothing, and all zeros is a valid `sigaction`.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) == 0
            && action.assume_init().sa_sigaction == libc::SIG_DFL
    }
}

/// Defines a function of a path and any number of pointers, which stable Rust cannot. The pointers
/// that came in registers are put on the stack below the rest, and `$with_list` gets them as one list.
macro_rules! variadic {
    ($($name:ident => $with_list:ident;)*) => {$(
        #[cfg(target_arch = "x86_64")]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                "pop rax", // The return address lies between the two parts.
                "push r9", "push r8", "push rcx", "push rdx", "push rsi",
                "mov rsi, rsp",
                "push rax",
                "call {}",
                "pop rcx",
                "add rsp, 40",
                "push rcx",
                "ret",
                sym $with_list,
            )
        }

        #[cfg(target_arch = "aarch64")]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                "stp x6, x7, [sp, #-16]!",
                "stp x4, x5, [sp, #-16]!",
                "stp x2, x3, [sp, #-16]!",
                "stp x30, x1, [sp, #-16]!",
                "add x1, sp, #8",
                "bl {}",
                "ldr x30, [sp], #64",
                "ret",
                sym $with_list,
            )
        }
    )*};
}

variadic! {
    execl => execl_with_list;
    execlp => execlp_with_list;
    execle => execle_with_list;
}

unsafe extern "C" fn execl_with_list(path: Text, arguments: List) -> c_int {
    // SAFETY: the same call.
    unsafe { execv(path, arguments) }
}

unsafe extern "C" fn execlp_with_list(file: Text, arguments: List) -> c_int {
    // SAFETY: the same call.
    unsafe { execvp(file, arguments) }
}

unsafe extern "C" fn execle_with_list(path: Text, arguments: List) -> c_int {
    // SAFETY: the arguments end with a null pointer, which the environment follows.
    unsafe {
        let mut end = arguments;
        while !end.read().is_null() {
            end = end.add(1);
        }
        execve(path, arguments, end.add(1).read().cast())
    }
}
