//! Installs the hooks and the fault handlers, once in a process.

use std::ffi::CStr;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use crate::{faults, patch, registry, sys, threads};

/// Why the C library's calls could not be hooked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HookError {
    /// A policy such as systemd's `MemoryDenyWriteExecute` or SELinux's `execmod` forbids it.
    #[error("this process may not change the C library's code: {0}")]
    Forbidden(#[from] io::Error),
    /// There is no free address that a jump from the C library's code can reach.
    #[error("no address is free near the C library")]
    NoRoom,
    /// This function of the C library is linked statically or has instructions of an unknown form,
    /// or another copy of rfx in the process has hooked it.
    #[error(
        "the C library's {0:?} is static, of an unknown form, or hooked by another copy of rfx"
    )]
    Unrecognised(&'static CStr),
}

/// Hooks the C library's calls that unmap memory, and installs handlers for SIGSEGV and SIGBUS.
///
/// The first registration of the program's own memory does this itself, so call it only to learn
/// whether it works. If not, that memory can be registered only on demand.
pub fn hook_memory_calls() -> Result<(), &'static HookError> {
    static OUTCOME: OnceLock<Result<(), HookError>> = OnceLock::new();
    /// The process in which a thread is installing. The child of a fork just then does it again.
    static INSTALLER: AtomicUsize = AtomicUsize::new(0);
    loop {
        if let Some(outcome) = OUTCOME.get() {
            return outcome.as_ref().copied();
        }
        let process = sys::process_id();
        if INSTALLER.swap(process, SeqCst) == process {
            sys::sleep(Duration::from_micros(100));
        } else {
            let _ = OUTCOME.set(install());
        }
    }
}

fn install() -> Result<(), HookError> {
    extern "C" fn in_child() {
        registry::forget_all();
        threads::forget_others();
        faults::adopt();
    }
    stay_loaded();
    sys::probe_fence();
    registry::hide_from_children();
    // SAFETY: the handler stays loaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    let hooked = patch::hook(patch::ALL);
    faults::install();
    hooked.and_then(|()| patch::verify())
}

/// The hooks are never taken out, so the library that holds them must outlast any `dlclose`.
fn stay_loaded() {
    // SAFETY: all zeros is a valid `Dl_info`, its name is a C string, and nothing new is loaded.
    unsafe {
        let mut library: libc::Dl_info = std::mem::zeroed();
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        if libc::dladdr(stay_loaded as *const _, &raw mut library) != 0
            && libc::dlopen(library.dli_fname, flags).is_null()
        {
            // It is the program itself, which must not find our failure.
            libc::dlerror();
        }
    }
}
