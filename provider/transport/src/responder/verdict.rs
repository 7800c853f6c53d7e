//! How a hold ends: by commit, reject, expiry or the queue pair's failure.

use rfx_wire::Nak;

use super::gate::{Held, KeepAlive};
use super::{Closed, Gap, Responder, VerdictError};
use crate::host::Context;
use crate::limits::MAX_BACKLOG;
use crate::{CommitMode, Counter, Event, Host, Reason};

impl Responder {
    /// Notes that the program is being shown message `seq`. False if the message is void.
    pub fn hand_over(&mut self, cx: &mut Context<impl Host>, seq: u64, as_arrival: bool) -> bool {
        match self.gate.find(seq) {
            Ok(held) => {
                if let [Some(_), seen @ None] = &mut held.stages {
                    *seen = Some(cx.host.clock());
                }
                held.seen = true;
                held.reported |= as_arrival;
            }
            Err(error) => return error == VerdictError::Committed,
        }
        self.gate.settings().mode != CommitMode::Polled || self.commit_through(cx, seq).is_ok()
    }

    pub fn commit(&mut self, cx: &mut Context<impl Host>, seq: u64) -> Result<(), VerdictError> {
        match self.check_reported(seq) {
            Ok(()) => self.commit_through(cx, seq),
            Err(VerdictError::Committed) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub fn reject(
        &mut self,
        cx: &mut Context<impl Host>,
        seq: u64,
        reason: Reason,
    ) -> Result<(), VerdictError> {
        self.check_reported(seq)?;
        if seq != self.gate.oldest_seq() {
            return Err(VerdictError::OutOfTurn);
        }
        self.abandon(cx, seq, reason)
    }

    /// Rejects message `seq` once all before it are committed.
    pub fn abandon(
        &mut self,
        cx: &mut Context<impl Host>,
        seq: u64,
        reason: Reason,
    ) -> Result<(), VerdictError> {
        self.gate.find(seq)?.abandoned.get_or_insert(reason);
        self.reject_if_abandoned(cx);
        self.resume(cx);
        Ok(())
    }

    /// `sending` says whether this queue pair has sends outstanding, for the diagnosis.
    pub fn on_timeout(&mut self, cx: &mut Context<impl Host>, sending: bool) {
        if self.gate.expiry().is_some_and(|expiry| expiry <= cx.now) {
            let seen = self.gate.oldest().is_some_and(|held| held.seen);
            cx.host.count(Counter::Expired);
            cx.host.raise(Event::HoldExpired { seen, sending });
            self.give_up();
            return self.explain(Reason::Expired);
        }
        // A resend is of no use while there is no room for it.
        let gap = self.gap == Gap::Seen && self.backlog.len() < MAX_BACKLOG;
        let reflects = self.reflection.is_agreed(cx);
        let Some(keep_alive) = self.gate.keep_alive(cx.now, cx.params, gap, reflects) else {
            return;
        };
        if keep_alive == KeepAlive::ResultAndAck {
            self.fetches.repeat_read_ending_at(self.frontier().0, cx.params.mtu);
        }
        self.owed.ack(false);
    }

    /// Ends the connection for a reason that is not the peer's request.
    pub fn give_up(&mut self) {
        match self.gate.oldest() {
            _ if self.is_closed() => {}
            // The program may have applied what it saw, so we cannot promise that it did not.
            Some(held) if held.seen => self.close_at_held(Nak::InvalidRequest),
            Some(_) => self.close_at_held(Nak::RemoteOperation),
            None => self.close_at_next(None),
        }
    }

    /// As [`Self::give_up`], and no READ is served from memory any more.
    pub fn revoke(&mut self) {
        self.give_up();
        self.fetches.revoke();
        // A READ's response was to acknowledge all before it. Now an ACK or NAK has to.
        if let Some(Closed { nak: None, .. }) = self.closed
            && let Some((from, msn)) = self.fetches.oldest_unsent_read()
        {
            self.close(Closed { from, nak: None, msn });
            self.owed.ack(true);
        }
    }

    fn check_reported(&mut self, seq: u64) -> Result<(), VerdictError> {
        if self.gate.find(seq)?.reported { Ok(()) } else { Err(VerdictError::Unknown) }
    }

    fn commit_through(
        &mut self,
        cx: &mut Context<impl Host>,
        seq: u64,
    ) -> Result<(), VerdictError> {
        while self.gate.oldest_seq() <= seq {
            if self.is_closed() {
                return Err(VerdictError::Void);
            }
            if let Err(nak) = self.publish_oldest(cx) {
                self.close_at_held(nak);
                return Err(VerdictError::Void);
            }
            self.time_verdict(cx.host);
            if let Some(held) = self.gate.oldest() {
                cx.host.committed_after(cx.now - held.since);
            }
            let twice = self.gate.commit_oldest(cx.now);
            self.owed.ack(twice);
            cx.host.count(Counter::Committed);
            self.reject_if_abandoned(cx);
        }
        self.resume(cx);
        // It may itself have been abandoned, and rejected alone.
        match self.gate.find(seq) {
            Err(VerdictError::Committed) => Ok(()),
            _ => Err(VerdictError::Void),
        }
    }

    fn reject_if_abandoned(&mut self, cx: &mut Context<impl Host>) {
        while let Some(&Held { abandoned: Some(reason), last, marks, .. }) = self.gate.oldest() {
            cx.host.count(Counter::Rejected);
            self.time_verdict(cx.host);
            if self.fails_alone(marks) {
                self.gate.reject_oldest(cx.now);
                self.reject_alone(last, reason);
            } else {
                self.close_at_held(Nak::RemoteOperation);
                self.explain(reason);
            }
        }
    }

    fn close_at_held(&mut self, nak: Nak) {
        if let Some(&held) = self.gate.oldest() {
            let nak = Some((nak, held.last));
            self.close(Closed { from: held.first, nak, msn: held.msn_before });
        }
    }
}
