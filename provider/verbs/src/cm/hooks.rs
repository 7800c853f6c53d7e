//! librdmacm's file calls. Those for its kernel channel are answered here, and the rest go to libc.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use super::commands::{self, Outcome};
use super::file::FileId;
use super::message::Message;
use super::table;
use crate::boundary::{Errno, guard};
use crate::context;

// A thread can be cancelled in these, which unwinds through their callers.
unsafe extern "C-unwind" {
    #[link_name = "write"]
    fn libc_write(fd: c_int, bytes: *const c_void, len: usize) -> isize;
    #[link_name = "close"]
    fn libc_close(fd: c_int) -> c_int;
    #[link_name = "recv"]
    fn libc_recv(fd: c_int, bytes: *mut c_void, len: usize, flags: c_int) -> isize;
    fn pause() -> c_int;
    fn sleep(seconds: c_uint) -> c_uint;
}

/// The hook for an import, under each name that a build against glibc may give it.
pub fn replacement(import: &[u8]) -> Option<*const ()> {
    Some(match import {
        b"open" | b"open64" => open as _,
        b"fstat" | b"fstat64" => fstat as _,
        b"__fxstat" | b"__fxstat64" => versioned_fstat as _,
        b"write" => write as _,
        b"close" => close as _,
        _ => return None,
    })
}

// `open` is variadic, but every 64-bit Linux ABI passes `mode` as if it were not.
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: librdmacm passes a C string.
    if unsafe { CStr::from_ptr(path) } == c"/dev/infiniband/rdma_cm" {
        return guard(|| context::renew_all().and_then(|()| table::lock().open())).unwrap_or(-1);
    }
    // SAFETY: librdmacm's own call.
    unsafe { libc::open(path, flags, mode) }
}

/// librdmacm checks that it has opened a character device.
unsafe extern "C" fn fstat(fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: librdmacm's own call, which fills `status` if it succeeds.
    unsafe {
        let result = libc::fstat(fd, status);
        let is_channel = || Ok(FileId::of(fd).is_some_and(|file| table::lock().knows(file)));
        if result == 0 && guard(is_channel) == Ok(true) {
            (*status).st_mode = (*status).st_mode & !libc::S_IFMT | libc::S_IFCHR;
        }
        result
    }
}

unsafe extern "C" fn versioned_fstat(_: c_int, fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: the same call, as glibc spelled it before 2.33.
    unsafe { fstat(fd, status) }
}

/// It waits for an event with nothing held and nothing to drop, so that it can be cancelled there.
unsafe extern "C-unwind" fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize {
    // SAFETY: it is read only if `fd` is a channel, to which librdmacm writes only commands.
    let message = unsafe { Message::new(bytes, len) };
    // Looked up once, since the number may pass to another channel while this thread waits.
    let Some(file) = FileId::of(fd) else {
        // SAFETY: librdmacm's own call.
        return unsafe { plain_write(fd, bytes, len) };
    };
    let mut waited = false;
    loop {
        match guard(|| commands::execute(file, message)) {
            Err(_) => return -1,
            Ok(Outcome::Done) => return len.cast_signed(),
            // SAFETY: librdmacm's own call.
            Ok(Outcome::NotAChannel) if !waited => return unsafe { plain_write(fd, bytes, len) },
            Ok(Outcome::NotAChannel) => break,
            Ok(Outcome::NoEvent) => waited = true,
        }
        let mut byte = 0u8;
        // SAFETY: one byte is writable.
        match unsafe { libc_recv(fd, (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
            1 => {}
            -1 if matches!(Errno::last().0, libc::EAGAIN | libc::EINTR) => return -1,
            _ => break,
        }
    }
    // Another thread has destroyed the channel. With a kernel this one would sleep on, and
    // programs count on that as they exit.
    // SAFETY: takes no pointers.
    unsafe { pause() as isize }
}

/// rping destroys its channel and exits while a thread is on its way back for another event. That
/// thread fails the program if it gets there first, which our slower exit would often let it.
unsafe fn plain_write(fd: c_int, bytes: *const c_void, len: usize) -> isize {
    // SAFETY: the caller vouches for the write, and `sleep` takes no pointers.
    unsafe {
        let written = libc_write(fd, bytes, len);
        if written == -1 && Errno::last().0 == libc::EBADF {
            sleep(2);
        }
        written
    }
}

unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    let _ = guard(|| {
        FileId::of(fd).inspect(|&file| table::lock().close(file));
        Ok(())
    });
    // SAFETY: librdmacm's own call.
    unsafe { libc_close(fd) }
}
