//! What the device needs from the kernel and the C library.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{ptr, thread};

use rfx_link::EventFd;
pub use rfx_link::without_cancellation;
use rfx_usermem::checkers::sanitizers;

/// A number that a peer cannot guess.
pub(crate) fn random() -> u32 {
    // It fails only where the kernel has no getrandom and no /dev/urandom either.
    getrandom::u32().expect("the kernel gives no random numbers")
}

pub(crate) fn random_u64() -> u64 {
    u64::from(random()) << 32 | u64::from(random())
}

/// The clock of `Instant`, whose arithmetic costs more than reading it.
#[inline]
pub(crate) fn monotonic_nanos() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is writable. Not rustix's call, which crashes under valgrind.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The core that this thread is on.
pub(crate) fn current_core() -> Option<u32> {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sched_getcpu() }.try_into().ok()
}

/// Whether the process has more privilege than whoever started it.
pub(crate) fn is_setuid() -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// The process and the user at the other end of a Unix socket. The process is 0 if it is in a PID
/// namespace that this one cannot see.
pub fn peer_of(socket: impl AsFd) -> Option<(i32, u32)> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (socket, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    let value = (&raw mut peer).cast();
    // SAFETY: `value` is writable for `len` bytes.
    let result =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) };
    (result == 0).then_some((peer.pid, peer.uid))
}

/// How many cores the calling thread may run on.
pub(crate) fn cores() -> usize {
    rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count() as usize)
}

/// Runs `code` on a thread that has other work to do. If it panics, the panic hook has reported
/// that, and the work goes on.
pub(crate) fn contain(code: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(code));
}

/// Sleeps until an eventfd is signalled, a time passes or, if asked, a descriptor is readable.
pub(crate) struct Sleeper<'a> {
    wakeup: &'a EventFd,
    /// Our eventfd, those of the links, then what is watched.
    fds: Vec<libc::pollfd>,
    events: usize,
}

impl<'a> Sleeper<'a> {
    pub fn new(
        wakeup: &'a EventFd,
        link_events: impl Iterator<Item = BorrowedFd<'a>>,
        watched: impl Iterator<Item = BorrowedFd<'a>>,
    ) -> Self {
        let request =
            |fd: BorrowedFd| libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        let mut fds: Vec<_> =
            [wakeup.as_fd()].into_iter().chain(link_events).map(request).collect();
        let events = fds.len();
        fds.extend(watched.map(request));
        Self { wakeup, fds, events }
    }

    /// Returns whether a link wants attention.
    pub fn sleep(&mut self, watch: bool, timeout: Option<Duration>) -> bool {
        let count = if watch { self.fds.len() } else { self.events };
        let timeout = timeout.map(|timeout| libc::timespec {
            tv_sec: timeout.as_secs().min(3600) as _,
            tv_nsec: timeout.subsec_nanos() as _,
        });
        let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: `fds` holds at least `count` entries, and `timeout` is null or outlives the call.
        unsafe { libc::ppoll(self.fds.as_mut_ptr(), count as _, timeout, ptr::null()) };
        if self.fds[0].revents != 0 {
            self.wakeup.clear();
        }
        // A descriptor in error, as when the interface is removed, would wake us without end.
        let broken = libc::POLLERR | libc::POLLHUP | libc::POLLNVAL;
        let any_broken = self.fds[..count].iter().any(|fd| fd.revents & broken != 0);
        if any_broken {
            thread::sleep(Duration::from_millis(1));
        }
        any_broken || self.fds[1..self.events].iter().any(|fd| fd.revents != 0)
    }
}

/// Starts a thread that never has a signal unblocked: those are the program's.
pub fn spawn_without_signals(
    name: &str,
    run: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    let (mut all, mut old) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all`, and `pthread_sigmask` initialises `old`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), old.as_mut_ptr());
    }
    let thread = thread::Builder::new().name(name.into()).spawn(|| sanitizers::own_thread(run));
    // SAFETY: `old` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, old.as_ptr(), ptr::null_mut()) };
    thread
}

/// Asks the scheduler to run this thread promptly, in short turns, when it wakes on a busy core.
/// Kernels before 6.12 ignore the slice.
pub(crate) fn prefer_prompt_wakeups() {
    // The usual slack of 50 µs is as long as a pacer's whole wait.
    // SAFETY: it takes no pointer, and changes only this thread.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 10_000 as libc::c_ulong) };
    // SAFETY: all zeros is a valid `sched_attr`, and both calls are told its true size.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attr) as libc::c_uint;
        let known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) == 0;
        if known && attr.sched_policy == libc::SCHED_OTHER as u32 {
            attr.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}
