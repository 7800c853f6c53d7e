//! The program's side of the held ACK: settings and verdicts.

use std::time::Duration;

use rfx_wire::Service;

use super::{QueuePair, State};
use crate::{CommitMode, CommitSettings, Host, Reason, SettingsError, Time, VerdictError};

impl QueuePair {
    pub fn commit_settings(&self) -> CommitSettings {
        *self.responder.gate.settings()
    }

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
            self.negotiation.announce();
        }
        Ok(())
    }

    pub fn undecided(&self) -> usize {
        self.responder.gate.undecided()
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

    /// Whether message `seq` of this connection is committed.
    pub fn is_committed(&mut self, seq: u64) -> bool {
        self.responder.gate.find(seq).is_err_and(|error| error == VerdictError::Committed)
    }

    /// Commits arrival `seq` and all before it.
    pub fn commit(
        &mut self,
        now: Time,
        host: &mut impl Host,
        seq: u64,
    ) -> Result<(), VerdictError> {
        self.respond(now, host, |responder, cx| responder.commit(cx, seq))
    }

    /// Rejects the oldest undecided arrival. Unless rejects are lone, that ends the connection.
    pub fn reject(
        &mut self,
        now: Time,
        host: &mut impl Host,
        seq: u64,
        reason: Reason,
    ) -> Result<(), VerdictError> {
        self.respond(now, host, |responder, cx| responder.reject(cx, seq, reason))
    }

    /// Rejects arrival `seq` in its turn. No later commit covers it.
    pub fn abandon(
        &mut self,
        now: Time,
        host: &mut impl Host,
        seq: u64,
        reason: Reason,
    ) -> Result<(), VerdictError> {
        self.respond(now, host, |responder, cx| responder.abandon(cx, seq, reason))
    }
}
