//! A queue pair's events, on their way to the program's handler.

use std::collections::VecDeque;
use std::task::Waker;

use rfx_transport::Event;

use super::{Callbacks, QpRef, Workers};
use crate::recorder::{Cause, PacketTrace};
use crate::sys::contain;

type Function = Box<dyn Fn(Event) + Send>;

#[derive(Default)]
pub(crate) enum Handler {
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
    /// Woken if the peer stops answering, for the connection that owns the queue pair.
    pub on_giving_up: Option<Waker>,
    /// The first thing to go wrong since the queue pair was last worked on.
    pub cause: Option<Cause>,
    /// This connection's failure has its flight record.
    pub recorded: bool,
    pub trace: PacketTrace,
}

impl Events {
    pub fn raise(&mut self, event: Event, qp: QpRef, callbacks: &mut Callbacks) {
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

    pub fn replace(&mut self, handler: Handler) -> Handler {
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

impl Workers {
    /// Calls the handler of `qp` with each event in turn. The caller holds no lock.
    pub(super) fn deliver_events(&self, qp: QpRef) {
        while let Some((handler, generation, event)) =
            self.inspect(qp, |qp| qp.data.events.take_handler()).flatten()
        {
            contain(|| handler(event));
            // Unless it goes back, it is dropped here, outside the lock.
            let mut handler = Some(handler);
            self.inspect(qp, |qp| {
                handler = handler.take().and_then(|it| qp.data.events.put_back(it, generation));
            });
        }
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
