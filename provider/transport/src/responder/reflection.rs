//! The responder's half of reflection: reports, replies, and rejects that leave the connection up.
//!
//! Any standard response would complete a rejected message as a success, and a committed one
//! without its reply. So until the requester confirms that it has seen such an outcome, every ACK
//! and NAK is a report, and READs and atomics wait.

use std::collections::VecDeque;
use std::time::Duration;

use rfx_wire::{
    Aeth, Features, Marks, Nak, Operation, Packet, PacketView, Report, Syndrome, Times,
};

use super::{Refusal, Responder};
use crate::commit::Held;
use crate::host::Context;
use crate::limits::SEND_WINDOW;
use crate::seq::Seq;
use crate::stages::keep;
use crate::{CommitMode, Event, Host, Reason, StageTimes, Time};

/// How far we run ahead of an unconfirmed outcome, whose PSN must stay unambiguous.
const MAX_LEAD: u64 = 1 << 22;
/// New requests wait while so many outcomes are unconfirmed, which bounds their memory.
const MAX_UNCONFIRMED: usize = 1 << 14;
/// A reply's confirmation costs a packet, so it is asked for only once it lies this far back.
const CONFIRMATION_LAG: u32 = 64;
/// Behind a held message, so many packets draw a report. It is half of the smallest whole window.
const PLACED_INTERVAL: u32 = SEND_WINDOW / 2;
/// The longest that a NAK with a reason waits for the peer's first hello.
const HELLO_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct Reflection {
    /// The peer has sent a packet of reflection, so it understands ours even if its hello is lost.
    understood: bool,
    /// Why the connection ended, or 0.
    pub reason: u32,
    /// The next answer must be a report.
    probed: bool,
    /// A report has been made to ask for the confirmation that this packet waits for.
    asked_for: Seq,
    /// What the last report gave as placed.
    reported: Seq,
    /// For the requester, and for our own program.
    pub outgoing: VecDeque<Times>,
    finished: VecDeque<StageTimes>,
}

impl Reflection {
    /// Whether it has nothing to add to the next answer.
    pub fn is_idle(&self) -> bool {
        !self.probed && self.reason == 0 && self.outgoing.is_empty()
    }

    #[inline]
    pub fn is_agreed(&self, cx: &Context<impl Host>) -> bool {
        self.understood || cx.negotiation.peer_understands(Features::REFLECTION)
    }
}

impl Responder {
    #[inline]
    pub(super) fn has_unconfirmed(&self) -> bool {
        !self.gate.unconfirmed().is_empty()
    }

    pub fn on_probe(&mut self, cx: &mut Context<impl Host>, packet: &Packet) {
        let unacked = self.gate.next().nearest(packet.headers.bth.psn);
        self.reflection.understood = true;
        let unconfirmed = self.gate.unconfirmed().len();
        let was_paged = self.gate.unconfirmed().is_paged();
        self.gate.confirm(unacked);
        // Some did not fit the last report. Each report draws a probe, so one that confirms nothing
        // is answered only if it asks, or the two would never stop.
        let has_more = !was_paged
            && unconfirmed > Report::MAX_REJECTIONS
            && self.gate.unconfirmed().len() < unconfirmed;
        if has_more || packet.headers.bth.ack_req {
            self.reflection.probed = true;
            self.repeat_answer();
        }
        self.resume(cx);
    }

    pub fn take_stage_times(&mut self) -> Option<StageTimes> {
        self.reflection.finished.pop_front()
    }

    /// Executes the next packet, which is marked or follows an unconfirmed outcome.
    #[inline(never)]
    pub(super) fn execute_reflected(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        let marks = packet.marks;
        let message = packet.operation().filter(|_| packet.is_send() || packet.is_write());
        self.reflection.understood |= !marks.is_empty();

        let unconfirmed = self.gate.unconfirmed();
        if let Some(oldest) = unconfirmed.oldest()
            && (message.is_none()
                || unconfirmed.rejections() >= Report::MAX_REJECTIONS
                || unconfirmed.len() >= MAX_UNCONFIRMED
                || self.gate.next() - oldest > MAX_LEAD)
        {
            let next = self.gate.next();
            if unconfirmed.is_paged()
                && std::mem::replace(&mut self.reflection.asked_for, next) != next
            {
                self.owed.ack(false);
            }
            return Err(Refusal::Wait);
        }
        let escapes = match self.gate.settings().mode {
            CommitMode::Off => message.is_some(),
            CommitMode::Polled if marks.contains(Marks::REQUIRE_EXPLICIT) => message.is_some(),
            CommitMode::Polled => {
                matches!(message, Some(Operation::WriteLast | Operation::WriteOnly))
            }
            CommitMode::Explicit => false,
        };
        if escapes && marks.contains(Marks::REQUIRE_COMMIT) {
            return Err(Refusal::Reject(Reason::NotHeld, Event::CommitRequired));
        }

        self.execute(cx, packet)?;
        let is_held = self.gate.number_for(packet).is_some();
        let ends = message.is_some_and(|operation| operation.position().is_last());
        if ends && !is_held && marks.contains(Marks::TIMED) {
            let stages = [Some(cx.host.clock().0), None, None];
            keep(&mut self.reflection.outgoing, Times { psn: self.gate.next().psn(), stages });
        }
        Ok(())
    }

