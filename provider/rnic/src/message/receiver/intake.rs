//! From arrivals to the messages that wait for the program, and from its verdicts back to the senders.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Poll, Waker};

use rfx_transport::session::{Action, Fate, Ledger, Limits, Reader};
use rfx_wire::session::Label;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Message, ReceiverOptions};
use crate::message::MessageId;
use crate::message::lead::{Alarm, Lead, Source};
use crate::message::service::{Bell, Turn};
use crate::sync::Mutex;
use crate::sys::contain;
use crate::worker::{Budget, Inbox, Polled, QpRef};
use crate::{CompletionQueue, Connection, Device, Error, MemoryRegion, Reason};

/// What a connection's messages need of it, even after it has ended.
#[derive(Debug)]
pub(super) struct Link {
    pub peer: SocketAddr,
    pub device: usize,
    pub inbox: Arc<Inbox>,
}

#[derive(Debug)]
pub(super) struct Peer {
    pub connection: Connection,
    pub _memory: MemoryRegion,
}

/// An arrival whose sender waits.
#[derive(Debug, Clone, Copy)]
pub(super) struct Held {
    device: usize,
    qp: QpRef,
    seq: u64,
    is_of_session: bool,
}

#[derive(Debug)]
pub(super) struct Mail {
    pub bytes: Vec<u8>,
    pub id: Option<MessageId>,
    pub link: Arc<Link>,
    held: Held,
}

#[derive(Debug)]
pub(super) struct State {
    pub ledger: Ledger<Held>,
    /// By their queue pair's context. A verbs program's has no reader.
    pub links: FxHashMap<u64, (Arc<Link>, Option<Reader>)>,
    pub questions: Vec<(Held, MessageId)>,
    /// Every interface is gone.
    pub is_cut_off: bool,
    ready: VecDeque<Mail>,
    parked: BTreeMap<u64, Waker>,
    next_ticket: u64,
    lead: Lead,
}

#[derive(Debug)]
pub(super) struct Shared {
    /// The connections, by their queue pair's context. Only the thread uses them.
    pub peers: Mutex<FxHashMap<u64, Peer>>,
    pub options: ReceiverOptions,
    /// One for each device.
    pub queues: Vec<CompletionQueue>,
    pub budget: Arc<Budget>,
    pub bell: Arc<Bell>,
    pub state: Mutex<State>,
    turn: Turn<Vec<Polled>>,
    alarm: Arc<Alarm>,
}

impl Shared {
    pub fn new(devices: &[Device], options: &ReceiverOptions) -> Result<Self, Error> {
        let state = State {
            ledger: Ledger::new(Limits::default()),
            links: FxHashMap::default(),
            questions: Vec::new(),
            is_cut_off: false,
            ready: VecDeque::new(),
            parked: BTreeMap::new(),
            next_ticket: 0,
            lead: Lead::default(),
        };
        Ok(Self {
            peers: Mutex::default(),
            options: options.clone(),
            queues: devices.iter().map(|it| it.completion_queue(1)).collect::<Result<_, _>>()?,
            budget: Budget::new(options.max_unread),
            bell: Arc::default(),
            state: Mutex::new(state),
            turn: Turn::default(),
            alarm: Arc::default(),
        })
    }

    fn refuse_if_inherited(&self) -> Result<(), Error> {
        self.queues[0].device().nic().refuse_if_inherited()
    }

    /// Takes in the arrivals that are there already, if any are.
    pub fn look(&self) -> Result<(), Error> {
        self.refuse_if_inherited()?;
        if self.queues.iter().any(|cq| cq.shared().next_arrival().is_some()) {
            self.pump();
        }
        Ok(())
    }

    /// Waits until `take` finds something among the messages that are ready.
    pub async fn next<T>(
        &self,
        take: impl Fn(&mut VecDeque<Mail>) -> Option<T>,
    ) -> Result<T, Error> {
        self.refuse_if_inherited()?;
        let mut waiter = Waiter { shared: self, ticket: None };
        std::future::poll_fn(|cx| {
            loop {
                let mut state = self.state.lock();
                if let Some(found) = take(&mut state.ready) {
                    return Poll::Ready(Ok(found));
                }
                if state.is_cut_off {
                    return Poll::Ready(Err(self.queues[0].device().nic().port().removal()));
                }
                state.next_ticket += 1;
                let ticket = *waiter.ticket.get_or_insert(state.next_ticket);
                state
                    .parked
                    .entry(ticket)
                    .and_modify(|old| old.clone_from(cx.waker()))
                    .or_insert_with(|| cx.waker().clone());
                let role = state.lead.role(ticket);
                drop(state);
                if !role.play(self, cx.waker()) {
                    return Poll::Pending;
                }
            }
        })
        .await
    }

    pub fn hand_over(self: &Arc<Self>, mail: Mail) -> Message {
        mail.link.inbox.refund(mail.bytes.len());
        let is_decided = self.options.commit_on_receipt;
        if is_decided {
            // The program gets the message even if its sender has gone.
            let _ = self.decide([(&mail, &Fate::Committed(Vec::new()))].into_iter());
        }
        Message { shared: self.clone(), mail, is_decided }
    }

