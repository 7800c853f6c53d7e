//! Taking in a frame: the report in it, and its chunks.

use std::hint::cold_path;

use rfx_wire::Opcode;
use rfx_wire::delivery::{Chunk, DATA, Header, STATUS};

use super::sent_frames::ReportedFrames;
use super::{IDLE, Path, PathHost, REPORT_DELAY, Timer};
use crate::congestion::{Acknowledged, Controller};
use crate::{Counter, Time};

impl Path {
    /// Takes a frame whose ICRC and source address have been checked.
    #[inline(always)]
    pub fn receive(
        &mut self,
        now: Time,
        host: &mut impl PathHost,
        opcode: Opcode,
        (header, body): (&Header, &[u8]),
    ) {
        if self.received.is_newest(header.number) {
            self.liveness.on_frame(now);
            self.credit.update(header.credit);
            self.peer_rounds += u64::from(header.round.wrapping_sub(self.peer_rounds as u8));
            if header.run > 0 {
                let older = if opcode == STATUS { body } else { &[] };
                self.on_report(now, (header.largest, header.run, header.delay), older);
                if self.sent.has_overtaken() {
                    self.find_losses(now, host);
                }
            }
            self.update_allowance();
            if header.reroute {
                cold_path();
                self.reroutes = self.reroutes.wrapping_add(1);
            }
        } else {
            cold_path();
            if opcode == STATUS && header.ack_req {
                self.received.on_old_probe();
            }
            if self.received.is_stale(header.number) {
                return;
            }
        }
        self.report_due |= header.ack_req;
        if header.ack_req || opcode == DATA {
            self.revive(now);
        }
        if opcode == DATA {
            // A frame out of place shows a loss, of which the sender is waiting to hear.
            if !self.received.is_next(header.number) || self.received.has_gaps() {
                cold_path();
                self.report_due = true;
            }
            if !self.timers.is_set(Timer::Report) {
                self.timers.set(Timer::Report, now.after(REPORT_DELAY));
            }
            self.peer_sent = now;
            if !self.deliver(now, host, body) {
                return;
            }
        }
        self.received.insert(now, header);
    }

    /// Returns false if a chunk found no room. The frame then goes unreported, and comes again.
    #[inline(always)]
    fn deliver(&mut self, now: Time, host: &mut impl PathHost, mut body: &[u8]) -> bool {
        let mut is_taken = true;
        while !body.is_empty() {
            let chunk;
            (chunk, body) = match Chunk::parse(body) {
                Ok(parsed) => parsed,
                Err(_) => {
                    cold_path();
                    host.count(Counter::Malformed);
                    break;
                }
            };
            let taken = host.visit(
                chunk.qpn,
                #[inline(always)]
                |qp, host| qp.receive_chunk(now, host, self.id, &chunk, &mut self.reassembly),
            );
            is_taken &= taken != Some(false);
        }
        is_taken
    }

    /// Takes a report: those fields of a [`Header`], and the body of a status.
    #[inline(never)]
    fn on_report(&mut self, now: Time, (largest, run, delay): (u32, u16, u8), older: &[u8]) {
        // A report of frames that we have not sent is about an earlier path between these ends.
        let behind = (self.number as u32).wrapping_sub(largest).wrapping_sub(1);
        let Some(end) = self.number.checked_sub(behind.into()) else { return };
        let report = ReportedFrames { run: end.saturating_sub(run.into())..end, older };
        self.mtu.on_report(&report);

        let (in_flight, delivered) = (self.sent.in_flight(), self.buffer.delivered());
        let (mut count, mut newest) = (0, (0, Time(0)));
        self.sent.on_report(
            now,
            &report,
            #[inline(always)]
            |frame| {
                self.buffer.on_delivered(frame.start..frame.end);
                self.mtu.on_arrival(frame);
                (count, newest) = (count + 1, (frame.number, frame.time));
            },
        );
        if count > 0 {
            let (number, sent) = newest;
            if number + 1 == end && delay < u8::MAX {
                let delay = u64::from(delay) * Header::DELAY_UNIT_NS;
                let sample = now.since(sent).saturating_sub(delay);
                self.rtt.update(sample);
                self.losses.on_round_trip(sample, self.cubic.limit());
            }
            let rtt = self.rtt.smoothed;
            self.cubic.on_acknowledged(now, Acknowledged { count, in_flight, sent, rtt });
            self.losses.on_arrival(count);
            self.credit.on_arrival(now, count, &self.rtt);
            self.liveness.on_arrival();
            self.release(now, delivered);
            self.await_report(now);
        }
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
            self.liveness.on_progress(now);
            self.timers.set(Timer::Idle, now.after(IDLE));
        }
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
