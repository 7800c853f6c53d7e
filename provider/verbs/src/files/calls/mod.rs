//! The C library's file functions, under each name that a program may have been built to call.
//!
//! They follow the rules of [`crate::interpose`] for every path that is not ours.

mod directories;
mod names;
mod open;
mod scan;
mod status;

use std::ffi::{CStr, c_char, c_int};

use super::resolve::{Found, Start};
use super::stand_in;
use super::tree::{Node, Tree};
use crate::boundary::{Errno, Result, guard};
use crate::interpose::Outcome;

type Text = *const c_char;

/// What a call does with a link at the end of its path.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    Follow,
    Stop,
}

impl Link {
    fn stop_if(flags: c_int, flag: c_int) -> Self {
        if flags & flag == 0 { Self::Follow } else { Self::Stop }
    }
}

/// # Safety
///
/// `path` is null, or a C string that outlives the result.
unsafe fn bytes<'a>(path: Text) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if path.is_null() { &[] } else { unsafe { CStr::from_ptr(path) }.to_bytes() }
}

/// Has `ours` answer a call for `path` if that leads to a node, and else `kernel`.
///
/// # Safety
///
/// `path` is null or a C string.
#[inline(always)]
unsafe fn route<T: Outcome>(
    (at, path): (c_int, Text),
    link: Link,
    kernel: impl Fn(Text) -> T,
    ours: impl FnOnce(Node) -> Result<T>,
) -> T {
    // SAFETY: the caller's promise.
    let name = unsafe { bytes(path) };
    let start = match Start::of(at, name) {
        Some(start) => start,
        None if at < 0 || name.starts_with(b"/") => return kernel(path),
        // The kernel takes a stand-in for no directory, so only a call that it has refused for that
        // need pay for a look at the descriptor.
        None => {
            let outcome = kernel(path);
            let is_refused = outcome.is_failure() && Errno::last().0 == libc::ENOTDIR;
            let Some(id) = is_refused.then(|| stand_in::id_of(at)).flatten() else {
                return outcome;
            };
            Start::within(id, name)
        }
    };
    take_over(start, link, kernel, ours)
}

#[cold]
#[inline(never)]
fn take_over<T: Outcome>(
    start: Start,
    link: Link,
    kernel: impl Fn(Text) -> T,
    ours: impl FnOnce(Node) -> Result<T>,
) -> T {
    match guard(|| start.walk(&Tree::current(), link == Link::Follow)) {
        Ok(Found::Ours(node)) => answer(|| ours(node)),
        Ok(Found::Kernel(path)) => kernel(path.as_ptr()),
        Err(_) => T::FAILURE,
    }
}

fn answer<T: Outcome>(body: impl FnOnce() -> Result<T>) -> T {
    guard(body).unwrap_or(T::FAILURE)
}

/// The node that a stand-in with this id is for, if this process has that device.
#[cold]
fn node_with(id: u32) -> Option<Node> {
    guard(|| Ok(Tree::current().with_id(id))).ok()?
}