    pub fn decide<'a>(
        &self,
        verdicts: impl Iterator<Item = (&'a Mail, &'a Fate)>,
    ) -> Result<(), Error> {
        self.refuse_if_inherited()?;
        let mut answers = SmallVec::<[_; 1]>::new();
        let mut state = self.state.lock();
        for (mail, fate) in verdicts {
            match mail.id {
                Some(id) => {
                    answers.extend(state.ledger.decide(id, fate).into_iter().map(|it| (it, fate)))
                }
                None => answers.push((mail.held, fate)),
            }
        }
        drop(state);
        self.answer(&mut answers)
    }

    /// Gives the arrivals their verdicts, with one call for each queue pair.
    pub fn answer(&self, answers: &mut [(Held, &Fate)]) -> Result<(), Error> {
        answers.sort_by_key(|(held, _)| (held.device, held.qp));
        let runs = answers.chunk_by(|(a, _), (b, _)| (a.device, a.qp) == (b.device, b.qp));
        let answer_run = |run: &[(Held, &Fate)]| {
            let Held { device, qp, is_of_session, .. } = run[0].0;
            let outcome = self.queues[device].device().decide(qp, |qp, now, env| {
                let each = run.iter().map(|&(Held { seq, .. }, fate)| match fate {
                    Fate::Unknown if !is_of_session => qp.abandon(now, env, seq),
                    Fate::Rejected(code) if !is_of_session => {
                        qp.reject(now, env, seq, Reason::Rejected(*code))
                    }
                    _ => match fate.as_verdict() {
                        Ok(reply) => qp.commit_with_reply(now, env, seq, reply),
                        Err(reason) => qp.reject(now, env, seq, reason),
                    },
                });
                each.fold(Ok(()), Result::and)
            });
            // A session's sender gets the verdict on its next connection.
            if is_of_session { Ok(()) } else { outcome }
        };
        runs.map(answer_run).fold(Ok(()), Result::and)
    }

    /// A future that is kept but no longer polled may have taken the lead, or another's wake-up.
    pub fn on_tick(&self) {
        let mut state = self.state.lock();
        if state.lead.on_tick() || !state.ready.is_empty() || state.is_cut_off {
            let parked = std::mem::take(&mut state.parked);
            drop(state);
            parked.into_values().for_each(|waker| contain(|| waker.wake()));
        }
    }
}

impl Source for Shared {
    fn pump(&self) -> bool {
        self.turn.take(|mut arrivals| {
            self.queues.iter().for_each(|cq| cq.take_arrivals(&mut arrivals));
            if arrivals.is_empty() {
                return false;
            }
            let mut state = self.state.lock();
            let answers = Vec::from_iter(arrivals.drain(..).filter_map(|it| state.sort(it)));
            state.lead.on_news();
            let (has_questions, ready) = (!state.questions.is_empty(), state.ready.len());
            let parked = std::iter::from_fn(|| state.parked.pop_first());
            let woken = SmallVec::<[_; 2]>::from_iter(parked.take(ready));
            drop(state);
            woken.into_iter().for_each(|(_, waker)| contain(|| waker.wake()));
            if has_questions {
                self.bell.ring();
            }
            // It fails only where nobody is left to tell.
            let _ =
                self.answer(&mut Vec::from_iter(answers.iter().map(|(held, fate)| (*held, fate))));
            true
        })
    }

    fn arm(&self, waker: &Waker) {
        self.alarm.set(waker, &self.queues);
    }
}

impl State {
    /// Returns the answer for an arrival that does not concern the program.
    fn sort(&mut self, Polled { qp, context, message, .. }: Polled) -> Option<(Held, Fate)> {
        let (link, reader) = self.links.get_mut(&context)?;
        let held =
            Held { device: link.device, qp, seq: message.seq, is_of_session: reader.is_some() };
        // With no key of ours, a peer can WRITE only nothing.
        let Some(receive) = message.receive else {
            return Some((held, Fate::Committed(Vec::new())));
        };
        let bytes = link.inbox.take(receive);
        let action = reader.as_mut().map(|reader| match message.immediate.and_then(Label::parse) {
            Some(label) => self.ledger.on_arrival(reader, (label, &bytes), held),
            None => Action::Answer(held, Fate::NotReceived),
        });
        let (id, answer) = match action {
            None => (Some(None), None),
            Some(Action::Deliver(id)) => (Some(Some(id)), None),
            Some(Action::Wait) => (None, None),
            Some(Action::Answer(held, fate)) => (None, Some((held, fate))),
            Some(Action::Recall(held, id)) => {
                self.questions.push((held, id));
                (None, None)
            }
        };
        match id {
            Some(id) => self.ready.push_back(Mail { bytes, id, link: link.clone(), held }),
            None => link.inbox.refund(bytes.len()),
        }
        answer
    }
}

/// A task that may be waiting. As it leaves, another takes over its turn and its lead.
struct Waiter<'a> {
    shared: &'a Shared,
    ticket: Option<u64>,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket.filter(|_| self.shared.refuse_if_inherited().is_ok()) else {
            return;
        };
        let mut state = self.shared.state.lock();
        let own = state.parked.remove(&ticket);
        let is_needed = state.lead.leave(ticket) || !state.ready.is_empty();
        let successor = is_needed.then(|| state.parked.pop_first()).flatten();
        drop(state);
        drop(own);
        successor.into_iter().for_each(|(_, waker)| contain(|| waker.wake()));
    }
}
