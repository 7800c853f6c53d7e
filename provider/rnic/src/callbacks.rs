//! The program's code that a step has found due. It runs once every lock of rfx's is released, so
//! it may use the device, and a panic in it leaves nothing half done.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use crate::PortEvent;
use crate::engine::Engine;
use crate::qp::Qp;

enum Callback {
    Wake(Waker),
    /// The queue pair has events for its handler.
    Events(Arc<Qp>),
    Port(PortEvent),
    /// A panic of rfx's own. Recording it waits for the disk.
    Panic(Box<dyn Any + Send>),
}

/// Nearly always there is none.
#[derive(Default)]
pub(crate) struct Callbacks(Option<SmallVec<[Callback; 1]>>);

impl Callbacks {
    pub fn wake(&mut self, wakers: impl IntoIterator<Item = Waker>) {
        self.0.get_or_insert_default().extend(wakers.into_iter().map(Callback::Wake));
    }

    /// It goes first, so that a program which is woken by a failure finds its event too.
    pub fn deliver_events(&mut self, qp: &Arc<Qp>) {
        self.0.get_or_insert_default().insert(0, Callback::Events(qp.clone()));
    }

    pub fn raise(&mut self, event: PortEvent) {
        self.0.get_or_insert_default().push(Callback::Port(event));
    }

    pub fn record(&mut self, panic: Box<dyn Any + Send>) {
        self.0.get_or_insert_default().push(Callback::Panic(panic));
    }

    /// The caller holds no lock.
    #[inline]
    pub fn run(&mut self, engine: &Engine) {
        if self.0.is_some() {
            self.run_each(engine);
        }
    }

    #[inline(never)]
    fn run_each(&mut self, engine: &Engine) {
        for callback in self.0.take().into_iter().flatten() {
            contain(|| match callback {
                Callback::Wake(waker) => waker.wake(),
                Callback::Events(qp) => qp.deliver_events(),
                Callback::Port(event) => engine.network.raise(event),
                Callback::Panic(payload) => engine.recorder.panicked(&*payload),
            });
        }
    }
}

/// Runs `code` on a thread that has other work to do. If it panics, the panic hook
/// has reported that, and the work goes on.
pub(crate) fn contain(code: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(code));
}