    /// `packet` has been placed while a message is held. No ACK can open the requester's window for
    /// more, so a report has to.
    #[inline]
    pub(super) fn report_placed(&mut self, cx: &Context<impl Host>, packet: &PacketView) {
        let told = self.reflection.reported.max(self.gate.frontier().0 + 1);
        // Every message asks for an ACK at its end, and a verdict may be about to give that.
        let is_asked = packet.ack_req() && !packet.is_last();
        if (is_asked || self.gate.next() >= told + PLACED_INTERVAL) && self.reflection.is_agreed(cx)
        {
            self.owed.ack(false);
        }
    }

    /// Gives the NAK that has just ended the connection its reason. The peer has been waiting
    /// `since` then.
    ///
    /// A connection's first message can overtake the hello by which its sender says that it
    /// understands reasons, so the NAK waits for that, well within what any peer would bear.
    pub(super) fn explain(&mut self, cx: &Context<impl Host>, reason: Reason, since: Time) {
        self.reflection.reason = reason.code();
        if !self.reflection.understood && cx.negotiation.may_yet_hear(Features::REFLECTION) {
            let patience = HELLO_PATIENCE.min(self.gate.settings().peer_wait(cx.params) / 4);
            self.owed.nak_waits_until = Some(since + patience).filter(|&until| cx.now < until);
        }
    }

    /// The peer has sent a hello, or refused ours.
    pub fn on_hello(&mut self) {
        self.owed.nak_waits_until = None;
    }

    /// The oldest undecided message is getting its verdict.
    #[inline]
    pub(super) fn time_verdict(&mut self, host: &impl Host) {
        let Some(&Held { last, marks, stages: [placed @ Some(_), seen], .. }) = self.gate.oldest()
        else {
            return;
        };
        let stages = [placed, seen, Some(host.clock())].map(|time| time.map(|time| time.0));
        if marks.contains(Marks::TIMED) {
            keep(&mut self.reflection.outgoing, Times { psn: last.psn(), stages });
        }
        if self.gate.settings().stage_times {
            let times =
                StageTimes { id: self.gate.oldest_number(), received: true, ..Default::default() };
            keep(&mut self.reflection.finished, times.at_responder(stages));
        }
    }

    /// Whether the next ACK or NAK has more to say than a standard one can.
    #[inline(always)]
    pub(super) fn must_report(&self, cx: &Context<impl Host>) -> bool {
        self.reflection.probed
            || self.has_unconfirmed()
            || (self.is_waiting() || self.reflection.reason != 0) && self.reflection.is_agreed(cx)
    }

    #[cold]
    pub(super) fn emit_report(
        &mut self,
        cx: &Context<impl Host>,
        mut seq: Seq,
        mut aeth: Aeth,
        buffer: &mut [u8],
    ) -> Option<usize> {
        self.reflection.probed = false;
        let end = seq + u32::from(aeth.syndrome == Syndrome::ACK);
        let page = self.gate.unconfirmed().page(end, cx.params.mtu);
        // It must stop short of the first outcome that it has no room for.
        if let Some(last) = page.stops_at.filter(|&last| last < end) {
            (seq, aeth.syndrome) = (last.previous(), Syndrome::ACK);
            if self.gate.unconfirmed().is_paged() {
                self.owed.ack(false);
            }
        }
        let acked = self.gate.allow_report(seq, aeth.syndrome == Syndrome::ACK, page)?;
        self.reflection.reported = self.gate.next();
        let fatal = matches!(aeth.syndrome, Syndrome::Nak(nak) if nak != Nak::Sequence);
        let report = Report {
            psn: acked.psn(),
            aeth,
            waiting: !self.gate.is_open() || self.has_backlog(),
            placed: self.gate.next().psn(),
            reason: if fatal { self.reflection.reason } else { 0 },
            lists_from: page.from.map(Seq::psn),
            wants_confirmation: self.wants_confirmation(seq),
        };
        Some(report.emit(cx.params.dest_qp, self.gate.unconfirmed().list(page), buffer))
    }

    /// Whether a report for `seq` is to draw a probe. One that lists a rejection does anyway.
    fn wants_confirmation(&self, seq: Seq) -> bool {
        let unconfirmed = self.gate.unconfirmed();
        unconfirmed.is_paged()
            && (self.has_backlog()
                || unconfirmed.rejections() > 0
                || self.gate.settings().mode == CommitMode::Off
                || unconfirmed.oldest().is_some_and(|oldest| seq >= oldest + CONFIRMATION_LAG))
    }
}
