//! What the requester makes of ACKs, NAKs and results.

use std::hint::cold_path;

use rfx_wire::{Extension, Nak, Operation, PacketView, Psn, RnrTimer, Syndrome};

use super::{Failed, Requester, Timer, overrun};
use crate::congestion::Backoff;
use crate::host::Context;
use crate::params::RNR_RETRY_FOREVER;
use crate::seq::Seq;
use crate::{Counter, Host, Progress, Status};

impl Requester {
    #[inline(always)]
    pub fn on_response(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &PacketView,
    ) -> Result<(), Failed> {
        match (packet.operation(), packet.aeth().map_or(Syndrome::ACK, |aeth| aeth.syndrome)) {
            (Some(Operation::Ack), syndrome) => self.on_answer(cx, packet.psn(), syndrome, 0),
            (Some(operation), Syndrome::Ack { .. }) => self.on_result(cx, operation, packet),
            _ => Ok(()),
        }
    }

    /// An ACK or a NAK. `reason` is what a report adds to a fatal NAK.
    #[inline(always)]
    pub fn on_answer(
        &mut self,
        cx: &mut Context<impl Host>,
        psn: Psn,
        syndrome: Syndrome,
        reason: u32,
    ) -> Result<(), Failed> {
        let seq = self.unacked.nearest(psn);
        if !matches!(syndrome, Syndrome::Ack { .. }) {
            return self.on_refusal(&mut cx.spill(), seq, syndrome, reason);
        }
        if !self.awaits(seq) {
            self.on_old_response(&mut cx.spill(), seq);
            Ok(())
        } else if self.acknowledge(cx, seq + 1)? {
            self.check_front(cx)
        } else {
            self.on_loss(&mut cx.spill())
        }
    }

    #[inline(always)]
    fn awaits(&self, seq: Seq) -> bool {
        (self.unacked..self.sent).contains(&seq)
    }

    #[cold]
    fn on_old_response(&mut self, cx: &mut Context<impl Host>, seq: Seq) {
        if seq + 1 == self.unacked {
            self.on_keep_alive(cx);
        }
    }

    /// A NAK of any kind, which acknowledges what came before its packet.
    #[cold]
    fn on_refusal(
        &mut self,
        cx: &mut Context<impl Host>,
        seq: Seq,
        syndrome: Syndrome,
        reason: u32,
    ) -> Result<(), Failed> {
        if matches!(syndrome, Syndrome::Reserved(_)) || !self.awaits(seq) {
            return Ok(());
        }
        match (self.acknowledge(cx, seq)?, syndrome) {
            (true, Syndrome::Nak(nak)) => self.on_nak(cx, nak, reason)?,
            (true, Syndrome::Rnr(timer)) => self.on_rnr(cx, timer)?,
            _ => return self.on_loss(cx),
        }
        self.check_front(cx)
    }

    /// A READ response or an atomic's ACK, which acknowledges what came before its packet.
    #[inline(never)]
    fn on_result(
        &mut self,
        cx: &mut Context<impl Host>,
        operation: Operation,
        packet: &PacketView,
    ) -> Result<(), Failed> {
        let seq = self.unacked.nearest(packet.psn());
        if !self.awaits(seq) {
            self.on_old_response(cx, seq);
            return Ok(());
        }
        if packet.has(Extension::Digest) {
            self.admit_result(cx, packet)?;
        }
        if !self.acknowledge(cx, seq)? {
            return self.on_loss(cx);
        }
        self.place_result(cx, operation, packet)?;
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
    #[inline(always)]
    pub(super) fn acknowledge(
        &mut self,
        cx: &mut Context<impl Host>,
        end: Seq,
    ) -> Result<bool, Failed> {
        let mut reached = self.unacked;
        while reached < end {
            let completed = self.queue.consume_front(
                #[inline(always)]
                |wqe| {
                    if wqe.fetches() {
                        cold_path();
                        return None;
                    }
                    if end < wqe.end {
                        cold_path();
                        reached = end;
                        return None;
                    }
                    reached = wqe.end;
                    self.done += Progress { bytes: wqe.len.into(), messages: 1 };
                    Some(
                        !wqe.is_signaled()
                            || cx.host.complete(wqe.completion(Status::Success)).is_ok(),
                    )
                },
            );
            let Some(had_room) = completed else { break };
            self.cursor -= usize::from(!cx.rarely(self.cursor == 0));
            if cx.rarely(self.stopwatch.is_some()) {
                self.stop_watch(cx.host, reached);
            }
            if !had_room {
                return Err(overrun(cx.host));
            }
        }
        if reached > self.unacked {
            self.note_progress(cx, reached);
        }
        Ok(reached >= end || self.queue.is_empty())
    }

    #[cold]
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

    /// Takes the result for the oldest unacknowledged packet.
    fn place_result(
        &mut self,
        cx: &mut Context<impl Host>,
        operation: Operation,
        packet: &PacketView,
    ) -> Result<(), Failed> {
        let Some(wqe) = self.queue.front() else { return Ok(()) };
        let original = packet.atomic_ack().map(u64::to_ne_bytes);
        let bytes = original.as_ref().map_or(packet.payload, |bytes| bytes);
        let (offset, len) = wqe.result_span(self.unacked, cx.params.mtu);
        let end = self.unacked + 1;
        // FIRST and MIDDLE are not told apart: rxe resumes a READ with MIDDLE.
        let fits = wqe.fetches()
            && wqe.is_atomic() != operation.is_read_response()
            && operation.position().is_last() == (end == wqe.end)
            && bytes.len() == len as usize;
        if !fits {
            if operation.is_read_response() {
                cx.report_unequal_mtu(bytes.len() as u32, operation.position().is_last());
            }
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
