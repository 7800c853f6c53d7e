//! Accesses to pages that are lost, and to those beside them.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use rfx_usermem::{Lent, Unreachable, hook_memory_calls, page_size};

fn map_at(at: *mut u8, pages: usize, flags: i32) -> *mut u8 {
    let (rights, anonymous) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a test maps only anew, or over its own pages.
    let start =
        unsafe { libc::mmap(at.cast(), pages * page_size(), rights, anonymous | flags, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start.cast()
}

fn page(start: *mut u8, index: usize) -> *mut u8 {
    start.wrapping_add(index * page_size())
}

fn lend(start: *mut u8, pages: usize) -> Lent {
    Lent::pages(start.addr()..page(start, pages).addr()).unwrap()
}

fn read(lent: &Lent, at: *const u8) -> Result<u8, Unreachable> {
    // SAFETY: the byte is lent, and a load can be abandoned.
    unsafe { lent.access(at, 1, move || at.read_volatile()) }
}

#[test]
fn every_call_of_this_c_library_is_hooked() {
    hook_memory_calls().unwrap();
}

#[test]
fn exactly_the_pages_that_are_replaced_are_lost_to_every_range_that_has_them() {
    const PAGES: usize = 300;
    let start = map_at(null_mut(), PAGES, 0);
    let lengths = [1, 2, 3, 63, 64, 65, 127, 200];
    let ranges = (0..100).step_by(7).flat_map(|first| lengths.map(|len| first..first + len));
    let lent: Vec<_> =
        ranges.map(|pages| (lend(page(start, pages.start), pages.len()), pages)).collect();
    let replaced = [7..8, 62..67, 130..260];
    for pages in &replaced {
        map_at(page(start, pages.start), pages.len(), libc::MAP_FIXED);
    }
    for (lent, pages) in &lent {
        for index in pages.clone() {
            let lost = replaced.iter().any(|pages| pages.contains(&index));
            assert_eq!(read(lent, page(start, index)).is_err(), lost, "{index} of {pages:?}");
        }
    }
}

#[test]
fn a_page_is_not_replaced_under_an_access() {
    let start = map_at(null_mut(), 1, 0);
    let (lent, address) = (lend(start, 1), start.expose_provenance());
    let [touching, replaced] = [false; 2].map(AtomicBool::new);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !touching.load(SeqCst) {
                thread::yield_now();
            }
            map_at(address as *mut u8, 1, libc::MAP_FIXED);
            replaced.store(true, SeqCst);
        });
        let slow_write = || {
            touching.store(true, SeqCst);
            thread::sleep(Duration::from_millis(200));
            // SAFETY: the page is lent.
            unsafe { start.write_volatile(1) };
            replaced.load(SeqCst)
        };
        // SAFETY: nothing is held over the store.
        assert_eq!(unsafe { lent.access(start, 1, slow_write) }, Ok(false));
    });
    // SAFETY: the later mapping is ours too.
    assert_eq!((unsafe { start.read_volatile() }, read(&lent, start)), (0, Err(Unreachable)));
}

#[test]
fn a_library_that_is_unloaded_loses_its_pages() {
    hook_memory_calls().unwrap();
    // SAFETY: nothing else uses the library, and none of its code is called.
    unsafe {
        let library = libc::dlopen(c"libBrokenLocale.so.1".as_ptr(), libc::RTLD_NOW);
        let code = libc::dlsym(library, c"__ctype_get_mb_cur_max".as_ptr()).cast::<u8>();
        let lent = Lent::pages(code.addr()..code.addr() + 1).unwrap();
        assert!(read(&lent, code).is_ok());
        assert_eq!(libc::dlclose(library), 0);
        assert_eq!(lent.access(code, 1, || ()), Err(Unreachable));
    }
}

#[test]
fn on_demand_follows_the_mappings() {
    let (start, lent) = (map_at(null_mut(), 1, 0), Lent::on_demand());
    // SAFETY: the page is this test's.
    assert_eq!(unsafe { libc::mprotect(start.cast(), page_size(), libc::PROT_NONE) }, 0);
    assert_eq!(read(&lent, start), Err(Unreachable));
    map_at(start, 1, libc::MAP_FIXED);
    assert_eq!(read(&lent, start), Ok(0));
}

#[test]
fn a_fault_is_an_error_with_every_signal_blocked_and_a_handler_installed_later() {
    extern "C" fn never(_: i32) {
        std::process::abort();
    }
    let start = map_at(null_mut(), 1, 0);
    let lent = lend(start, 1);
    assert_eq!(read(&lent, start), Ok(0));
    let never = never as *const () as usize;
    // SAFETY: the page is this test's, and no test faults outside an access.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, null_mut());
        let earlier = libc::signal(libc::SIGSEGV, never);
        assert_eq!(libc::mprotect(start.cast(), page_size(), libc::PROT_NONE), 0);
        assert_eq!(read(&lent, start), Err(Unreachable));
        assert_eq!(libc::signal(libc::SIGSEGV, earlier), never);
    }
}

#[test]
fn a_call_through_syscall_is_seen() {
    let start = map_at(null_mut(), 1, 0);
    let lent = lend(start, 1);
    // SAFETY: the page is this test's, and is not touched again.
    unsafe {
        assert_eq!(libc::syscall(libc::SYS_munmap, start, page_size()), 0);
        assert_eq!(lent.access(start, 1, || ()), Err(Unreachable));
    }
}

#[test]
fn a_copy_of_any_length_and_alignment_moves_exactly_its_bytes() {
    let start = map_at(null_mut(), 1, 0);
    let lent = lend(start, 1);
    let pattern = Vec::from_iter(1..=200);
    for (at, len) in (16..32).flat_map(|at| (0..=200).map(move |len| (at, len))) {
        let (mut expected, mut read) = ([0; 256], [0; 256]);
        expected[at..][..len].copy_from_slice(&pattern[..len]);
        // SAFETY: the page is this test's, and lent.
        unsafe {
            start.write_bytes(0, 256);
            assert_eq!(lent.write(start.add(at), &pattern[..len]), Ok(()));
            assert_eq!(start.cast::<[u8; 256]>().read(), expected, "{len} bytes at {at}");
            start.write_bytes(0xff, at);
            start.add(at + len).write_bytes(0xff, 16);
            assert_eq!(lent.read(start.add(at), &mut read[at..][..len]), Ok(()));
        }
        assert_eq!(read, expected, "{len} bytes at {at}");
    }
}

#[test]
fn a_copy_fails_wherever_it_meets_a_page_that_is_protected_or_replaced() {
    let start = map_at(null_mut(), 2, 0);
    let (lent, edge) = (lend(start, 2), page(start, 1));
    let copy_over_the_edge = || {
        for (before, len) in (1..=160).flat_map(|len| (0..=len).map(move |before| (before, len))) {
            let expected = if before == len { Ok(()) } else { Err(Unreachable) };
            // SAFETY: both pages are lent.
            unsafe {
                assert_eq!(lent.read(edge.sub(before), &mut [0; 160][..len]), expected);
                assert_eq!(lent.write(edge.sub(before), &[1; 160][..len]), expected);
            }
        }
    };
    // SAFETY: the page is this test's.
    assert_eq!(unsafe { libc::mprotect(edge.cast(), page_size(), libc::PROT_NONE) }, 0);
    copy_over_the_edge();
    map_at(edge, 1, libc::MAP_FIXED);
    copy_over_the_edge();
}
