//! A completion queue's entries, where they are kept, and who is waiting for them.
//!
//! The entries belong to the worker whose queue pairs use the queue, and need no lock of their own.
//! Only a queue that several workers use keeps them under one.

use std::hint::cold_path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Waker;

use rfx_transport::{Arrival, Gauge, Overrun};
use smallvec::SmallVec;

use super::chained::{Chain, ChainedQueue};
use super::{Callbacks, Cqe, QpRef, Resources, Workers};
use crate::nic::{Activity, Nic};
use crate::sync::{AtomicU8, Mutex, MutexGuard};

/// In the place of a worker's index.
const NO_WORKER: u8 = u8::MAX;

/// In the place of an index into [`OwnCqs`].
const NO_PLACE: usize = usize::MAX;

/// The queues that one worker has to itself.
#[derive(Debug, Default)]
pub(super) struct OwnCqs {
    states: Vec<CqState>,
    free_places: Vec<usize>,
}

impl OwnCqs {
    fn insert(&mut self, state: CqState) -> usize {
        let place = self.free_places.pop().unwrap_or_else(|| {
            self.states.push(CqState::default());
            self.states.len() - 1
        });
        self.states[place] = state;
        place
    }

    fn remove(&mut self, place: usize) -> CqState {
        self.free_places.push(place);
        std::mem::take(&mut self.states[place])
    }
}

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
    wakers: Vec<Waker>,
    solicited_only: bool,
    /// What it held when the wakers were last woken.
    announced: [(u64, usize); 2],
    /// No worker may own it any more.
    is_shared: bool,
}

#[derive(Debug)]
pub(crate) struct Cq {
    /// The state, while no worker owns it.
    unowned: Mutex<Option<CqState>>,
    /// It changes under the lock of `unowned` and that of the worker, both.
    owner: AtomicU8,
    /// The state's place in its owner, if it has one. It changes with `owner`.
    place: AtomicUsize,
    /// The worker of the oldest completion and of the oldest arrival, so that a poll of an empty
    /// queue takes no lock, and any other knows which to take.
    next_completion: AtomicU8,
    next_arrival: AtomicU8,
}

#[inline]
fn worker_in(index: u8) -> Option<u8> {
    (index != NO_WORKER).then_some(index)
}

/// A plain WRITE cannot be marked as solicited, yet its sender waits for this program.
fn is_urgent(arrival: &Arrival) -> bool {
    arrival.solicited || arrival.receive.is_none()
}

/// Where its state is.
impl Cq {
    pub fn new(capacity: u32) -> Self {
        let mut state = CqState::default();
        state.set_capacity(capacity);
        Self {
            unowned: Mutex::new(Some(state)),
            owner: AtomicU8::new(NO_WORKER),
            place: AtomicUsize::new(NO_PLACE),
            next_completion: AtomicU8::new(NO_WORKER),
            next_arrival: AtomicU8::new(NO_WORKER),
        }
    }

    #[inline]
    pub fn owner(&self) -> Option<u8> {
        worker_in(self.owner.load(Relaxed))
    }

    fn set_owner(&self, index: u8, place: usize) {
        self.place.store(place, Relaxed);
        self.owner.store(index, Relaxed);
    }

    /// A queue pair of worker `index` is about to use it.
    pub(super) fn attach(&self, workers: &Workers, index: u8) {
        if self.owner() == Some(index) {
            return;
        }
        let (mut worker, mut unowned) = (workers.lock(index), self.unowned.lock());
        if let Some(state) = unowned.take_if(|state| !state.is_shared) {
            self.set_owner(index, worker.resources.cqs.insert(state));
        } else if unowned.is_none() {
            drop((worker, unowned));
            self.share(workers);
        }
    }

    /// Takes its state out of any worker for good, so that all of them can use it.
    pub fn share(&self, workers: &Workers) {
        loop {
            let owner = self.owner();
            let (worker, mut unowned) = (owner.map(|it| workers.lock(it)), self.unowned.lock());
            if self.owner() == owner {
                if let Some(mut worker) = worker {
                    *unowned = Some(worker.resources.cqs.remove(self.place.load(Relaxed)));
                    self.set_owner(NO_WORKER, NO_PLACE);
                }
                unowned.iter_mut().for_each(|state| state.is_shared = true);
                return;
            }
        }
    }

