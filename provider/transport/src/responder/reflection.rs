//! The responder's half of reflection: reports, and rejects that leave the connection up.
//!
//! Any standard response would complete a rejected message as a success. So until the requester
//! confirms that it has seen a rejection, every ACK and NAK is a report that lists it, and READs
//! and atomics wait.

use std::collections::VecDeque;

use rfx_wire::{Aeth, Features, Marks, Nak, Operation, Packet, Rejection, Report, Syndrome, Times};

use super::gate::Held;
use super::{Refusal, Responder};
use crate::host::Context;
use crate::seq::Seq;
use crate::stages::keep;
use crate::{CommitMode, Event, Host, Reason, StageTimes};

/// How far we run ahead of an unconfirmed rejection, whose PSN must stay unambiguous.
const MAX_LEAD: u64 = 1 << 22;

#[derive(Debug, Default)]
pub(super) struct Reflection {
    /// The peer has sent a packet of reflection, so it understands ours even if its hello is lost.
    understood: bool,
    /// Why the connection ended, or 0.
    pub reason: u32,
    /// The next answer must be a report.
    probed: bool,
    /// The last packet and the reason of each that is not confirmed, oldest first.
    rejections: VecDeque<(Seq, u32)>,
    /// For the requester, and for our own program.
    pub outgoing: VecDeque<Times>,
    finished: VecDeque<StageTimes>,
}

impl Reflection {
    #[inline]
    pub fn is_agreed(&self, cx: &Context<impl Host>) -> bool {
        self.understood || cx.negotiation.has(Features::REFLECTION)
    }

    #[inline]
    pub fn has_rejections(&self) -> bool {
        !self.rejections.is_empty()
    }
}

impl Responder {
    pub fn on_probe(&mut self, cx: &mut Context<impl Host>, packet: &Packet) {
        let unacked = self.next.nearest(packet.headers.bth.psn);
        self.reflection.understood = true;
        // Some did not fit the last report, or the peer wants one anyway.
        if self.reflection.rejections.len() > Report::MAX_REJECTIONS || packet.headers.bth.ack_req {
            self.reflection.probed = true;
            self.repeat_answer();
        }
        // A requester cannot be past what we have executed.
        if unacked <= self.next {
            while self.reflection.rejections.pop_front_if(|(last, _)| *last < unacked).is_some() {}
        }
        self.resume(cx);
    }

    pub fn take_stage_times(&mut self) -> Option<StageTimes> {
        self.reflection.finished.pop_front()
    }

    /// Executes packet `next`, which is marked or follows a rejection.
    #[inline(never)]
    pub(super) fn execute_reflected(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &Packet,
    ) -> Result<(), Refusal> {
        let marks = packet.headers.bth.marks;
        let operation = packet.headers.bth.opcode.operation();
        let message = operation.filter(|operation| operation.is_send() || operation.is_write());
        self.reflection.understood |= !marks.is_empty();

        let rejections = &self.reflection.rejections;
        if let Some(&(oldest, _)) = rejections.front()
            && (message.is_none()
                || rejections.len() >= Report::MAX_REJECTIONS
                || self.next - oldest > MAX_LEAD)
        {
            return Err(Refusal::Wait);
        }
        let escapes = match self.gate.settings().mode {
            CommitMode::Off => message.is_some(),
            CommitMode::Polled => {
                matches!(message, Some(Operation::WriteLast | Operation::WriteOnly))
            }
            CommitMode::Explicit => false,
        };
        if escapes && marks.contains(Marks::REQUIRE_COMMIT) {
            return Err(Refusal::Reject(Reason::NotHeld, Event::CommitRequired));
        }

        self.execute(cx, packet)?;
        let is_held = self.gate.newest().is_some_and(|held| held.last == self.next);
        let ends = message.is_some_and(|operation| operation.position().is_last());
        if ends && !is_held && marks.contains(Marks::TIMED) {
            let stages = [Some(cx.host.clock().0), None, None];
            keep(&mut self.reflection.outgoing, Times { psn: self.next.psn(), stages });
        }
        Ok(())
    }

    /// Both ends must have asked for it.
    pub(super) fn fails_alone(&self, marks: Marks) -> bool {
        self.gate.settings().lone_rejects && marks.contains(Marks::LONE_REJECT)
    }

    pub(super) fn reject_alone(&mut self, last: Seq, reason: Reason) {
        self.reflection.rejections.push_back((last, reason.code()));
        self.owed.ack(false);
    }

    /// Gives the NAK that has just ended the connection its reason.
    pub(super) fn explain(&mut self, reason: Reason) {
        self.reflection.reason = reason.code();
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
                StageTimes { id: self.gate.oldest_seq(), received: true, ..Default::default() };
            keep(&mut self.reflection.finished, times.at_responder(stages));
        }
    }

    /// Whether the next ACK or NAK has more to say than a standard one can.
    #[inline]
    pub(super) fn must_report(&self, cx: &Context<impl Host>) -> bool {
        self.reflection.probed
            || self.reflection.has_rejections()
            || (!self.gate.is_open() || self.reflection.reason != 0)
                && self.reflection.is_agreed(cx)
    }

    pub(super) fn emit_report(
        &mut self,
        cx: &Context<impl Host>,
        mut seq: Seq,
        mut aeth: Aeth,
        buffer: &mut [u8],
    ) -> usize {
        let waiting = !self.gate.is_open() || self.has_backlog();
        let Reflection { probed, rejections, reason, .. } = &mut self.reflection;
        *probed = false;
        // It must stop short of the first rejection that it has no room for.
        if let Some(&(last, _)) =
            rejections.get(Report::MAX_REJECTIONS).filter(|(at, _)| *at <= seq)
        {
            (seq, aeth.syndrome) = (last.previous(), Syndrome::ACK);
        }
        let fatal = matches!(aeth.syndrome, Syndrome::Nak(nak) if nak != Nak::Sequence);
        let reason = if fatal { *reason } else { 0 };
        let report = Report { psn: seq.psn(), aeth, waiting, placed: self.next.psn(), reason };
        let listed = rejections.iter().take(Report::MAX_REJECTIONS);
        let listed = listed.map(|&(last, reason)| Rejection { psn: last.psn(), reason });
        report.emit(cx.params.dest_qp, listed, buffer)
    }
}
