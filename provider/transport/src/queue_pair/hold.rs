//! The program's side of the held ACK: settings and verdicts.

use std::time::Duration;

use rfx_wire::Service;

use super::{QueuePair, State};
use crate::commit::Verdict;
use crate::limits::MAX_REPLY;
use crate::{CommitMode, CommitSettings, Floor, Host, Reason, SettingsError, Time, VerdictError};

impl QueuePair {
    pub fn commit_settings(&self) -> CommitSettings {
        let settings = *self.responder.gate.settings();
        if self.service == Service::Rc { self.floor.raise(settings) } else { settings }
    }

    /// Has it meet `floor` from now on, whatever is set. Call it before any work is posted.
    ///
    /// Only RC can, so on other types all work that the floor is about fails.
    pub fn set_floor(&mut self, floor: Floor) {
        self.floor = floor;
        self.keep_digest_floor();
    }

    /// What is required in them is never less than the floor.
    pub fn set_commit_settings(
        &mut self,
        now: Time,
        host: &mut impl Host,
        settings: CommitSettings,
    ) -> Result<(), SettingsError> {
        if self.service != Service::Rc && settings.mode != CommitMode::Off {
            return Err(SettingsError::OutOfRange("only an RC queue pair can hold its ACKs"));
        }
        if self.service != Service::Rc && !settings.marks().is_empty() {
            return Err(SettingsError::OutOfRange("only an RC queue pair has reflection"));
        }
        let changes_mode = settings.mode != self.commit_settings().mode;
        self.respond(now, host, |responder, cx| {
            responder.gate.configure(settings).map(|()| responder.resume(cx))
        })?;
        if changes_mode && self.state != State::Error {
            self.expect_anything();
            self.negotiation.announce();
        }
        Ok(())
    }

    pub fn undecided(&self) -> usize {
        self.responder.gate.undecided()
    }

    /// Whether a send awaits its ACK, or a message its verdict.
    pub fn has_open_outcomes(&self) -> bool {
        self.requester.outstanding() > 0 || self.undecided() > 0
    }

    /// This process has been stopped, and so could give no verdict. The hold limit starts anew.
    pub fn on_resumed(&mut self, now: Time) {
        self.responder.on_resumed(now);
    }

    /// How long a hold can last, whichever kind of device the peer is.
    pub fn peer_wait(&self) -> Duration {
        self.responder.gate.settings().peer_wait(&self.params)
    }

    /// Call this as the program is handed the receive completion of held message `seq`. In polled
    /// mode, that commits it. If this returns false, hand over a flushed completion instead.
    pub fn hand_over_receive(&mut self, now: Time, host: &mut impl Host, seq: u64) -> bool {
        self.respond(now, host, |responder, cx| responder.hand_over(cx, seq, false))
    }

    /// Call this as the program is handed arrival `seq`. If it returns false, drop the arrival.
    pub fn hand_over_arrival(&mut self, now: Time, host: &mut impl Host, seq: u64) -> bool {
        self.respond(now, host, |responder, cx| responder.hand_over(cx, seq, true))
    }

    /// Whether message `seq` of this connection is committed, and all before it are decided.
    pub fn is_committed(&self, seq: u64) -> bool {
        self.responder.gate.is_committed(seq)
    }

    /// While polled arrival `seq` is owned, [`Self::commit`] of a later one leaves it alone.
    pub fn set_owned(&mut self, seq: u64, owned: bool) {
        self.responder.gate.set_owned(seq, owned);
    }

    /// Commits arrival `seq`, and all before it that are polled and have no verdict and no owner.
    ///
    /// Like every verdict, it takes effect once all earlier arrivals have theirs.
    pub fn commit(
        &mut self,
        now: Time,
        host: &mut impl Host,
        seq: u64,
    ) -> Result<(), VerdictError> {
        self.respond(now, host, |responder, cx| responder.commit(cx, seq, true))
    }

    /// Commits arrival `seq` and no other.
    pub fn commit_one(
        &mut self,
        now: Time,
        host: &mut impl Host,
        seq: u64,
    ) -> Result<(), VerdictError> {
        self.respond(now, host, |responder, cx| responder.commit(cx, seq, false))
    }

    /// As [`Self::commit_one`], and the sender gets `reply` with its completion. An empty one is
    /// none, and a peer that takes no replies gets a plain commit.
    ///
    /// Fails with [`VerdictError::Committed`] if an earlier commit leaves no way to send the reply.
    pub fn commit_with_reply(
        &mut self,
        now: Time,
        host: &mut impl Host,
        seq: u64,
        reply: &[u8],
    ) -> Result<(), VerdictError> {
        match reply.len() {
            0 => self.commit_one(now, host, seq),
            1..=MAX_REPLY => {
                self.respond(now, host, |responder, cx| responder.commit_with_reply(cx, seq, reply))
            }
            _ => Err(VerdictError::ReplyTooLong),
        }
    }

    /// Rejects arrival `seq`. Unless rejects are lone, that ends the connection.
    pub fn reject(
        &mut self,
        now: Time,
        host: &mut impl Host,
        seq: u64,
        reason: Reason,
    ) -> Result<(), VerdictError> {
        self.respond(now, host, |responder, cx| responder.decide(cx, seq, Verdict::Reject(reason)))
    }

    /// The program has let go of arrival `seq` without a verdict. That ends the connection, and its
    /// sender learns only that the outcome is unknown.
    pub fn abandon(
        &mut self,
        now: Time,
        host: &mut impl Host,
        seq: u64,
    ) -> Result<(), VerdictError> {
        self.respond(now, host, |responder, cx| responder.decide(cx, seq, Verdict::Dropped))
    }
}
