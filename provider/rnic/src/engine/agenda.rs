//! Work that was left for later, and the background thread's promise to see to it.
//!
//! One lock covers both. Whoever adds work therefore either finds the thread awake, and it looks
//! again before it sleeps, or finds how it sleeps and rings the bell if that is too deep.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rfx_transport::Time;
use rfx_wire::Qpn;

use super::Touched;
use crate::qp::Qp;
use crate::sync::{AtomicBool, Mutex};
use crate::sys::Bell;

/// How soon work is tried again when the link had no room for it.
const STALL_RETRY: Duration = Duration::from_micros(200);

/// A timer that is set nearer than this, as a pacer's is, is run by a program that polls. That
/// costs polls a look at the clock, which the long timers of every send must not.
const NEAR: Duration = Duration::from_millis(2);

const NEVER: u64 = u64::MAX;

/// How the background thread sleeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sleep {
    /// A frame wakes it. Otherwise it stands by for a short while, because the program polls.
    pub watching: bool,
    pub until: Option<Time>,
}

type Timers = BTreeMap<(Time, u32), Arc<Qp>>;

fn first(timers: &Timers) -> Option<Time> {
    timers.first_key_value().map(|(&(at, _), _)| at)
}

#[derive(Debug, Default)]
struct Plan {
    /// Queue pairs with something to send.
    ready: VecDeque<Arc<Qp>>,
    /// Queue pairs whose ACK waits for a reply, and until when. All wait equally long.
    deferred: VecDeque<(Time, Arc<Qp>)>,
    /// The link holds frames that the kernel has not taken.
    unflushed: bool,
    timers: Timers,
    near_timers: Timers,
    /// The communication manager's one timer.
    cm_timer: Option<Time>,
    /// The program has armed a queue since the thread last looked, and may now be asleep.
    armed: bool,
    /// `None` while the thread is awake, or has been rung.
    sleep: Option<Sleep>,
    stopped: bool,
}

impl Plan {
    fn near_deadline(&self) -> Option<Time> {
        first(&self.near_timers).into_iter().chain(self.deferred.front().map(|ack| ack.0)).min()
    }

    /// Whether the thread has to wake for a new deadline. One that stands by leaves the `near` ones
    /// to the program, and soon looks again.
    fn would_oversleep(&self, at: Time, near: bool) -> bool {
        self.sleep.is_some_and(|sleep| {
            (sleep.watching || !near) && sleep.until.is_none_or(|until| at < until)
        })
    }
}

#[derive(Debug)]
pub(crate) struct Agenda {
    plan: Mutex<Plan>,
    /// Mirrors `ready` and `unflushed`, so that an idle poll takes no lock.
    has_work: AtomicBool,
    /// The first of the near timers and deferred ACKs. It is only a hint: the thread sees to them too.
    near: std::sync::atomic::AtomicU64,
    pub bell: Bell,
}

impl Agenda {
    pub fn new() -> io::Result<Self> {
        let (has_work, near) = (AtomicBool::new(false), NEVER.into());
        Ok(Self { plan: Mutex::default(), has_work, near, bell: Bell::new()? })
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_work.load(Relaxed)
    }

    #[inline]
    pub fn near_deadline(&self) -> Option<Time> {
        Some(self.near.load(Relaxed)).filter(|&at| at != NEVER).map(Time)
    }

    fn publish_near_deadline(&self, plan: &Plan) {
        self.near.store(plan.near_deadline().map_or(NEVER, |at| at.0), Relaxed);
    }

    /// Whether work can be left for later without waking the thread.
    pub fn thread_stands_by(&self) -> bool {
        self.plan.lock().sleep.is_some_and(|sleep| !sleep.watching)
    }

    /// Has `qp` send the rest of its packets as soon as any thread makes progress.
    pub fn send_later(&self, qp: &Arc<Qp>) {
        self.add_work(|plan| plan.ready.push_back(qp.clone()));
    }

    pub fn flush_later(&self) {
        self.add_work(|plan| plan.unflushed = true);
    }

    fn add_work(&self, add: impl FnOnce(&mut Plan)) {
        self.change(|plan| {
            add(plan);
            self.has_work.store(true, Relaxed);
            plan.sleep.is_some_and(|sleep| sleep.watching)
        });
    }

