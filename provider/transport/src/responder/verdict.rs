//! How a hold ends: by commit, reject, expiry or the queue pair's failure.

use rfx_wire::Nak;

use super::keep_alive::KeepAlive;
use super::{Gap, Responder};
use crate::commit::{Closed, Held, Verdict};
use crate::host::Context;
use crate::time::sooner;
use crate::{CommitMode, Counter, Event, Host, Reason, Time, VerdictError};

impl Responder {
    /// Notes that the program is being shown message `seq`. False if the message is void.
    pub fn hand_over(&mut self, cx: &mut Context<impl Host>, seq: u64, as_arrival: bool) -> bool {
        if let Ok(Held { stages: [Some(_), seen @ None], .. }) = self.gate.show(seq, as_arrival) {
            *seen = Some(cx.host.clock());
        }
        if self.gate.settings().mode == CommitMode::Polled && self.gate.stands(seq).is_ok() {
            self.gate.commit_up_to(seq);
            self.carry_out_verdicts(cx);
        }
        let stands = self.gate.stands(seq).is_ok();
        if stands && as_arrival {
            self.reservations.set_in_use(seq..=seq, true);
        }
        stands
    }

    /// Commits polled arrival `seq`. With `earlier`, also those before it that have no owner.
    pub fn commit(
        &mut self,
        cx: &mut Context<impl Host>,
        seq: u64,
        earlier: bool,
    ) -> Result<(), VerdictError> {
        if earlier && self.gate.has_polled(seq) {
            self.gate.commit_up_to(seq);
        } else if earlier && self.is_closed() {
            self.reservations.set_in_use(0..=seq, false);
        }
        match self.decide(cx, seq, Verdict::Commit) {
            // Publishing it, or one before it, may have failed.
            Ok(()) | Err(VerdictError::Committed) => self.gate.stands(seq),
            Err(error) => Err(error),
        }
    }

    /// Commits polled arrival `seq` with a reply, which is left out unless the peer takes replies.
    pub fn commit_with_reply(
        &mut self,
        cx: &mut Context<impl Host>,
        seq: u64,
        reply: &[u8],
    ) -> Result<(), VerdictError> {
        let decided = self.gate.decide(seq, Verdict::Commit);
        if decided.is_ok() && cx.negotiation.peer_takes_replies() {
            self.gate.set_reply(seq, reply);
        }
        self.follow_verdict(cx, seq);
        decided.and_then(|()| self.gate.stands(seq))
    }

    pub fn decide(
        &mut self,
        cx: &mut Context<impl Host>,
        seq: u64,
        verdict: Verdict,
    ) -> Result<(), VerdictError> {
        let decided = self.gate.decide(seq, verdict);
        self.follow_verdict(cx, seq);
        decided
    }

    fn follow_verdict(&mut self, cx: &mut Context<impl Host>, seq: u64) {
        self.reservations.set_in_use(seq..=seq, false);
        self.carry_out_verdicts(cx);
    }

    /// Has each verdict take effect whose turn has come, and executes what waited for them.
    fn carry_out_verdicts(&mut self, cx: &mut Context<impl Host>) {
        while let Some(&Held { verdict: Some(verdict), since, .. }) = self.gate.oldest() {
            if verdict == Verdict::Commit
                && let Err(nak) = self.publish_oldest(cx)
            {
                return self.close_at_held(nak);
            }
            self.time_verdict(cx.host);
            match verdict {
                Verdict::Commit => {
                    cx.host.committed_after(cx.now - since);
                    cx.host.count(Counter::Committed);
                    self.owed.ack(self.hold.resending);
                }
                Verdict::RejectAlone(_) => {
                    cx.host.count(Counter::Rejected);
                    self.owed.ack(false);
                }
                Verdict::Reject(reason) => {
                    cx.host.count(Counter::Rejected);
                    self.close_at_held(Nak::RemoteOperation);
                    return self.explain(cx, reason, since);
                }
                Verdict::Dropped => {
                    cx.host.count(Counter::Rejected);
                    self.give_up();
                    return self.explain(cx, Reason::Dropped, since);
                }
            }
            self.gate.release_oldest();
            self.hold.on_verdict(cx.now);
            self.watch_for_stall(cx);
        }
        self.reservations.release_before(cx.host, self.gate.oldest_number());
        self.resume(cx);
    }

