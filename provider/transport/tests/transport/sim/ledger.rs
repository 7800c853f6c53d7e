//! What both programs of a flow have seen and said, checked against the promise as it happens.
//!
//! It knows nothing of packets: a broken wire rule is caught only by the harm that it does.

use std::ops::Range;

use rfx_transport::{
    Arrival, CommitMode, CommitSettings, Completion, Event, SendOp, Shadow, Status,
};

use super::plan::{Flaw, Flow, Message, Plan};
use crate::harness::Device;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Harm {
    /// Success before the commit.
    FalseSuccess,
    /// `REM_OP_ERR` for a message that the program may act on.
    FalseRejection,
    /// Bytes that are wrong, placed twice, or placed where they do not belong.
    WrongBytes,
    /// Something came twice, out of order or not at all.
    Disorder,
    /// A failure that nothing in the run justifies.
    NeedlessFailure,
    /// A deadlock or a livelock.
    Stuck,
}

#[derive(Debug)]
pub struct Violation {
    pub harm: Harm,
    pub what: String,
}

pub type Checked<T = ()> = Result<T, Violation>;

macro_rules! ensure {
    ($holds:expr, $harm:ident, $($what:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(Violation { harm: Harm::$harm, what: format!($($what)*) });
        }
    };
}
pub(super) use ensure;

pub struct Ledger<'a> {
    pub flow: &'a Flow,
    /// The memory of the sender and of the receiver, as it started.
    initial: [&'a [u8]; 2],
    pub seen: Vec<bool>,
    pub committed: Vec<bool>,
    /// The commit had a [`reply`](super::program::reply_to).
    pub replied: Vec<bool>,
    /// The message whose arrival the program dropped.
    pub dropped: Option<usize>,
    /// The first message that the program rejected.
    pub rejected: Option<usize>,
    /// All that it did.
    pub refused: Vec<bool>,
    /// A reject voids no other message, if the hellos get through.
    pub lone_rejects: bool,
    /// A message has succeeded after one was rejected.
    pub survived: bool,
    requires_commits: bool,
    staged: bool,
    /// The responder failed over a message that required a commit.
    pub denied_a_commit: bool,
    pub expired: bool,
    /// How many messages have completed at the sender.
    pub completed: usize,
    /// The first that did not succeed.
    pub failure: Option<(usize, Status)>,
    /// One past the last message that was delivered as a receive, as an arrival, and run as an
    /// atomic.
    received: usize,
    arrived: usize,
    executed: usize,
    receives_failed: bool,
}

