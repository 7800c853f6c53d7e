//! Diverts the system call instructions of the C library through [`calls::hook`].
//!
//! One instruction at each call becomes a jump to a stub nearby. The stub runs the hook and goes
//! back, so the function keeps its entry and its behaviour. UCX, libfabric and Open MPI overwrite
//! those entries with their own hooks, which end in the C library's `syscall`. That is diverted too,
//! so theirs and ours both run, whichever came first.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ops::Range;
use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use libc::{PROT_EXEC, PROT_READ, PROT_WRITE, dl_phdr_info};

use crate::arch::{self, Site};
use crate::sys::{self, page_size};
use crate::{HookError, calls};

/// Libraries, by how the names of their files start.
pub type Libraries = &'static [&'static str];

const LIBC: Libraries = &["libc.so", "libc-2"];
/// The hooks of UCX 1.13 make `brk` with an instruction of their own.
const UCX: Libraries = &["libucm."];
/// Those, the dynamic loader, and the threads of glibc before 2.34.
pub const ALL: Libraries = &["libc.so", "libc-2", "libucm.", "ld-linux", "ld-2", "libpthread"];

/// The functions that must be hooked, with their system calls. `syscall` can make any.
const REQUIRED: [(&CStr, Option<c_long>); 11] = [
    (c"syscall", None),
    (c"mmap", Some(libc::SYS_mmap)),
    (c"munmap", Some(libc::SYS_munmap)),
    (c"mremap", Some(libc::SYS_mremap)),
    (c"brk", Some(libc::SYS_brk)),
    (c"shmat", Some(libc::SYS_shmat)),
    (c"shmdt", Some(libc::SYS_shmdt)),
    (c"madvise", Some(libc::SYS_madvise)),
    (c"mprotect", Some(libc::SYS_mprotect)),
    (c"sigaction", Some(libc::SYS_rt_sigaction)),
    (c"sigprocmask", Some(libc::SYS_rt_sigprocmask)),
];

/// Which of [`REQUIRED`] have been diverted in the C library.
static DIVERTED: [AtomicBool; REQUIRED.len()] = [const { AtomicBool::new(false) }; _];
/// The start and the end of the C library's code.
static LIBC_CODE: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
/// The thread that has mapped a library's code and not yet sealed its data, or 0.
static LOADER: AtomicUsize = AtomicUsize::new(0);

/// Diverts every call in `libraries` that has not been diverted yet.
pub fn hook(libraries: Libraries) -> Result<(), HookError> {
    type Job = (Libraries, Result<(), HookError>);

    /// The loader holds its lock meanwhile, so no library goes away and no two threads patch at once.
    unsafe extern "C" fn visit(library: *mut dl_phdr_info, _: usize, job: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded library, and hands back our own `Job`.
        unsafe {
            let (libraries, outcome) = &mut *job.cast::<Job>();
            if let error @ Err(_) = hook_library(&*library, libraries) {
                *outcome = error;
            }
        }
        0
    }

    let mut job: Job = (libraries, Ok(()));
    // SAFETY: `visit` gets the `Job` that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut job).cast()) };
    job.1
}

/// Checks that each function is diverted, or starts with another library's hook.
pub fn verify() -> Result<(), HookError> {
    let has_foreign_hook = |name: &CStr| {
        // SAFETY: the names are C strings, nothing is loaded, and a function's code is readable.
        unsafe {
            let libc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let entry = libc::dlsym(libc, name.as_ptr());
            !entry.is_null() && arch::is_jump(entry.cast::<[u8; 24]>().read())
        }
    };
    for ((name, number), diverted) in REQUIRED.into_iter().zip(&DIVERTED) {
        if !(diverted.load(Relaxed) || number.is_some() && has_foreign_hook(name)) {
            return Err(HookError::Unrecognised(name));
        }
    }
    Ok(())
}

/// Notes that the dynamic loader is mapping code in this thread.
pub fn expect_a_library() {
    LOADER.store(sys::thread_id(), Relaxed);
}

/// The libraries that may have calls to divert once this `mprotect` is done.
///
/// Another library seals the C library's code after patching it, and may have put back instructions
/// that we have never seen. The loader seals a new library's data before any of its code runs.
pub fn changed_by_mprotect(addresses: Range<usize>, protection: c_int) -> Option<Libraries> {
    let [start, end] = LIBC_CODE.each_ref().map(|edge| edge.load(Relaxed));
    if protection == PROT_READ | PROT_EXEC && addresses.start < end && start < addresses.end {
        return Some(LIBC);
    }
    let was_loading = || LOADER.compare_exchange(sys::thread_id(), 0, Relaxed, Relaxed).is_ok();
    (protection == PROT_READ && was_loading()).then_some(UCX)
}

