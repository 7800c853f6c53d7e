//! What the requester makes of ACKs, NAKs and results.

use rfx_wire::{Nak, Operation, Packet, RnrTimer, Syndrome};

use super::{Failed, Requester, Timer};
use crate::congestion::Backoff;
use crate::host::Context;
use crate::params::RNR_RETRY_FOREVER;
use crate::seq::Seq;
use crate::{Counter, Host, Status};

impl Requester {
    #[inline]
    pub fn on_response(
        &mut self,
        cx: &mut Context<impl Host>,
        operation: Operation,
        packet: &Packet,
    ) -> Result<(), Failed> {
        self.on_answer(cx, operation, packet, 0)
    }

    /// `reason` is what a report adds to a fatal NAK.
    pub(super) fn on_answer(
        &mut self,
        cx: &mut Context<impl Host>,
        operation: Operation,
        packet: &Packet,
        reason: u32,
    ) -> Result<(), Failed> {
        let syndrome = packet.headers.aeth.map_or(Syndrome::ACK, |aeth| aeth.syndrome);
        let positive = matches!(syndrome, Syndrome::Ack { .. });
        let seq = self.unacked.nearest(packet.headers.bth.psn);
        if positive && seq + 1 == self.unacked {
            self.on_keep_alive(cx);
        }
        let meaningless =
            matches!(syndrome, Syndrome::Reserved(_)) || !positive && operation != Operation::Ack;
        if meaningless || !(self.unacked..self.sent).contains(&seq) {
            return Ok(());
        }

        if packet.headers.digest.is_some() {
            self.admit_result(cx, packet)?;
        }

        // Every response acknowledges what came before it, and an ACK its own packet too.
        let end = if positive && operation == Operation::Ack { seq + 1 } else { seq };
        if !self.acknowledge(cx, end)? {
            return self.on_loss(cx);
        }
        match syndrome {
            Syndrome::Nak(nak) => self.on_nak(cx, nak, reason)?,
            Syndrome::Rnr(timer) => self.on_rnr(cx, timer)?,
            _ if operation != Operation::Ack => self.on_result(cx, operation, packet)?,
            _ => {}
        }
        self.check_front(cx)
    }

    /// The last ACK again: the responder is alive, and may be waiting for its program's verdict.
    pub fn on_keep_alive(&mut self, cx: &mut Context<impl Host>) {
        if matches!(self.timer, Some(Timer::Ack(_))) {
            (self.retries, self.kept_waiting) = (0, true);
            self.restart_timer(cx);
            self.on_sign_of_life();
            self.tell_backoff(cx.now, Backoff::be_patient);
        }
    }

    /// Acknowledges all before `end`. Stops, and returns false, at a READ or atomic: the
    /// responder is past it, so its result was lost.
    pub(super) fn acknowledge(
        &mut self,
        cx: &mut Context<impl Host>,
        end: Seq,
    ) -> Result<bool, Failed> {
        let mut reached = self.unacked;
        while let Some(wqe) = self.queue.front().filter(|wqe| reached < end && !wqe.fetches()) {
            reached = end.min(wqe.end);
            self.complete_if_ended(cx, reached, Status::Success, 0)?;
        }
        if reached > self.unacked {
            self.note_progress(cx, reached);
        }
        Ok(reached >= end || self.queue.is_empty())
    }

    pub(super) fn on_loss(&mut self, cx: &mut Context<impl Host>) -> Result<(), Failed> {
        self.check_front(cx)?;
        if self.recovering {
            // What was sent before we went back is still arriving.
            self.tell_backoff(cx.now, |_| {});
            return Ok(());
        }
        self.back_off(cx.now, false);
        self.retry(cx)
    }

    fn on_nak(&mut self, cx: &mut Context<impl Host>, nak: Nak, reason: u32) -> Result<(), Failed> {
        cx.host.count(Counter::NakReceived);
        let status = match nak {
            Nak::Sequence => return self.on_loss(cx),
            Nak::InvalidRequest => Status::RemoteInvalidRequest,
            Nak::RemoteAccess => Status::RemoteAccess,
            Nak::RemoteOperation => Status::RemoteOperation,
        };
        Err(self.fail_because(cx, status, reason))
    }

    fn on_rnr(&mut self, cx: &mut Context<impl Host>, timer: RnrTimer) -> Result<(), Failed> {
        cx.host.count(Counter::RnrReceived);
        if matches!(self.timer, Some(Timer::Rnr(_))) {
            return Ok(());
        }
        if cx.params.rnr_retry != RNR_RETRY_FOREVER {
            if self.rnr_retries >= cx.params.rnr_retry {
                return Err(self.fail(cx, Status::RnrRetryExceeded));
            }
            self.rnr_retries += 1;
        }
        self.retries = 0;
        self.on_sign_of_life();
        self.go_back();
        self.timer = Some(Timer::Rnr(cx.now + timer.duration()));
        Ok(())
    }

    /// A READ response or an atomic's ACK for the oldest unacknowledged packet.
    fn on_result(
        &mut self,
        cx: &mut Context<impl Host>,
        operation: Operation,
        packet: &Packet,
    ) -> Result<(), Failed> {
        let Some(wqe) = self.queue.front() else { return Ok(()) };
        let original = packet.headers.atomic_ack.map(u64::to_ne_bytes);
        let bytes = original.as_ref().map_or(packet.payload, |bytes| bytes);
        let (offset, len) = wqe.result_span(self.unacked, cx.params.mtu);
        let end = self.unacked + 1;
        // FIRST and MIDDLE are not told apart: rxe resumes a READ with MIDDLE.
        let fits = wqe.fetches()
            && wqe.is_atomic() != operation.is_read_response()
            && operation.position().is_last() == (end == wqe.end)
            && bytes.len() == len as usize;
        if !fits {
            return Err(self.fail(cx, Status::BadResponse));
        }
        if wqe.place(cx.host, offset, bytes).is_err() {
            return Err(self.fail(cx, Status::LocalProtection));
        }
        if cx.digest.checks(packet) {
            self.read_back(cx, offset, bytes, packet)?;
        }
        self.advance(cx, end)
    }
}
