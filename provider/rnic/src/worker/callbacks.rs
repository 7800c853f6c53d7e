//! What a step has found due, and must not do under a lock: above all, running the program's code.
//! That may then use the device, and a panic in it leaves nothing half done.

use std::any::Any;
use std::task::Waker;

use smallvec::SmallVec;

use super::{QpRef, Workers};
use crate::network::PortEvent;
use crate::sys::{contain, without_cancellation};

enum Callback {
    Wake(Waker),
    /// The queue pair has events for its handler.
    Events(QpRef),
    Port(PortEvent),
    /// The queue pair, which is another worker's, is to get a turn.
    Resume(QpRef),
    WakeThread,
    /// A panic of rfx's own. Recording it waits for the disk.
    Panic(Box<dyn Any + Send>),
}

/// A wake-up takes no allocation.
type List = SmallVec<[Callback; 2]>;

/// Nearly always there is none.
#[derive(Default)]
pub(crate) struct Callbacks(Option<List>);

impl Callbacks {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn wake(&mut self, wakers: impl IntoIterator<Item = Waker>) {
        wakers.into_iter().for_each(|waker| self.push(Callback::Wake(waker)));
    }

    pub(super) fn deliver_events(&mut self, qp: QpRef) {
        self.push(Callback::Events(qp));
    }

    pub fn raise(&mut self, event: PortEvent) {
        self.push(Callback::Port(event));
    }

    pub(super) fn resume(&mut self, qp: QpRef) {
        self.push(Callback::Resume(qp));
    }

    pub(super) fn wake_thread(&mut self) {
        self.push(Callback::WakeThread);
    }

    pub fn record(&mut self, panic: Box<dyn Any + Send>) {
        self.push(Callback::Panic(panic));
    }

    #[inline(never)]
    fn push(&mut self, callback: Callback) {
        self.0.get_or_insert_default().push(callback);
    }

    #[inline]
    pub(super) fn append(&mut self, other: &mut Self) {
        if other.0.is_some() {
            self.take_over(other);
        }
    }

    #[inline(never)]
    fn take_over(&mut self, other: &mut Self) {
        match &mut self.0 {
            Some(ours) => ours.extend(other.0.take().into_iter().flatten()),
            None => self.0 = other.0.take(),
        }
    }

    /// The caller holds no lock.
    #[inline]
    pub fn run(&mut self, workers: &Workers) {
        if self.0.is_some() {
            run_each(&mut self.0, workers);
        }
    }
}

#[inline(never)]
fn run_each(callbacks: &mut Option<List>, workers: &Workers) {
    let mut callbacks = callbacks.take().unwrap_or_default();
    // Events go first, so that a program which is woken by a failure finds its event too.
    callbacks.sort_by_key(|callback| !matches!(callback, Callback::Events(_) | Callback::Port(_)));
    let nic = &workers.nic;
    let run = |callback| match callback {
        Callback::Wake(waker) => waker.wake(),
        Callback::Events(qp) => workers.deliver_events(qp),
        Callback::Port(event) => nic.network.raise(event),
        Callback::Resume(qp) => workers.with(qp.worker, |it| it.resources.resume(qp, nic.now())),
        Callback::WakeThread => nic.thread.wakeup.signal(),
        Callback::Panic(payload) => nic.recorder.panicked(&*payload),
    };
    without_cancellation(|| callbacks.into_iter().for_each(|callback| contain(|| run(callback))));
}
