//! System calls that go straight to the kernel, past our own hooks and everyone else's.

use std::ffi::{c_int, c_long};
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::time::Duration;

use crate::arch;

/// The kernel's set of signals.
pub type Signals = u64;

static CAN_FENCE: AtomicBool = AtomicBool::new(false);

/// Makes a system call, and leaves `errno` alone.
///
/// # Safety
///
/// As for that system call.
pub unsafe fn call<const N: usize>(number: c_long, given: [usize; N]) -> io::Result<usize> {
    let mut arguments = [0; 6];
    arguments[..N].copy_from_slice(&given);
    // SAFETY: the caller's promise.
    match unsafe { arch::system_call(number, arguments) } {
        error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as c_int)),
        value => Ok(value.cast_unsigned()),
    }
}

/// The size of a page, in bytes.
pub fn page_size() -> usize {
    static SIZE: AtomicUsize = AtomicUsize::new(0);
    if SIZE.load(Relaxed) == 0 {
        // SAFETY: the call takes no pointers.
        SIZE.store(unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize, Relaxed);
    }
    SIZE.load(Relaxed)
}

pub fn process_id() -> usize {
    // SAFETY: the call takes no pointers.
    unsafe { call(libc::SYS_getpid, []) }.unwrap_or(0)
}

pub fn thread_id() -> usize {
    // SAFETY: the call only reads a register.
    unsafe { libc::pthread_self() as usize }
}

/// Unlike the C library's, this is no cancellation point.
pub fn sleep(time: Duration) {
    let time = libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
    // SAFETY: `time` is readable.
    let _ = unsafe { call(libc::SYS_nanosleep, [&raw const time as usize, 0]) };
}

pub const fn signal_bit(signal: c_int) -> Signals {
    1 << (signal - 1)
}

/// Changes this thread's signal mask, and returns the old one.
pub fn change_mask(how: c_int, signals: Signals) -> Signals {
    let mut old: Signals = 0;
    let (new, into) = (&raw const signals as usize, &raw mut old as usize);
    // SAFETY: both pointers lead to sets of the size that is passed.
    let _ = unsafe { call(libc::SYS_rt_sigprocmask, [how as usize, new, into, size_of_val(&old)]) };
    old
}

pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    // A seccomp filter that traps a system call kills a thread that has SIGSYS blocked.
    let old = change_mask(libc::SIG_BLOCK, !signal_bit(libc::SIGSYS));
    let result = work();
    change_mask(libc::SIG_SETMASK, old);
    result
}

/// Runs `work`, and puts `errno` back as it was.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the C library returns the address of this thread's errno.
    unsafe {
        let errno = *libc::__errno_location();
        let result = work();
        *libc::__errno_location() = errno;
        result
    }
}

/// Finds out what [`can_fence_all_threads`] answers.
pub fn probe_fence() {
    let offered = membarrier(libc::MEMBARRIER_CMD_QUERY).unwrap_or(0);
    CAN_FENCE.store(offered & libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED as usize != 0, Relaxed);
}

pub fn can_fence_all_threads() -> bool {
    CAN_FENCE.load(Relaxed)
}

/// Makes a full memory fence in this thread and, if the kernel can, in every other.
pub fn fence_all_threads() {
    fence(SeqCst);
    let fenced = || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED).is_ok();
    // Signing up takes the kernel milliseconds, so it waits until a program needs it.
    let sign_up = || membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED).is_ok();
    if can_fence_all_threads() && !fenced() && !(sign_up() && fenced()) {
        // The program has forbidden the call since. Stores leave a processor far sooner than this.
        sleep(Duration::from_millis(1));
    }
}

fn membarrier(command: c_int) -> io::Result<usize> {
    // SAFETY: the call takes no pointers.
    unsafe { call(libc::SYS_membarrier, [command as usize]) }
}
