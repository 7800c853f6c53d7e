//! `ulimit -f`. The kernel kills a program whose file would pass it, even a file in memory.

use std::io;

use rustix::process::{Resource, getrlimit};

pub(crate) fn file_limit() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Fails unless this process may make a file `len` bytes long.
pub fn check_file_limit(len: u64) -> io::Result<()> {
    if len <= file_limit() {
        return Ok(());
    }
    let why = format!("`ulimit -f` must allow a file of {} KiB", len.div_ceil(1024));
    Err(io::Error::new(io::ErrorKind::FileTooLarge, why))
}
