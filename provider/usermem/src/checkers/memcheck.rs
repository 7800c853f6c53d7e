//! Valgrind's memcheck, which a program talks to by client requests.

use std::ffi::CString;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::arch::valgrind_request;
use crate::sys;

const CHANGE_OPTION: usize = 0x1203;
const MAKE_DEFINED: usize = 0x4d43_0002;
const GET_VALIDITY: usize = 0x4d43_0008;

/// A device that is open at exit, as librdmacm leaves it, has threads and hash tables. Those point
/// into the middle of their memory, as rdma-core's own lists of devices do, which memcheck calls
/// possibly lost. A thread of ours may have taken over the storage of one of the program's. And a
/// forked child lacks the threads that held the rest.
const SUPPRESSIONS: &str = "\
{
  rfx: rustix leaves out an argument that the kernel does not read
  Memcheck:Param
  epoll_pwait(sigsetsize)
  obj:*/librfx*
}
{
  rfx: memory of a device that is still open
  Memcheck:Leak
  match-leak-kinds: possible
  ...
  obj:*/librfx*
}
{
  rfx: thread-local storage of a thread that still runs
  Memcheck:Leak
  match-leak-kinds: possible
  ...
  fun:_dl_allocate_tls
}
{
  rfx: libibverbs' list of devices
  Memcheck:Leak
  match-leak-kinds: possible
  ...
  fun:ibv_get_device_list*
}
{
  rfx: librdmacm's list of devices
  Memcheck:Leak
  match-leak-kinds: possible
  fun:*
  obj:*/librdmacm*
}
{
  rfx: memory of a forked child's parent
  Memcheck:Leak
  match-leak-kinds: definite,indirect
  fun:*
  obj:*/librfx*
}
{
  rfx: thread-local destructors of a forked child's parent
  Memcheck:Leak
  match-leak-kinds: definite,indirect
  ...
  fun:__cxa_thread_atexit_impl
  obj:*/librfx*
}
";

const ABSENT: u8 = 0;
const PRESENT: u8 = 1;
const UNKNOWN: u8 = 2;
static MEMCHECK: AtomicU8 = AtomicU8::new(UNKNOWN);

/// Whether the process runs under memcheck. Valgrind's other tools do not count.
#[inline]
pub fn is_running() -> bool {
    MEMCHECK.load(Relaxed) != ABSENT && detect()
}

#[cold]
fn detect() -> bool {
    if MEMCHECK.load(Relaxed) == UNKNOWN {
        let (byte, mut validity) = (0u8, 0u8);
        let (from, into) = (&raw const byte as usize, &raw mut validity as usize);
        // SAFETY: one byte is readable, and one writable.
        let answers = unsafe { valgrind_request(GET_VALIDITY, [from, into, 1]) } != 0;
        if MEMCHECK.swap(if answers { PRESENT } else { ABSENT }, Relaxed) == UNKNOWN && answers {
            add_suppressions();
        }
    }
    MEMCHECK.load(Relaxed) == PRESENT
}

/// Valgrind takes them only from a file, which it reads at once.
fn add_suppressions() {
    let (name, text) = (c"rfx.supp".as_ptr().addr(), SUPPRESSIONS.as_ptr().addr());
    // SAFETY: each pointer leads to a C string or to as many bytes as are passed, and the
    // descriptor is our own.
    unsafe {
        let Ok(fd) = sys::call(libc::SYS_memfd_create, [name, libc::MFD_CLOEXEC as usize]) else {
            return;
        };
        if sys::call(libc::SYS_write, [fd, text, SUPPRESSIONS.len()]).ok()
            == Some(SUPPRESSIONS.len())
            && let Ok(option) = CString::new(format!("--suppressions=/proc/thread-self/fd/{fd}"))
        {
            valgrind_request(CHANGE_OPTION, [option.as_ptr().expose_provenance(), 0, 0]);
        }
        let _ = sys::call(libc::SYS_close, [fd]);
    }
}

/// Declares the device's copy of the program's bytes to be initialised. A program may well send a
/// structure with its padding, and memcheck would object to our checksum and system call.
#[inline]
pub fn accept(copy: &[u8]) {
    if is_running() {
        // SAFETY: it changes only what memcheck knows.
        unsafe { valgrind_request(MAKE_DEFINED, [copy.as_ptr().addr(), copy.len(), 0]) };
    }
}
