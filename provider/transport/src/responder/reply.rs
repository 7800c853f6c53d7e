//! Choosing the next response. The gate has the last word on each.

use std::hint::cold_path;

use rfx_wire::{Aeth, Headers, Msn, Nak, Operation, Syndrome};

use super::read_atomic::Vanished;
use super::{Gap, Responder};
use crate::commit::Closed;
use crate::host::Context;
use crate::seq::Seq;
use crate::{CommitMode, Counter, Event, Host, Pending, Time};

/// The answers that are due. Their PSNs are chosen when they are sent, which coalesces them.
#[derive(Debug, Default)]
pub(super) struct PendingAcks {
    acks: u8,
    /// Where the ACKs stop, if short of the frontier.
    only: Option<(Seq, Msn)>,
    /// The ACK that the result after it stands in for, until that has started.
    left_to_result: Option<(Seq, Msn)>,
    pub rnr: bool,
    pub fatal: bool,
    /// The fatal NAK has a reason, and waits this long to hear whether the peer can be told it.
    pub nak_waits_until: Option<Time>,
}

impl PendingAcks {
    /// A second ACK frees an rxe that took the first in the middle of a retransmission.
    #[inline]
    pub fn ack(&mut self, twice: bool) {
        self.acks = self.acks.max(1 + u8::from(twice));
        self.only = None;
    }

    /// As [`Self::ack`], but no further than `only` unless more is owed already.
    pub fn ack_duplicate(&mut self, only: Option<(Seq, Msn)>, twice: bool) {
        let only = match (self.acks, self.only, only) {
            (0, _, only) => only,
            (_, Some(old), Some(new)) => Some(if old.0 > new.0 { old } else { new }),
            _ => None,
        };
        self.ack(twice);
        self.only = only;
    }

    pub fn is_one_ack_at_most(&self) -> bool {
        let has_nak = self.rnr || self.fatal || self.nak_waits_until.is_some();
        self.acks <= 1 && self.only.is_none() && !has_nak
    }

    /// As [`Self::ack`], if [no more than one](Self::is_one_ack_at_most) is owed.
    #[inline(always)]
    pub fn ack_as_usual(&mut self) {
        self.acks = 1;
    }

    pub fn cancel_ack(&mut self) {
        self.acks = 0;
    }

    /// A commit's ACK stays owed; it goes out ahead of the NAK.
    pub fn close(&mut self, nak: bool) {
        (self.only, self.rnr, self.fatal) = (None, false, nak);
        self.nak_waits_until = None;
    }

    #[inline]
    fn fatal_is_due(&self) -> bool {
        self.fatal && self.nak_waits_until.is_none()
    }
}

impl Responder {
    #[inline(always)]
    pub fn pending(&self) -> Pending {
        if self.has_results() {
            if self.read_atomic.is_stalled() { Pending::Nothing } else { Pending::Packets }
        } else if self.has_nak() {
            Pending::Packets
        } else if self.owed.acks == 0 {
            Pending::Nothing
        } else if self.gate.settings().mode == CommitMode::Off && !self.is_closed() {
            Pending::Ack
        } else {
            Pending::Packets
        }
    }

    #[inline(always)]
    fn has_nak(&self) -> bool {
        let PendingAcks { rnr, fatal, .. } = self.owed;
        // These are rare, so one branch passes over them all.
        (rnr | fatal | self.hold.pending_nak.is_some() | (self.gap == Gap::Seen))
            && self.nak_is_due()
    }

    #[cold]
    fn nak_is_due(&self) -> bool {
        self.owed.rnr
            || self.owed.fatal_is_due()
            || self.hold.pending_nak.is_some()
            || self.gap_is_due()
    }

    /// Whether the result of a READ or atomic has packets left to send.
    #[inline]
    pub fn has_results(&self) -> bool {
        self.read_atomic.is_streaming()
    }

    /// Whether an ACK has yet to be sent. A usual responder owes nothing else.
    #[inline(always)]
    pub fn owes_ack(&self) -> bool {
        self.owed.acks > 0
    }