    /// Since when the peer has been kept waiting for its oldest message: for that message's
    /// verdict, or for another queue pair's verdict that frees the message's place.
    #[inline]
    pub(super) fn waiting_since(&self) -> Option<Time> {
        self.gate.oldest().map(|held| held.since).or(self.blocked_since)
    }

    #[inline(always)]
    pub fn deadline(&self) -> Option<Time> {
        let waits = self.is_waiting() || self.owed.nak_waits_until.is_some();
        if waits { self.deadline_of_wait() } else { self.reservations.stalls_at }
    }

    #[inline(never)]
    fn deadline_of_wait(&self) -> Option<Time> {
        let expiry = self.waiting_since().map(|since| self.expiry(since));
        let wait = expiry.or(self.owed.nak_waits_until).map(|end| end.min(self.hold.keep_alive_at));
        sooner(wait, self.reservations.stalls_at)
    }

    fn expiry(&self, waiting_since: Time) -> Time {
        waiting_since.max(self.hold.resumed_at) + self.gate.settings().hold_limit
    }

    pub fn on_resumed(&mut self, now: Time) {
        self.hold.resumed_at = now;
        let stalls_at = now + self.gate.settings().hold_limit / 2;
        self.reservations.stalls_at = self.reservations.stalls_at.and(Some(stalls_at));
    }

    /// Whether there is a [`Self::waiting_since`].
    #[inline(always)]
    pub(super) fn is_waiting(&self) -> bool {
        !self.gate.is_open() || self.blocked_since.is_some()
    }

    /// `sending` says whether this queue pair has sends outstanding, for the diagnosis.
    pub fn on_timeout(&mut self, cx: &mut Context<impl Host>, sending: bool) {
        self.end_stall(cx, sending);
        self.renew_wait(cx.now);
        self.owed.nak_waits_until.take_if(|until| *until <= cx.now);
        if self.owed.nak_waits_until.is_some() && self.hold.keep_alive_at <= cx.now {
            self.hold.keep_alive_at = cx.now + self.gate.settings().keep_alive_interval(cx.params);
            self.owed.ack(false);
        }
        let Some(since) = self.waiting_since() else { return };
        if self.expiry(since) <= cx.now {
            let seen = self.gate.oldest().is_some_and(|held| held.seen);
            cx.host.count(Counter::Expired);
            cx.host.raise(Event::HoldExpired { seen, sending });
            self.give_up();
            return self.explain(cx, Reason::Expired, since);
        }
        // A resend is of no use while there is no room for it.
        let gap = self.gap == Gap::Seen && self.backlog.len() < self.max_backlog;
        let (settings, reflects) = (self.gate.settings(), self.reflection.is_agreed(cx));
        let Some(keep_alive) = self.hold.keep_alive(cx.now, (settings, cx.params), gap, reflects)
        else {
            return;
        };
        if keep_alive == KeepAlive::ResultAndAck {
            self.read_atomic.repeat_read_ending_at(self.gate.frontier().0, cx.params.mtu);
        }
        self.owed.ack(false);
    }

    /// Ends the connection for a reason that is not the peer's request.
    #[cold]
    pub fn give_up(&mut self) {
        match self.gate.oldest() {
            _ if self.is_closed() => {}
            // The program may have applied what it saw, so we cannot promise that it did not.
            Some(held) if held.seen => self.close_at_held(Nak::InvalidRequest),
            Some(_) => self.close_at_held(Nak::RemoteOperation),
            None => self.close_at_next(self.blocked_since.and(Some(Nak::RemoteOperation))),
        }
    }

    /// As [`Self::give_up`], and no READ is served from memory any more.
    pub fn revoke(&mut self) {
        self.give_up();
        self.read_atomic.revoke();
        // A READ's response was to acknowledge all before it. Now an ACK or NAK has to.
        if let Some(Closed { nak: None, .. }) = self.gate.closed()
            && let Some((from, msn)) = self.read_atomic.oldest_unsent_read()
        {
            self.close(Closed { from, nak: None, msn });
            self.owed.ack(true);
        }
    }

    fn close_at_held(&mut self, nak: Nak) {
        if let Some(held) = self.gate.oldest() {
            let nak = Some((nak, held.last));
            self.close(Closed { from: held.first, nak, msn: held.msn_before });
        }
    }
}
