//! How a hold ends: by commit, reject, expiry or the queue pair's failure.

use rfx_wire::Nak;

use super::gate::KeepAlive;
use super::{Closed, Gap, Responder, VerdictError};
use crate::host::Context;
use crate::limits::MAX_BACKLOG;
use crate::{CommitMode, Counter, Event, Host};

impl Responder {
    /// Notes that the program is being shown message `seq`. False if the message is void.
    pub fn hand_over(&mut self, cx: &mut Context<impl Host>, seq: u64, as_arrival: bool) -> bool {
        match self.gate.find(seq) {
            Ok(held) => {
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

    pub fn reject(&mut self, cx: &mut Context<impl Host>, seq: u64) -> Result<(), VerdictError> {
        self.check_reported(seq)?;
        if seq != self.gate.oldest_seq() {
            return Err(VerdictError::OutOfTurn);
        }
        self.abandon(cx, seq)
    }

    /// Rejects message `seq` once all before it are committed.
    pub fn abandon(&mut self, cx: &mut Context<impl Host>, seq: u64) -> Result<(), VerdictError> {
        self.gate.find(seq)?.abandoned = true;
        self.reject_if_abandoned(cx);
        Ok(())
    }

    /// `sending` says whether this queue pair has sends outstanding, for the diagnosis.
    pub fn on_timeout(&mut self, cx: &mut Context<impl Host>, sending: bool) {
        if self.gate.expiry().is_some_and(|expiry| expiry <= cx.now) {
            let seen = self.gate.oldest().is_some_and(|held| held.seen);
            cx.host.count(Counter::Expired);
            cx.host.raise(Event::HoldExpired { seen, sending });
            return self.give_up();
        }
        // A resend is of no use while there is no room for it.
        let gap = self.gap == Gap::Seen && self.backlog.len() < MAX_BACKLOG;
        let Some(keep_alive) = self.gate.keep_alive(cx.now, cx.params, gap) else { return };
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
            let twice = self.gate.commit_oldest(cx.now);
            self.owed.ack(twice);
            cx.host.count(Counter::Committed);
            self.reject_if_abandoned(cx);
        }
        self.resume(cx);
        Ok(())
    }

    fn reject_if_abandoned(&mut self, cx: &mut Context<impl Host>) {
        if self.gate.oldest().is_some_and(|held| held.abandoned) {
            cx.host.count(Counter::Rejected);
            self.close_at_held(Nak::RemoteOperation);
        }
    }

    fn close_at_held(&mut self, nak: Nak) {
        if let Some(&held) = self.gate.oldest() {
            let nak = Some((nak, held.last));
            self.close(Closed { from: held.first, nak, msn: held.msn_before });
        }
    }
}
