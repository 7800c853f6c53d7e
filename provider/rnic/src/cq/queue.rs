//! A completion queue's entries, and who is waiting for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Waker;

use rfx_transport::{Arrival, Completion, Gauge, Overrun, Status, Time};
use rfx_wire::Qpn;
use smallvec::SmallVec;

use crate::Grh;
use crate::callbacks::Callbacks;
use crate::engine::Engine;
use crate::qp::Qp;
use crate::sync::{AtomicBool, Mutex};

#[derive(Debug)]
pub(crate) struct Entry {
    pub completion: Completion,
    pub qpn: Qpn,
    pub peer_qpn: Qpn,
    pub grh: Option<Grh>,
    pub at: Time,
    /// The queue pair that must agree before a held receive is handed over.
    pub holder: Option<Arc<Qp>>,
}

#[derive(Debug, Default)]
struct Contents {
    capacity: u32,
    completions: VecDeque<Entry>,
    arrivals: VecDeque<(Arc<Qp>, Arrival)>,
    /// How many completions have been polled.
    taken: u64,
    overrun: bool,
    overrun_waker: Option<Waker>,
    wakers: SmallVec<[Waker; 1]>,
    solicited_only: bool,
}

#[derive(Debug)]
pub(crate) struct Cq {
    contents: Mutex<Contents>,
    /// These mirror the contents, so that polling an empty queue takes no lock.
    has_completions: AtomicBool,
    has_arrivals: AtomicBool,
}

impl Cq {
    pub fn new(capacity: u32) -> Self {
        Self {
            contents: Mutex::new(Contents { capacity, ..Contents::default() }),
            has_completions: AtomicBool::new(false),
            has_arrivals: AtomicBool::new(false),
        }
    }

    pub fn capacity(&self) -> u32 {
        self.contents.lock().capacity
    }

    pub fn gauge(&self) -> Gauge {
        let Contents { capacity, completions, taken, .. } = &*self.contents.lock();
        Gauge { credits: (*capacity).into(), used: completions.len() as u64, passed: *taken }
    }

    /// Returns false, and changes nothing, if the completions that are here would not fit.
    pub fn resize(&self, capacity: u32) -> bool {
        let mut contents = self.contents.lock();
        let fits = contents.completions.len() <= capacity as usize;
        if fits {
            contents.capacity = capacity;
        }
        fits
    }

    /// Also true once the queue has overrun.
    #[inline]
    pub fn has_completions(&self) -> bool {
        self.has_completions.load(Acquire)
    }

    #[inline]
    pub fn has_arrivals(&self) -> bool {
        self.has_arrivals.load(Acquire)
    }

    #[inline]
    pub fn push(
        &self,
        engine: &Engine,
        entry: Entry,
        callbacks: &mut Callbacks,
    ) -> Result<(), Overrun> {
        let mut contents = self.contents.lock();
        self.has_completions.store(true, Release);
        contents.overrun |= contents.completions.len() >= contents.capacity as usize;
        if contents.overrun {
            callbacks.wake(contents.overrun_waker.take());
            contents.notify(engine, true, callbacks);
            return Err(Overrun);
        }
        let Completion { solicited, status, .. } = entry.completion;
        contents.completions.push_back(entry);
        contents.notify(engine, solicited || status != Status::Success, callbacks);
        Ok(())
    }

    pub fn push_arrival(
        &self,
        engine: &Engine,
        qp: Arc<Qp>,
        arrival: Arrival,
        callbacks: &mut Callbacks,
    ) {
        let mut contents = self.contents.lock();
        self.has_arrivals.store(true, Release);
        contents.arrivals.push_back((qp, arrival));
        // A plain WRITE cannot be marked as solicited, yet its sender waits for this program.
        contents.notify(engine, arrival.solicited || arrival.receive.is_none(), callbacks);
    }