    /// Runs `change` for a worker that has used the queue. `cqs` are that worker's own.
    #[inline(always)]
    pub(super) fn change<T>(&self, cqs: &mut OwnCqs, change: impl FnOnce(&mut CqState) -> T) -> T {
        if let Some(state) = cqs.states.get_mut(self.place.load(Relaxed)) {
            return change(state);
        }
        cold_path();
        change(self.lock_unowned().as_mut().expect("a queue that has been used gets no new owner"))
    }

    #[inline(never)]
    fn lock_unowned(&self) -> MutexGuard<'_, Option<CqState>> {
        self.unowned.lock()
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
                return change(state);
            }
        }
    }

    /// Call it after any change that may have left another completion as the oldest.
    #[inline(always)]
    pub(super) fn publish_completions(&self, state: &CqState) {
        let worker = state.completions.front().map(|cqe| cqe.qp.worker).or(state.overrun);
        self.publish_next_completion(worker);
    }

    #[inline(always)]
    pub(super) fn publish_next_completion(&self, worker: Option<u8>) {
        self.next_completion.store(worker.unwrap_or(NO_WORKER), Release);
    }

    pub(super) fn publish_arrivals(&self, state: &CqState) {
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
    #[inline(always)]
    pub(super) fn push(
        &self,
        nic: &Nic,
        worker: &mut Resources,
        chain: &Chain,
        cqe: impl FnOnce() -> Cqe,
    ) -> Result<(), Overrun> {
        // With room in the worker's own ring and nobody waiting, nothing else is needed.
        if let Some(state) = worker.cqs.states.get_mut(self.place.load(Relaxed))
            && state.completions.has_room()
            && state.wakers.is_empty()
        {
            self.append(state, worker.index, chain, cqe);
            return Ok(());
        }
        cold_path();
        self.push_and_notify(nic, worker, chain, &cqe())
    }

    #[inline(never)]
    fn push_and_notify(
        &self,
        nic: &Nic,
        worker: &mut Resources,
        chain: &Chain,
        cqe: &Cqe,
    ) -> Result<(), Overrun> {
        let Resources { index, cqs, callbacks, .. } = worker;
        self.change(cqs, |state| {
            if !state.completions.make_room() {
                return Err(self.overrun(state, *index, nic, callbacks));
            }
            self.append(state, *index, chain, || *cqe);
            state.notify(cqe.is_urgent(), &nic.activity, callbacks);
            Ok(())
        })
    }

    #[inline(always)]
    fn append(&self, state: &mut CqState, worker: u8, chain: &Chain, cqe: impl FnOnce() -> Cqe) {
        let was_empty = state.completions.is_empty();
        state.completions.append(chain, cqe);
        if was_empty {
            self.next_completion.store(worker, Release);
        }
    }

    #[cold]
    #[inline(never)]
    fn overrun(
        &self,
        state: &mut CqState,
        worker: u8,
        nic: &Nic,
        callbacks: &mut Callbacks,
    ) -> Overrun {
        state.overrun = Some(worker);
        state.completions.set_limit(0);
        self.publish_completions(state);
        callbacks.wake(state.overrun_waker.take());
        state.notify(true, &nic.activity, callbacks);
        Overrun
    }

    /// Drops the completions of one queue pair.
    pub(super) fn discard(&self, cqs: &mut OwnCqs, chain: &Chain) {
        self.change(cqs, |state| {
            state.completions.remove(chain);
            self.publish_completions(state);
        });
    }

    pub(super) fn push_arrival(
        &self,
        nic: &Nic,
        worker: &mut Resources,
        chain: &Chain,
        qp: QpRef,
        arrival: Arrival,
    ) {
        let Resources { cqs, callbacks, .. } = worker;
        self.change(cqs, |state| {
            state.arrivals.push(chain, || (qp, arrival));
            self.publish_arrivals(state);
            state.notify(is_urgent(&arrival), &nic.activity, callbacks);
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
                state.set_capacity(capacity);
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
                state.completions.push_front(*cqe);
                state.taken -= 1;
            }
            self.publish_completions(state);
            state.notify(true, &workers.nic.activity, &mut callbacks);
        });
        callbacks.run(workers);
    }

    pub fn arm(&self, workers: &Workers, solicited_only: bool, waker: &Waker) {
        let mut waker = Some(waker.clone());
        self.locked(workers, |state| state.arm(solicited_only, &mut waker, &workers.nic.activity));
        workers.nic.thread.program_waits();
    }

    /// As [`Self::arm`], but entries that are here count too, unless the queue is just as it was
    /// when the wakers were last woken: the program has yet to act on that.
    pub fn arm_or_wake(&self, workers: &Workers, solicited_only: bool, waker: &Waker) {
        let (mut waker, mut callbacks) = (Some(waker.clone()), Callbacks::default());
        let has_news = self.locked(workers, |state| {
            state.arm(solicited_only, &mut waker, &workers.nic.activity);
            let has_news = state.has_news();
            if has_news {
                state.wake(&workers.nic.activity, &mut callbacks);
            }
            has_news
        });
        if has_news { callbacks.run(workers) } else { workers.nic.thread.program_waits() }
    }

    /// Takes back `waker`, or with `None` every waker.
    pub fn disarm(&self, workers: &Workers, waker: Option<&Waker>) {
        let _taken: SmallVec<[_; 1]> = self.locked(workers, |state| {
            let is_meant = |armed: &mut Waker| waker.is_none_or(|waker| armed.will_wake(waker));
            let taken: SmallVec<_> = state.wakers.extract_if(.., is_meant).collect();
            if !taken.is_empty() && state.wakers.is_empty() {
                workers.nic.activity.disarmed();
            }
            taken
        });
    }

    pub fn on_overrun(&self, workers: &Workers, waker: Option<Waker>) {
        let _old = self.locked(workers, |state| std::mem::replace(&mut state.overrun_waker, waker));
    }
}