    /// Has `qp` come back for the ACK that it owes.
    pub fn defer(&self, qp: &Arc<Qp>, until: Time) {
        self.change(|plan| {
            plan.deferred.push_back((until, qp.clone()));
            self.publish_near_deadline(plan);
            plan.would_oversleep(until, true)
        });
    }

    pub fn pop_deferred(&self, now: Time) -> Option<Arc<Qp>> {
        let plan = &mut *self.plan.lock();
        let (_, qp) = plan.deferred.pop_front_if(|(until, _)| *until <= now)?;
        self.publish_near_deadline(plan);
        Some(qp)
    }

    /// Takes a batch of the waiting queue pairs. The caller flushes the link after them.
    pub fn take_ready(&self) -> Touched {
        let mut plan = self.plan.lock();
        let mut batch = Touched::new();
        let count = plan.ready.len().min(batch.inline_size());
        batch.extend(plan.ready.drain(..count));
        plan.unflushed = false;
        self.has_work.store(!plan.ready.is_empty(), Relaxed);
        batch
    }

    /// Moves `qp`'s timer. Each queue pair has at most one.
    pub fn move_timer(&self, qp: &Arc<Qp>, now: Time, from: Option<Time>, to: Option<Time>) {
        let key = |at, qpn: Qpn| (at, qpn.get());
        self.change(|plan| {
            if let Some(from) = from.map(|from| key(from, qp.qpn)) {
                plan.timers.remove(&from).or_else(|| plan.near_timers.remove(&from));
            }
            let near = to.is_some_and(|to| to - now < NEAR);
            if let Some(to) = to {
                let timers = if near { &mut plan.near_timers } else { &mut plan.timers };
                timers.insert(key(to, qp.qpn), qp.clone());
            }
            self.publish_near_deadline(plan);
            to.is_some_and(|to| plan.would_oversleep(to, near))
        });
    }

    pub fn pop_due(&self, now: Time, only_far: bool) -> Option<Arc<Qp>> {
        let plan = &mut *self.plan.lock();
        let due = [&mut plan.timers, &mut plan.near_timers]
            .into_iter()
            .take(if only_far { 1 } else { 2 })
            .find_map(|timers| timers.first_entry().filter(|timer| timer.key().0 <= now))?
            .remove();
        self.publish_near_deadline(plan);
        Some(due)
    }

    pub fn call_cm_at(&self, at: Option<Time>) {
        self.change(|plan| {
            plan.cm_timer = at;
            at.is_some_and(|at| plan.would_oversleep(at, false))
        });
    }

    pub fn cm_is_due(&self, now: Time) -> bool {
        self.plan.lock().cm_timer.is_some_and(|at| at <= now)
    }

    /// The program is about to wait for an event, so it will not be polling.
    pub fn program_waits(&self) {
        self.change(|plan| {
            plan.armed = true;
            plan.sleep.is_some_and(|sleep| !sleep.watching)
        });
    }

    pub fn stop(&self) {
        self.change(|plan| {
            plan.stopped = true;
            plan.ready.clear();
            plan.deferred.clear();
            true
        });
    }

    /// Makes a change, which says whether the thread has to wake for it.
    fn change(&self, change: impl FnOnce(&mut Plan) -> bool) {
        let mut plan = self.plan.lock();
        if change(&mut plan) {
            plan.sleep = None;
            drop(plan);
            self.bell.ring();
        }
    }

    /// The thread is awake. Returns false if it is to end.
    pub fn wake(&self) -> bool {
        let mut plan = self.plan.lock();
        plan.sleep = None;
        !plan.stopped
    }

    /// Decides how the thread sleeps, and holds it to that.
    ///
    /// `stand_by` is how long it would like to leave the links to the program. `stalled` says
    /// that its last turn could send nothing.
    pub fn plan_sleep(&self, now: Time, stand_by: Option<Duration>, stalled: bool) -> Sleep {
        let mut plan = self.plan.lock();
        let stand_by = stand_by.filter(|_| !plan.armed);
        plan.armed = false;
        let nap = match stand_by {
            None if plan.unflushed || !plan.ready.is_empty() => {
                Some(if stalled { STALL_RETRY } else { Duration::ZERO })
            }
            stand_by => stand_by,
        };
        let near = plan.near_deadline().filter(|_| stand_by.is_none());
        let deadlines = [nap.map(|nap| now + nap), first(&plan.timers), near, plan.cm_timer];
        let until = deadlines.into_iter().flatten().min();
        *plan.sleep.insert(Sleep { watching: stand_by.is_none(), until })
    }
}
