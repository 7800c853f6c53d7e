//! A completion queue's entries, where they are kept, and who is waiting for them.
//!
//! The entries belong to the worker whose queue pairs use the queue, and need no lock of their own.
//! Only a queue that several workers use keeps them under one.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Waker;

use rfx_transport::{Arrival, Completion, Gauge, Overrun, Status, Time};
use rfx_wire::Qpn;
use slotmap::SlotMap;
use smallvec::SmallVec;

use super::chained::{Chain, ChainedQueue};
use super::{Callbacks, QpRef, Resources, Workers};
use crate::nic::{Activity, Nic};
use crate::sync::{AtomicU8, Mutex};

/// In the place of a worker's index.
const NO_WORKER: u8 = u8::MAX;

/// The network header that comes with a datagram.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grh {
    /// An IPv4 header, in the last 20 bytes.
    Ipv4,
    /// An IPv6 header, or RoCEv1's GRH, which has the same layout.
    Ipv6,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Cqe {
    pub completion: Completion,
    pub qp: QpRef,
    pub qpn: Qpn,
    pub peer_qpn: Qpn,
    pub grh: Option<Grh>,
    pub at: Time,
}

slotmap::new_key_type!(
    pub(super) struct CqKey;
);

/// The queues that one worker has to itself.
pub(super) type OwnCqs = SlotMap<CqKey, CqState>;

#[derive(Debug, Default)]
pub(super) struct CqState {
    capacity: u32,
    pub completions: ChainedQueue<Cqe>,
    pub arrivals: ChainedQueue<(QpRef, Arrival)>,
    /// How many completions have been polled.
    pub taken: u64,
    /// The worker whose completion was lost.
    pub overrun: Option<u8>,
    overrun_waker: Option<Waker>,
    wakers: SmallVec<[Waker; 1]>,
    solicited_only: bool,
}

#[derive(Debug)]
pub(crate) struct Cq {
    /// The state, while no worker owns it.
    unowned: Mutex<Option<CqState>>,
    /// It changes under the lock of `unowned` and that of the worker, both.
    owner: AtomicU8,
    /// The state's place in its owner. It is set by the queue's first use, even if that shares it.
    key: OnceLock<CqKey>,
    /// The worker of the oldest completion and of the oldest arrival, so that a poll of an empty
    /// queue takes no lock, and any other knows which to take.
    next_completion: AtomicU8,
    next_arrival: AtomicU8,
}

#[inline]
fn worker_in(index: u8) -> Option<u8> {
    (index != NO_WORKER).then_some(index)
}

/// Where its state is.
impl Cq {
    pub fn new(capacity: u32) -> Self {
        Self {
            unowned: Mutex::new(Some(CqState { capacity, ..CqState::default() })),
            owner: AtomicU8::new(NO_WORKER),
            key: OnceLock::new(),
            next_completion: AtomicU8::new(NO_WORKER),
            next_arrival: AtomicU8::new(NO_WORKER),
        }
    }

    #[inline]
    pub fn owner(&self) -> Option<u8> {
        worker_in(self.owner.load(Relaxed))
    }

    /// A queue pair of worker `index` is about to use it.
    pub(super) fn attach(&self, workers: &Workers, index: u8) {
        if self.key.get().is_none() {
            let (mut worker, mut unowned) = (workers.lock(index), self.unowned.lock());
            if self.key.get().is_none()
                && let Some(state) = unowned.take()
            {
                self.key.get_or_init(|| worker.resources.cqs.insert(state));
                self.owner.store(index, Relaxed);
            }
        } else if self.owner() != Some(index) {
            self.share(workers);
        }
    }

    /// Takes its state out of any worker for good, so that all of them can use it.
    pub fn share(&self, workers: &Workers) {
        loop {
            let owner = self.owner();
            let (worker, mut unowned) = (owner.map(|it| workers.lock(it)), self.unowned.lock());
            if self.owner() == owner {
                let key = *self.key.get_or_init(CqKey::default);
                if let Some(mut worker) = worker {
                    *unowned = worker.resources.cqs.remove(key);
                    self.owner.store(NO_WORKER, Relaxed);
                }
                return;
            }
        }
    }

    /// Runs `change` for a worker that has used the queue. `cqs` are that worker's own.
    #[inline]
    pub(super) fn change<T>(&self, cqs: &mut OwnCqs, change: impl FnOnce(&mut CqState) -> T) -> T {
        let mut unowned;
        let state = match self.owner().and(self.key.get()) {
            Some(&key) => &mut cqs[key],
            None => {
                unowned = self.unowned.lock();
                unowned.as_mut().expect("a queue that has been used gets no new owner")
            }
        };
        let result = change(state);
        self.publish(state);
        result
    }

    /// Runs `change` for a caller that holds no lock.
    fn locked<T>(&self, workers: &Workers, change: impl FnOnce(&mut CqState) -> T) -> T {
        loop {
            if let Some(owner) = self.owner() {
                let mut worker = workers.lock(owner);
                if self.owner() == Some(owner) {
                    return self.change(&mut worker.resources.cqs, change);
                }
            }
            if let Some(state) = &mut *self.unowned.lock() {
                let result = change(state);
                self.publish(state);
                return result;
            }
        }
    }

