//! A queue pair's events, on their way to the program's handler.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Qp, QueuePair};
use crate::Event;
use crate::callbacks::{Callbacks, contain};
use crate::recorder::{Cause, Trail};

type Function = Box<dyn Fn(Event) + Send>;

#[derive(Default)]
enum Handler {
    #[default]
    None,
    Idle(Function),
    /// A thread has taken it out to run it, and also delivers the events that come meanwhile.
    Running,
}

#[derive(Default)]
pub(crate) struct Events {
    handler: Handler,
    /// How often the program has set one.
    generation: u64,
    undelivered: VecDeque<Event>,
    pub failure: Option<Event>,
    pub report_drained: bool,
    /// The first thing to go wrong since the queue pair was locked.
    pub cause: Option<Cause>,
    /// This connection's failure has its flight record.
    pub recorded: bool,
    pub trail: Trail,
}

impl Events {
    pub fn raise(&mut self, event: Event, qp: &Arc<Qp>, callbacks: &mut Callbacks) {
        match event {
            Event::Drained if !self.report_drained => return,
            Event::Drained | Event::Established | Event::LastReceiveTaken => {}
            failure => {
                self.failure.get_or_insert(failure);
                self.cause.get_or_insert(Cause::of_event(failure));
            }
        }
        if !matches!(self.handler, Handler::None) {
            self.undelivered.push_back(event);
            callbacks.deliver_events(qp);
        }
    }

    fn replace(&mut self, handler: Handler) -> Handler {
        self.generation += 1;
        std::mem::replace(&mut self.handler, handler)
    }

    fn take_handler(&mut self) -> Option<(Function, u64, Event)> {
        match std::mem::replace(&mut self.handler, Handler::Running) {
            Handler::Idle(handler) if !self.undelivered.is_empty() => {
                Some((handler, self.generation, self.undelivered.pop_front()?))
            }
            other => {
                self.handler = other;
                None
            }
        }
    }

    /// Returns the handler if the program has replaced it meanwhile.
    fn put_back(&mut self, handler: Function, generation: u64) -> Option<Function> {
        if generation != self.generation {
            return Some(handler);
        }
        self.handler = Handler::Idle(handler);
        None
    }
}

impl Qp {
    /// Calls the handler with each event in turn. The caller holds no lock.
    pub fn deliver_events(&self) {
        loop {
            let Some((handler, generation, event)) = self.locked.lock().events.take_handler()
            else {
                return;
            };
            contain(|| handler(event));
            let replaced = self.locked.lock().events.put_back(handler, generation);
            drop(replaced);
        }
    }

    fn set_handler(&self, handler: Handler) {
        let old = self.locked.lock().events.replace(handler);
        // Only now, since it may own something of this queue pair's.
        drop(old);
    }

    pub(super) fn drop_handler(&self) {
        self.set_handler(Handler::None);
    }
}

impl QueuePair {
    /// Has `handler` called with each event, in order, in place of any other. It runs on any
    /// thread and outside the device's locks, so a call can still be under way when the queue pair
    /// is dropped.
    ///
    /// It may use the device, but should not block: timers may be waiting for its thread. A panic
    /// in it ends only that call.
    pub fn on_event(&self, handler: impl Fn(Event) + Send + 'static) {
        self.qp.set_handler(Handler::Idle(Box::new(handler)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handler_that_was_replaced_while_it_ran_does_not_come_back() {
        let mut events = Events { undelivered: [Event::Fatal; 2].into(), ..Events::default() };
        let [old, new] = [(); 2].map(|()| {
            events.replace(Handler::Idle(Box::new(|_| {})));
            events.take_handler().unwrap()
        });
        assert!(events.put_back(old.0, old.1).is_some());
        assert!(events.put_back(new.0, new.1).is_none());
    }
}
