//! Links, canonical paths and the working directory.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;

use libc::AT_FDCWD;

use super::{Link, Text, answer, node_with, route};
use crate::boundary::{EINVAL, Errno, Result, ensure};
use crate::files::stand_in;
use crate::files::tree::{Kind, Node};
use crate::interpose::stand_in_for;

type Buffer = *mut c_char;

const PATH_MAX: usize = libc::PATH_MAX as usize;
/// An older `realpath` does not allocate, and an older `dlsym` finds that one.
const ALLOCATING: &CStr = c"GLIBC_2.3";

/// # Safety
///
/// `len` bytes at `to` are writable.
unsafe fn read_link(node: Node, to: Buffer, len: usize) -> Result<isize> {
    let Kind::Link(target) = node.kind else { return Err(EINVAL) };
    let len = len.min(target.len());
    // SAFETY: the caller's promise.
    unsafe { to.copy_from(target.as_ptr().cast(), len) };
    Ok(len.cast_signed())
}

/// Puts the node's path at `to`, or if that is null into a block of at least `room` bytes.
///
/// # Safety
///
/// `to` is null, or has `room` bytes.
unsafe fn put_path(node: Node, mut to: Buffer, room: usize) -> Result<Buffer> {
    let text = node.path + "\0";
    ensure(text.len() <= room || to.is_null() && room == 0, Errno(libc::ERANGE))?;
    // SAFETY: there is room for the text.
    unsafe {
        if to.is_null() {
            to = libc::malloc(room.max(text.len())).cast();
            ensure(!to.is_null(), Errno(libc::ENOMEM))?;
        }
        to.copy_from(text.as_ptr().cast(), text.len());
    }
    Ok(to)
}

/// The kernel has no name for a stand-in.
///
/// # Safety
///
/// As for [`put_path`].
unsafe fn name_working_directory(
    to: Buffer,
    room: usize,
    kernel: impl FnOnce() -> Buffer,
) -> Buffer {
    match stand_in::working_directory().and_then(node_with) {
        // SAFETY: the caller's promise.
        Some(node) => answer(|| unsafe { put_path(node, to, room) }),
        None => kernel(),
    }
}

stand_in_for! {
    fn [readlink](path: Text, to: Buffer, len: usize) -> isize = |next| {
        route((AT_FDCWD, path), Link::Stop, |path| next(path, to, len), |node| read_link(node, to, len))
    }
    fn [readlinkat](at: c_int, path: Text, to: Buffer, len: usize) -> isize = |next| {
        route((at, path), Link::Stop, |path| next(at, path, to, len), |node| read_link(node, to, len))
    }
    fn [__readlink_chk](path: Text, to: Buffer, len: usize, room: usize) -> isize = |next| {
        let ours = |node| read_link(node, to, len.min(room));
        route((AT_FDCWD, path), Link::Stop, |path| next(path, to, len, room), ours)
    }
    fn [__readlinkat_chk](at: c_int, path: Text, to: Buffer, len: usize, room: usize) -> isize = |next| {
        let ours = |node| read_link(node, to, len.min(room));
        route((at, path), Link::Stop, |path| next(at, path, to, len, room), ours)
    }

    fn [realpath] @ ALLOCATING (path: Text, to: Buffer) -> Buffer = |next| {
        route((AT_FDCWD, path), Link::Follow, |path| next(path, to), |node| put_path(node, to, PATH_MAX))
    }
    fn [__realpath_chk](path: Text, to: Buffer, room: usize) -> Buffer = |next| {
        let ours = |node| put_path(node, to, room.min(PATH_MAX));
        route((AT_FDCWD, path), Link::Follow, |path| next(path, to, room), ours)
    }
    fn [canonicalize_file_name](path: Text) -> Buffer = |next| {
        route((AT_FDCWD, path), Link::Follow, |path| next(path), |node| put_path(node, null_mut(), 0))
    }

    fn [chdir](path: Text) -> c_int = |next| {
        route((AT_FDCWD, path), Link::Follow, |path| next(path), |node| stand_in::enter(&node))
    }
    fn [fchdir](fd: c_int) -> c_int = |next| {
        route((fd, c"".as_ptr()), Link::Follow, |_| next(fd), |node| stand_in::enter(&node))
    }
    fn [getcwd](to: Buffer, len: usize) -> Buffer = |next| {
        name_working_directory(to, len, || next(to, len))
    }
    fn [__getcwd_chk](to: Buffer, len: usize, room: usize) -> Buffer = |next| {
        name_working_directory(to, len.min(room), || next(to, len, room))
    }
    fn [get_current_dir_name]() -> Buffer = |next| {
        name_working_directory(null_mut(), 0, || next())
    }
}
