//! Waiting for a completion queue in an event loop: by future, or by descriptor.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use rfx_link::EventFd;

use crate::wait::until;
use crate::{Arrival, Completion, CompletionQueue, Error};

impl CompletionQueue {
    /// The next completion, on any runtime. Dropping the future loses none.
    pub async fn next(&self) -> Result<Completion, Error> {
        self.until(|| self.poll_one().transpose()).await
    }

    /// The next arrival, on any runtime. Dropping the future loses none. It panics as
    /// [`Self::poll_arrival`] does.
    pub async fn next_arrival(&self) -> Arrival {
        self.until(|| self.poll_arrival()).await
    }

    async fn until<T>(&self, poll: impl Fn() -> Option<T>) -> T {
        if let Some(found) = poll() {
            return found;
        }
        let take_or_arm = |waker: &Waker| {
            poll().or_else(|| {
                self.arm(false, waker);
                poll()
            })
        };
        until(take_or_arm, |waker| self.disarm(waker)).await
    }

    fn disarm(&self, waker: &Waker) {
        if !self.device().nic().is_inherited() {
            self.shared().disarm(self.device().workers(), Some(waker));
        }
    }

    /// A descriptor for `poll` or `epoll`, armed already.
    pub fn notifier(&self) -> Result<Notifier, Error> {
        let event = Arc::new(Signal(EventFd::new().map_err(Error::system("create an eventfd"))?));
        let notifier = Notifier { queue: self.clone(), waker: event.clone().into(), event };
        notifier.rearm();
        Ok(notifier)
    }
}

/// A descriptor that turns readable when its [`CompletionQueue`] has a completion or an arrival.
///
/// It then stays readable until [`rearm`](Self::rearm) finds the queue empty.
///
/// ```
/// # use rfx_rnic::*;
/// /// An event loop calls this when the descriptor of `cq.notifier()` is readable.
/// fn on_readable(cq: &CompletionQueue, notifier: &Notifier) -> Result<(), Error> {
///     cq.poll(64, |completion| println!("{completion:?}"))?;
///     notifier.rearm();
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct Notifier {
    queue: CompletionQueue,
    event: Arc<Signal>,
    waker: Waker,
}

impl Notifier {
    /// Call this after polling the queue, and before waiting again.
    pub fn rearm(&self) {
        self.event.0.clear();
        self.queue.arm(false, &self.waker);
        if self.queue.shared().next_completion().is_some()
            || self.queue.shared().next_arrival().is_some()
        {
            self.event.0.signal();
        }
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.0.as_fd()
    }
}

impl AsRawFd for Notifier {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        self.queue.disarm(&self.waker);
    }
}

#[derive(Debug)]
struct Signal(EventFd);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.signal();
    }
}
