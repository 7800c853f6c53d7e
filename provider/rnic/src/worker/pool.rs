//! A device's workers: who owns what, and the one way to take a worker's lock.

use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use rfx_link::Slot;
use rfx_transport::Time;
use rfx_wire::Qpn;

use super::{
    Callbacks, Hints, PeerCredits, QpGuard, QpKey, QpRef, QpSetup, QpState, QpType, Resources,
    Routes, Scheduler, Worker,
};
use crate::counters::Row;
use crate::error::Error;
use crate::id_table::IdTable;
use crate::limits::MAX_QUEUE_PAIRS;
use crate::memory::Regions;
use crate::nic::{MAX_WORKERS, Nic};
use crate::sync::{Mutex, MutexGuard, RwLock};
use crate::sys;

/// How many queue pair numbers a device's slot has.
const NUMBERS: usize = (1 << 24) / Slot::COUNT as usize;

/// Picks a number of our slot at random, so that packets meant for an earlier process, or an earlier
/// connection, find nothing. The caller has the placement lock, if there is one yet.
fn take_number(slot: &Slot, owners: &[AtomicU8], worker: u8, table: &IdTable<QpKey>) -> Qpn {
    loop {
        let qpn = Qpn::new(slot.id(sys::random()));
        let owner = &owners[qpn.get() as usize % NUMBERS];
        // 0 and 1 are for management, and the highest is for multicast.
        let is_free = owner.load(Relaxed) == 0 && table.has_room_for(qpn.get());
        if (2..0xff_ffff).contains(&qpn.get()) && is_free {
            owner.store(worker + 1, Relaxed);
            return qpn;
        }
    }
}

pub(crate) struct Workers {
    pub nic: Arc<Nic>,
    /// Boxed one by one, so that finding one takes no multiplication.
    cells: ArrayVec<Box<Cell>, MAX_WORKERS>,
    /// For each number of the slot, one more than the index of the worker that has it, or 0.
    owners: Box<[AtomicU8; NUMBERS]>,
    placement: Mutex<Placement>,
    /// Each worker has a clone, except while the table is being changed.
    regions: RwLock<Arc<Regions>>,
}

#[repr(align(128))]
struct Cell {
    worker: Mutex<Worker>,
    hints: Arc<Hints>,
}

#[derive(Default)]
struct Placement {
    queue_pairs: u32,
    /// Completion queues that are new go to the workers in turn.
    next_worker: u8,
}

/// A locked worker. If it has been worked on, end it with [`Self::unlock`].
pub(crate) struct WorkerGuard<'a>(MutexGuard<'a, Worker>);

impl WorkerGuard<'_> {
    /// Adds what has fallen due to `callbacks`, which the caller runs once it holds no lock.
    #[inline]
    pub fn unlock(mut self, callbacks: &mut Callbacks) {
        let Worker { nic, resources: Resources { scheduler, callbacks: due, .. }, .. } =
            &mut *self.0;
        if scheduler.take_needs_thread() && !nic.thread.is_awake() {
            due.wake_thread();
        }
        callbacks.append(due);
    }
}

impl Deref for WorkerGuard<'_> {
    type Target = Worker;

    #[inline]
    fn deref(&self) -> &Worker {
        &self.0
    }
}

impl DerefMut for WorkerGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.0
    }
}

/// Taking a worker's lock.
impl Workers {
    pub fn new(nic: Arc<Nic>) -> Self {
        let (regions, credits) = (Arc::<Regions>::default(), Arc::<PeerCredits>::default());
        let owners: Box<[_]> = (0..NUMBERS).map(|_| AtomicU8::new(0)).collect();
        let cell = |(index, counts): (u8, &Row)| {
            let hints = Arc::<Hints>::default();
            let resources = Resources {
                index,
                cqs: Default::default(),
                scheduler: Scheduler::new(hints.clone()),
                owes_timer: None,
                callbacks: Callbacks::default(),
                counts: counts.clone(),
                credits: credits.clone(),
            };
            let (qps, by_number) = Default::default();
            let routes = Routes::new(
                take_number(&nic.slot, &owners, index, &by_number),
                nic.links().offload_port,
            );
            let worker = Worker {
                qps,
                by_number,
                routes,
                nic: nic.clone(),
                regions: regions.clone(),
                resources,
            };
            Box::new(Cell { worker: Mutex::new(worker), hints })
        };
        Self {
            cells: (0..).zip(&nic.stats.workers).map(cell).collect(),
            owners: owners.try_into().expect("there is one for each number"),
            placement: Mutex::default(),
            regions: RwLock::new(regions),
            nic,
        }
    }

    #[inline]
    pub fn indices(&self) -> std::ops::Range<u8> {
        0..self.cells.len() as u8
    }

