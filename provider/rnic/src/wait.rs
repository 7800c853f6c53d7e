//! Sleeping until a waker is woken.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Unparks this thread. It is the same each time, so those that timeouts leave armed do not pile up.
pub(crate) fn unparker() -> Waker {
    fn new() -> Waker {
        Arc::new(Unpark(thread::current())).into()
    }
    thread_local!(static UNPARK: Waker = new());
    UNPARK.try_with(Waker::clone).unwrap_or_else(|_| new())
}

/// Runs `future` on this thread. Returns `None` only if `timeout` passes first.
pub(crate) fn block_on<T>(timeout: Option<Duration>, future: impl Future<Output = T>) -> Option<T> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let waker = unparker();
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(value);
        }
        match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => return None,
            Some(left) => thread::park_timeout(left),
            None => thread::park(),
        }
    }
}
