//! AddressSanitizer, LeakSanitizer and ThreadSanitizer, whose runtime the program brings along.
//!
//! This code is not instrumented, but a runtime still sees its calls of `malloc`, `memcpy` and the like.

use std::arch::global_asm;
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

/// Declares a table of weak references, which are null unless the program has that function.
/// Unlike `dlsym`, they work before any constructor has run, and inside the allocator.
macro_rules! runtime {
    ($($field:ident: $name:literal as fn($($argument:ty),*);)*) => {
        #[repr(C)]
        struct Runtime {
            $($field: Option<extern "C" fn($($argument),*)>,)*
        }

        global_asm!(
            ".pushsection .data.rel.ro.rfx_usermem_runtime, \"aw\"",
            ".globl rfx_usermem_runtime",
            ".hidden rfx_usermem_runtime",
            ".balign 8",
            "rfx_usermem_runtime:",
            $(concat!(".weak ", $name), concat!(".quad ", $name),)*
            ".popsection",
        );

        // SAFETY: it is the table above, which only the loader writes. The functions check
        // any address that they follow, other than that of a C string.
        unsafe extern "C" {
            #[link_name = "rfx_usermem_runtime"]
            safe static RUNTIME: Runtime;
        }
    };
}

runtime! {
    start_asan: "__asan_init" as fn();
    allow_leaks: "__lsan_disable" as fn();
    forbid_leaks: "__lsan_enable" as fn();
    add_roots: "__lsan_register_root_region" as fn(*const c_void, usize);
    remove_roots: "__lsan_unregister_root_region" as fn(*const c_void, usize);
    acquire: "__tsan_acquire" as fn(*const c_void);
    release: "__tsan_release" as fn(*const c_void);
    // Despite their names, these two cover writes as well.
    begin_ignoring: "AnnotateIgnoreReadsBegin" as fn(*const c_char, c_int);
    end_ignoring: "AnnotateIgnoreReadsEnd" as fn(*const c_char, c_int);
}

/// Stands for all that passes through a device. A message may come back by any queue pair.
static DEVICE: u8 = 0;

pub(super) fn checks_addresses() -> bool {
    RUNTIME.start_asan.is_some()
}

/// Whether ThreadSanitizer is in the process.
#[inline]
pub fn checks_threads() -> bool {
    RUNTIME.acquire.is_some()
}

/// Runs `work` where ThreadSanitizer does not look. It cannot see our locks, and so would find races.
pub fn unseen<T>(work: impl FnOnce() -> T) -> T {
    struct Ignoring;

    impl Drop for Ignoring {
        fn drop(&mut self) {
            RUNTIME.end_ignoring.inspect(|end| end(c"rfx".as_ptr(), 0));
        }
    }

    // Another library may define the annotations, as functions that do nothing.
    let begin = RUNTIME.begin_ignoring.filter(|_| checks_threads());
    let _ignoring = begin.map(|begin| {
        begin(c"rfx".as_ptr(), 0);
        Ignoring
    });
    work()
}

/// Runs the whole life of one of rfx's own threads.
///
/// A forked child lacks the thread, but has what the C library allocated for it. So LeakSanitizer is
/// told to look for pointers in the thread's stack, which holds its thread-local storage too.
pub fn own_thread(run: impl FnOnce()) {
    let stack = RUNTIME.add_roots.and_then(|add| own_stack().inspect(|&(at, len)| add(at, len)));
    unseen(run);
    stack.zip(RUNTIME.remove_roots).inspect(|&((at, len), remove)| remove(at, len));
}

fn own_stack() -> Option<(*const c_void, usize)> {
    let (mut attributes, mut start, mut len) = (MaybeUninit::uninit(), null_mut(), 0);
    // SAFETY: the attributes are used only once they are initialised, and all else is writable.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &raw mut start, &raw mut len);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some((start, len))
}

/// Tells ThreadSanitizer that what this thread has done precedes each later [`acquire`].
pub fn release() {
    RUNTIME.release.inspect(|release| release((&raw const DEVICE).cast()));
}

/// Tells ThreadSanitizer that what this thread does next follows each earlier [`release`].
pub fn acquire() {
    RUNTIME.acquire.inspect(|acquire| acquire((&raw const DEVICE).cast()));
}

/// Runs `allocate`, whose memory LeakSanitizer then never reports. It would find leaks wherever our
/// last pointer lies in a mapping of our own, or with a thread that a fork has left behind.
#[inline(always)]
pub fn never_leaked<T>(allocate: impl FnOnce() -> T) -> T {
    RUNTIME.allow_leaks.inspect(|allow| allow());
    let memory = allocate();
    RUNTIME.forbid_leaks.inspect(|forbid| forbid());
    memory
}
