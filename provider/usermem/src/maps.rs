//! Reads `/proc/self/maps` without allocating.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use crate::sys;

#[derive(Debug, PartialEq, Eq)]
pub struct Mapping {
    pub addresses: Range<usize>,
    pub shared: bool,
    /// Where it starts in its file or segment.
    pub offset: usize,
}

static GUARD: OnceLock<fn(&mut dyn FnMut())> = OnceLock::new();

/// Has `guard` run each use of a descriptor, so that it can keep other threads from closing that.
/// It must neither allocate nor take a lock. Only the first call counts.
pub fn guard_descriptors_with(guard: fn(&mut dyn FnMut())) {
    let _ = GUARD.set(guard);
}

/// Shows `look` each mapping that holds any of `addresses`, lowest first.
pub fn each_within(addresses: &Range<usize>, mut look: impl FnMut(Mapping)) -> io::Result<()> {
    let mut result = Ok(());
    let mut work = || result = read_within(addresses, &mut look);
    match GUARD.get() {
        Some(guard) => guard(&mut work),
        None => work(),
    }
    result
}

fn read_within(addresses: &Range<usize>, mut look: impl FnMut(Mapping)) -> io::Result<()> {
    let (path, flags) = (c"/proc/thread-self/maps".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
    // SAFETY: the path is a C string.
    let fd = unsafe {
        sys::call(libc::SYS_openat, [libc::AT_FDCWD as usize, path as usize, flags as usize])
    }?;
    let result = each_line(fd, |line| {
        let mapping = Mapping::parse(line).ok_or(io::ErrorKind::InvalidData)?;
        let before_the_end = mapping.addresses.start < addresses.end;
        if before_the_end && mapping.addresses.end > addresses.start {
            look(mapping);
        }
        Ok(before_the_end)
    });
    // SAFETY: the descriptor was opened above.
    let _ = unsafe { sys::call(libc::SYS_close, [fd]) };
    result
}

/// Shows `look` the start of each line, for as long as it returns true.
fn each_line(fd: usize, mut look: impl FnMut(&[u8]) -> io::Result<bool>) -> io::Result<()> {
    // Both are small, because the stack may be a signal handler's.
    let (mut chunk, mut line, mut len) = ([0u8; 512], [0u8; 64], 0);
    loop {
        // SAFETY: `chunk` is writable for its length.
        let count =
            unsafe { sys::call(libc::SYS_read, [fd, &raw mut chunk as usize, chunk.len()]) }?;
        if count == 0 {
            return Ok(());
        }
        for &byte in &chunk[..count] {
            if byte == b'\n' {
                if !look(&line[..std::mem::take(&mut len)])? {
                    return Ok(());
                }
            } else if let Some(place) = line.get_mut(len) {
                *place = byte;
                len += 1;
            }
        }
    }
}

impl Mapping {
    /// A line starts like `7f3c8a400000-7f3c8a421000 rw-s 00000000`.
    fn parse(line: &[u8]) -> Option<Self> {
        let number = |field| usize::from_str_radix(str::from_utf8(field).ok()?, 16).ok();
        let (start, rest) = line.split_at(memchr::memchr(b'-', line)?);
        let mut fields = rest[1..].split(|&byte| byte == b' ');
        Some(Self {
            addresses: number(start)?..number(fields.next()?)?,
            shared: fields.next()?.ends_with(b"s"),
            offset: number(fields.next()?)?,
        })
    }
}
