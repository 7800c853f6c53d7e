//! `scandir` and `glob`, which within the C library read directories without passing us.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use libc::{AT_FDCWD, dirent64};

use super::directories::parent_named;
use super::{Link, Text, bytes, route};
use crate::attach::any_caller_predates;
use crate::boundary::{Errno, ensure, guard};
use crate::files::tree::ROOTS;
use crate::files::{listing, stand_in};
use crate::interpose::{FIRST_GLIBC, next, stand_in_for};

type List = *mut *mut *mut dirent64;
type Filter = Option<unsafe extern "C-unwind" fn(*const dirent64) -> c_int>;
type Order = Option<unsafe extern "C" fn(*const c_void, *const c_void) -> c_int>;

/// # Safety
///
/// As for `scandirat`, which `kernel` is.
unsafe fn scan(
    (at, path): (c_int, Text),
    list: List,
    filter: Filter,
    order: Order,
    kernel: impl Fn(Text) -> c_int,
) -> c_int {
    let entries = Cell::new(None);
    let read = |directory: &str| {
        entries.set(Some(listing::entries(directory)));
        Ok(0)
    };
    // SAFETY: the caller's promise.
    unsafe {
        let kernel = |path| match parent_named(at, bytes(path)) {
            Some(parent) => guard(|| read(parent)).unwrap_or(-1),
            None => kernel(path),
        };
        let result = route((at, path), Link::Follow, kernel, |node| {
            ensure(node.is_directory(), Errno(libc::ENOTDIR)).and_then(|()| read(&node.path))
        });
        let Some(mut entries) = entries.take() else { return result };
        entries.retain(|entry| filter.is_none_or(|keeps| keeps(entry) != 0));
        hand_over(&entries, list, order)
    }
}

/// Gives the program a sorted list of blocks that it frees.
///
/// # Safety
///
/// `list` is writable, and `order` compares pointers to entries.
unsafe fn hand_over(entries: &[dirent64], list: List, order: Order) -> c_int {
    // SAFETY: the caller's promise. Each block is as large as what is put there.
    unsafe {
        let blocks: Vec<_> = entries.iter().map(|entry| allocate(size_of_val(entry))).collect();
        let array = allocate(size_of_val(&*blocks).max(1));
        if array.is_null() || blocks.iter().any(|block| block.is_null()) {
            blocks.into_iter().chain([array]).for_each(|block| free(block));
            Errno(libc::ENOMEM).set();
            return -1;
        }
        blocks
            .iter()
            .zip(entries)
            .for_each(|(block, entry)| block.cast::<dirent64>().write(*entry));
        array.copy_from(blocks.as_ptr().cast(), size_of_val(&*blocks));
        if order.is_some() {
            libc::qsort(array, blocks.len(), size_of::<usize>(), order);
        }
        list.write(array.cast());
    }
    entries.len() as c_int
}

/// Not inlined, for the reason that [`crate::allocator`] gives.
#[inline(never)]
fn allocate(len: usize) -> *mut c_void {
    // SAFETY: takes no pointers.
    unsafe { libc::malloc(len) }
}

/// # Safety
///
/// `block` is from [`allocate`], and is not used again.
#[inline(never)]
unsafe fn free(block: *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe { libc::free(block) }
}

/// `glob_t`, with the members that the `libc` crate hides.
#[repr(C)]
struct Glob {
    _count: usize,
    _paths: *mut *mut c_char,
    _offset: usize,
    flags: c_int,
    /// What it calls under `GLOB_ALTDIRFUNC`.
    functions: [*const (); 5],
}

/// The first `glob` that matches a link that leads nowhere. An older `dlsym` finds the one before.
const WITH_LSTAT: &CStr = c"GLIBC_2.27";

type GlobFunction = unsafe extern "C-unwind" fn(Text, c_int, *const (), *mut Glob) -> c_int;

/// The `glob` before that, if the caller with this `opendir` of its own may have been built for it.
/// Such a caller has left garbage in the place of `lstat`.
fn older_glob(opendir: usize) -> Option<GlobFunction> {
    /// The last `opendir` that was found to be new, and the last that was found to be old.
    static KNOWN: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    let known = KNOWN.iter().position(|known| known.load(Relaxed) == opendir);
    let age =
        known.unwrap_or_else(|| any_caller_predates(&[c"glob", c"glob64"], WITH_LSTAT).into());
    KNOWN[age].store(opendir, Relaxed);
    (age == 1).then(|| next!(c"glob" @ FIRST_GLIBC as GlobFunction).get())?
}

fn may_reach_us(pattern: &[u8]) -> bool {
    let names_a_root = pattern.windows(ROOTS[0].len()).any(|part| part == ROOTS[0].as_bytes());
    [b"/sys", b"/dev"].iter().any(|top| pattern.starts_with(*top))
        || names_a_root
        || stand_in::working_directory().is_some()
}

stand_in_for! {
    fn [scandir scandir64](path: Text, list: List, filter: Filter, order: Order) -> c_int = |next| {
        scan((AT_FDCWD, path), list, filter, order, |path| next(path, list, filter, order))
    }
    fn [scandirat scandirat64](at: c_int, path: Text, list: List, filter: Filter, order: Order) -> c_int = |next| {
        scan((at, path), list, filter, order, |path| next(at, path, list, filter, order))
    }
    fn [glob glob64] @ WITH_LSTAT (pattern: Text, flags: c_int, on_error: *const (), found: *mut Glob) -> c_int = |next| {
        if flags & libc::GLOB_ALTDIRFUNC != 0 && !found.is_null() {
            let opendir = (*found).functions[2];
            return older_glob(opendir.addr()).unwrap_or(next)(pattern, flags, on_error, found);
        }
        if found.is_null() || !may_reach_us(bytes(pattern)) {
            return next(pattern, flags, on_error, found);
        }
        (*found).functions =
            [libc::closedir as _, libc::readdir64 as _, libc::opendir as _, libc::lstat as _, libc::stat as _];
        let result = next(pattern, flags | libc::GLOB_ALTDIRFUNC, on_error, found);
        (*found).flags &= !libc::GLOB_ALTDIRFUNC;
        result
    }
}