    /// Whether an ACK or a fatal NAK has yet to be sent.
    pub fn owes_answer(&self) -> bool {
        self.owed.acks > 0 || self.owed.fatal || self.result_has_ack()
    }

    /// Whether the next response is one that no window or pacer should hold back.
    #[inline(always)]
    pub fn answer_is_next(&self) -> bool {
        match self.read_atomic.is_streaming() {
            true => self.result_has_ack(),
            false => self.owed.acks > 0 || self.has_nak(),
        }
    }

    /// The result of the next packet will acknowledge all before it.
    pub(super) fn leave_ack_to_result(&mut self) {
        let (seq, msn) = self.gate.frontier();
        if self.owed.acks > 0 && !self.read_atomic.has_result_at(seq) {
            self.owed.left_to_result = Some((seq, msn));
        }
        self.owed.cancel_ack();
    }

    #[inline]
    fn result_has_ack(&self) -> bool {
        self.owed.left_to_result.is_some_and(|(seq, _)| self.read_atomic.starts_next(seq + 1))
    }

    /// Has the latest ACK sent again, and the NAK that ended the connection.
    pub fn repeat_answer(&mut self) {
        self.gate.list_again();
        self.owed.ack(false);
        self.owed.fatal = self.gate.closed().is_some_and(|closed| closed.nak.is_some());
    }

    /// Call it if an [answer is next](Self::answer_is_next).
    #[inline(always)]
    pub fn transmit_answer(
        &mut self,
        cx: &mut Context<impl Host>,
        buffer: &mut [u8],
    ) -> Option<usize> {
        let is_plain = !cx.rarely(self.has_results() || !self.reflection.outgoing.is_empty());
        if is_plain
            && self.owed.acks > 0
            && let Some(len) = self.transmit_ack(cx, buffer)
        {
            return len;
        }
        self.transmit_other_answer(&mut cx.spill(), is_plain, buffer)
    }

    /// A READ's result would acknowledge what came before it, but may have to wait for a window or a
    /// pacer. So this writes that ACK by itself. If no result was queued before this call, as
    /// `was_plain` shows, the result is a repeat that stands in for the ACK, and goes at once.
    #[cold]
    fn transmit_other_answer(
        &mut self,
        cx: &mut Context<impl Host>,
        was_plain: bool,
        buffer: &mut [u8],
    ) -> Option<usize> {
        if was_plain || !self.has_results() {
            return self.transmit(cx, buffer);
        }
        let (seq, msn) = self.owed.left_to_result.take()?;
        self.emit(cx, seq, Aeth { syndrome: Syndrome::ACK, msn }, buffer)
    }

    /// Writes an ACK that is owed, as [`Self::emit`] does. Returns `None` if the result of a READ or
    /// atomic is to stand in for it.
    #[inline(always)]
    fn transmit_ack(
        &mut self,
        cx: &mut Context<impl Host>,
        buffer: &mut [u8],
    ) -> Option<Option<usize>> {
        self.owed.acks -= 1;
        let (seq, msn) = cx.rare(self.owed.only).unwrap_or_else(|| self.ack_target());
        let aeth = Aeth { syndrome: Syndrome::ACK, msn };
        if cx.rarely(self.must_report(cx)) {
            Some(self.emit(&cx.spill(), seq, aeth, buffer))
        } else if self.read_atomic.repeat_instead_of_ack(seq, cx.params.mtu) {
            None
        } else {
            Some(self.emit_standard(cx, seq, aeth, buffer))
        }
    }

