//! Keeps rfx's opening and closing of descriptors apart in time from the program's closing of them.
//!
//! A thread of either side holds a [`Pass`] meanwhile. Any number of one side can hold one together,
//! and none takes a lock.

use std::cell::Cell;
use std::marker::PhantomData;
use std::process;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::{Timespec, nanosleep};

/// How long one side waits for the other. The other may itself be waiting, for a lock of the
/// allocator's or for a signal handler that has interrupted it, and the program must not hang.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000 };

/// How many passes each side holds.
static RFX: AtomicU32 = AtomicU32::new(0);
static PROGRAM: AtomicU32 = AtomicU32::new(0);
/// The last process in which rfx took a pass.
static PROCESS: AtomicU32 = AtomicU32::new(0);

thread_local!(static OWN_CALLS: Cell<u32> = const { Cell::new(0) });

#[derive(Debug)]
pub struct Pass(&'static AtomicU32);

impl Pass {
    pub fn for_rfx() -> Self {
        PROCESS.store(process::id(), SeqCst);
        Self::with_priority(&RFX, &PROGRAM)
    }

    /// `None` if rfx has had no descriptor in this process.
    pub fn for_program() -> Option<Self> {
        let user = PROCESS.load(SeqCst);
        (user != 0 && user == process::id()).then(|| Self::without_priority(&PROGRAM, &RFX))
    }

    /// Stays counted while it waits, which keeps newcomers of the other side out. A program with many
    /// threads might otherwise never leave the way clear.
    fn with_priority(ours: &'static AtomicU32, theirs: &AtomicU32) -> Self {
        let pass = Self::counted(ours);
        await_success(|| (theirs.load(SeqCst) == 0).then_some(()));
        pass
    }

    fn without_priority(ours: &'static AtomicU32, theirs: &AtomicU32) -> Self {
        let is_clear = || theirs.load(SeqCst) == 0;
        await_success(|| is_clear().then(|| Self::counted(ours)).filter(|_| is_clear()))
            .unwrap_or_else(|| Self::counted(ours))
    }

    /// Each side counts itself in before its last look at the other, so both cannot find the way clear.
    fn counted(ours: &'static AtomicU32) -> Self {
        ours.fetch_add(1, SeqCst);
        Self(ours)
    }
}

/// Gives up after [`PATIENCE`].
fn await_success<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    let mut since = None;
    loop {
        let result = attempt();
        if result.is_some() || since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return result;
        }
        // Not the C library's, at which a thread can be cancelled.
        let _ = nanosleep(&PAUSE);
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// In a forked child, which lacks the threads that held passes.
pub fn start_afresh() {
    [&RFX, &PROGRAM, &PROCESS].iter().for_each(|word| word.store(0, SeqCst));
}

/// While one exists, this thread's calls to the C library are rfx's own.
pub struct OwnCall(PhantomData<*const ()>);

impl OwnCall {
    pub fn begin() -> Self {
        OWN_CALLS.set(OWN_CALLS.get() + 1);
        Self(PhantomData)
    }
}

impl Drop for OwnCall {
    fn drop(&mut self) {
        OWN_CALLS.set(OWN_CALLS.get() - 1);
    }
}

/// Whether it is rfx, and not the program, that is opening or closing a descriptor on this thread.
pub fn is_own_call() -> bool {
    // Thread-local storage may not be ready while the process starts.
    PROCESS.load(SeqCst) != 0 && OWN_CALLS.get() > 0
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::thread;

    use super::*;

    #[test]
    fn passes_of_the_program_that_overlap_do_not_keep_rfx_out() {
        static OURS: AtomicU32 = AtomicU32::new(0);
        static THEIRS: AtomicU32 = AtomicU32::new(0);
        let rfx_has_passed = AtomicBool::new(false);
        let first = Pass::without_priority(&THEIRS, &OURS);
        thread::scope(|scope| {
            scope.spawn(|| {
                let _pass = Pass::with_priority(&OURS, &THEIRS);
                rfx_has_passed.store(true, SeqCst);
            });
            while OURS.load(SeqCst) == 0 && !rfx_has_passed.load(SeqCst) {
                thread::yield_now();
            }
            scope.spawn(|| {
                let _second = Pass::without_priority(&THEIRS, &OURS);
                assert!(rfx_has_passed.load(SeqCst));
            });
            thread::sleep(Duration::from_millis(20));
            assert!(!rfx_has_passed.load(SeqCst));
            drop(first);
        });
    }
}
