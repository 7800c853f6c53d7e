//! Workers, which own the queue pairs, their paths, the completion queues and the timers.
//!
//! A call takes one worker's lock, and below that everything is `&mut`. None of the program's code
//! runs under it: what is due is collected as [`Callbacks`], and run once the lock is released.

mod attributes;
mod callbacks;
mod chained;
mod cq;
mod cqe;
mod credit;
mod delayed_ack;
mod env;
mod events;
mod flush;
mod guard;
mod inbox;
mod local_peer;
mod paths;
mod polling;
mod pool;
mod qp;
mod routes;
mod scheduler;
mod shared_claims;
mod srq;
mod stopped_peer;
mod traffic;
mod transfers;
mod transmit;
mod xrc;

use std::sync::Arc;
use std::thread;

use rfx_transport::{Gauges, Time};
use rfx_wire::{FrameView, Qpn};
use slotmap::SlotMap;

pub use self::attributes::{Attributes, QpType};
pub(crate) use self::callbacks::Callbacks;
pub(crate) use self::cq::Cq;
use self::cq::OwnCqs;
pub use self::cqe::{Completion, Cqe, Grh, Wc};
use self::credit::PeerCredits;
pub(crate) use self::env::QpEnv;
pub(crate) use self::events::Handler;
pub(crate) use self::guard::QpGuard;
pub(crate) use self::inbox::{Budget, Inbox};
pub use self::polling::Sink;
pub(crate) use self::polling::{Outcome, Polled};
pub(crate) use self::pool::{WorkerGuard, Workers};
use self::qp::QpKey;
pub(crate) use self::qp::{QpRef, QpSetup, QpState};
pub(crate) use self::routes::Routes;
use self::scheduler::{Hints, Scheduler, Task};
pub(crate) use self::srq::Srq;
pub(crate) use self::transfers::Tracker;
pub(crate) use self::xrc::{Asker, Elsewhere, Lent, Xrc, XrcQueues};
use crate::counters::{Counts, Row, Stat};
use crate::id_table::IdTable;
use crate::memory::Regions;
use crate::nic::{Nic, Sleep};

/// How many waiting queue pairs get a turn before the link is flushed.
const TURNS: usize = 16;

pub(crate) struct Worker {
    qps: SlotMap<QpKey, Box<QpState>>,
    by_number: IdTable<QpKey>,
    pub routes: Routes,
    nic: Arc<Nic>,
    regions: Arc<Regions>,
    resources: Resources,
}

/// The part of a worker that a queue pair uses while it is being worked on.
struct Resources {
    index: u8,
    cqs: OwnCqs,
    scheduler: Scheduler,
    /// The queue pair that the present call has worked on, until its timer has been set.
    owes_timer: Option<QpKey>,
    callbacks: Callbacks,
    counts: Row,
    credits: Arc<PeerCredits>,
}

impl Resources {
    /// Gives `qp` a turn soon, whichever worker has it.
    fn resume(&mut self, qp: QpRef, now: Time) {
        if qp.worker == self.index {
            self.scheduler.send_later(Task::Qp(qp.key), now);
        } else {
            self.callbacks.resume(qp);
        }
    }
}

/// Its queue pairs.
impl Worker {
    #[inline]
    pub fn index(&self) -> u8 {
        self.resources.index
    }

    #[inline]
    pub fn counts(&self) -> &Counts {
        &self.resources.counts
    }

    /// Whether anything is to be run once it is unlocked.
    #[inline]
    pub fn has_callbacks(&self) -> bool {
        !self.resources.callbacks.is_empty()
    }

    #[inline]
    pub fn qp(&mut self, qp: QpRef) -> Option<&mut QpState> {
        self.qps.get_mut(qp.key).map(|state| &mut **state)
    }

    pub fn qps(&mut self) -> impl Iterator<Item = &mut QpState> {
        self.qps.values_mut().map(|state| &mut **state)
    }

    /// Its gauges, with those of its path.
    pub fn gauges(&self, qp: QpRef) -> Option<Gauges> {
        Some(self.routes.paths.gauges(&self.qps.get(qp.key)?.transport))
    }

    #[inline]
    pub fn find(&self, qpn: Qpn) -> Option<QpRef> {
        Some(QpRef { worker: self.index(), key: *self.by_number.get(qpn.get())? })
    }

    /// Runs `work` on a queue pair that still exists. If it panics, the queue pair has failed by
    /// the time that this returns.
    #[inline(always)]
    fn attempt<T>(
        &mut self,
        key: QpKey,
        now: Time,
        work: impl FnOnce(&mut QpGuard) -> T,
    ) -> Option<thread::Result<T>> {
        let state = self.qps.get_mut(key)?;
        let routes = Some(&mut self.routes);
        let mut guard =
            QpGuard::new(state, &mut self.resources, routes, &self.nic, &self.regions, now);
        Some(guard.attempt(work).inspect_err(|_| guard.recover()))
    }

