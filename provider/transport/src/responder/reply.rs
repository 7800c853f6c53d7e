//! Choosing the next response. Every ACK and NAK leaves through here.

use rfx_wire::{Aeth, Headers, Msn, Nak, Operation, Syndrome};

use super::fetches::Vanished;
use super::{Closed, Gap, Responder};
use crate::host::Context;
use crate::seq::Seq;
use crate::{CommitMode, Counter, Event, Host, Pending};

/// The answers that are due. Their PSNs are chosen when they are sent, which coalesces them.
#[derive(Debug, Default)]
pub(super) struct Owed {
    acks: u8,
    /// Where the ACKs stop, if short of the frontier.
    only: Option<(Seq, Msn)>,
    /// A result that has not started stands in for an ACK with a verdict, and is as urgent.
    verdict_in: Option<Seq>,
    pub rnr: bool,
    pub fatal: bool,
}

impl Owed {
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

    pub fn cancel_ack(&mut self) {
        self.acks = 0;
    }

    /// A commit's ACK stays owed; it goes out ahead of the NAK.
    pub fn close(&mut self, nak: bool) {
        (self.only, self.rnr, self.fatal) = (None, false, nak);
    }
}

impl Responder {
    #[inline]
    pub fn pending(&self) -> Pending {
        let Owed { acks, rnr, fatal, .. } = self.owed;
        if self.fetches.is_streaming() || rnr || fatal || self.gate.has_prod() || self.gap_is_due()
        {
            Pending::Packets
        } else if acks == 0 {
            Pending::Nothing
        } else if self.gate.settings().mode == CommitMode::Off && !self.is_closed() {
            Pending::Ack
        } else {
            Pending::Packets
        }
    }

    /// Whether an ACK or a fatal NAK has yet to be sent.
    pub fn owes_answer(&self) -> bool {
        self.owed.acks > 0 || self.owed.fatal || self.result_has_verdict()
    }

    /// Whether the next response is one that no window or pacer should hold back.
    #[inline]
    pub fn answer_is_next(&self) -> bool {
        match self.fetches.is_streaming() {
            true => self.result_has_verdict(),
            false => self.pending() != Pending::Nothing,
        }
    }

    /// The result of packet `next` will acknowledge all before it.
    pub(super) fn leave_ack_to_result(&mut self) {
        if self.owed.acks > 0 && self.gate.settings().mode != CommitMode::Off {
            self.owed.verdict_in = Some(self.next);
        }
        self.owed.cancel_ack();
    }

    #[inline]
    fn result_has_verdict(&self) -> bool {
        self.owed.verdict_in.is_some_and(|first| self.fetches.is_unstarted(first))
    }

    /// Has the latest ACK sent again, and the NAK that ended the connection.
    pub fn repeat_answer(&mut self) {
        self.owed.ack(false);
        self.owed.fatal = self.closed.is_some_and(|closed| closed.nak.is_some());
    }

    /// Writes the next response, if one is due.
    pub fn transmit(&mut self, cx: &mut Context<impl Host>, buffer: &mut [u8]) -> Option<usize> {
        loop {
            // Results go first: nothing may come between the packets of a READ response.
            if self.fetches.is_streaming() {
                match self.transmit_result(cx, buffer) {
                    Some(len) => return Some(len),
                    None => continue,
                }
            }
            // Times go ahead of the ACK that completes their message.
            if self.owes_answer()
                && let Some(times) = self.reflection.outgoing.pop_front()
            {
                return Some(times.emit(cx.params.dest_qp, buffer));
            }
            if self.owed.acks == 0 {
                let (seq, aeth) = self.next_nak(cx)?;
                return Some(self.emit(cx, seq, aeth, buffer));
            }
            self.owed.acks -= 1;
            let (seq, msn) = self.owed.only.unwrap_or_else(|| self.ack_target());
            if self.must_report(cx) || !self.fetches.repeat_instead_of_ack(seq, cx.params.mtu) {
                return Some(self.emit(cx, seq, Aeth { syndrome: Syndrome::ACK, msn }, buffer));
            }
        }
    }

    fn transmit_result(&mut self, cx: &mut Context<impl Host>, buffer: &mut [u8]) -> Option<usize> {
        let save = self.gate.settings().mode != CommitMode::Off;
        match self.fetches.transmit(cx, save, buffer) {
            Ok(len) => {
                self.resume(cx);
                len
            }
            Err(Vanished { seq }) => {
                cx.host.raise(Event::AccessViolation);
                self.close(Closed {
                    from: seq,
                    nak: Some((Nak::RemoteAccess, seq)),
                    msn: self.msn,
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

    /// Every NAK is for the packet after the frontier, or for the message that failed.
    fn next_nak(&mut self, cx: &mut Context<impl Host>) -> Option<(Seq, Aeth)> {
        let (frontier, msn) = self.frontier();
        let (syndrome, seq) = if std::mem::take(&mut self.owed.fatal) {
            let (nak, seq) = self.closed?.nak?;
            (Syndrome::Nak(nak), seq)
        } else if std::mem::take(&mut self.owed.rnr) {
            (Syndrome::Rnr(cx.params.min_rnr_timer), frontier + 1)
        } else if self.gap_is_due() {
            self.gap = Gap::Reported;
            (Syndrome::Nak(Nak::Sequence), frontier + 1)
        } else {
            (self.gate.take_prod()?, frontier + 1)
        };
        let rnr = matches!(syndrome, Syndrome::Rnr(_));
        cx.host.count(if rnr { Counter::RnrSent } else { Counter::NakSent });
        Some((seq, Aeth { syndrome, msn }))
    }

    fn emit(&mut self, cx: &Context<impl Host>, seq: Seq, aeth: Aeth, buffer: &mut [u8]) -> usize {
        let acknowledged = if aeth.syndrome == Syndrome::ACK { seq } else { seq.previous() };
        debug_assert!(self.gate.oldest().is_none_or(|held| acknowledged < held.last));
        if self.must_report(cx) {
            return self.emit_report(cx, seq, aeth, buffer);
        }
        let bth = cx.bth(Operation::Ack, seq);
        Headers { aeth: Some(aeth), ..bth.into() }.emit(0, buffer).0
    }
}
