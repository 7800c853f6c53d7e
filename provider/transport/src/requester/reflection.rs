//! The requester's half of reflection: reports, probes, and work that asks for more than an ACK.

use rfx_wire::{Bth, Features, Headers, Marks, Opcode, Outcome, Packet, Report, Syndrome, Times};

use super::{Failed, Requester, Timer, Wqe};
use crate::host::Context;
use crate::negotiation::Negotiation;
use crate::params::KEEP_REPLY;
use crate::seq::Seq;
use crate::{Host, Reason, Reply, StageTimes, Status};

/// The probe that is due.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Probe {
    /// It only tells the responder which of its rejections and replies we have seen.
    Confirm,
    Ask,
}

impl Requester {
    /// Marks the work that was just posted, if it is a SEND or WRITE.
    pub fn mark_newest(&mut self, host: &impl Host, marks: Marks) {
        let Some(wqe) = self.queue.back_mut().filter(|wqe| wqe.is_message()) else { return };
        wqe.set_marks(marks);
        if marks.contains(Marks::TIMED) {
            self.stopwatch.get_or_insert_default().start(host, wqe.end, wqe.id());
        }
    }

    /// Takes back the work that was just posted.
    pub fn withdraw_newest(&mut self) {
        if let Some(wqe) = self.queue.pop_back() {
            self.posted = wqe.first;
        }
    }

    pub fn on_report(
        &mut self,
        cx: &mut Context<impl Host>,
        packet: &Packet,
    ) -> Result<(), Failed> {
        let Some((report, list)) = Report::parse(packet) else { return Ok(()) };
        let placed = self.unacked.nearest(report.placed);
        if placed <= self.sent {
            self.placed = self.placed.max(placed);
        }
        if report.lists_from.is_some_and(|from| self.unacked.nearest(from) > self.unacked) {
            // It would complete messages whose outcomes were in a report that we have not taken.
            if self.missed_at.replace(self.unacked) != Some(self.unacked) {
                self.probe = Some(Probe::Ask);
            }
            return Ok(());
        }
        if report.wants_confirmation {
            self.probe.get_or_insert(Probe::Confirm);
        }
        for listed in list {
            if listed.outcome.is_rejection() {
                self.probe.get_or_insert(Probe::Confirm);
            }
            let last = self.unacked.nearest(listed.psn);
            if last < self.unacked {
                continue;
            }
            // Nothing else in a report can be trusted once one of these has been passed over.
            if last >= self.sent {
                return Ok(());
            }
            if !self.acknowledge(cx, last)? {
                return self.on_loss(cx);
            }
            self.end_oldest(cx, last + 1, listed.outcome)?;
        }
        // A responder that answers probes, but lacks our packets, must not stop the timer.
        let positive = matches!(report.aeth.syndrome, Syndrome::Ack { .. });
        if !positive || report.waiting || report.psn + 1 != self.unacked.psn() {
            self.on_answer(cx, report.psn, report.aeth.syndrome, report.reason)?;
        }
        self.check_front(cx)
    }

    /// Completes the oldest request, which a report has listed as ending at `end`.
    fn end_oldest(
        &mut self,
        cx: &mut Context<impl Host>,
        end: Seq,
        outcome: Outcome<&[u8]>,
    ) -> Result<(), Failed> {
        match (self.queue.front().filter(|wqe| wqe.end == end), outcome) {
            (Some(wqe), Outcome::Rejected(reason)) if wqe.marks().contains(Marks::LONE_REJECT) => {
                self.retire(cx, end, Status::RemoteOperation, reason)
            }
            (Some(wqe), Outcome::Replied(bytes)) if wqe.is_message() => {
                if wqe.marks().contains(KEEP_REPLY) {
                    self.replies.push_back(Reply { id: wqe.id(), bytes: bytes.to_vec() });
                }
                self.retire(cx, end, Status::Success, 0)
            }
            _ => Err(self.fail(cx, Status::BadResponse)),
        }
    }

    #[inline]
    pub fn take_reply(&mut self) -> Option<Reply> {
        self.replies.pop_front()
    }

    #[inline]
    pub fn kept_replies(&self) -> usize {
        self.replies.len()
    }

    pub fn on_times(&mut self, packet: &Packet) {
        if let (Some(stopwatch), Some(times)) = (&mut self.stopwatch, Times::parse(packet)) {
            stopwatch.on_times(self.unacked.nearest(times.psn) + 1, times.stages);
        }
    }

    #[inline(always)]
    pub(super) fn stop_watch(&mut self, host: &impl Host, end: Seq) {
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.stop(host, end);
        }
    }

    pub fn take_stage_times(&mut self) -> Option<StageTimes> {
        self.stopwatch.as_mut()?.finished.pop_front()
    }

    /// How many messages the responder has placed in full and not decided, as far as it has told.
    pub fn awaiting_verdict(&self) -> usize {
        let placed = self.queue.iter().take_while(|wqe| wqe.end <= self.placed);
        placed.filter(|wqe| wqe.is_message()).count()
    }

    /// Whether marked work, at the cursor, has to wait: for the peer's hello, or for its turn to fail.
    #[cold]
    pub(super) fn awaits_reflection(&self, wqe: &Wqe, negotiation: &Negotiation) -> bool {
        if wqe.marks().contains(Marks::REQUIRE_COMMIT) {
            !negotiation.can_require_commit()
                && (self.cursor > 0 || !negotiation.tags.are_confirmed() && negotiation.is_asking())
        } else {
            negotiation.agreement().is_none() && negotiation.is_asking()
        }
    }

    /// Marked work, at the cursor, is about to send a packet.
    pub(super) fn start_marked(&mut self, cx: &mut Context<impl Host>) -> Result<(), Failed> {
        let wqe = &self.queue[self.cursor];
        if wqe.marks().contains(Marks::REQUIRE_COMMIT) && !cx.negotiation.can_require_commit() {
            // What has been sent may yet be committed.
            let sent = wqe.first < self.sent;
            let status = if sent { Status::RetryExceeded } else { Status::RemoteOperation };
            return Err(self.fail_because(cx, status, Reason::NoReflection.code()));
        }
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.on_sent(cx.host, wqe.end);
        }
        Ok(())
    }

    /// Half of the timeout has passed in silence. Two probes share the other half.
    #[cold]
    pub(super) fn on_silence(&mut self, cx: &Context<impl Host>) {
        self.ask(cx);
        self.probes_left -= 1;
        self.timer = cx.params.ack_timeout().map(|timeout| Timer::Ack(cx.now.after(timeout / 4)));
    }

    pub(super) fn ask(&mut self, cx: &Context<impl Host>) {
        // A peer that sends reports understands probes, even if its hellos were all lost.
        if cx.negotiation.has(Features::REFLECTION) || self.is_placed() {
            self.probe = Some(Probe::Ask);
        }
    }

    /// Whether the oldest request lacks only its verdict, so that sending it again is of no use.
    pub(super) fn is_placed(&self) -> bool {
        self.queue.front().is_some_and(|wqe| wqe.is_message() && wqe.end <= self.placed)
    }

    #[cold]
    pub(super) fn transmit_probe(&mut self, cx: &Context<impl Host>, buffer: &mut [u8]) -> usize {
        let bth = Bth::new(Opcode::PROBE, cx.params.dest_qp, self.unacked.psn());
        let ack_req = self.probe.take() == Some(Probe::Ask);
        Headers::from(Bth { ack_req, ..bth }).emit(0, buffer).0
    }
}
