//! A worker's work that was left for later, and the background thread's promise to see to it.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rfx_transport::{PathId, Time};

use super::QpKey;
use crate::nic::Sleep;
use crate::sync::AtomicBool;

/// How soon work is tried again when the link had no room for it.
const STALL_RETRY: Duration = Duration::from_micros(200);

/// A timer that is set nearer than this, as a pacer's is, is run by a program that polls. That
/// costs polls a look at the clock, which the long timers of every send must not.
const NEAR: Duration = Duration::from_millis(2);

const NEVER: u64 = u64::MAX;

/// Mirrors a [`Scheduler`], so that a poll which has nothing to do takes no lock.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Hints {
    has_unanswered: AtomicBool,
    has_turns: AtomicBool,
    /// A stale value does no harm: the background thread sees to this work too.
    due_at: std::sync::atomic::AtomicU64,
}

impl Default for Hints {
    fn default() -> Self {
        let [has_unanswered, has_turns] = [false; 2].map(AtomicBool::new);
        Self { has_unanswered, has_turns, due_at: NEVER.into() }
    }
}

impl Hints {
    /// Whether a queue pair has been given frames, and not answered them.
    #[inline]
    pub fn has_unanswered(&self) -> bool {
        self.has_unanswered.load(Acquire)
    }

    /// Whether a queue pair is waiting to send, or the link to be flushed.
    #[inline]
    pub fn has_turns(&self) -> bool {
        self.has_turns.load(Relaxed)
    }

    /// Since when those have waited, or else when the first near timer or delayed ACK is due.
    #[inline]
    pub fn due_at(&self) -> Option<Time> {
        Some(self.due_at.load(Relaxed)).filter(|&at| at != NEVER).map(Time)
    }

    /// Whether [`Self::due_at`] is `time` or before.
    #[inline]
    pub fn is_due_by(&self, time: Time) -> bool {
        self.due_at.load(Relaxed) <= time.0
    }
}

/// What has a turn or a timer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Task {
    Qp(QpKey),
    Path(PathId),
}

type Timers = BTreeSet<(Time, Task)>;

fn first(timers: &Timers) -> Option<Time> {
    timers.first().map(|&(at, _)| at)
}

#[derive(Debug, Default)]
pub(super) struct Scheduler {
    hints: Arc<Hints>,
    /// Queue pairs that the present batch of frames has reached.
    pub unanswered: Vec<QpKey>,
    /// Queue pairs and paths with something to send.
    ready: VecDeque<Task>,
    /// Since when those, or frames that the kernel has not taken, have been waiting for a thread.
    waiting_since: Option<Time>,
    /// Queue pairs whose ACK waits for a reply, and until when. All wait equally long.
    delayed_acks: VecDeque<(Time, QpKey)>,
    timers: Timers,
    near_timers: Timers,
    /// Queue pairs whose timers ran out while our own link was down. They set no other meanwhile.
    pub parked: Vec<QpKey>,
    /// How the background thread last went to sleep, or `None` once it is being woken.
    sleep: Option<Sleep>,
    needs_thread: bool,
}

impl Scheduler {
    pub fn new(hints: Arc<Hints>) -> Self {
        Self { hints, ..Self::default() }
    }

    /// Call it before anything is placed, so that a program which sees the bytes sees the hint too.
    #[inline]
    pub fn answer_later(&mut self, qp: QpKey) {
        self.unanswered.push(qp);
        self.expect_answers();
    }

    /// As [`Self::answer_later`], for a queue pair that will answer before the worker is unlocked.
    #[inline]
    pub fn expect_answers(&mut self) {
        self.hints.has_unanswered.store(true, Relaxed);
    }

