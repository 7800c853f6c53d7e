//! What each thread is touching, for its own fault handler and for threads that unmap memory.

use std::ops::Range;
use std::ptr::{self, null, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, compiler_fence};
use std::time::Duration;

use crate::arch::{self, Checkpoint};
use crate::set_aside::SetAside;
use crate::sys;

/// The newest record. Records are reused and never freed, so the list can be walked with no lock.
static THREADS: AtomicPtr<Thread> = AtomicPtr::new(null_mut());

thread_local! {
    static RELEASE: ReleaseAtExit = const { ReleaseAtExit };
}

/// The record of a thread that has touched lent memory. Only that thread writes to it.
#[derive(Default)]
#[repr(align(128))]
pub struct Thread {
    /// The addresses that it is touching. `end` is 0 between accesses.
    start: AtomicUsize,
    end: AtomicUsize,
    checkpoint: Checkpoint,
    /// Whether it is in [`Self::run`], so that its checkpoint is good.
    is_running: AtomicBool,
    /// Whether its signal mask is known to let faults through.
    takes_faults: AtomicBool,
    /// The fault signals that the program has blocked in it, and that we have unblocked.
    pub unblocked: AtomicU64,
    pub set_aside: SetAside,
    /// Its `pthread_t`, or 0 while the record is free.
    owner: AtomicUsize,
    next: AtomicPtr<Thread>,
}

/// This thread's record, which is made on first use.
#[inline]
pub fn current() -> &'static Thread {
    claimed().unwrap_or_else(claim)
}

#[inline(always)]
pub fn claimed() -> Option<&'static Thread> {
    // SAFETY: the pointer is null or leads to a record, and those are never freed.
    unsafe { arch::thread_pointer().cast::<Thread>().as_ref() }
}

/// This thread's record, if it has one. Unlike a thread-local, this is safe in a signal handler.
pub fn find_current() -> Option<&'static Thread> {
    let id = sys::thread_id();
    all().find(|thread| thread.owner.load(Relaxed) == id)
}

/// Returns once no other thread is in an access to `addresses` that began before this call.
pub fn wait_for_accesses(addresses: &Range<usize>) {
    const YIELDS: u32 = 16;
    sys::fence_all_threads();
    let id = sys::thread_id();
    for thread in all().filter(|thread| thread.owner.load(Relaxed) != id) {
        let mut waits = 0;
        while thread.is_touching(addresses) {
            // Yielding alone would never let a thread of lower priority finish.
            if waits < YIELDS {
                waits += 1;
                std::thread::yield_now();
            } else {
                sys::sleep(Duration::from_micros(50));
            }
        }
    }
}

/// Frees the records of the threads that a fork has left behind.
pub fn forget_others() {
    let id = sys::thread_id();
    all().filter(|thread| thread.owner.load(Relaxed) != id).for_each(Thread::release);
}

impl Thread {
    #[inline]
    pub fn begin(&self, addresses: Range<usize>) {
        self.start.store(addresses.start, Release);
        self.end.store(addresses.end, Release);
        // The processor's half of this fence is paid for by `wait_for_accesses`.
        compiler_fence(SeqCst);
    }

    #[inline]
    pub fn end(&self) {
        self.end.store(0, Release);
        // A signal handler may have left work for the end of the access.
        compiler_fence(SeqCst);
    }

    pub fn is_in_access(&self) -> bool {
        self.end.load(Relaxed) != 0
    }

    pub fn is_touching(&self, addresses: &Range<usize>) -> bool {
        addresses.start < self.end.load(Acquire) && self.start.load(Acquire) < addresses.end
    }

    /// Runs `touch`. Returns `None` if the fault handler resumes the thread at its checkpoint.
    ///
    /// # Safety
    ///
    /// This is the current thread's record, and `touch` may be abandoned.
    #[inline]
    pub unsafe fn run<T, F: FnOnce() -> T + Copy>(&self, touch: F) -> Option<T> {
        extern "C" fn call<T, F: FnOnce() -> T + Copy>(job: &mut (F, Option<T>)) {
            let result = job.0();
            // The result must not be stored ahead of an access that faults.
            compiler_fence(SeqCst);
            job.1 = Some(result);
        }
        let mut job = (touch, None);
        self.is_running.store(true, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.checkpoint.call(call::<T, F>, &mut job) };
        self.is_running.store(false, Relaxed);
        job.1
    }

    /// Makes the access fail once the fault handler returns. Returns false if the fault was not the
    /// access's own, but that of a signal handler which has interrupted it.
    pub fn abandon(&self, context: &mut libc::ucontext_t) -> bool {
        #[cfg(target_arch = "x86_64")]
        if arch::abandon_short_copy(context) {
            return true;
        }
        let is_running = self.is_running.load(Relaxed);
        if is_running {
            self.checkpoint.resume(context);
        }
        is_running
    }

    #[inline]
    pub fn takes_faults(&self) -> bool {
        self.takes_faults.load(Relaxed)
    }

    pub fn set_takes_faults(&self, known: bool) {
        self.takes_faults.store(known, Relaxed);
    }

    fn release(&self) {
        self.end();
        self.is_running.store(false, Relaxed);
        self.set_takes_faults(false);
        self.unblocked.store(0, Relaxed);
        self.set_aside.drain(|_| {});
        self.owner.store(0, Release);
    }
}

fn all() -> impl Iterator<Item = &'static Thread> {
    // SAFETY: the list holds only leaked records.
    let follow = |link: &AtomicPtr<Thread>| unsafe { link.load(Acquire).as_ref() };
    std::iter::successors(follow(&THREADS), move |thread| follow(&thread.next))
}

#[cold]
fn claim() -> &'static Thread {
    let id = sys::thread_id();
    let take = |thread: &&Thread| thread.owner.compare_exchange(0, id, SeqCst, Relaxed).is_ok();
    // A record may still bear this id, from an earlier thread that claimed it while exiting.
    let thread = find_current().or_else(|| all().find(take)).unwrap_or_else(|| {
        let thread = Box::leak(Box::new(Thread { owner: id.into(), ..Thread::default() }));
        let address = &raw mut *thread;
        THREADS.update(SeqCst, Acquire, |head| {
            thread.next.store(head, Relaxed);
            address
        });
        thread
    });
    thread.set_takes_faults(false);
    arch::set_thread_pointer(ptr::from_ref(thread).cast());
    // This fails in a thread that is exiting, which then keeps its record.
    let _ = RELEASE.try_with(|_| {});
    thread
}

struct ReleaseAtExit;

impl Drop for ReleaseAtExit {
    fn drop(&mut self) {
        if let Some(thread) = claimed() {
            arch::set_thread_pointer(null());
            thread.release();
        }
    }
}
