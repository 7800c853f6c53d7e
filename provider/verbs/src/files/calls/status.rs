//! Asking about a file.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW};

use super::{Link, Text, bytes, node_with, route};
use crate::boundary::{Errno, Result, ensure};
use crate::files::tree::Node;
use crate::files::{stand_in, status};
use crate::interpose::{FIRST_GLIBC, stand_in_for};

type Stat = *mut libc::stat;

/// If the kernel has described a stand-in, describes its node instead.
///
/// # Safety
///
/// `result` is that of a call that has filled `to` if it succeeded.
#[inline(always)]
#[allow(clippy::unnecessary_cast, reason = "the types differ between architectures")]
unsafe fn disguise(result: c_int, to: Stat) -> c_int {
    // SAFETY: the caller's promise.
    if let Some(found) = (result == 0).then(|| unsafe { &mut *to })
        && let Some(id) = stand_in::id(found.st_nlink as u64, found.st_mtime, found.st_mtime_nsec)
        && let Some(node) = node_with(id)
    {
        *found = status::stat(&node);
    }
    result
}

/// # Safety
///
/// As for `fstatat`, which `kernel` is.
#[inline(always)]
unsafe fn stat_with(
    place: (c_int, Text),
    link: Link,
    to: Stat,
    kernel: impl Fn(Text) -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        route(place, link, |path| disguise(kernel(path), to), |node| fill(to, status::stat(&node)))
    }
}

/// # Safety
///
/// `to` is null or writable.
unsafe fn fill<T>(to: *mut T, value: T) -> Result<c_int> {
    ensure(!to.is_null(), Errno(libc::EFAULT))?;
    // SAFETY: the caller's promise.
    unsafe { to.write(value) };
    Ok(0)
}

/// The owner has no more rights than others.
fn allows(node: &Node, wanted: c_int) -> Result<c_int> {
    ensure(wanted.cast_unsigned() & 0o7 & !node.mode() == 0, Errno(libc::EACCES)).and(Ok(0))
}

stand_in_for! {
    fn [stat stat64](path: Text, to: Stat) -> c_int = |next| {
        stat_with((AT_FDCWD, path), Link::Follow, to, |path| next(path, to))
    }
    fn [lstat lstat64](path: Text, to: Stat) -> c_int = |next| {
        stat_with((AT_FDCWD, path), Link::Stop, to, |path| next(path, to))
    }
    fn [fstatat fstatat64](at: c_int, path: Text, to: Stat, flags: c_int) -> c_int = |next| {
        let link = Link::stop_if(flags, AT_SYMLINK_NOFOLLOW);
        stat_with((at, path), link, to, |path| next(at, path, to, flags))
    }
    fn [fstat fstat64](fd: c_int, to: Stat) -> c_int = |next| { disguise(next(fd, to), to) }

    // The same four, as programs that were built before glibc 2.33 call them.
    fn [__xstat __xstat64] @ FIRST_GLIBC (version: c_int, path: Text, to: Stat) -> c_int = |next| {
        stat_with((AT_FDCWD, path), Link::Follow, to, |path| next(version, path, to))
    }
    fn [__lxstat __lxstat64] @ FIRST_GLIBC (version: c_int, path: Text, to: Stat) -> c_int = |next| {
        stat_with((AT_FDCWD, path), Link::Stop, to, |path| next(version, path, to))
    }
    fn [__fxstatat __fxstatat64] @ WITH_AT_CALLS (version: c_int, at: c_int, path: Text, to: Stat, flags: c_int) -> c_int = |next| {
        let link = Link::stop_if(flags, AT_SYMLINK_NOFOLLOW);
        stat_with((at, path), link, to, |path| next(version, at, path, to, flags))
    }
    fn [__fxstat __fxstat64] @ FIRST_GLIBC (version: c_int, fd: c_int, to: Stat) -> c_int = |next| {
        disguise(next(version, fd, to), to)
    }

    fn [statx](at: c_int, path: Text, flags: c_int, mask: c_uint, to: *mut libc::statx) -> c_int = |next| {
        let kernel = |path| {
            let result = next(at, path, flags, mask, to);
            // The kernel leaves out the time unless the program has asked for it.
            if result == 0
                && (*to).stx_nlink == 0
                && bytes(path).is_empty()
                && let Some(node) = stand_in::id_of(at).and_then(node_with)
            {
                to.write(status::statx(&node));
            }
            result
        };
        let link = Link::stop_if(flags, AT_SYMLINK_NOFOLLOW);
        route((at, path), link, kernel, |node| fill(to, status::statx(&node)))
    }

    fn [access eaccess euidaccess](path: Text, mode: c_int) -> c_int = |next| {
        route((AT_FDCWD, path), Link::Follow, |path| next(path, mode), |node| allows(&node, mode))
    }
    fn [faccessat](at: c_int, path: Text, mode: c_int, flags: c_int) -> c_int = |next| {
        let link = Link::stop_if(flags, AT_SYMLINK_NOFOLLOW);
        route((at, path), link, |path| next(at, path, mode, flags), |node| allows(&node, mode))
    }

    // No node has extended attributes. `ls -l` asks, and would complain of a missing file.
    fn [getxattr](path: Text, name: Text, to: *mut c_void, len: usize) -> isize = |next| {
        route((AT_FDCWD, path), Link::Follow, |path| next(path, name, to, len), |_| Err(Errno(libc::ENODATA)))
    }
    fn [lgetxattr](path: Text, name: Text, to: *mut c_void, len: usize) -> isize = |next| {
        route((AT_FDCWD, path), Link::Stop, |path| next(path, name, to, len), |_| Err(Errno(libc::ENODATA)))
    }
    fn [listxattr](path: Text, to: *mut c_char, len: usize) -> isize = |next| {
        route((AT_FDCWD, path), Link::Follow, |path| next(path, to, len), |_| Ok(0))
    }
    fn [llistxattr](path: Text, to: *mut c_char, len: usize) -> isize = |next| {
        route((AT_FDCWD, path), Link::Stop, |path| next(path, to, len), |_| Ok(0))
    }
}

const WITH_AT_CALLS: &std::ffi::CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.4" } else { c"GLIBC_2.17" };
