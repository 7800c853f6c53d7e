//! A child that unmaps memory before rfx's own fork handler has run, if that runs at all.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};
use std::thread;

use rfx_usermem::{Lent, page_size};

static PAGE: AtomicPtr<libc::c_void> = AtomicPtr::new(null_mut());

extern "C" fn unmap_the_page() {
    // SAFETY: only a child calls this, which then exits. The alarm ends it if it hangs.
    unsafe {
        libc::alarm(10);
        libc::munmap(PAGE.load(SeqCst), page_size());
    }
}

/// Returns the child's wait status.
fn in_a_child(fork: fn() -> libc::pid_t) -> libc::c_int {
    let (child, mut status) = (fork(), -1);
    // SAFETY: the child only exits, and `status` is writable.
    unsafe {
        if child == 0 {
            unmap_the_page();
            libc::_exit(0);
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    status
}

#[test]
fn a_child_does_not_wait_for_a_thread_of_its_parent() {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping is new. The handler comes ahead of rfx's, as a constructor's does.
    let page = unsafe {
        libc::pthread_atfork(None, None, Some(unmap_the_page));
        libc::mmap(null_mut(), page_size(), libc::PROT_READ, flags, -1, 0)
    };
    PAGE.store(page, SeqCst);
    let lent = Lent::pages(page.addr()..page.addr() + page_size()).unwrap();
    let [touching, forked] = [false; 2].map(AtomicBool::new);
    let await_flag = |flag: &AtomicBool| {
        while !flag.load(SeqCst) {
            thread::yield_now();
        }
    };
    let touch = || {
        touching.store(true, SeqCst);
        await_flag(&forked);
    };
    let statuses = thread::scope(|scope| {
        // SAFETY: `touch` reaches no byte of the page.
        scope.spawn(|| unsafe { lent.access(PAGE.load(SeqCst).cast(), 1, touch) });
        await_flag(&touching);
        // SAFETY: the child makes only system calls.
        let with_handlers = in_a_child(|| unsafe { libc::fork() });
        let without = in_a_child(|| {
            // SAFETY: as above.
            unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0usize, 0, 0, 0) as _ }
        });
        forked.store(true, SeqCst);
        [with_handlers, without]
    });
    assert_eq!(statuses, [0, 0]);
}
