//! Moving a sender's messages into its connection, and their verdicts out of it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Poll, Waker};

use rfx_link::Origin;
use rfx_transport::session::Fate;
use rfx_wire::session::Purpose;

use super::state::{Stage, State};
use crate::message::Deadline;
use crate::message::lead::{Alarm, Role, Source};
use crate::message::service::{Bell, Turn};
use crate::sync::{Mutex, MutexGuard};
use crate::sys::contain;
use crate::{
    Completion, CompletionQueue, Connection, Error, MemoryRegion, Reply, Slice, Status, Work, sys,
};

/// How many completions one pump takes.
const BATCH: usize = 256;

/// One connection. Its queue pair goes first, since it reads from `memory`.
#[derive(Debug)]
pub(super) struct Link {
    pub connection: Connection,
    pub cq: CompletionQueue,
    pub memory: MemoryRegion,
    /// Those that have been taken ahead of their completions.
    pub replies: Mutex<VecDeque<Reply>>,
    /// It has been disconnected, and goes once its queue is empty.
    pub has_ended: AtomicBool,
}

#[derive(Debug)]
pub(super) struct Shared {
    pub session: u64,
    pub bell: Arc<Bell>,
    state: Mutex<State>,
    turn: Turn<Scratch>,
    wants_poll: AtomicBool,
    alarm: Arc<Alarm>,
    origin: Origin,
}

/// A pump's lists, kept for their room.
#[derive(Debug, Default)]
struct Scratch {
    work: Vec<Work>,
    completions: Vec<Completion>,
}

impl Shared {
    pub fn new() -> Self {
        let session = sys::random_u64();
        let (bell, turn, wants_poll, alarm, origin) = Default::default();
        Self {
            session,
            bell,
            state: Mutex::new(State::new(session)),
            turn,
            wants_poll,
            alarm,
            origin,
        }
    }

