//! Sleeping until a waker is woken.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::sync::Mutex;

pub(crate) const NO_TIMEOUT: &str = "a wait that has no timeout ends only with what it waits for";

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

/// Wakes whichever task last polled a future.
struct Relay(Mutex<Waker>);

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        // The task sets its waker anew each time that it polls.
        let task = std::mem::replace(&mut *self.0.lock(), Waker::noop().clone());
        task.wake();
    }
}

/// Waits until `take_or_arm` finds something. The waker that it gets is this future's own, and
/// goes to `disarm` however the future ends, so that dropped futures leave nothing behind.
pub(crate) async fn until<T>(
    take_or_arm: impl Fn(&Waker) -> Option<T>,
    disarm: impl Fn(&Waker),
) -> T {
    struct Armed<F: Fn(&Waker)>(Waker, F);

    impl<F: Fn(&Waker)> Drop for Armed<F> {
        fn drop(&mut self) {
            (self.1)(&self.0);
        }
    }

    let relay = Arc::new(Relay(Mutex::new(Waker::noop().clone())));
    let armed = Armed(relay.clone().into(), disarm);
    poll_fn(|cx| {
        let task = cx.waker().clone();
        let last = std::mem::replace(&mut *relay.0.lock(), task);
        drop(last);
        take_or_arm(&armed.0).map_or(Poll::Pending, Poll::Ready)
    })
    .await
}
