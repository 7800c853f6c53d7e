//! libibverbs' file calls. Those that concern our devices are answered here, and the rest go to libc.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{IntoRawFd, OwnedFd};
use std::ptr::null_mut;

use libc::{DIR, dirent};
use rfx_link::descriptors::briefly;

use super::sysfs::{self, Entry};
use crate::abi::kernel::*;
use crate::boundary::{Result, guard};
use crate::{device, events};

/// Stands in for the command device, and for each of our directories.
const NULL_DEVICE: &CStr = c"/dev/null";

/// The hook for an import, under each name that a build against glibc may give it.
pub fn replacement(import: &[u8]) -> Option<*const ()> {
    Some(match import {
        b"opendir" => opendir as _,
        b"readdir" | b"readdir64" => readdir as _,
        b"openat" | b"openat64" => openat as _,
        b"write" => write as _,
        b"close" => close as _,
        _ => return reading_replacement(import),
    })
}

/// Only the hooks that it takes to read our files by their full paths.
pub fn reading_replacement(import: &[u8]) -> Option<*const ()> {
    Some(match import {
        b"open" | b"open64" => open as _,
        b"stat" | b"stat64" => stat as _,
        b"__xstat" | b"__xstat64" => versioned_stat as _,
        b"access" => access as _,
        _ => return None,
    })
}

thread_local! {
    /// The listing of verbs devices that has yet to show all of ours, and the next that it shows.
    static LISTING: Cell<(*mut DIR, usize)> = const { Cell::new((null_mut(), 0)) };
    /// The device whose directory was opened last. All their descriptors look alike.
    static VISITED: Cell<usize> = const { Cell::new(0) };
}

/// # Safety
///
/// `path` is a C string that outlives the result.
unsafe fn text<'a>(path: *const c_char) -> &'a str {
    // SAFETY: the caller's promise. None of our paths is lost by not being UTF-8.
    unsafe { CStr::from_ptr(path) }.to_str().unwrap_or_default()
}

unsafe extern "C" fn opendir(path: *const c_char) -> *mut DIR {
    // SAFETY: libibverbs passes a C string, and only an open directory is read.
    unsafe {
        let mut directory = libc::opendir(path);
        if let Some(root) = sysfs::root_of_listing(text(path)) {
            let _ = guard(|| {
                super::kernel::survey(root);
                Ok(())
            });
            if directory.is_null() {
                // Any directory that has been read to its end serves as an empty one.
                directory = libc::opendir(c"/".as_ptr());
                while !directory.is_null() && !libc::readdir(directory).is_null() {}
            }
            LISTING.set((directory, 0));
        }
        directory
    }
}

unsafe extern "C" fn readdir(directory: *mut DIR) -> *const dirent {
    thread_local! {
        static OURS: Cell<MaybeUninit<dirent>> = const { Cell::new(MaybeUninit::uninit()) };
    }
    let (listing, number) = LISTING.get();
    if listing == directory {
        LISTING.set(if number + 1 < device::count() {
            (listing, number + 1)
        } else {
            (null_mut(), 0)
        });
        let name = sysfs::uverbs_name(number);
        let d_name = std::array::from_fn(|i| *name.as_bytes().get(i).unwrap_or(&0) as _);
        OURS.set(MaybeUninit::new(dirent {
            d_ino: 1,
            d_off: 0,
            d_reclen: 0,
            d_type: libc::DT_DIR,
            d_name,
        }));
        return OURS.with(|entry| entry.as_ptr().cast());
    }
    // SAFETY: libibverbs' own call.
    unsafe { libc::readdir(directory) }
}

// `open` and `openat` are variadic, but every 64-bit Linux ABI passes `mode` as if they were not.
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the same call.
    unsafe { openat(libc::AT_FDCWD, path, flags, mode) }
}

unsafe extern "C" fn openat(at: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: libibverbs passes a C string.
    let name = unsafe { text(path) };
    let opened = guard(|| {
        sysfs::number_of_uverbs(name.as_bytes()).inspect(|&number| VISITED.set(number));
        let entry = if is_null_device(at) {
            Some(sysfs::in_uverbs(VISITED.get(), name))
        } else {
            sysfs::at(name)
        };
        Ok(match entry.transpose()? {
            Some(Entry::Text(text)) => briefly(|| file_holding(&text))?,
            Some(Entry::Node) => File::options().read(true).write(true).open("/dev/null")?,
            None => return Ok(None),
        })
        .map(|file| Some(file.into_raw_fd()))
    });
    // SAFETY: libibverbs' own call.
    opened.unwrap_or(Some(-1)).unwrap_or_else(|| unsafe { libc::openat(at, path, flags, mode) })
}

/// A pipe, since `ulimit -f` applies even to a file in memory. Every text is far shorter than it.
fn file_holding(text: &str) -> Result<File> {
    let (reader, mut writer) = io::pipe()?;
    writeln!(writer, "{text}")?;
    Ok(OwnedFd::from(reader).into())
}

fn is_null_device(fd: c_int) -> bool {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` fills `status` when it succeeds.
    fd >= 0
        && unsafe {
            libc::fstat(fd, status.as_mut_ptr()) == 0
                && status.assume_init().st_rdev == libc::makedev(1, 3)
        }
}

unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: libibverbs' own call, at most with another C string.
    unsafe {
        if !sysfs::is_node(text(path)) {
            return libc::stat(path, status);
        }
        let result = libc::stat(NULL_DEVICE.as_ptr(), status);
        // libibverbs takes a device whose time has changed for a new one.
        ((*status).st_mtime, (*status).st_mtime_nsec) = (0, 0);
        result
    }
}

unsafe extern "C" fn versioned_stat(
    _: c_int,
    path: *const c_char,
    status: *mut libc::stat,
) -> c_int {
    // SAFETY: the same call, as glibc spelled it before 2.33.
    unsafe { stat(path, status) }
}

unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the caller's own call, at most with another C string.
    unsafe {
        let path = if sysfs::is_node(text(path)) { NULL_DEVICE.as_ptr() } else { path };
        libc::access(path, mode)
    }
}

/// No provider operation creates a completion channel: libibverbs writes the kernel's command.
unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize {
    #[repr(C)]
    struct Request(ib_uverbs_cmd_hdr, ib_uverbs_create_comp_channel);

    if len == size_of::<Request>() && is_null_device(fd) {
        // SAFETY: `len` bytes are readable, and any bytes make a valid request.
        let Request(header, body) = unsafe { bytes.cast::<Request>().read_unaligned() };
        if header.command == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL {
            let Ok(fd) = guard(events::open_channel) else { return -1 };
            let response = ib_uverbs_create_comp_channel_resp { fd: fd.cast_unsigned() };
            // SAFETY: the command says where libibverbs awaits the response.
            unsafe { std::ptr::write(body.response as *mut _, response) };
            return len.cast_signed();
        }
    }
    // SAFETY: libibverbs' own call.
    unsafe { libc::write(fd, bytes, len) }
}

/// Nor does one destroy it.
unsafe extern "C" fn close(fd: c_int) -> c_int {
    events::forget_channel(fd);
    // SAFETY: libibverbs' own call.
    unsafe { libc::close(fd) }
}
