//! The thread that a sender or a receiver has for what must happen while no task waits.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};

use rfx_link::Origin;

use crate::sync::{Mutex, MutexGuard};
use crate::{Error, sys};

/// What the thread shares with those who need it.
#[derive(Debug, Default)]
pub(super) struct Bell {
    thread: OnceLock<Thread>,
    is_ending: AtomicBool,
}

impl Bell {
    pub fn ring(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }

    pub fn is_ending(&self) -> bool {
        self.is_ending.load(SeqCst)
    }
}

/// Dropping it ends the thread.
#[derive(Debug)]
pub(super) struct Service {
    bell: Arc<Bell>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

impl Service {
    pub fn start(
        name: &str,
        bell: Arc<Bell>,
        run: impl FnOnce() + Send + 'static,
    ) -> Result<Self, Error> {
        let thread =
            sys::spawn_without_signals(name, run).map_err(Error::system("start a thread"))?;
        bell.thread.get_or_init(|| thread.thread().clone());
        Ok(Self { bell, thread: Some(thread), origin: Origin::here() })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.origin.is_inherited() {
            return std::mem::forget(thread);
        }
        self.bell.is_ending.store(true, SeqCst);
        self.bell.ring();
        // A waker that the thread runs can drop the last handle.
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}

/// Lets one thread at a time call the device for all. None ever waits for it, so the wakers that the
/// device runs meanwhile may do anything.
#[derive(Debug, Default)]
pub(super) struct Turn<T> {
    state: Mutex<T>,
    is_wanted: AtomicBool,
}

impl<T> Turn<T> {
    /// Has the `work` that calls this run once more.
    pub fn want(&self) {
        self.is_wanted.store(true, SeqCst);
    }

    /// Runs `work`, or else has the thread that is in it run it once more. Returns whether any run
    /// by this thread has returned true.
    pub fn take(&self, mut work: impl FnMut(MutexGuard<T>) -> bool) -> bool {
        let mut result = false;
        self.is_wanted.store(true, SeqCst);
        while self.is_wanted.load(SeqCst)
            && let Some(state) = self.state.try_lock()
        {
            self.is_wanted.store(false, SeqCst);
            result |= work(state);
            std::sync::atomic::fence(SeqCst);
        }
        result
    }
}
