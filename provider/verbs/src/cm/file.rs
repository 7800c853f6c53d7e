//! Tells channels apart by their sockets, since a program may duplicate or move a descriptor.

use std::fs;
use std::os::fd::{BorrowedFd, RawFd};

use rfx_link::descriptors::briefly;
use rustix::fs::{FileType, fstat};

/// A socket's inode.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId(u64);

impl FileId {
    /// `None` unless `fd` is a socket.
    pub fn of(fd: RawFd) -> Option<Self> {
        // SAFETY: it is not -1, and `fstat` does no harm to whatever has the number.
        let status = fstat((fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?).ok()?;
        FileType::from_raw_mode(status.st_mode).is_socket().then_some(Self(status.st_ino))
    }

    /// How many of the process's descriptors lead to it. This looks at them all.
    pub fn descriptors(self) -> usize {
        briefly(|| {
            let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
            let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            numbers.filter(|&fd| Self::of(fd) == Some(self)).count()
        })
    }
}
