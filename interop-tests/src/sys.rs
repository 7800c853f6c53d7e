//! The system calls that `std` lacks. All of the harness's unsafe code is here.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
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

/// Sends `signal` to `child`, unless it has ended and its id may be someone else's.
pub(crate) fn signal(child: &mut Child, signal: c_int) -> io::Result<()> {
    if child.try_wait()?.is_some() {
        return Ok(());
    }
    // SAFETY: takes no pointers; the child is not reaped, so the id is still its own.
    check(unsafe { libc::kill(child.id().cast_signed(), signal) })
}
