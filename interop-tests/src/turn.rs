//! Keeps tests that make hosts from running side by side: RDMA programs spin, and two of them
//! already fill a small machine.

use std::cell::RefCell;
use std::sync::{Arc, Condvar, Mutex, Weak};

static TAKEN: Mutex<bool> = Mutex::new(false);
static RELEASED: Condvar = Condvar::new();

thread_local! {
    static MINE: RefCell<Weak<Turn>> = const { RefCell::new(Weak::new()) };
}

/// The right to run, shared by all the hosts that one thread has made.
#[derive(Debug)]
pub(crate) struct Turn(());

impl Turn {
    pub(crate) fn take() -> Arc<Self> {
        MINE.with_borrow_mut(|mine| {
            mine.upgrade().unwrap_or_else(|| {
                *RELEASED.wait_while(TAKEN.lock().unwrap(), |taken| *taken).unwrap() = true;
                let turn = Arc::new(Self(()));
                *mine = Arc::downgrade(&turn);
                turn
            })
        })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *TAKEN.lock().unwrap() = false;
        RELEASED.notify_one();
    }
}
