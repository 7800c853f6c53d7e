//! A message in the program's hands, and its verdict.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;

use rfx_transport::session::Fate;

use super::intake::{Mail, Shared};
use crate::error::at_most;
use crate::limits::MAX_REPLY;
use crate::message::{MessageId, Verdict};
use crate::{Error, Reason};

/// A message whose sender is waiting for a verdict. It dereferences to its bytes.
///
/// Any task can decide it, in any order. One sender learns its verdicts in the order of its messages,
/// so none may wait for a later message of that sender. Dropping it makes its outcome unknown.
///
/// A verdict fails if its reply is too long or its reason too high, and is then given without that.
/// It also fails if the sender is a verbs program whose connection has ended.
///
/// ```no_run
/// # use rfx_rnic::message::{Message, Receiver};
/// # use std::io::Write;
/// # fn run(receiver: Receiver, mut log: std::fs::File) -> Result<(), Box<dyn std::error::Error>> {
/// let group = receiver.recv_many_blocking(256)?;
/// group.iter().try_for_each(|message| log.write_all(message))?;
/// log.sync_data()?;
/// Message::commit_all(group)?;
/// # Ok(()) }
/// ```
#[must_use = "dropping a message makes its outcome unknown"]
pub struct Message {
    pub(super) shared: Arc<Shared>,
    pub(super) mail: Mail,
    pub(super) is_decided: bool,
}

impl Message {
    /// What its sender [asks](crate::message::Sender::ask) about if the outcome is unknown. Store it with
    /// the data. A verbs program's messages have none.
    pub fn id(&self) -> Option<MessageId> {
        self.mail.id
    }

    /// The address and port of the connection that it came by.
    pub fn peer_addr(&self) -> SocketAddr {
        self.mail.link.peer
    }

    /// Takes its bytes, without a copy, and leaves it empty.
    pub fn take_bytes(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.mail.bytes)
    }

    /// Commits it, with no reply.
    pub fn commit(self) -> Result<(), Error> {
        self.decide(Verdict::Commit(Vec::new()))
    }

    /// Commits it, with a reply of up to [`MAX_REPLY`] bytes.
    pub fn commit_with(self, reply: impl Into<Vec<u8>>) -> Result<(), Error> {
        self.decide(Verdict::Commit(reply.into()))
    }

    /// Rejects it, with a code of the program's own. That ends a verbs program's connection.
    pub fn reject(self, reason: u32) -> Result<(), Error> {
        self.decide(Verdict::Reject(reason))
    }

    /// Commits or rejects it.
    pub fn decide(self, verdict: Verdict) -> Result<(), Error> {
        Self::decide_all([(self, verdict)])
    }

    /// Commits a group, with one ACK for each sender.
    pub fn commit_all(messages: impl IntoIterator<Item = Self>) -> Result<(), Error> {
        Self::decide_all(messages.into_iter().map(|message| (message, Verdict::Commit(Vec::new()))))
    }

    /// Gives each of a group its verdict. If any fails, the rest are given all the same.
    pub fn decide_all(verdicts: impl IntoIterator<Item = (Self, Verdict)>) -> Result<(), Error> {
        let mut outcome = Ok(());
        let checked = verdicts.into_iter().filter(|(message, _)| !message.is_decided).map(
            |(message, verdict)| {
                let (fate, check) = fate_of(verdict);
                outcome = std::mem::replace(&mut outcome, Ok(())).and(check);
                (message, fate)
            },
        );
        let mut group: smallvec::SmallVec<[_; 1]> = checked.collect();
        group.iter_mut().for_each(|(message, _)| message.is_decided = true);
        let runs = group.chunk_by(|a, b| Arc::ptr_eq(&a.0.shared, &b.0.shared));
        runs.map(|run| run[0].0.shared.decide(run.iter().map(|(it, fate)| (&it.mail, fate))))
            .fold(outcome, Result::and)
    }
}

/// What is wrong with a verdict is left out of it. Or a program that overlooks the error would have
/// applied a message whose sender never learns so.
pub(super) fn fate_of(verdict: Verdict) -> (Fate, Result<(), Error>) {
    match verdict {
        Verdict::Commit(reply) => {
            let check = at_most("the reply's length", reply.len(), MAX_REPLY);
            (Fate::Committed(if check.is_ok() { reply } else { Vec::new() }), check)
        }
        Verdict::Reject(code) => {
            let check = at_most("a reject's reason", code, Reason::MAX_PROGRAM_CODE);
            (Fate::Rejected(if check.is_ok() { code } else { 0 }), check)
        }
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.mail.bytes
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if !self.is_decided {
            // It fails only if nobody is left to tell.
            let _ = self.shared.decide([(&self.mail, &Fate::Unknown)].into_iter());
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}