/// # Safety
///
/// `library` is loaded, and stays so meanwhile.
unsafe fn hook_library(library: &dl_phdr_info, wanted: Libraries) -> Result<(), HookError> {
    // SAFETY: the loader gives a C string, and that many headers.
    let (path, segments) = unsafe {
        let segments = slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into());
        (CStr::from_ptr(library.dlpi_name).to_bytes(), segments)
    };
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let among = |names: Libraries| names.iter().any(|start| name.starts_with(start.as_bytes()));
    if !among(wanted) {
        return Ok(());
    }
    for segment in segments {
        if (segment.p_type, segment.p_flags) != (libc::PT_LOAD, libc::PF_R | libc::PF_X) {
            continue;
        }
        let (start, len) =
            ((library.dlpi_addr + segment.p_vaddr) as usize, segment.p_filesz as usize);
        // SAFETY: the segment is mapped and readable, and the slice is gone before it is patched.
        let mut sites = arch::sites(unsafe { slice::from_raw_parts(start as *const u8, len) });
        sites.retain(|site| site.number.is_none_or(|number| calls::HOOKED.contains(&number)));
        divert(&sites, start..start + len)?;
        if among(LIBC) {
            LIBC_CODE[0].store(start, Relaxed);
            LIBC_CODE[1].store(start + len, Relaxed);
            for ((_, number), diverted) in REQUIRED.iter().zip(&DIVERTED) {
                diverted.fetch_or(sites.iter().any(|site| site.number == *number), Relaxed);
            }
        }
    }
    Ok(())
}

fn divert(sites: &[Site], code: Range<usize>) -> Result<(), HookError> {
    if sites.is_empty() {
        return Ok(());
    }
    let len = sites.len() * arch::STUB_LEN;
    let stubs = map_near(&code, len).ok_or(HookError::NoRoom)?;
    let placed = || sites.iter().zip((stubs..).step_by(arch::STUB_LEN));
    for (site, stub) in placed() {
        // SAFETY: the mapping is new and writable, with room for every stub.
        unsafe { site.write_stub(stub) };
    }
    protect(stubs..stubs + len, PROT_READ | PROT_EXEC)?;
    // Other threads go on running this code, so it stays executable.
    protect(code.clone(), PROT_READ | PROT_WRITE | PROT_EXEC)?;
    // SAFETY: the code is writable, and each stub is in place and within reach.
    sys::without_signals(|| placed().for_each(|(site, stub)| unsafe { site.jump_to(stub) }));
    protect(code, PROT_READ | PROT_EXEC)
}

fn protect(addresses: Range<usize>, protection: c_int) -> Result<(), HookError> {
    let start = addresses.start - addresses.start % page_size();
    // SAFETY: every caller names code, and leaves it readable and executable.
    unsafe { sys::call(libc::SYS_mprotect, [start, addresses.end - start, protection as usize]) }?;
    Ok(())
}

/// Maps `len` writable bytes that a jump from anywhere in `code` can reach.
fn map_near(code: &Range<usize>, len: usize) -> Option<usize> {
    const STEP: usize = 1 << 20;
    let within_reach = |at: usize| code.end.max(at + len) - code.start.min(at) < arch::REACH;
    let (protection, flags) = (PROT_READ | PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    let base = code.start - code.start % STEP;
    let distances = (STEP..arch::REACH).step_by(STEP);
    let hints = distances.flat_map(|distance| [base.saturating_sub(distance), base + distance]);
    // The kernel's own choice is tried first. It takes a hint only where nothing is mapped.
    [0].into_iter().chain(hints).find_map(|hint| {
        let arguments = [hint, len, protection as usize, flags as usize, usize::MAX, 0];
        // SAFETY: the mapping is new, and is removed again only while nothing uses it.
        unsafe {
            let at = sys::call(libc::SYS_mmap, arguments).ok()?;
            if !within_reach(at) {
                let _ = sys::call(libc::SYS_munmap, [at, len]);
            }
            within_reach(at).then_some(at)
        }
    })
}