    #[inline(always)]
    pub fn lock(&self, index: u8) -> WorkerGuard<'_> {
        WorkerGuard(self.cells[usize::from(index)].worker.lock())
    }

    /// What a worker has to do, as far as can be told without its lock.
    #[inline]
    pub fn hints(&self, index: u8) -> &Hints {
        &self.cells[usize::from(index)].hints
    }

    /// Runs `work` under a worker's lock. The caller holds no other.
    #[inline(always)]
    pub fn with<T>(&self, index: u8, work: impl FnOnce(&mut Worker) -> T) -> T {
        let mut worker = self.lock(index);
        let result = work(&mut worker);
        self.release(worker);
        result
    }

    /// Unlocks a worker, and runs what has fallen due.
    #[inline(always)]
    fn release(&self, worker: WorkerGuard) {
        if worker.has_callbacks() || worker.resources.scheduler.needs_thread() {
            self.unlock_and_call_back(worker);
        } else {
            drop(worker);
        }
    }

    #[cold]
    #[inline(never)]
    fn unlock_and_call_back(&self, worker: WorkerGuard) {
        let mut callbacks = Callbacks::default();
        worker.unlock(&mut callbacks);
        callbacks.run(self);
    }

    /// Shows `look` a queue pair, if it still exists. It must neither send nor complete anything.
    #[inline(always)]
    pub fn inspect<T>(&self, qp: QpRef, look: impl FnOnce(&mut QpState) -> T) -> Option<T> {
        self.lock(qp.worker).qp(qp).map(look)
    }

    /// Runs `work` for a call of the program's on `qp`, if that still exists. A panic fails the
    /// queue pair, and goes on to the caller.
    #[inline(always)]
    pub fn with_qp<T>(&self, qp: QpRef, work: impl FnOnce(&mut QpGuard) -> T) -> Option<T> {
        self.with_qp_then(qp, work, |_| ()).map(|(result, ())| result)
    }

    /// As [`Self::with_qp`], and `then` looks at the worker once what followed has been sent.
    #[inline(always)]
    pub(super) fn with_qp_then<T, U>(
        &self,
        qp: QpRef,
        work: impl FnOnce(&mut QpGuard) -> T,
        then: impl FnOnce(&Worker) -> U,
    ) -> Option<(T, U)> {
        let now = self.nic.now();
        let mut worker = self.lock(qp.worker);
        let result = match worker.attempt(qp.key, now, |qp| qp.call(work))? {
            Ok(result) => result,
            Err(panic) => self.pass_on(worker, now, panic),
        };
        self.nic.activity.moved(now, worker.end_call(now));
        let seen = then(&worker);
        self.release(worker);
        Some((result, seen))
    }

    /// Sends what a queue pair's failure has left to send, and lets its panic go on.
    #[cold]
    #[inline(never)]
    fn pass_on(&self, mut worker: WorkerGuard, now: Time, panic: Box<dyn Any + Send>) -> ! {
        let index = worker.index();
        worker.end_call(now);
        self.release(worker);
        self.flush(index);
        self.nic.recorder.panicked(&*panic);
        resume_unwind(panic)
    }
}

/// Which worker has which queue pair.
impl Workers {
    /// Creates a queue pair, on the worker that has its completion queues if one does.
    pub fn add_qp(&self, setup: QpSetup) -> Result<(QpRef, Qpn), Error> {
        self.nic.refuse_if_inherited()?;
        let mut placement = self.placement.lock();
        if placement.queue_pairs >= MAX_QUEUE_PAIRS {
            return Err(Error::Exhausted("the device has its limit of 65536 queue pairs"));
        }
        placement.queue_pairs += 1;
        let queues = [&setup.receive_cq, &setup.send_cq];
        let index = queues.iter().find_map(|cq| cq.owner()).unwrap_or_else(|| {
            let next = (placement.next_worker + 1) % self.indices().end;
            std::mem::replace(&mut placement.next_worker, next)
        });
        queues.iter().for_each(|cq| cq.attach(self, index));
        if setup.kind == QpType::Uc {
            self.nic.links().wire.link.control().keep_all_room();
        }

        let mut worker = self.lock(index);
        let qpn = take_number(&self.nic.slot, &*self.owners, index, &worker.by_number);
        let place = |key| QpRef { worker: index, key };
        let key = worker.qps.insert_with_key(|key| Box::new(QpState::new(place(key), qpn, setup)));
        worker.by_number.insert(qpn.get(), key);
        Ok((place(key), qpn))
    }

    /// Returns its state, to be dropped outside the locks: it can own code of the program's.
    pub fn remove_qp(&self, qp: QpRef) -> Option<Box<QpState>> {
        let mut placement = self.placement.lock();
        let mut worker = self.lock(qp.worker);
        let mut state = worker.qps.remove(qp.key)?;
        state.count_traffic(&self.nic.stats);
        worker.routes.remove(&mut state.transport);
        worker.by_number.remove(state.data.qpn.get());
        self.owners[state.data.qpn.get() as usize % NUMBERS].store(0, Relaxed);
        placement.queue_pairs -= 1;
        Some(state)
    }

    /// The only worker that can have `qpn`. It takes no lock.
    #[inline]
    pub fn owner(&self, qpn: Qpn) -> Option<u8> {
        self.owners[qpn.get() as usize % NUMBERS].load(Relaxed).checked_sub(1)
    }

    pub fn find_qp(&self, qpn: Qpn) -> Option<QpRef> {
        self.lock(self.owner(qpn)?).find(qpn)
    }

    /// Shows `look` every queue pair, as [`Self::inspect`] does.
    pub fn each_qp(&self, mut look: impl FnMut(&mut QpState)) {
        self.indices().for_each(|index| self.lock(index).qps().for_each(&mut look));
    }
}

/// The table of keys.
impl Workers {
    /// For a reader that holds no worker's lock.
    pub fn regions(&self) -> impl Deref<Target = Arc<Regions>> {
        self.regions.read()
    }

    /// Changes the table while every worker is locked, so the data path reads it with no lock of
    /// its own, and no access outlasts a removal.
    pub fn change_regions<T>(&self, change: impl FnOnce(&mut Regions) -> T) -> T {
        let mut workers: Vec<_> = self.indices().map(|index| self.lock(index)).collect();
        let (mut regions, empty) = (self.regions.write(), Arc::<Regions>::default());
        workers.iter_mut().for_each(|worker| worker.regions = empty.clone());
        let result = change(Arc::get_mut(&mut regions).expect("no worker has a clone now"));
        workers.iter_mut().for_each(|worker| worker.regions = regions.clone());
        result
    }
}

impl std::fmt::Debug for Workers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Workers").field("count", &self.cells.len()).finish_non_exhaustive()
    }
}