    pub fn lock(&self) -> Result<MutexGuard<'_, State>, Error> {
        if self.origin.is_inherited() { Err(Error::Inherited) } else { Ok(self.state.lock()) }
    }

    /// Changes the state, and then wakes the tasks that can go on.
    pub fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if !state.woken.is_empty() {
            let woken = std::mem::take(&mut state.woken);
            drop(state);
            woken.into_iter().for_each(|waker| contain(|| waker.wake()));
        }
        result
    }

    /// Returns the new task's ticket, and its number if there was room for it.
    pub fn enter(
        &self,
        purpose: Purpose,
        bytes: Vec<u8>,
        deadline: Deadline,
    ) -> Result<(u64, Option<u64>), Error> {
        let mut state = self.lock()?;
        let (ticket, must_ring) = state.enter(purpose, bytes, deadline);
        let number = match state.tasks[&ticket].stage {
            Stage::Sent(number) => Some(number),
            _ => None,
        };
        drop(state);
        if must_ring {
            self.bell.ring();
        }
        Ok((ticket, number))
    }

    /// Has a message leave whose task is not going to wait for it just now.
    pub fn set_aside(&self, ticket: u64) {
        let is_left_to_leader = self.with(|state| {
            state.step_back(ticket);
            state.lead.is_spinning()
        });
        if !is_left_to_leader {
            self.exchange(false);
        }
    }

    pub fn abandon(&self, ticket: u64) {
        let abandon = |state: &mut State| {
            state.abandon(ticket);
            is_left_unposted(state)
        };
        if !self.origin.is_inherited() && self.with(abandon) {
            self.exchange(false);
        }
    }

    /// Ends once `reached` finds something in the task's stage. It also says whether that ends the task.
    pub fn poll<T>(
        &self,
        ticket: u64,
        waker: &Waker,
        reached: impl Fn(&mut Stage) -> Option<(T, bool)>,
    ) -> Poll<T> {
        assert!(!self.origin.is_inherited(), "{}", Error::Inherited);
        loop {
            let next = self.with(|state| {
                let task = state.tasks.get_mut(&ticket).expect("a task lasts until its end");
                if let Some((found, is_over)) = reached(&mut task.stage) {
                    if is_over {
                        state.step_back(ticket);
                        state.tasks.remove(&ticket);
                    }
                    return Ok((found, is_left_unposted(state)));
                }
                if !task.waker.as_ref().is_some_and(|old| old.will_wake(waker)) {
                    task.waker = Some(waker.clone());
                    state.parked.insert(ticket);
                }
                let role = state.lead.role(ticket);
                // A leader that spins posts what has gathered since its last poll, all at once.
                let must_post = !state.lead.is_spinning() && state.outbox.has_unposted();
                Err((role, must_post && role == Role::Follow))
            });
            match next {
                Ok((found, must_post)) => {
                    if must_post {
                        self.exchange(false);
                    }
                    return Poll::Ready(found);
                }
                Err((_, true)) => _ = self.exchange(false),
                Err((role, false)) if role.play(self, waker) => continue,
                Err(_) => {}
            }
            return Poll::Pending;
        }
    }

    /// Posts what is new, and if it `polls`, takes verdicts. Returns whether there were any.
    fn exchange(&self, polls: bool) -> bool {
        if polls {
            self.wants_poll.store(true, SeqCst);
        }
        self.turn.take(|mut scratch| {
            let Scratch { work, completions } = &mut *scratch;
            let Some(link) = self.with(|state| take_work(state, work)) else { return false };
            let posted = work.is_empty() || link.post(work).is_ok();
            let (has_ended, polls) =
                (link.has_ended.load(SeqCst), self.wants_poll.swap(false, SeqCst));
            let polled = !polls || link.cq.poll(BATCH, |done| completions.push(done)).is_ok();
            let is_over = !posted || !polled || has_ended && polls && completions.is_empty();
            if !is_over && completions.is_empty() {
                return false;
            }
            let replies = &mut *link.replies.lock();
            replies.extend(std::iter::from_fn(|| link.connection.take_reply()));
            let woken = {
                let state = &mut *self.state.lock();
                let is_present = state.link.as_ref().is_some_and(|it| Arc::ptr_eq(it, &link));
                if is_present && (!settle_all(state, completions, replies) || is_over) {
                    self.break_off(state);
                }
                state.lead.on_news();
                // What has just got room must not wait for a leader that is woken in vain.
                state.outbox.has_unposted().then(|| self.turn.want());
                std::mem::take(&mut state.woken)
            };
            completions.clear();
            woken.into_iter().for_each(|waker| contain(|| waker.wake()));
            true
        })
    }

    /// The thread drops the link, and makes another.
    fn break_off(&self, state: &mut State) {
        state.outbox.on_broken();
        state.link = None;
        self.bell.ring();
    }
}

impl Source for Shared {
    fn pump(&self) -> bool {
        self.exchange(true)
    }

    fn arm(&self, waker: &Waker) {
        let link = self.state.lock().link.clone();
        self.alarm.set(waker, link.iter().map(|link| &link.cq));
    }
}

impl Link {
    fn post(&self, work: &mut Vec<Work>) -> Result<(), Error> {
        self.connection.post_locked(|queue| work.drain(..).try_for_each(|work| queue.post(work)))
    }
}

/// Whether a message was left to a leader that has now gone.
fn is_left_unposted(state: &State) -> bool {
    state.outbox.has_unposted() && state.lead.is_vacant()
}

/// Returns the link that `work` is for.
fn take_work(state: &mut State, work: &mut Vec<Work>) -> Option<Arc<Link>> {
    let link = state.link.clone()?;
    work.clear();
    while let Some((number, label, (payload, len))) = state.outbox.next_to_post() {
        let slice = Slice::new(payload.offset as u64, len, link.memory.key());
        work.push(Work::send_with_immediate(slice, label.encode()).id(number));
    }
    Some(link)
}

/// Returns false if a completion shows that the connection has ended.
fn settle_all(
    state: &mut State,
    completions: &[Completion],
    replies: &mut VecDeque<Reply>,
) -> bool {
    for done in completions {
        let fate = match done.status {
            Status::Success => {
                let reply = replies.pop_front_if(|reply| reply.id == done.id);
                Some(Fate::Committed(reply.map_or_else(Vec::new, |reply| reply.bytes)))
            }
            Status::RemoteOperation => Fate::of_reject(done.reason),
            _ => None,
        };
        let Some(fate) = fate else { return false };
        let oldest = state.outbox.on_verdict().expect("only what was posted completes");
        state.settle(oldest, fate);
    }
    state.admit_waiting();
    true
}
