//! How failures leave the library: as an errno, as one line on stderr, and never as a panic.

use std::ffi::c_int;
use std::fmt::Display;
use std::hint::cold_path;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use rfx_rnic::without_cancellation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T> = std::result::Result<T, Errno>;

pub const EBUSY: Errno = Errno(libc::EBUSY);
pub const EINVAL: Errno = Errno(libc::EINVAL);
pub const EIO: Errno = Errno(libc::EIO);
pub const ENOENT: Errno = Errno(libc::ENOENT);
pub const EOPNOTSUPP: Errno = Errno(libc::EOPNOTSUPP);

impl Errno {
    pub fn last() -> Self {
        io::Error::last_os_error().into()
    }

    pub fn set(self) {
        // SAFETY: libc returns the address of this thread's errno.
        unsafe { *libc::__errno_location() = self.0 };
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(EIO, Self)
    }
}

impl From<rfx_rnic::Error> for Errno {
    #[cold]
    fn from(error: rfx_rnic::Error) -> Self {
        Self(error.errno())
    }
}

/// Runs the body of a call from C. A failure also lands in `errno`; a panic counts as `EIO`.
///
/// The thread cannot be cancelled meanwhile: unwinding through Rust would abort the process.
#[inline]
pub fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    control_path(|| guard_data_path(body))
}

#[inline]
fn control_path<T>(body: impl FnOnce() -> T) -> T {
    without_cancellation(|| crate::races::call(body))
}

/// As [`guard`], for a post, a poll or a verdict. Those reach no cancellation point unless the
/// device has turned cancellation off itself, so they are spared two locked operations.
#[inline(always)]
pub fn guard_data_path<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let record = || without_cancellation(|| rfx_rnic::record_panic(&*payload));
        let _ = catch_unwind(AssertUnwindSafe(record));
        Err(EIO)
    });
    result.inspect_err(|errno| {
        cold_path();
        errno.set();
    })
}

/// For calls that return 0 or an errno.
#[inline]
pub fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    control_path(|| data_path_status(body))
}

#[inline(always)]
pub fn data_path_status(body: impl FnOnce() -> Result<()>) -> c_int {
    guard_data_path(body).map_or_else(|errno| errno.0, |()| 0)
}

/// For calls that return a count or a negative errno.
#[inline]
pub fn count(body: impl FnOnce() -> Result<usize>) -> c_int {
    control_path(|| data_path_count(body))
}

#[inline]
pub fn data_path_count(body: impl FnOnce() -> Result<usize>) -> c_int {
    guard_data_path(body).map_or_else(|errno| -errno.0, |count| count as c_int)
}

/// For calls that return an object, or null with `errno` set.
pub fn pointer<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    guard(body).unwrap_or(null_mut())
}

pub fn ensure(condition: bool, otherwise: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Prints one line to stderr, unless that is full or broken: the caller may be the engine, which
/// must not wait, and the program must get no SIGPIPE from us.
pub fn warn(message: impl Display) {
    let mut stderr = libc::pollfd { fd: libc::STDERR_FILENO, events: libc::POLLOUT, revents: 0 };
    // SAFETY: the pointer leads to one `pollfd`.
    if unsafe { libc::poll(&mut stderr, 1, 0) } == 1 && stderr.revents == libc::POLLOUT {
        let _ = io::stderr().write_all(line(&message.to_string()).as_bytes());
    }
}

fn line(message: &str) -> String {
    let mut line = "rfx: ".to_owned();
    for character in message.chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_eio() {
        assert_eq!(status(|| panic!("on purpose")), libc::EIO);
        assert_eq!(Errno::last(), EIO);
    }

    #[test]
    fn a_warning_is_one_line_of_plain_text() {
        assert_eq!(line("no \"é\x1b[2J\n\""), "rfx: no \"é\\u{1b}[2J\\n\"\n");
    }
}
