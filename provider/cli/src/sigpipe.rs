//! Passing on SIGPIPE's disposition. Rust's runtime ignores the signal, and restores the default for
//! a program that it runs. That would kill a server which counts on systemd to have it ignored.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static INHERITED: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

// SAFETY: the section is a list of functions that run before `main`, and this one needs no runtime.
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = remember;

extern "C" fn remember() {
    INHERITED.store(set(libc::SIG_IGN), Relaxed);
}

/// Returns the old disposition.
fn set(disposition: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: no handler survives an exec, so this is only ever `SIG_IGN` or `SIG_DFL`.
    unsafe { libc::signal(libc::SIGPIPE, disposition) }
}

/// Has `command` start with the disposition that this process started with.
pub fn pass_on(command: &mut Command) -> &mut Command {
    let restore = || {
        set(INHERITED.load(Relaxed));
        Ok(())
    };
    // SAFETY: `signal` is async-signal-safe.
    unsafe { command.pre_exec(restore) }
}