    /// Runs `work` for the device, which goes on to its other queue pairs even after a panic.
    #[inline(always)]
    fn serve<T>(
        &mut self,
        key: QpKey,
        now: Time,
        work: impl FnOnce(&mut QpGuard) -> T,
    ) -> Option<T> {
        self.attempt(key, now, work)?.map_err(|panic| self.resources.callbacks.record(panic)).ok()
    }

    /// As [`Self::serve`], for `work` that returns how many frames it has sent.
    #[inline(always)]
    fn give_turn(
        &mut self,
        key: QpKey,
        now: Time,
        work: impl FnOnce(&mut QpGuard) -> usize,
    ) -> usize {
        self.serve(key, now, |qp| qp.settled(work)).unwrap_or(0)
    }
}

/// Its progress. The methods that send return how many frames, which the caller flushes.
impl Worker {
    /// Gives `qp` a frame, or says why that is dropped. Call [`Self::answer`] after the batch.
    #[inline]
    pub fn receive(&mut self, qp: QpRef, now: Time, frame: &FrameView) -> Result<(), Stat> {
        self.serve(qp.key, now, |qp| qp.receive(frame)).unwrap_or(Ok(()))
    }

    /// Has each queue pair that was given frames answer them, once for all.
    #[inline]
    pub fn answer(&mut self, now: Time) -> usize {
        let (mut sent, mut done) = (0, 0);
        while let Some(&key) = self.resources.scheduler.unanswered.get(done) {
            done += 1;
            sent += self.answer_one(key, now);
        }
        self.resources.scheduler.unanswered.clear();
        sent += self.send_on_paths(now);
        self.resources.scheduler.end_answers();
        sent
    }

    /// Where `catch_unwind` is inlined into a loop, the compiler looks up the thread's panic count
    /// ahead of the loop, whether or not anything panics.
    #[inline(never)]
    fn answer_one(&mut self, key: QpKey, now: Time) -> usize {
        self.give_turn(key, now, |qp| qp.answer())
    }

    /// Sends what a [call](QpGuard::call) has left to the paths.
    #[inline(always)]
    fn end_call(&mut self, now: Time) -> usize {
        let sent = self.send_on_paths(now);
        if self.resources.owes_timer.is_some() {
            self.set_owed_timer(now);
        }
        sent
    }

    #[inline(never)]
    fn set_owed_timer(&mut self, now: Time) {
        if let Some(key) = self.resources.owes_timer.take() {
            self.serve(key, now, |qp| qp.set_timer());
        }
    }

    /// Gives a batch of the queue pairs that are waiting to send one turn each.
    pub fn take_turns(&mut self, now: Time) -> usize {
        let (mut sent, turns) = (0, self.resources.scheduler.begin_turns(now).min(TURNS));
        for _ in 0..turns {
            match self.resources.scheduler.pop_ready() {
                Some(Task::Qp(key)) => sent += self.give_turn(key, now, |qp| qp.resume()),
                Some(Task::Path(id)) => self.resume_path(id),
                None => break,
            }
        }
        sent + self.send_on_paths(now)
    }

    pub fn send_delayed_acks(&mut self, now: Time) -> usize {
        let mut sent = 0;
        while let Some(key) = self.resources.scheduler.pop_delayed_ack(now) {
            sent += self.give_turn(key, now, |qp| qp.end_ack_delay());
        }
        sent + self.send_on_paths(now)
    }

    /// With `only_far`, the near timers are left to a program that is about to poll.
    pub fn run_timers(&mut self, now: Time, only_far: bool) -> usize {
        let mut sent = self.send_delayed_acks(now);
        while let Some(task) = self.resources.scheduler.pop_due(now, only_far) {
            match task {
                Task::Qp(key) => sent += self.give_turn(key, now, |qp| qp.on_timer()),
                Task::Path(id) => self.on_path_timer(id, now),
            }
        }
        sent + self.send_on_paths(now)
    }

    /// Runs the timers that ran out while our own link was down.
    pub fn end_outage(&mut self, now: Time) -> usize {
        let parked = std::mem::take(&mut self.resources.scheduler.parked);
        let turns = parked.into_iter().map(|key| self.give_turn(key, now, |qp| qp.on_timeout()));
        turns.sum::<usize>() + self.send_on_paths(now)
    }

    /// Shortens the background thread's next sleep to suit this worker, and holds it to that.
    /// `stalled` says that the thread's last turn could send nothing.
    pub fn plan_sleep(&mut self, now: Time, sleep: Sleep, stalled: bool) -> Sleep {
        self.resources.scheduler.plan_sleep(now, sleep, stalled)
    }
}
