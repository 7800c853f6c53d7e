//! What happens ahead of each system call that is hooked.
//!
//! Pages are marked as lost before the kernel is asked, so a call that then fails can lose them
//! too. The usual ways to fail are therefore told in advance.

use std::ffi::{c_int, c_long};
use std::ops::Range;

use crate::registry::{lose, overlaps};
use crate::sys::{self, page_size};
use crate::{arch, faults, maps, patch};

/// Linux 6.13's advice that replaces pages with guard markers.
const MADV_GUARD_INSTALL: c_int = 102;

pub const HOOKED: [c_long; 12] = [
    libc::SYS_mmap,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_remap_file_pages,
    libc::SYS_brk,
    libc::SYS_shmat,
    libc::SYS_shmdt,
    libc::SYS_madvise,
    libc::SYS_process_madvise,
    libc::SYS_mprotect,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
];

/// [`HOOKED`] as a table by number, with which `syscall` passes other calls on at once.
pub static IS_HOOKED: [bool; 512] = {
    let (mut table, mut index) = ([false; _], 0);
    while index < HOOKED.len() {
        table[HOOKED[index] as usize] = true;
        index += 1;
    }
    table
};

/// The registers of a system call that a thread is about to make.
#[repr(C)]
pub struct Call {
    number: c_long,
    arguments: [usize; 6],
    /// What the kernel would have returned, if the hook answers in its place.
    result: isize,
}

/// Returns whether it has answered the call, which is then not made.
///
/// # Safety
///
/// The thread is about to make that call.
pub unsafe extern "C" fn hook(call: &mut Call) -> bool {
    // SAFETY: the caller's promise.
    let answer = sys::keeping_errno(|| unsafe { prepare(call.number, call.arguments) });
    answer.map(|result| call.result = result).is_some()
}

/// # Safety
///
/// As for [`hook`].
unsafe fn prepare(number: c_long, arguments: [usize; 6]) -> Option<isize> {
    let [first, second, third, fourth, fifth, _] = arguments;
    match number {
        libc::SYS_mmap => mmap(first, second, third as c_int, fourth as c_int),
        libc::SYS_munmap | libc::SYS_remap_file_pages => lose(span(first, second)),
        // SAFETY: the caller's promise.
        libc::SYS_mremap => return unsafe { mremap(first, second, third, fourth as c_int, fifth) },
        libc::SYS_brk => brk(first),
        libc::SYS_shmat => shmat(first, second, third as c_int),
        libc::SYS_shmdt => shmdt(first),
        libc::SYS_madvise => return madvise(span(first, second), third as c_int),
        // SAFETY: the caller's promise.
        libc::SYS_process_madvise => unsafe { process_madvise(second, third, fourth as c_int) },
        libc::SYS_mprotect => {
            let libraries = patch::changed_by_mprotect(span(first, second), third as c_int)?;
            // SAFETY: the caller's promise.
            let result = unsafe { arch::system_call(number, arguments) };
            // What cannot be hooked now stays as it is.
            let _ = patch::hook(libraries);
            return Some(result);
        }
        libc::SYS_rt_sigaction if fourth == size_of::<sys::Signals>() => {
            // SAFETY: the caller's promise.
            return unsafe { faults::sigaction(first as c_int, second as _, third as _) };
        }
        libc::SYS_rt_sigprocmask => faults::restore_mask(),
        _ => {}
    }
    None
}

/// The whole pages that a call names. There are none if the kernel will refuse the arguments.
fn span(start: usize, len: usize) -> Range<usize> {
    let end = start.checked_add(len).and_then(|end| end.checked_next_multiple_of(page_size()));
    let valid = |&end: &usize| start.is_multiple_of(page_size()) && end <= isize::MAX as usize;
    end.filter(valid).map_or(0..0, |end| start..end)
}

fn mmap(start: usize, len: usize, protection: c_int, flags: c_int) {
    // Only the dynamic loader still passes this flag.
    if protection & libc::PROT_EXEC != 0 && flags & libc::MAP_DENYWRITE != 0 {
        patch::expect_a_library();
    }
    if flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) != libc::MAP_FIXED {
        return;
    }
    // The length is rounded up to a huge page, which by default is what one page table maps.
    let unit =
        match (flags & libc::MAP_HUGETLB, flags >> libc::MAP_HUGE_SHIFT & libc::MAP_HUGE_MASK) {
            (0, _) => 1,
            (_, 0) => page_size() * (page_size() / size_of::<usize>()),
            (_, shift) => 1 << shift,
        };
    lose(span(start, len.checked_next_multiple_of(unit).unwrap_or(0)));
}

