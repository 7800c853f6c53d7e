//! Opening a file, and reading it again from its start.

use std::ffi::{c_int, c_long, c_uint, c_void};

use libc::{AT_FDCWD, FILE, O_CLOEXEC, O_NOFOLLOW, O_RDONLY, O_RDWR, SEEK_SET, off_t};

use super::directories::note_opened;
use super::{Link, Text, bytes, route};
use crate::boundary::{Errno, Result, ensure, guard};
use crate::files::stand_in::{self, ATTRIBUTES};
use crate::files::tree::Node;
use crate::interpose::{Outcome, stand_in_for};

/// # Safety
///
/// `path` is null or a C string.
#[inline(always)]
unsafe fn open_with(at: c_int, path: Text, flags: c_int, kernel: impl Fn(Text) -> c_int) -> c_int {
    let link = Link::stop_if(flags, O_NOFOLLOW);
    // SAFETY: the caller's promise.
    unsafe {
        let fd = route((at, path), link, kernel, |node| stand_in::open(&node, flags));
        note_opened(fd, bytes(path));
        fd
    }
}

/// Has `attach` make a stream of the node, opened as `mode` says.
///
/// # Safety
///
/// `mode` is a C string.
unsafe fn stream(
    node: &Node,
    mode: Text,
    attach: impl FnOnce(c_int) -> *mut FILE,
) -> Result<*mut FILE> {
    // SAFETY: the caller's promise.
    let mode = unsafe { bytes(mode) };
    let access = if mode.starts_with(b"r") && !mode.contains(&b'+') { O_RDONLY } else { O_RDWR };
    let fd = stand_in::open(node, access | if mode.contains(&b'e') { O_CLOEXEC } else { 0 })?;
    let stream = attach(fd);
    let failure = Errno::last();
    // SAFETY: the stream is open, and the descriptor is ours unless the stream has taken it.
    unsafe {
        if stream.is_null() || libc::fileno(stream) != fd {
            libc::close(fd);
        }
    }
    ensure(!stream.is_null(), failure).and(Ok(stream))
}

/// Runs `call`, which reads `fd` from its start or goes there if `from_start`.
#[inline(always)]
fn afresh<T: Outcome>(fd: c_int, from_start: bool, call: impl FnOnce() -> T) -> T {
    if from_start && ATTRIBUTES.may_contain(fd) && guard(|| stand_in::refresh(fd)).is_err() {
        return T::FAILURE;
    }
    call()
}

/// The descriptor of `stream`, if that could be an attribute. `errno` stays as it is.
///
/// # Safety
///
/// The stream is open.
unsafe fn descriptor(stream: *mut FILE) -> c_int {
    if !ATTRIBUTES.was_used() {
        return -1;
    }
    // SAFETY: the caller's promise.
    let (errno, fd) = (Errno::last(), unsafe { libc::fileno(stream) });
    errno.set();
    fd
}

stand_in_for! {
    // These two are variadic, but every 64-bit Linux ABI passes `mode` as if they were not.
    fn [open open64](path: Text, flags: c_int, mode: c_uint) -> c_int = |next| {
        open_with(AT_FDCWD, path, flags, |path| next(path, flags, mode))
    }
    fn [openat openat64](at: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int = |next| {
        open_with(at, path, flags, |path| next(at, path, flags, mode))
    }
    fn [__open_2 __open64_2](path: Text, flags: c_int) -> c_int = |next| {
        open_with(AT_FDCWD, path, flags, |path| next(path, flags))
    }
    fn [__openat_2 __openat64_2](at: c_int, path: Text, flags: c_int) -> c_int = |next| {
        open_with(at, path, flags, |path| next(at, path, flags))
    }
    fn [fopen fopen64](path: Text, mode: Text) -> *mut FILE = |next| {
        let ours = |node| stream(&node, mode, |fd| libc::fdopen(fd, mode));
        route((AT_FDCWD, path), Link::Follow, |path| next(path, mode), ours)
    }
    fn [freopen freopen64](path: Text, mode: Text, old: *mut FILE) -> *mut FILE = |next| {
        let attach = |fd| next(format!("/proc/self/fd/{fd}\0").as_ptr().cast(), mode, old);
        let ours = |node| stream(&node, mode, attach);
        route((AT_FDCWD, path), Link::Follow, |path| next(path, mode, old), ours)
    }

    fn [lseek lseek64](fd: c_int, offset: off_t, whence: c_int) -> off_t = |next| {
        afresh(fd, (offset, whence) == (0, SEEK_SET), || next(fd, offset, whence))
    }
    fn [pread pread64](fd: c_int, to: *mut c_void, len: usize, offset: off_t) -> isize = |next| {
        afresh(fd, offset == 0, || next(fd, to, len, offset))
    }
    fn [__pread_chk __pread64_chk](fd: c_int, to: *mut c_void, len: usize, offset: off_t, room: usize) -> isize = |next| {
        afresh(fd, offset == 0, || next(fd, to, len, offset, room))
    }
    fn [fseek fseeko fseeko64](file: *mut FILE, offset: c_long, whence: c_int) -> c_int = |next| {
        afresh(descriptor(file), (offset, whence) == (0, SEEK_SET), || next(file, offset, whence))
    }
    fn [rewind](file: *mut FILE) -> () = |next| {
        afresh(descriptor(file), true, || next(file))
    }
}