    /// Writes the next response, if one is due.
    pub fn transmit(&mut self, cx: &mut Context<impl Host>, buffer: &mut [u8]) -> Option<usize> {
        loop {
            // Results go first: nothing may come between the packets of a READ response.
            if self.read_atomic.is_streaming() {
                if self.read_atomic.is_stalled() {
                    return None;
                }
                match self.transmit_result(cx, buffer) {
                    Some(len) => return Some(len),
                    None => continue,
                }
            }
            // Times go ahead of the ACK that completes their message.
            if !self.reflection.outgoing.is_empty()
                && self.owes_answer()
                && let Some(times) = self.reflection.outgoing.pop_front()
            {
                return Some(times.emit(cx.params.dest_qp, buffer));
            }
            if self.owed.acks == 0 {
                return self.transmit_nak(cx, buffer);
            }
            if let Some(len) = self.transmit_ack(cx, buffer) {
                return len;
            }
        }
    }

    #[inline(never)]
    fn transmit_result(&mut self, cx: &mut Context<impl Host>, buffer: &mut [u8]) -> Option<usize> {
        match self.read_atomic.transmit(cx, &self.gate, buffer) {
            Ok(len) => {
                self.resume(cx);
                len
            }
            Err(Vanished { seq }) => {
                cx.host.raise(Event::AccessViolation);
                self.close(Closed {
                    from: seq,
                    nak: Some((Nak::RemoteAccess, seq)),
                    msn: self.gate.msn(),
                });
                None
            }
        }
    }

    /// A sequence NAK acknowledges all before the gap, so all of that must be decided.
    #[inline]
    fn gap_is_due(&self) -> bool {
        self.gap == Gap::Seen && self.gate.is_open() && self.backlog.is_empty()
    }

    #[cold]
    fn transmit_nak(&mut self, cx: &mut Context<impl Host>, buffer: &mut [u8]) -> Option<usize> {
        let (seq, aeth) = self.next_nak(cx)?;
        self.emit(cx, seq, aeth, buffer)
    }

    /// Every NAK is for the packet after the frontier, or for the message that failed.
    fn next_nak(&mut self, cx: &mut Context<impl Host>) -> Option<(Seq, Aeth)> {
        let (frontier, msn) = self.gate.frontier();
        let (syndrome, seq) = if self.owed.fatal_is_due() {
            self.owed.fatal = false;
            let (nak, seq) = self.gate.closed()?.nak?;
            (Syndrome::Nak(nak), seq)
        } else if std::mem::take(&mut self.owed.rnr) {
            (Syndrome::Rnr(cx.params.min_rnr_timer), frontier + 1)
        } else if self.gap_is_due() {
            self.gap = Gap::Reported;
            (Syndrome::Nak(Nak::Sequence), frontier + 1)
        } else {
            (self.hold.take_nak()?, frontier + 1)
        };
        let rnr = matches!(syndrome, Syndrome::Rnr(_));
        cx.host.count(if rnr { Counter::RnrSent } else { Counter::NakSent });
        Some((seq, Aeth { syndrome, msn }))
    }

    /// Writes an ACK or NAK, unless the gate withholds it. That would be a bug of the caller's.
    #[cold]
    fn emit(
        &mut self,
        cx: &Context<impl Host>,
        seq: Seq,
        aeth: Aeth,
        buffer: &mut [u8],
    ) -> Option<usize> {
        if !self.must_report(cx) {
            return self.emit_standard(cx, seq, aeth, buffer);
        }
        let len = self.emit_report(cx, seq, aeth, buffer);
        debug_assert!(len.is_some(), "the gate withheld a report of {aeth:?} for {seq:?}");
        len
    }

    #[inline(always)]
    fn emit_standard(
        &self,
        cx: &Context<impl Host>,
        seq: Seq,
        aeth: Aeth,
        buffer: &mut [u8],
    ) -> Option<usize> {
        let is_ack = aeth.syndrome == Syndrome::ACK;
        let acked = if is_ack { self.gate.allow_ack(seq) } else { self.gate.allow_nak(seq) };
        debug_assert!(acked.is_some(), "the gate withheld {aeth:?} for {seq:?}");
        let Some(acked) = acked else {
            cold_path();
            return None;
        };
        let bth = cx.response_bth(Operation::Ack, acked);
        Some(Headers { aeth: Some(aeth), ..bth.into() }.emit(0, buffer).0)
    }
}