impl<'a> Ledger<'a> {
    pub fn new(plan: &'a Plan, index: usize, initial: [&'a [u8]; 2]) -> Self {
        let flow = &plan.flows[index];
        let none = vec![false; flow.messages.len()];
        Self {
            flow,
            initial,
            seen: none.clone(),
            refused: none.clone(),
            replied: none.clone(),
            committed: none,
            lone_rejects: plan.has_lone_rejects(),
            survived: false,
            requires_commits: plan.requires_commits(index),
            denied_a_commit: false,
            staged: plan.staged,
            dropped: None,
            rejected: None,
            expired: false,
            completed: 0,
            failure: None,
            received: 0,
            arrived: 0,
            executed: 0,
            receives_failed: false,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.completed == self.flow.messages.len()
    }

    pub fn has_flaw(&self, flaw: Flaw) -> bool {
        self.flow.messages.iter().any(|message| message.flaw == Some(flaw))
    }

    fn next(&self, from: usize, which: impl Fn(&Message) -> bool) -> Option<usize> {
        (from..self.flow.messages.len()).find(|&i| which(&self.flow.messages[i]))
    }

    fn is_settled(&self, i: usize) -> bool {
        self.committed[i] || !self.flow.messages[i].is_held_in(self.flow.settings.mode)
    }

    fn is_rejected_alone(&self, i: usize) -> bool {
        self.lone_rejects && self.refused[i]
    }

    fn check_placed(&self, i: usize, receiver: &Device) -> Checked {
        let range = self.flow.messages[i].range();
        let exact = receiver.memory[range.clone()] == self.initial[0][range];
        ensure!(exact, WrongBytes, "the receiver lacks the bytes of message {i}");
        Ok(())
    }

    /// The program is handed message `i`.
    fn show(&mut self, i: usize, len: u32, immediate: Option<u32>, receiver: &Device) -> Checked {
        let message = &self.flow.messages[i];
        let same = (len, immediate) == (message.len, message.immediate());
        ensure!(same, WrongBytes, "message {i} came with {len} bytes and {immediate:?}");
        let denied = self.failure == Some((i, Status::RemoteOperation));
        ensure!(!denied, FalseRejection, "message {i} was handed over after REM_OP_ERR");
        self.seen[i] = true;
        if self.has_shadow(i) { Ok(()) } else { self.check_placed(i, receiver) }
    }

    fn has_shadow(&self, i: usize) -> bool {
        let message = &self.flow.messages[i];
        let explicit = self.flow.settings.mode == CommitMode::Explicit;
        self.staged && explicit && message.writes() && message.len > 0
    }

    pub fn check_shadow(&self, i: usize, shadow: Option<Shadow>) -> Checked {
        let expected = self.has_shadow(i).then(|| &self.initial[0][self.flow.messages[i].range()]);
        let exact = shadow.as_ref().map(|shadow| &shadow[..]) == expected;
        ensure!(exact, WrongBytes, "message {i} has the wrong shadow");
        Ok(())
    }

    /// Checks that `range` is a whole WRITE in its turn, and says whether a commit published it.
    pub fn on_published(&self, range: Range<usize>) -> Checked<bool> {
        let i = self.next(0, |message| message.writes() && message.range() == range);
        let is_due = i.is_some_and(|i| self.committed[i] || !self.has_shadow(i));
        ensure!(is_due, WrongBytes, "{range:?} was published in part, or without a commit");
        Ok(i.is_some_and(|i| self.has_shadow(i)))
    }

    pub fn on_receive(&mut self, completion: &Completion, receiver: &Device) -> Checked {
        let i = completion.id as usize;
        let due = self.next(self.received, Message::takes_receive);
        ensure!(due == Some(i), Disorder, "receive {i} completed where {due:?} was due");
        self.received = i + 1;
        if completion.status != Status::Success {
            self.receives_failed |= !self.is_rejected_alone(i);
            return Ok(());
        }
        ensure!(!self.receives_failed, Disorder, "receive {i} succeeded after one had failed");
        self.show(i, completion.len, completion.immediate, receiver)?;
        if self.flow.settings.mode == CommitMode::Polled { self.on_commit(i) } else { Ok(()) }
    }

    /// Returns which message has arrived.
    pub fn on_arrival(&mut self, arrival: &Arrival, receiver: &Device) -> Checked<usize> {
        let due = self.next(self.arrived, |message| !message.fetches());
        let fits = due.is_some_and(|i| {
            let message = &self.flow.messages[i];
            let written = if let SendOp::Write { to, .. } = message.op { Some(to) } else { None };
            arrival.written == written
                && arrival.receive == message.takes_receive().then_some(i as u64)
        });
        ensure!(fits, Disorder, "{arrival:?} came where message {due:?} was due");
        let i = due.unwrap();
        self.arrived = i + 1;
        self.show(i, arrival.len, arrival.immediate, receiver).map(|()| i)
    }

    pub fn on_commit(&mut self, i: usize) -> Checked {
        let void = self.refused[i]
            || self.dropped.is_some_and(|dropped| dropped <= i)
            || !self.lone_rejects && self.rejected.is_some_and(|rejected| rejected <= i);
        ensure!(!void, FalseSuccess, "a commit covered message {i}, which is void");
        let denied = self.failure == Some((i, Status::RemoteOperation));
        ensure!(!denied, FalseRejection, "message {i} was committed after REM_OP_ERR");
        self.committed[i] = true;
        Ok(())
    }

    pub fn on_reject(&mut self, i: usize) {
        self.rejected.get_or_insert(i);
        self.refused[i] = true;
    }

    /// Checks what the responder has done since the last call.
    pub fn audit_responder(&mut self, receiver: &mut Device) -> Checked {
        for op in receiver.atomics.drain(..) {
            let due = self.next(self.executed, |m| matches!(m.op, SendOp::Atomic { .. }));
            let planned = |&i: &usize| matches!(self.flow.messages[i].op, SendOp::Atomic { op: due, .. } if due == op);
            let i = due.filter(planned);
            ensure!(i.is_some(), Disorder, "{op:?} ran where message {due:?} was due");
            self.executed = i.unwrap() + 1;
            let in_turn =
                (0..self.executed).all(|i| self.is_settled(i) || self.is_rejected_alone(i));
            ensure!(in_turn, Disorder, "atomic {i:?} ran ahead of a verdict");
        }
        for event in receiver.events.drain(..) {
            let justified = match event {
                Event::HoldExpired { .. } => {
                    self.expired = true;
                    self.flow.settings.hold_limit < CommitSettings::default().hold_limit
                }
                Event::AccessViolation => self.has_flaw(Flaw::WrongKey),
                Event::CommitRequired => {
                    self.denied_a_commit = true;
                    self.requires_commits
                }
                _ => false,
            };
            ensure!(justified, NeedlessFailure, "the responder raised {event:?}");
        }
        Ok(())
    }

    /// Takes a completion at the sender. Says whether it is the flow's first failure.
    pub fn on_completion(&mut self, completion: &Completion, ends: [&Device; 2]) -> Checked<bool> {
        let (i, status) = (completion.id as usize, completion.status);
        ensure!(i >= self.completed, Disorder, "message {i} completed twice");
        let unreported = self.completed..i;
        self.completed = i + 1;
        if self.failure.is_some() {
            let flushed = unreported.is_empty() && status == Status::Flushed;
            ensure!(flushed, Disorder, "message {i} ended as {status:?} after a failure");
            return Ok(false);
        }
        // Unsignalled work has succeeded once anything later completes.
        unreported.into_iter().try_for_each(|earlier| self.check_success(earlier, ends))?;
        if status == Status::Success {
            self.survived |= self.rejected.is_some_and(|rejected| rejected < i);
            return self.check_success(i, ends).map(|()| false);
        }
        if status == Status::RemoteOperation {
            let may_act = self.committed[i] || self.seen[i] && !self.refused[i];
            ensure!(!may_act, FalseRejection, "REM_OP_ERR for message {i}, which the program has");
            if self.is_rejected_alone(i) {
                return Ok(false);
            }
        }
        self.failure = Some((i, status));
        Ok(true)
    }

    fn check_success(&self, i: usize, [sender, receiver]: [&Device; 2]) -> Checked {
        let message = &self.flow.messages[i];
        ensure!(self.is_settled(i), FalseSuccess, "message {i} succeeded before its commit");
        let weaker = self.requires_commits && !message.fetches() && !self.committed[i];
        ensure!(!weaker, FalseSuccess, "message {i} required a commit, and succeeded without");
        ensure!(message.flaw.is_none(), FalseSuccess, "message {i} succeeded despite its flaw");
        let original = message.original.to_ne_bytes();
        let expected = match message.op {
            SendOp::Atomic { .. } => &original,
            SendOp::Read { from } if from.addr == message.addr => &self.initial[1][message.range()],
            // It reads back the message before it, which if staged and rejected changed nothing.
            SendOp::Read { .. } => {
                let unpublished = self.has_shadow(i - 1) && !self.committed[i - 1];
                &self.initial[usize::from(unpublished)][self.flow.messages[i - 1].range()]
            }
            _ => {
                let waiting = |r: &Completion| r.id == i as u64 && r.status == Status::Success;
                let reported = self.seen[i] || receiver.receives.iter().any(waiting);
                ensure!(reported || !message.takes_receive(), FalseSuccess, "{i} has no receive");
                return self.check_placed(i, receiver);
            }
        };
        let exact = sender.memory[message.range()] == *expected;
        ensure!(exact, WrongBytes, "message {i} succeeded with the wrong result");
        Ok(())
    }
}