/// # Safety
///
/// The thread is about to make this call.
unsafe fn mremap(
    start: usize,
    len: usize,
    new_len: usize,
    flags: c_int,
    to: usize,
) -> Option<isize> {
    let (old, resized) = (span(start, len), span(start, new_len));
    if resized.is_empty() {
        return None;
    }
    if flags & libc::MREMAP_FIXED != 0 {
        lose(span(to, new_len));
    }
    if flags & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) != 0 {
        lose(old);
    } else if resized.end <= old.end {
        lose(resized.end..old.end);
    } else if flags == libc::MREMAP_MAYMOVE && overlaps(&old) {
        // A mapping that can grow where it is keeps its pages, and only the kernel knows if it can.
        // SAFETY: it is what the kernel would try first.
        if unsafe { sys::call(libc::SYS_mremap, [start, len, new_len, 0]) }.is_ok() {
            return Some(start.cast_signed());
        }
        lose(old);
    }
    None
}

fn brk(new: usize) {
    // SAFETY: a break of 0 changes nothing, and returns the present one.
    if let (1.., Ok(old)) = (new, unsafe { sys::call(libc::SYS_brk, [0]) })
        && new < old
    {
        lose(new.next_multiple_of(page_size())..old.next_multiple_of(page_size()));
    }
}

fn shmat(id: usize, start: usize, flags: c_int) {
    if flags & libc::SHM_REMAP == 0 {
        return;
    }
    // SAFETY: all zeros is a valid `shmid_ds`, and the kernel's is no larger.
    let len = unsafe {
        let mut status: libc::shmid_ds = std::mem::zeroed();
        let _ =
            sys::call(libc::SYS_shmctl, [id, libc::IPC_STAT as usize, &raw mut status as usize]);
        status.shm_segsz
    };
    lose(span(if flags & libc::SHM_RND == 0 { start } else { start - start % page_size() }, len));
}

/// The call has no length: it removes every part of the segment that was attached at `start`.
fn shmdt(start: usize) {
    let above = start..usize::MAX;
    if !start.is_multiple_of(page_size()) || !overlaps(&above) {
        return;
    }
    let listed = maps::each_within(&above, |mapping| {
        if mapping.shared && mapping.addresses.start.checked_sub(start) == Some(mapping.offset) {
            lose(mapping.addresses);
        }
    });
    if listed.is_err() {
        lose(above);
    }
}

fn madvise(addresses: Range<usize>, advice: c_int) -> Option<isize> {
    match advice {
        // The kernel is free to ignore this advice, and does for pages that hardware has pinned.
        libc::MADV_FREE if overlaps(&addresses) => return Some(0),
        libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED => discard(addresses),
        libc::MADV_REMOVE | MADV_GUARD_INSTALL => lose(addresses),
        _ => {}
    }
    None
}

/// The kernel takes advice that discards pages only from a process about itself.
///
/// # Safety
///
/// The thread is about to make this call.
unsafe fn process_madvise(ranges: usize, count: usize, advice: c_int) {
    if ranges == 0 || count > libc::UIO_MAXIOV as usize {
        return;
    }
    for index in 0..count {
        // SAFETY: the call's own array.
        let range = unsafe { (ranges as *const libc::iovec).add(index).read_unaligned() };
        let addresses = span(range.iov_base.addr(), range.iov_len);
        // One range cannot be left out of the call, so what would be ignored is discarded.
        if madvise(addresses.clone(), advice).is_some() {
            discard(addresses);
        }
    }
}

/// A private mapping gets new pages after this. A shared one gets the same pages back.
fn discard(addresses: Range<usize>) {
    if !overlaps(&addresses) {
        return;
    }
    let listed = maps::each_within(&addresses, |mapping| {
        if !mapping.shared {
            let Range { start, end } = mapping.addresses;
            lose(start.max(addresses.start)..end.min(addresses.end));
        }
    });
    if listed.is_err() {
        lose(addresses);
    }
}
