//! A queue pair's event handler.

use std::task::Waker;

use super::QueuePair;
use crate::Event;
use crate::worker::Handler;

impl QueuePair {
    /// Has `handler` called with each event, in order, in place of any other. It runs on any
    /// thread and outside the device's locks, so a call can still be under way when the queue pair
    /// is dropped.
    ///
    /// It may use the device, but should not block: timers may be waiting for its thread. A panic
    /// in it ends only that call.
    pub fn on_event(&self, handler: impl Fn(Event) + Send + 'static) {
        let handler = Handler::Idle(Box::new(handler));
        // It is dropped outside the lock, since it may own something of this queue pair's.
        let _old = self.inspect(|qp| qp.data.events.replace(handler));
    }

    /// Has `waker` woken if a send uses up its retries.
    pub(crate) fn on_giving_up(&self, waker: Waker) {
        self.inspect(|qp| qp.data.events.on_giving_up = Some(waker));
    }
}
