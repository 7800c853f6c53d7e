//! Taking in a frame: the report in it, and its chunks.

use std::hint::cold_path;

use rfx_wire::delivery::{Chunk, DATA, Header, PathFrame, STATUS};

use super::sent_frames::{Arrivals, ReportedFrames};
use super::{IDLE, Path, PathHost, REPORT_DELAY, Timer};
use crate::congestion::{Acknowledged, Controller};
use crate::{Counter, Time};

impl Path {
    /// Takes a frame whose ICRC and source address have been checked.
    #[inline(always)]
    pub fn receive(&mut self, now: Time, host: &mut impl PathHost, frame: &PathFrame) {
        if !self.received.is_newest(frame.number()) {
            cold_path();
            if frame.opcode() == STATUS && frame.ack_req() {
                self.received.on_old_probe();
            }
            if self.received.is_stale(frame.number()) {
                return;
            }
        } else {
            self.liveness.on_frame(now);
            self.credit.update(frame.credit());
            self.peer_rounds += u64::from(frame.round().wrapping_sub(self.peer_rounds as u8));
            if frame.run() > 0 {
                self.on_report(now, host, frame);
            }
            self.update_allowance();
            if frame.reroute() {
                cold_path();
                self.reroutes = self.reroutes.wrapping_add(1);
            }
        }
        if frame.ack_req() {
            cold_path();
            self.report_due = true;
            self.revive(now);
        }
        if frame.opcode() == DATA {
            self.revive(now);
            // A frame out of place shows a loss, of which the sender is waiting to hear.
            if !self.received.is_next(frame.number()) || self.received.has_gaps() {
                cold_path();
                self.report_due = true;
            }
            if !self.timers.is_set(Timer::Report) {
                self.timers.set(Timer::Report, now.after(REPORT_DELAY));
            }
            self.peer_sent = now;
            // A frame whose chunk found no room goes unreported, and comes again.
            let (is_taken, rest) = self.deliver(now, host, frame.body);
            if !(is_taken & (rest.is_empty() || self.deliver_all(now, host, rest))) {
                cold_path();
                return;
            }
        }
        self.received.insert(now, frame);
    }

    /// Hands over the chunk that `body` starts with. Returns whether it found room, and what follows.
    #[inline(always)]
    fn deliver<'a>(
        &mut self,
        now: Time,
        host: &mut impl PathHost,
        body: &'a [u8],
    ) -> (bool, &'a [u8]) {
        let Ok((chunk, rest)) = Chunk::parse(body) else {
            cold_path();
            if !body.is_empty() {
                host.count(Counter::Malformed);
            }
            return (true, &[]);
        };
        let taken = host.visit(
            chunk.qpn,
            #[inline(always)]
            |qp, host| qp.receive_chunk(now, host, self.id, &chunk, &mut self.reassembly),
        );
        (taken != Some(false), rest)
    }

    /// Returns whether every chunk found room. Most frames have one, which needs no loop.
    #[cold]
    fn deliver_all(&mut self, now: Time, host: &mut impl PathHost, mut body: &[u8]) -> bool {
        let mut are_taken = true;
        while !body.is_empty() {
            let is_taken;
            (is_taken, body) = self.deliver(now, host, body);
            are_taken &= is_taken;
        }
        are_taken
    }

    #[inline(always)]
    fn on_report(&mut self, now: Time, host: &mut impl PathHost, frame: &PathFrame) {
        // A report of frames that we have not sent is about an earlier path between these ends.
        let behind = (self.number as u32).wrapping_sub(frame.largest()).wrapping_sub(1);
        let Some(end) = self.number.checked_sub(behind.into()) else { return };
        let run = end.saturating_sub(frame.run().into())..end;
        // Between a request and its reply, all that was in flight has usually arrived.
        if self.mtu.is_settled()
            && !self.buffer.has_unsent()
            && self.lost.is_empty()
            && let Some(arrivals) = self.sent.take_all(&run)
        {
            self.buffer.release_all();
            self.on_progress(now);
            return self.on_arrivals(now, arrivals, (end, frame.delay()));
        }
        cold_path();
        let older = if frame.opcode() == STATUS { frame.body } else { &[] };
        self.on_partial_report(now, host, &ReportedFrames { run, older }, frame.delay());
    }

    #[inline(never)]
    fn on_partial_report(
        &mut self,
        now: Time,
        host: &mut impl PathHost,
        report: &ReportedFrames,
        delay: u8,
    ) {
        self.mtu.on_report(report);
        let (in_flight, delivered) = (self.sent.in_flight(), self.buffer.delivered());
        let mut arrivals = Arrivals { count: 0, in_flight, newest: 0, sent: Time(0) };
        self.sent.on_report(now, report, |frame| {
            self.buffer.on_delivered(frame.start..frame.end);
            self.mtu.on_arrival(frame);
            (arrivals.count, arrivals.newest) = (arrivals.count + 1, frame.number);
            arrivals.sent = frame.time;
        });
        if arrivals.count > 0 {
            self.release(now, delivered);
            self.on_arrivals(now, arrivals, (report.run.end, delay));
        }
        if self.sent.has_overtaken() {
            self.find_losses(now, host);
        }
    }

    /// The report ends before frame `end`. The peer waited for `delay` between getting the newest of
    /// those frames and reporting it.
    #[inline(always)]
    fn on_arrivals(&mut self, now: Time, arrivals: Arrivals, (end, delay): (u64, u8)) {
        let Arrivals { count, in_flight, newest, sent } = arrivals;
        if newest + 1 == end && delay < u8::MAX {
            let sample = now.since(sent.after(u64::from(delay) * Header::DELAY_UNIT_NS));
            self.rtt.update(sample);
            self.losses.on_round_trip(sample, self.cubic.limit());
        }
        let rtt = self.rtt.smoothed;
        self.cubic.on_acknowledged(now, Acknowledged { count, in_flight, sent, rtt });
        self.losses.on_arrival(count);
        self.credit.on_arrival(now, count, &self.rtt);
        self.liveness.on_arrival();
        self.await_report(now);
    }

    /// Frees what has been delivered, if that is more than it was `before`.
    #[inline(always)]
    pub(super) fn release(&mut self, now: Time, before: u64) {
        if self.buffer.delivered() > before {
            self.buffer.release();
            if !self.lost.is_empty() {
                cold_path();
                self.lost.remove_below(self.buffer.delivered());
            }
            self.on_progress(now);
        }
    }

    #[inline(always)]
    fn on_progress(&mut self, now: Time) {
        self.liveness.on_progress(now);
        self.timers.set(Timer::Idle, now.after(IDLE));
    }

    #[cold]
    pub(super) fn find_losses(&mut self, now: Time, host: &mut impl PathHost) {
        let next = self.sent.find_losses(now, &self.rtt, |frame| {
            host.count(Counter::FrameLost);
            self.lost.insert(frame.start..frame.end);
            self.mtu.on_loss(now, frame);
            self.liveness.on_loss(now);
            if let Some(signal) = self.losses.on_loss(now, frame, &self.rtt, self.cubic.limit()) {
                self.cubic.on_congestion(now, signal);
            }
        });
        self.lost.remove_below(self.buffer.delivered());
        self.update_allowance();
        if let Some(at) = next {
            self.timers.set(Timer::Loss, at);
        }
    }
}