    #[inline]
    pub fn has_unanswered(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// Call it only once the answers are on the link: a program may exit as soon as the hint falls.
    #[inline]
    pub fn end_answers(&mut self) {
        self.hints.has_unanswered.store(false, Release);
    }

    /// Has `task` send the rest of its packets as soon as any thread makes progress.
    pub fn send_later(&mut self, task: Task, now: Time) {
        self.ready.push_back(task);
        self.await_thread(now);
    }

    /// Has the next thread that makes progress give out turns, and flush the link.
    pub fn await_thread(&mut self, now: Time) {
        if self.waiting_since.is_none() {
            self.waiting_since = Some(now);
            self.publish();
        }
        self.wake_thread_if(|sleep| sleep.watching);
    }

    /// Returns how many are waiting. The caller flushes the link after their turns.
    pub fn begin_turns(&mut self, now: Time) -> usize {
        self.waiting_since = (!self.ready.is_empty()).then_some(now);
        self.publish();
        self.ready.len()
    }

    pub fn pop_ready(&mut self) -> Option<Task> {
        let task = self.ready.pop_front();
        if self.ready.is_empty() {
            self.waiting_since = None;
            self.publish();
        }
        task
    }

    /// Has `qp` come back for the ACK that it owes.
    pub fn delay_ack(&mut self, qp: QpKey, until: Time) {
        self.delayed_acks.push_back((until, qp));
        self.publish();
        self.wake_thread_for(until, true);
    }

    pub fn pop_delayed_ack(&mut self, now: Time) -> Option<QpKey> {
        let (_, qp) = self.delayed_acks.pop_front_if(|(until, _)| *until <= now)?;
        self.publish();
        Some(qp)
    }

    /// Moves the timer of `task`, which has at most one.
    pub fn move_timer(&mut self, task: Task, now: Time, from: Option<Time>, to: Option<Time>) {
        if let Some(from) = from.filter(|&from| !self.timers.remove(&(from, task))) {
            self.near_timers.remove(&(from, task));
        }
        if let Some(to) = to {
            let is_near = to - now < NEAR;
            if is_near { &mut self.near_timers } else { &mut self.timers }.insert((to, task));
            self.wake_thread_for(to, is_near);
        }
        self.publish();
    }

    pub fn pop_due(&mut self, now: Time, only_far: bool) -> Option<Task> {
        let (_, task) = [&mut self.timers, &mut self.near_timers]
            .into_iter()
            .take(if only_far { 1 } else { 2 })
            .find(|timers| first(timers).is_some_and(|at| at <= now))?
            .pop_first()?;
        self.publish();
        Some(task)
    }

    fn near_deadline(&self) -> Option<Time> {
        let ack = self.delayed_acks.front().map(|&(until, _)| until);
        first(&self.near_timers).into_iter().chain(ack).min()
    }

    fn publish(&self) {
        let due_at = self.near_deadline().into_iter().chain(self.waiting_since).min();
        self.hints.due_at.store(due_at.map_or(NEVER, |at| at.0), Relaxed);
        self.hints.has_turns.store(self.waiting_since.is_some(), Relaxed);
    }
}

/// The background thread's part.
impl Scheduler {
    /// A thread that stands by leaves the near deadlines to the program, and soon looks again.
    fn wake_thread_for(&mut self, at: Time, is_near: bool) {
        self.wake_thread_if(|sleep| (sleep.watching || !is_near) && sleep.outlasts(at));
    }

    fn wake_thread_if(&mut self, would_miss: impl FnOnce(Sleep) -> bool) {
        self.needs_thread |= self.sleep.take_if(|sleep| would_miss(*sleep)).is_some();
    }

    #[inline]
    pub fn needs_thread(&self) -> bool {
        self.needs_thread
    }

    #[inline]
    pub fn take_needs_thread(&mut self) -> bool {
        self.needs_thread && std::mem::take(&mut self.needs_thread)
    }

    pub fn plan_sleep(&mut self, now: Time, sleep: Sleep, stalled: bool) -> Sleep {
        let mut sleep = sleep.ending_by(first(&self.timers));
        if sleep.watching {
            let retry = self.waiting_since.map(|_| if stalled { now + STALL_RETRY } else { now });
            sleep = sleep.ending_by(retry).ending_by(self.near_deadline());
        }
        *self.sleep.insert(sleep)
    }
}
