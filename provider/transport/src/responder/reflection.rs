//! The responder's half of reflection: reports, and rejects that leave the connection up.
//!
//! Any standard response would complete a rejected message as a success. So until the requester
//! confirms that it has seen a rejection, every ACK and NAK is a report that lists it, and READs
//! and atomics wait.

use std::collections::VecDeque;
use std::time::Duration;

use rfx_wire::{
    Aeth, Features, Marks, Nak, Operation, Packet, PacketView, Rejection, Report, Syndrome, Times,
};

use super::{Refusal, Responder};
use crate::commit::Held;
use crate::host::Context;
use crate::seq::Seq;
use crate::stages::keep;
use crate::{CommitMode, Event, Host, Reason, StageTimes, Time};

/// How far we run ahead of an unconfirmed rejection, whose PSN must stay unambiguous.
const MAX_LEAD: u64 = 1 << 22;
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
    pub(super) fn has_rejections(&self) -> bool {
        !self.gate.rejections().is_empty()
    }

    pub fn on_probe(&mut self, cx: &mut Context<impl Host>, packet: &Packet) {
        let unacked = self.gate.next().nearest(packet.headers.bth.psn);
        self.reflection.understood = true;
        let unconfirmed = self.gate.rejections().len();
        self.gate.confirm(unacked);
        // Some did not fit the last report. Each report draws a probe, so one that confirms nothing
        // is answered only if it asks, or the two would never stop.
        let has_more =
            unconfirmed > Report::MAX_REJECTIONS && self.gate.rejections().len() < unconfirmed;
        if has_more || packet.headers.bth.ack_req {
            self.reflection.probed = true;
            self.repeat_answer();
        }
        self.resume(cx);
    }

    pub fn take_stage_times(&mut self) -> Option<StageTimes> {
        self.reflection.finished.pop_front()
    }

    /// Executes the next packet, which is marked or follows a rejection.
    #[inline(never)]
    pub(super) fn execute_reflected(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &PacketView,
    ) -> Result<(), Refusal> {
        let marks = packet.marks;
        let message = packet.operation().filter(|_| packet.is_send() || packet.is_write());
        self.reflection.understood |= !marks.is_empty();

        let rejections = self.gate.rejections();
        if let Some(&(oldest, _)) = rejections.front()
            && (message.is_none()
                || rejections.len() >= Report::MAX_REJECTIONS
                || self.gate.next() - oldest > MAX_LEAD)
        {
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
            || self.has_rejections()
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
        // It must stop short of the first rejection that it has no room for.
        if let Some(&(last, _)) =
            self.gate.rejections().get(Report::MAX_REJECTIONS).filter(|(at, _)| *at <= seq)
        {
            (seq, aeth.syndrome) = (last.previous(), Syndrome::ACK);
        }
        let (acked, listed) = self.gate.allow_report(seq, aeth.syndrome == Syndrome::ACK)?;
        let fatal = matches!(aeth.syndrome, Syndrome::Nak(nak) if nak != Nak::Sequence);
        let report = Report {
            psn: acked.psn(),
            aeth,
            waiting: !self.gate.is_open() || self.has_backlog(),
            placed: self.gate.next().psn(),
            reason: if fatal { self.reflection.reason } else { 0 },
        };
        let listed = listed.map(|(last, reason)| Rejection { psn: last.psn(), reason });
        Some(report.emit(cx.params.dest_qp, listed, buffer))
    }
}
