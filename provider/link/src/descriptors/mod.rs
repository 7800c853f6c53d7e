//! Keeps rfx's descriptors apart from those of the program that it runs in.
//!
//! Programs close every descriptor that they do not know, and open others under the same numbers.
//! So each of rfx's is a [`Private`], which is listed here, or lives only within [`briefly`].
//! `librfx.so` stands in for the calls that close descriptors, and has them spare the [`Listed`].

mod gate;
mod set;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::Path;

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, getrlimit};

pub use self::gate::is_own_call;
pub(crate) use self::gate::{OwnCall, Pass};
use self::set::Set;
use crate::fork::{Change, Private};
use crate::sys::without_cancellation;

/// Where rfx's numbers start. Programs and shells choose lower ones for `dup2`, and `select` can
/// take these.
const FLOOR: u64 = 512;

static OURS: Set = Set::new();

/// Runs `work` while the program neither closes a descriptor, nor forks, nor cancels this thread. It
/// must not wait.
pub fn briefly<T>(work: impl FnOnce() -> T) -> T {
    let (_change, _own_call, _pass) = (Change::begin(), OwnCall::begin(), Pass::for_rfx());
    without_cancellation(work)
}

/// As [`briefly`], for an allocator or a signal handler: it takes no lock, and does not hold up forks.
pub fn briefly_without_locks(work: &mut dyn FnMut()) {
    let _pass = Pass::for_rfx();
    work();
}

/// The contents of a text file, with any invalid UTF-8 replaced.
pub fn read_file(path: impl AsRef<Path>) -> io::Result<String> {
    let mut bytes = Vec::new();
    let file = Private::open(|| File::open(path))?;
    without_cancellation(|| (&*file).read_to_end(&mut bytes))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A duplicate whose number is out of the program's way, if one is free.
pub(crate) fn raised(fd: impl AsFd) -> Option<OwnedFd> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let floor = FLOOR.min(limit / 2) as RawFd;
    (fd.as_fd().as_raw_fd() < floor).then(|| fcntl_dupfd_cloexec(fd, floor).ok())?
}

/// Takes `fd` off the list, and has `close` close it.
pub fn close_own<T>(fd: RawFd, close: impl FnOnce() -> T) -> T {
    let _pass = Pass::for_rfx();
    unlist(fd);
    close()
}

pub(crate) fn list(fd: RawFd) {
    OURS.insert(fd.cast_unsigned());
}

pub(crate) fn unlist(fd: RawFd) {
    OURS.remove(fd.cast_unsigned());
}

pub(crate) fn any_is_listed() -> bool {
    OURS.iter().next().is_some()
}

/// In a forked child: empties the list into `close`.
pub(crate) fn start_afresh(close: impl Fn(RawFd)) {
    gate::start_afresh();
    for fd in OURS.iter() {
        OURS.remove(fd);
        close(fd.cast_signed());
    }
}

/// All of rfx's descriptors. It opens and closes none while this exists.
///
/// Nothing here allocates or takes a lock, so it serves in a signal handler.
#[derive(Debug)]
pub struct Listed {
    _pass: Pass,
}

impl Listed {
    /// `None` if rfx has never had a descriptor in this process. That includes the child of a
    /// `vfork`, whose copies rfx will not use.
    pub fn now() -> Option<Self> {
        Pass::for_program().map(|pass| Self { _pass: pass })
    }

    pub fn contains(&self, fd: RawFd) -> bool {
        OURS.contains(fd.cast_unsigned())
    }

    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        OURS.iter()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_private_descriptor_is_listed_and_out_of_the_way() {
        let file = Private::open(|| File::open("/dev/null")).unwrap();
        assert!(file.as_raw_fd() >= 128 && Listed::now().unwrap().contains(file.as_raw_fd()));
        let theirs = File::open("/dev/null").unwrap();
        assert!(!Listed::now().unwrap().contains(theirs.as_raw_fd()));
    }

    #[test]
    fn the_list_is_not_shown_while_a_descriptor_may_be_missing_from_it() {
        let (finished, (begun, wait)) = (AtomicBool::new(false), mpsc::channel());
        thread::scope(|scope| {
            scope.spawn(|| {
                briefly(|| {
                    begun.send(()).unwrap();
                    thread::sleep(Duration::from_millis(20));
                    finished.store(true, SeqCst);
                });
            });
            wait.recv().unwrap();
            assert!(Listed::now().is_some() && finished.load(SeqCst));
        });
    }
}
