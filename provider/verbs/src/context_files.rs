//! A context's `cmd_fd` and `async_fd`. libibverbs writes to one, reads the other and closes both,
//! so they must stay open as rfx's own descriptors do.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rfx_link::{Private, between_forks};

use crate::abi::verbs::ibv_context;

/// Only locked [`between_forks`], so a child finds it whole and free.
fn contexts() -> MutexGuard<'static, BTreeSet<usize>> {
    static CONTEXTS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The contexts that have yet to be closed, inherited ones too.
pub fn listed() -> Vec<*mut ibv_context> {
    between_forks(|| contexts().iter().copied().map(with_exposed_provenance_mut).collect())
}

pub fn unlist(context: *mut ibv_context) {
    between_forks(|| contexts().remove(&context.addr()));
}

pub struct ContextFiles {
    context: usize,
    _descriptors: [Private<OwnedFd>; 2],
}

impl ContextFiles {
    /// Lends the descriptors to `context`, and lists it.
    ///
    /// # Safety
    ///
    /// No other thread is changing `context`. It outlives the result, and is [unlisted](unlist) before it is freed.
    pub unsafe fn install(
        context: *mut ibv_context,
        commands: Private<OwnedFd>,
        events: Private<OwnedFd>,
    ) -> Self {
        static HANDLES_FORKS: AtomicBool = AtomicBool::new(false);
        // SAFETY: the library is never unloaded, and only the caller changes the context.
        unsafe {
            if !HANDLES_FORKS.swap(true, Relaxed) {
                libc::pthread_atfork(None, None, Some(in_child));
            }
            ((*context).cmd_fd, (*context).async_fd) = (commands.as_raw_fd(), events.as_raw_fd());
        }
        let context = context.expose_provenance();
        between_forks(|| contexts().insert(context));
        Self { context, _descriptors: [commands, events] }
    }
}

impl Drop for ContextFiles {
    fn drop(&mut self) {
        // SAFETY: the context outlives this value.
        unsafe { withdraw(self.context) };
    }
}

/// A forked child has closed the descriptors, and may open files under their numbers.
extern "C" fn in_child() {
    // SAFETY: a context is listed only while it lives.
    contexts().iter().for_each(|&context| unsafe { withdraw(context) });
}

/// # Safety
///
/// `context` is the address of a live context.
unsafe fn withdraw(context: usize) {
    let context = with_exposed_provenance_mut::<ibv_context>(context);
    // SAFETY: the caller's promise.
    unsafe { ((*context).cmd_fd, (*context).async_fd) = (-1, -1) };
}
