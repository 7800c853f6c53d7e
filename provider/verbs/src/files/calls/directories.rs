//! Reading a directory. For one to which we add, the program's `DIR` is a [`Stream`] of ours.

use std::ffi::{c_int, c_long};
use std::ptr::null_mut;

use libc::{AT_FDCWD, DIR, O_CLOEXEC, O_DIRECTORY, dirent64};

use super::{Link, Text, answer, bytes, node_with, route};
use crate::attach;
use crate::boundary::{Errno, Result, ensure};
use crate::files::resolve::{is_named_like_a_parent, parent_at};
use crate::files::{listing, stand_in};
use crate::interpose::{FdSet, Outcome, stand_in_for};

/// The descriptors that may be one of the kernel's directories that have a root of ours.
static PARENTS: FdSet = FdSet::new();

#[inline]
pub fn note_opened(fd: c_int, path: &[u8]) {
    if is_named_like_a_parent(path) {
        PARENTS.insert(fd);
    }
}

/// Which of the kernel's directories with a root of ours `path` is. Most are ruled out by name.
pub fn parent_named(at: c_int, path: &[u8]) -> Option<&'static str> {
    (is_named_like_a_parent(path) || matches!(path, b"." | b"./")).then(|| parent_at(at, path))?
}

#[repr(C)]
struct Stream {
    /// Where the C library's `DIR` has its descriptor, which is never negative.
    tag: c_int,
    fd: c_int,
    path: String,
    entries: Vec<dirent64>,
    position: usize,
}

const TAG: c_int = -0x0072_6678;

impl Stream {
    /// Takes over `fd`, which is open on `path`.
    fn open(fd: c_int, path: &str) -> Result<*mut DIR> {
        ensure(fd >= 0, Errno::last())?;
        if path == "/sys/class/infiniband_verbs" {
            // A libibverbs that was built without netlink starts to list devices here.
            attach::adopt_libraries();
        }
        let entries = listing::entries(path);
        let stream = Self { tag: TAG, fd, path: path.into(), entries, position: 0 };
        Ok(Box::into_raw(Box::new(stream)).cast())
    }

    /// # Safety
    ///
    /// `directory` is null or open, and no other thread uses it while the result lives.
    #[inline]
    unsafe fn of<'a>(directory: *mut DIR) -> Option<&'a mut Self> {
        // SAFETY: either kind starts with an `int`, and the tag is only in ours.
        unsafe {
            let is_ours = !directory.is_null() && directory.cast::<c_int>().read() == TAG;
            is_ours.then(|| &mut *directory.cast())
        }
    }

    fn read(&mut self) -> *mut dirent64 {
        let Some(entry) = self.entries.get_mut(self.position) else { return null_mut() };
        self.position += 1;
        entry
    }
}

stand_in_for! {
    fn [opendir](path: Text) -> *mut DIR = |next| {
        const FLAGS: c_int = O_DIRECTORY | O_CLOEXEC;
        let kernel = |path| match parent_named(AT_FDCWD, bytes(path)) {
            Some(parent) => answer(|| Stream::open(libc::open(path, FLAGS), parent)),
            None => next(path),
        };
        route((AT_FDCWD, path), Link::Follow, kernel, |node| {
            Stream::open(stand_in::open(&node, FLAGS)?, &node.path)
        })
    }
    fn [fdopendir](fd: c_int) -> *mut DIR = |next| {
        if PARENTS.may_contain(fd) {
            match parent_at(fd, b"") {
                Some(parent) => return answer(|| Stream::open(fd, parent)),
                None => PARENTS.remove(fd),
            }
        }
        let directory = next(fd);
        match directory.is_failure().then(|| node_with(stand_in::id_of(fd)?)).flatten() {
            Some(node) if node.is_directory() => answer(|| Stream::open(fd, &node.path)),
            _ => directory,
        }
    }
    fn [closedir](directory: *mut DIR) -> c_int = |next| {
        let Some(fd) = Stream::of(directory).map(|stream| stream.fd) else { return next(directory) };
        drop(Box::from_raw(directory.cast::<Stream>()));
        answer(|| ensure(libc::close(fd) == 0, Errno::last()).and(Ok(0)))
    }
    fn [readdir readdir64](directory: *mut DIR) -> *mut dirent64 = |next| {
        Stream::of(directory).map_or_else(|| next(directory), Stream::read)
    }
    fn [readdir_r readdir64_r](directory: *mut DIR, to: *mut dirent64, found: *mut *mut dirent64) -> c_int = |next| {
        let Some(stream) = Stream::of(directory) else { return next(directory, to, found) };
        found.write(stream.read().as_ref().map_or(null_mut(), |entry| {
            // The caller need have room only up to the end of the longest name.
            let len = std::mem::offset_of!(dirent64, d_name) + entry.d_name.len();
            to.cast::<u8>().copy_from(std::ptr::from_ref(entry).cast(), len);
            to
        }));
        0
    }
    fn [dirfd](directory: *mut DIR) -> c_int = |next| {
        Stream::of(directory).map_or_else(|| next(directory), |stream| stream.fd)
    }
    fn [rewinddir](directory: *mut DIR) -> () = |next| {
        let Some(stream) = Stream::of(directory) else { return next(directory) };
        stream.position = 0;
        answer(|| {
            stream.entries = listing::entries(&stream.path);
            Ok(())
        })
    }
    fn [telldir](directory: *mut DIR) -> c_long = |next| {
        Stream::of(directory).map_or_else(|| next(directory), |stream| stream.position as c_long)
    }
    fn [seekdir](directory: *mut DIR, position: c_long) -> () = |next| {
        let Some(stream) = Stream::of(directory) else { return next(directory, position) };
        stream.position = position as usize;
    }
}
