//! A sender's tasks and their messages, under its lock. Nothing here calls the device or a waker.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rfx_transport::session::{Fate, Outbox};
use rfx_wire::session::{Purpose, Welcome};
use rustc_hash::FxHashMap;

use super::link::Link;
use crate::Error;
use crate::error::at_most;
use crate::memory::Parcels;
use crate::message::lead::Lead;
use crate::message::{Deadline, MessageId};

/// How many outcomes are kept that came when nobody waited for them any more.
const LATE_FATES: usize = 1 << 16;

#[derive(Debug)]
pub(super) enum Stage {
    /// For a connection, or for room in its window.
    Waiting {
        purpose: Purpose,
        bytes: Vec<u8>,
    },
    Refused(Error),
    /// With its number.
    Sent(u64),
    Settled(u64, Fate),
}

#[derive(Debug)]
pub(super) struct Task {
    pub stage: Stage,
    deadline: Deadline,
    pub waker: Option<Waker>,
}

/// Where an open message lies, and whose it is.
#[derive(Debug)]
pub(super) struct Payload {
    pub offset: usize,
    ticket: u64,
}

#[derive(Debug)]
pub(super) struct State {
    pub outbox: Outbox<Payload>,
    pub parcels: Arc<Parcels>,
    pub link: Option<Arc<Link>>,
    /// Why the last attempt to connect has failed.
    pub failure: Option<Arc<Error>>,
    pub tasks: FxHashMap<u64, Task>,
    next_ticket: u64,
    /// The tasks that are [waiting](Stage::Waiting), which get room in this order.
    queue: BTreeSet<u64>,
    /// The tasks that have a waker, of which the oldest is the next to lead.
    pub parked: BTreeSet<u64>,
    late: BTreeMap<u64, Fate>,
    pub lead: Lead,
    /// No deadline passes before this.
    pub next_deadline: Option<Instant>,
    /// The thread sleeps until it is rung, or until `next_deadline`.
    pub is_idle: bool,
    /// To be woken once the lock is released.
    pub woken: Vec<Waker>,
}

impl State {
    pub fn new(session: u64) -> Self {
        Self {
            outbox: Outbox::new(session),
            parcels: Arc::default(),
            link: None,
            failure: None,
            tasks: FxHashMap::default(),
            next_ticket: 0,
            queue: BTreeSet::new(),
            parked: BTreeSet::new(),
            late: BTreeMap::new(),
            lead: Lead::default(),
            next_deadline: None,
            is_idle: true,
            woken: Vec::new(),
        }
    }

    pub fn has_work(&self) -> bool {
        !self.outbox.is_empty() || !self.queue.is_empty()
    }

    pub fn late_fate(&self, id: MessageId) -> Option<Fate> {
        self.late.get(&id.number).filter(|_| id.sender == self.outbox.greeting().session).cloned()
    }

    /// Returns the new task's ticket, and whether the thread has to look at it.
    pub fn enter(&mut self, purpose: Purpose, bytes: Vec<u8>, deadline: Deadline) -> (u64, bool) {
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        let mut stage = Stage::Waiting { purpose, bytes };
        if !(self.queue.is_empty() && self.admit(ticket, &mut stage)) {
            self.queue.insert(ticket);
        }
        self.tasks.insert(ticket, Task { stage, deadline, waker: None });
        let is_sooner =
            deadline.0.is_some_and(|at| self.next_deadline.is_none_or(|next| at < next));
        if is_sooner {
            self.next_deadline = deadline.0;
        }
        (ticket, std::mem::take(&mut self.is_idle) || is_sooner)
    }

    /// Returns false if it has to go on waiting.
    fn admit(&mut self, ticket: u64, stage: &mut Stage) -> bool {
        let (Stage::Waiting { purpose, bytes }, Some(max_len)) =
            (&mut *stage, self.outbox.max_len())
        else {
            return false;
        };
        let len = bytes.len();
        *stage = match at_most("the message's length", len, max_len as usize) {
            Err(error) if *purpose == Purpose::Message => Stage::Refused(error),
            _ if !self.outbox.has_room(len as u32) => return false,
            _ => {
                let payload =
                    Payload { offset: self.parcels.insert(std::mem::take(bytes)), ticket };
                Stage::Sent(self.outbox.push(*purpose, payload, len as u32))
            }
        };
        true
    }