    #[inline]
    fn publish(&self, state: &CqState) {
        let completion = state.completions.front().map(|cqe| cqe.qp.worker).or(state.overrun);
        self.next_completion.store(completion.unwrap_or(NO_WORKER), Release);
        self.next_arrival
            .store(state.arrivals.front().map_or(NO_WORKER, |it| it.0.worker), Release);
    }

    /// The worker to ask for the oldest completion, or for the news that the queue has overrun.
    #[inline]
    pub fn next_completion(&self) -> Option<u8> {
        worker_in(self.next_completion.load(Acquire))
    }

    #[inline]
    pub fn next_arrival(&self) -> Option<u8> {
        worker_in(self.next_arrival.load(Acquire))
    }
}

/// For the queue pairs that use it.
impl Cq {
    #[inline]
    pub(super) fn push(
        &self,
        nic: &Nic,
        worker: &mut Resources,
        chain: &mut Chain,
        cqe: Cqe,
    ) -> Result<(), Overrun> {
        let Resources { cqs, callbacks, .. } = worker;
        self.change(cqs, |state| {
            if state.overrun.is_some() || state.completions.len() >= state.capacity as usize {
                state.overrun = Some(cqe.qp.worker);
                callbacks.wake(state.overrun_waker.take());
                state.notify(true, &nic.activity, callbacks);
                return Err(Overrun);
            }
            let Completion { solicited, status, .. } = cqe.completion;
            state.completions.push(chain, cqe);
            state.notify(solicited || status != Status::Success, &nic.activity, callbacks);
            Ok(())
        })
    }

    pub(super) fn push_arrival(
        &self,
        nic: &Nic,
        worker: &mut Resources,
        chain: &mut Chain,
        qp: QpRef,
        arrival: Arrival,
    ) {
        let Resources { cqs, callbacks, .. } = worker;
        self.change(cqs, |state| {
            state.arrivals.push(chain, (qp, arrival));
            // A plain WRITE cannot be marked as solicited, yet its sender waits for this program.
            state.notify(arrival.solicited || arrival.receive.is_none(), &nic.activity, callbacks);
        });
    }
}

/// For the program. Cloning or dropping a waker runs its code, so neither is done under a lock.
impl Cq {
    pub fn gauge(&self, workers: &Workers) -> Gauge {
        self.locked(workers, |state| Gauge {
            credits: state.capacity.into(),
            used: state.completions.len() as u64,
            passed: state.taken,
        })
    }

    /// Returns false, and changes nothing, if the completions that are here would not fit.
    pub fn resize(&self, workers: &Workers, capacity: u32) -> bool {
        self.locked(workers, |state| {
            let fits = state.completions.len() <= capacity as usize;
            if fits {
                state.capacity = capacity;
            }
            fits
        })
    }

    /// Returns completions that a poll has taken, and so has handed over already.
    #[cold]
    pub fn put_back(&self, workers: &Workers, cqes: &[Cqe]) {
        let mut callbacks = Callbacks::default();
        self.locked(workers, |state| {
            for cqe in cqes.iter().rev() {
                let completion = Completion { held: None, ..cqe.completion };
                state.completions.push_front(Cqe { completion, ..*cqe });
                state.taken -= 1;
            }
            state.notify(true, &workers.nic.activity, &mut callbacks);
        });
        callbacks.run(workers);
    }

    pub fn arm(&self, workers: &Workers, solicited_only: bool, waker: &Waker) {
        let mut waker = Some(waker.clone());
        self.locked(workers, |state| {
            if state.wakers.is_empty() {
                workers.nic.activity.armed();
                state.solicited_only = true;
            }
            state.solicited_only &= solicited_only;
            let new = waker.take_if(|new| !state.wakers.iter().any(|armed| armed.will_wake(new)));
            state.wakers.extend(new);
        });
        workers.nic.thread.program_waits();
    }

    /// Takes back `waker`, or with `None` every waker.
    pub fn disarm(&self, workers: &Workers, waker: Option<&Waker>) {
        let _taken: SmallVec<[_; 1]> = self.locked(workers, |state| {
            let is_meant = |armed: &Waker| waker.is_none_or(|waker| armed.will_wake(waker));
            let (taken, kept): (SmallVec<_>, _) = state.wakers.drain(..).partition(is_meant);
            state.wakers = kept;
            if !taken.is_empty() && state.wakers.is_empty() {
                workers.nic.activity.disarmed();
            }
            taken
        });
    }

    pub fn on_overrun(&self, workers: &Workers, waker: Waker) {
        let _old = self.locked(workers, |state| state.overrun_waker.replace(waker));
    }
}

impl CqState {
    #[inline]
    fn notify(&mut self, solicited: bool, activity: &Activity, callbacks: &mut Callbacks) {
        if !self.wakers.is_empty() && (solicited || !self.solicited_only) {
            callbacks.wake(self.wakers.drain(..));
            activity.disarmed();
        }
    }
}