impl CqState {
    fn set_capacity(&mut self, capacity: u32) {
        self.capacity = capacity;
        // After one completion is lost, no later one may be reported.
        if self.overrun.is_none() {
            self.completions.set_limit(capacity as usize);
        }
    }

    /// Takes `waker`, unless it has one like it.
    fn arm(&mut self, solicited_only: bool, waker: &mut Option<Waker>, activity: &Activity) {
        if self.wakers.is_empty() {
            activity.armed();
            self.solicited_only = true;
        }
        self.solicited_only &= solicited_only;
        let new = waker.take_if(|new| !self.wakers.iter().any(|armed| armed.will_wake(new)));
        self.wakers.extend(new);
    }

    fn version(&self) -> [(u64, usize); 2] {
        [self.completions.version(), self.arrivals.version()]
    }

    /// Whether it holds an entry that the wakers wait for, and has changed since they were woken.
    fn has_news(&self) -> bool {
        let completions = self.completions.iter().map(Cqe::is_urgent);
        let mut urgencies = completions.chain(self.arrivals.iter().map(|(_, it)| is_urgent(it)));
        self.announced != self.version() && urgencies.any(|urgent| urgent || !self.solicited_only)
    }

    #[inline(always)]
    fn notify(&mut self, solicited: bool, activity: &Activity, callbacks: &mut Callbacks) {
        if !self.wakers.is_empty() && (solicited || !self.solicited_only) {
            self.wake(activity, callbacks);
        }
    }

    #[cold]
    #[inline(never)]
    fn wake(&mut self, activity: &Activity, callbacks: &mut Callbacks) {
        self.announced = self.version();
        callbacks.wake(self.wakers.drain(..));
        activity.disarmed();
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use crate::rig::Side;
    use crate::{Attributes, Error, Features, State, Work};

    #[test]
    fn a_queue_that_has_overrun_takes_nothing_more_even_if_it_grows() {
        let (a, _b) = Side::pair(Features::empty(), 1);
        let failed = Attributes { state: Some(State::Error), ..Attributes::default() };
        a.qps[0].modify(&failed).unwrap();
        let post = |id| a.qps[0].post(Work::send(b"").id(id)).unwrap();
        a.cq.resize(2).unwrap();
        (1..=3).for_each(post);
        a.cq.resize(8).unwrap();
        post(4);
        let mut ids = Vec::new();
        assert_eq!(a.cq.poll(8, |done| ids.push(done.id)).unwrap(), 2);
        assert_eq!(ids, [1, 2]);
        assert!(matches!(a.cq.poll_one(), Err(Error::Overrun)));
    }
}