    /// Gives `each` up to `max` completions, under the lock. Those from before an overrun come first.
    #[inline]
    pub fn take(&self, max: usize, mut each: impl FnMut(Entry)) -> Result<(), Overrun> {
        let mut contents = self.contents.lock();
        if contents.overrun && contents.completions.is_empty() {
            return Err(Overrun);
        }
        for _ in 0..max {
            let Some(entry) = contents.completions.pop_front() else { break };
            each(entry);
            contents.taken += 1;
        }
        self.has_completions.store(contents.overrun || !contents.completions.is_empty(), Release);
        Ok(())
    }

    /// Returns entries that [`Self::take`] gave, and that have been handed over already.
    #[cold]
    pub fn put_back(&self, engine: &Engine, entries: &[Entry]) {
        let mut callbacks = Callbacks::default();
        let mut contents = self.contents.lock();
        for entry in entries.iter().rev() {
            let completion = Completion { held: None, ..entry.completion };
            contents.completions.push_front(Entry { completion, holder: None, ..*entry });
            contents.taken -= 1;
        }
        self.has_completions.store(true, Release);
        contents.notify(engine, true, &mut callbacks);
        drop(contents);
        callbacks.run(engine);
    }

    pub fn take_arrival(&self) -> Option<(Arc<Qp>, Arrival)> {
        let mut contents = self.contents.lock();
        let arrival = contents.arrivals.pop_front();
        self.has_arrivals.store(!contents.arrivals.is_empty(), Release);
        arrival
    }

    /// Cuts the entries of a connection that has ended loose from its queue pair.
    pub fn settle(&self, qpn: Qpn, mut is_committed: impl FnMut(u64) -> bool) {
        let mut contents = self.contents.lock();
        contents.arrivals.retain(|(qp, _)| qp.qpn != qpn);
        for entry in contents.completions.iter_mut().filter(|entry| entry.qpn == qpn) {
            entry.holder = None;
            if entry.completion.held.take().is_some_and(|seq| !is_committed(seq)) {
                entry.completion = entry.completion.flushed();
            }
        }
    }

    /// Drops the completions of a queue pair that is reset.
    pub fn discard(&self, qpn: Qpn) {
        let mut contents = self.contents.lock();
        contents.completions.retain(|entry| entry.qpn != qpn);
        self.has_completions.store(contents.overrun || !contents.completions.is_empty(), Release);
    }

    pub fn arm(&self, engine: &Engine, solicited_only: bool, waker: &Waker) {
        // Cloning or dropping a waker runs the program's code, so neither is done under the lock.
        let mut waker = Some(waker.clone());
        let mut contents = self.contents.lock();
        if contents.wakers.is_empty() {
            engine.activity.armed();
            contents.solicited_only = true;
        }
        contents.solicited_only &= solicited_only;
        let new = waker.take_if(|new| !contents.wakers.iter().any(|armed| armed.will_wake(new)));
        contents.wakers.extend(new);
        drop(contents);
        engine.agenda.program_waits();
    }

    /// Takes back `waker`, or with `None` every waker.
    pub fn disarm(&self, engine: &Engine, waker: Option<&Waker>) {
        let mut contents = self.contents.lock();
        let was_armed = !contents.wakers.is_empty();
        let (_taken, kept): (SmallVec<[_; 1]>, _) = std::mem::take(&mut contents.wakers)
            .into_iter()
            .partition(|armed| waker.is_none_or(|waker| armed.will_wake(waker)));
        contents.wakers = kept;
        if was_armed && contents.wakers.is_empty() {
            engine.activity.disarmed();
        }
        drop(contents);
    }

    pub fn on_overrun(&self, waker: Waker) {
        let old = self.contents.lock().overrun_waker.replace(waker);
        drop(old);
    }
}

impl Contents {
    #[inline]
    fn notify(&mut self, engine: &Engine, solicited: bool, callbacks: &mut Callbacks) {
        if !self.wakers.is_empty() && (solicited || !self.solicited_only) {
            callbacks.wake(self.wakers.drain(..));
            engine.activity.disarmed();
        }
    }
}
