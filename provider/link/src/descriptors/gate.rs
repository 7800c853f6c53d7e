//! Lets through either rfx's threads, to open and close its descriptors, or the program's, to close
//! theirs. Any number of one side pass together, and none takes a lock.

use std::cell::Cell;
use std::marker::PhantomData;
use std::process;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::{Timespec, nanosleep};

/// How long one side waits for the other. That may itself be waiting, for a lock of the allocator's
/// or for a signal handler that has interrupted it, and the program must not hang.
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
        Self::take(&RFX, &PROGRAM)
    }

    /// `None` if there is nothing to keep apart.
    pub fn for_program() -> Option<Self> {
        let user = PROCESS.load(SeqCst);
        (user != 0 && user == process::id()).then(|| Self::take(&PROGRAM, &RFX))
    }

    /// Each side counts itself in before it looks at the other, so both cannot find the way clear.
    fn take(ours: &'static AtomicU32, theirs: &AtomicU32) -> Self {
        let mut since = None;
        loop {
            ours.fetch_add(1, SeqCst);
            let pass = Self(ours);
            if theirs.load(SeqCst) == 0
                || since.get_or_insert_with(Instant::now).elapsed() > PATIENCE
            {
                return pass;
            }
            drop(pass);
            // Not the C library's, at which a thread can be cancelled.
            let _ = nanosleep(&PAUSE);
        }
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
