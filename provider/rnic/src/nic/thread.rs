//! How the background thread sleeps, and what wakes it.
//!
//! Before it sleeps, the thread leaves a [`Sleep`] here and with each worker, under their locks.
//! Whoever then adds work under one of those locks sees whether the thread would sleep through it.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use rfx_link::EventFd;
use rfx_transport::Time;

use crate::sync::{AtomicBool, Mutex};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sleep {
    /// A frame wakes it. Otherwise it stands by for a short while, because the program polls.
    pub watching: bool,
    /// It wakes by then at the latest.
    pub until: Option<Time>,
}

impl Sleep {
    pub fn outlasts(self, at: Time) -> bool {
        self.until.is_none_or(|until| at < until)
    }

    pub fn ending_by(self, at: Option<Time>) -> Self {
        Self { until: self.until.into_iter().chain(at).min(), ..self }
    }
}

#[derive(Debug)]
pub(crate) struct BackgroundThread {
    state: Mutex<State>,
    /// It has yet to start planning its next sleep, and so will see any work that is added now.
    is_awake: AtomicBool,
    /// Mirrors whether `state` has a sleep that is not watching.
    stands_by: AtomicBool,
    pub wakeup: EventFd,
}

#[derive(Debug, Default)]
struct State {
    /// The communication manager's one timer.
    cm_timer: Option<Time>,
    /// The program has armed a queue since the thread last looked, and may now be asleep.
    armed: bool,
    /// `None` while the thread is awake, or has been signalled.
    sleep: Option<Sleep>,
    stopped: bool,
}

/// For the other threads.
impl BackgroundThread {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            state: Mutex::default(),
            is_awake: AtomicBool::new(true),
            stands_by: AtomicBool::new(false),
            wakeup: EventFd::new()?,
        })
    }

    /// Call it under the lock of the worker that has new work.
    pub fn is_awake(&self) -> bool {
        self.is_awake.load(Relaxed)
    }

    /// Whether work can be left for later without waking the thread. It is only a hint: a worker
    /// still wakes a thread that would sleep through its work.
    #[inline]
    pub fn stands_by(&self) -> bool {
        self.stands_by.load(Relaxed)
    }

    pub fn call_cm_at(&self, at: Option<Time>) {
        self.change(|state| {
            state.cm_timer = at;
            state.sleep.zip(at).is_some_and(|(sleep, at)| sleep.outlasts(at))
        });
    }

    /// The program is about to wait for an event, so it will not be polling.
    pub fn program_waits(&self) {
        self.change(|state| {
            state.armed = true;
            state.sleep.is_some_and(|sleep| !sleep.watching)
        });
    }

    pub fn stop(&self) {
        self.change(|state| {
            state.stopped = true;
            true
        });
    }

    /// Makes a change, which says whether the thread has to wake for it.
    fn change(&self, change: impl FnOnce(&mut State) -> bool) {
        let mut state = self.state.lock();
        if change(&mut state) {
            state.sleep = None;
            self.stands_by.store(false, Relaxed);
            drop(state);
            self.wakeup.signal();
        }
    }
}

/// For the thread itself.
impl BackgroundThread {
    /// Returns false if it is to end.
    pub fn wake(&self) -> bool {
        self.is_awake.store(true, Relaxed);
        let mut state = self.state.lock();
        state.sleep = None;
        self.stands_by.store(false, Relaxed);
        !state.stopped
    }

    pub fn cm_is_due(&self, now: Time) -> bool {
        self.state.lock().cm_timer.is_some_and(|at| at <= now)
    }

    /// Starts to plan a sleep, which each worker may then shorten. `stand_by` is until when the
    /// thread would like to leave the links to the program.
    pub fn plan_sleep(&self, stand_by: Option<Time>) -> Sleep {
        self.is_awake.store(false, Relaxed);
        let mut state = self.state.lock();
        let armed = std::mem::take(&mut state.armed);
        let until = stand_by.filter(|_| !armed);
        let sleep = Sleep { watching: until.is_none(), until }.ending_by(state.cm_timer);
        self.stands_by.store(!sleep.watching, Relaxed);
        *state.sleep.insert(sleep)
    }
}
