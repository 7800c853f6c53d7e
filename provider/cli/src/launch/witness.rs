//! Tells a signal that was sent to our process group from one that was sent to us alone.
//!
//! The kernel does not say which it was. So a child that only blocks signals stays in the group, and
//! is asked whether it has the same one. The kernel signals a group's newest members first.

use std::ffi::c_int;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::signal::SigSet;

/// It ends when this is dropped.
pub struct Witness(UnixStream);

impl Witness {
    /// The process must have one thread.
    pub fn start() -> Option<Self> {
        let (ours, theirs) = UnixStream::pair().ok()?;
        // Somebody may stop it.
        ours.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
        // SAFETY: there is no other thread, whose locks the child could find taken.
        match unsafe { libc::fork() } {
            -1 => None,
            0 => {
                drop(ours);
                testify(theirs)
            }
            _ => Some(Self(ours)),
        }
    }

    /// `None` if it does not answer.
    pub fn has_seen(&mut self, signal: c_int) -> Option<bool> {
        let mut byte = [signal as u8];
        self.0.write_all(&byte).and_then(|()| self.0.read_exact(&mut byte)).ok()?;
        Some(byte == [1])
    }
}

fn testify(mut asker: UnixStream) -> ! {
    let _ = SigSet::all().thread_block();
    // `pkill rfx` is meant for its parent alone.
    let _ = rustix::thread::set_name(c"signal-witness");
    let mut signal = [0];
    while asker.read_exact(&mut signal).is_ok() {
        let (mut only, at_once) =
            (*SigSet::empty().as_ref(), libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: the set and the time are valid.
        let was_pending = unsafe {
            libc::sigaddset(&mut only, signal[0].into());
            libc::sigtimedwait(&only, std::ptr::null_mut(), &at_once) > 0
        };
        let _ = asker.write_all(&[was_pending.into()]);
    }
    // SAFETY: what the process owns is its parent's to clean up.
    unsafe { libc::_exit(0) }
}