    /// Gives the room that there is to the tasks that wait for it.
    pub fn admit_waiting(&mut self) {
        while let Some(&ticket) = self.queue.first() {
            let mut task = self.tasks.remove(&ticket).expect("a task leaves the queue as it ends");
            let is_admitted = self.admit(ticket, &mut task.stage);
            self.tasks.insert(ticket, task);
            if !is_admitted {
                return;
            }
            self.queue.pop_first();
            self.wake(ticket);
        }
    }

    pub fn wake(&mut self, ticket: u64) {
        if let Some(waker) = self.tasks.get_mut(&ticket).and_then(|task| task.waker.take()) {
            self.parked.remove(&ticket);
            self.woken.push(waker);
        }
    }

    /// Has the tasks choose a leader anew.
    pub fn wake_all(&mut self) {
        while let Some(&ticket) = self.parked.first() {
            self.wake(ticket);
        }
    }

    /// A task stops waiting, for now or for good.
    pub fn step_back(&mut self, ticket: u64) {
        if let Some(waker) = self.tasks.get_mut(&ticket).and_then(|task| task.waker.take()) {
            self.parked.remove(&ticket);
            drop(waker);
        }
        if self.lead.leave(ticket)
            && let Some(&successor) = self.parked.first()
        {
            self.wake(successor);
        }
    }

    /// Nobody wants the outcome of this task any more.
    pub fn abandon(&mut self, ticket: u64) {
        self.step_back(ticket);
        match self.tasks.remove(&ticket).map(|task| task.stage) {
            Some(Stage::Waiting { .. }) => {
                self.queue.remove(&ticket);
                self.admit_waiting();
            }
            Some(Stage::Sent(number)) => self.outbox.withdraw(number),
            Some(Stage::Settled(number, fate)) => self.keep_late(number, fate),
            Some(Stage::Refused(_)) | None => {}
        }
    }

    pub fn on_connected(&mut self, link: Arc<Link>, welcome: Welcome) {
        (self.link, self.failure) = (Some(link), None);
        for lost in self.outbox.on_connected(welcome) {
            self.settle(lost, Fate::Unknown);
        }
        self.admit_waiting();
    }

    pub fn settle(&mut self, (number, payload): (u64, Payload), fate: Fate) {
        self.parcels.remove(payload.offset);
        match self.tasks.get_mut(&payload.ticket) {
            Some(Task { stage: stage @ Stage::Sent(_), .. }) => {
                *stage = Stage::Settled(number, fate);
                self.wake(payload.ticket);
            }
            _ => self.keep_late(number, fate),
        }
    }

    fn keep_late(&mut self, number: u64, fate: Fate) {
        if fate != Fate::Unknown {
            self.late.insert(number, fate);
            if self.late.len() > LATE_FATES {
                self.late.pop_first();
            }
        }
    }

    /// Ends the waits whose deadline has passed.
    pub fn expire(&mut self, now: Instant) {
        if self.next_deadline.take_if(|at| *at <= now).is_none() {
            return;
        }
        let mut expired = Vec::new();
        for (&ticket, task) in &mut self.tasks {
            task.stage = match task.stage {
                Stage::Refused(_) | Stage::Settled(..) => continue,
                _ if !task.deadline.has_passed(now) => {
                    self.next_deadline =
                        task.deadline.0.into_iter().chain(self.next_deadline).min();
                    continue;
                }
                Stage::Sent(number) => {
                    self.outbox.withdraw(number);
                    Stage::Settled(number, Fate::Unknown)
                }
                Stage::Waiting { .. } => {
                    self.queue.remove(&ticket);
                    let unanswered = || Arc::new(Error::TimedOut);
                    let cause = self
                        .link
                        .is_none()
                        .then(|| self.failure.clone().unwrap_or_else(unanswered));
                    Stage::Refused(Error::NotSent { cause })
                }
            };
            expired.push(ticket);
        }
        expired.into_iter().for_each(|ticket| self.wake(ticket));
        self.admit_waiting();
    }
}
