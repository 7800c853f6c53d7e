//! Choosing and writing the next frame.

use std::hint::cold_path;
use std::ops::Range;

use rfx_wire::Opcode;
use rfx_wire::delivery::{Chunk, DATA, Header, OVERHEAD, PADDED, STATUS};

use super::scheduler::Turn;
use super::sent_frames::SentFrame;
use super::{Demand, MAX_IN_FLIGHT, Member, Path, PathHost, Timer, credit};
use crate::congestion::Controller;
use crate::{Counter, Host, QueuePair, Time};

/// A report is asked for at least this often, so that the send buffer stays in the cache.
const REPORT_BYTES: usize = 96 << 10;
/// A frame with less room than this is full.
const LEAST_CHUNK: usize = Chunk::HEADER_LEN + 4;

/// A data frame that is being written.
struct Draft<'a> {
    bytes: &'a mut [u8],
    len: usize,
    /// Every queue pair in it wants ECN.
    is_ecn_capable: bool,
}

impl<'a> Draft<'a> {
    #[inline]
    fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, len: OVERHEAD, is_ecn_capable: true }
    }

    #[inline]
    fn room(&self) -> usize {
        self.bytes.len() - self.len
    }
}

impl Path {
    /// Whether [`Self::transmit`] is worth a call.
    #[inline(always)]
    pub fn has_frames(&self) -> bool {
        self.scheduler.lone().is_some() && self.is_open() && self.buffer.has_room()
            || !self.is_drained() && self.may_send()
    }

    /// The one queue pair that has something to send, if the path has nothing else on its mind.
    #[inline(always)]
    fn usual_member(&self) -> Option<Member> {
        let member = self.scheduler.lone()?;
        let is_behind = self.buffer.has_unsent() || !self.lost.is_empty();
        if is_behind || !self.is_open() || !self.buffer.has_room() || self.received.has_gaps() {
            cold_path();
            return None;
        }
        Some(member)
    }

    /// Whether it has nothing to send, allowed or not.
    #[inline(always)]
    fn is_drained(&self) -> bool {
        self.scheduler.is_empty()
            && !self.buffer.has_unsent()
            && self.lost.is_empty()
            && !(self.report_due | self.probe_due)
    }

    #[cold]
    fn may_send(&self) -> bool {
        self.has_answers()
            || (self.has_data() || !self.lost.is_empty()) && self.is_open()
            || self.report_due
            || self.probe_due
    }

    /// Whether it has ACKs or NAKs to send.
    #[inline(always)]
    pub fn has_answers(&self) -> bool {
        (self.owes_answer() || self.scheduler.has_answers() && self.buffer.has_room())
            && self.sent.in_flight() < MAX_IN_FLIGHT
    }

    #[inline(always)]
    fn has_data(&self) -> bool {
        self.scheduler.has_data() && self.buffer.has_room()
            || self.buffer.has_unsent() && !self.timers.is_set(Timer::Remainder)
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        if self.timers.is_set(Timer::Pacer) {
            cold_path();
            return false;
        }
        self.sent.in_window() < self.allowance
    }

    /// Writes the next frame, from its BTH on, and returns its length.
    ///
    /// `buffer` is as long as the longest packet that both ends' links take, and at least as long
    /// as the least path MTU needs. In a stream, all frames but the last have the same length.
    #[inline(always)]
    pub fn transmit(
        &mut self,
        now: Time,
        host: &mut impl PathHost,
        buffer: &mut [u8],
    ) -> Option<usize> {
        let Some(member) = self.usual_member() else {
            cold_path();
            return self.transmit_in_any_state(now, host, buffer);
        };
        let (start, mut draft) = self.begin_data(now, buffer);
        self.scheduler.start_lone_frame();
        self.give_turn::<true>(now, host, (member, Turn::Short), &mut draft);
        self.end_data(now, host, (start, true), draft).or_else(|| self.status(now, host, buffer))
    }

    #[inline(never)]
    fn transmit_in_any_state(
        &mut self,
        now: Time,
        host: &mut impl PathHost,
        buffer: &mut [u8],
    ) -> Option<usize> {
        // A data frame has no room for the older ranges.
        if self.received.has_gaps() && self.report_due {
            return Some(self.emit_status(now, host, buffer));
        }
        let limit = self.mtu.limit().min(buffer.len() & !3);
        let is_open = self.is_open();
        if (!self.lost.is_empty() || self.buffer.has_unsent())
            && is_open
            && let Some(len) = self.repeat_or_try(now, host, limit, buffer)
        {
            return Some(len);
        }
        if is_open && self.has_data() || self.has_answers() {
            let (start, mut draft) = self.begin_data(now, buffer);
            self.fill(now, host, is_open, &mut draft);
            if let Some(len) = self.end_data(now, host, (start, is_open), draft) {
                return Some(len);
            }
        }
        self.status(now, host, buffer)
    }

    /// Begins a frame of new bytes, and says where they start in the send buffer.
    #[inline(always)]
    fn begin_data<'a>(&mut self, now: Time, buffer: &'a mut [u8]) -> (u64, Draft<'a>) {
        let start = self.buffer.unsent.place;
        if start == self.buffer.delivered() {
            self.liveness.on_progress(now);
        }
        self.timers.stop(Timer::Remainder);
        let limit = self.mtu.limit().min(buffer.len() & !3);
        (start, Draft::new(&mut buffer[..limit]))
    }

    #[inline(always)]
    fn end_data(
        &mut self,
        now: Time,
        host: &mut impl PathHost,
        (start, is_open): (u64, bool),
        draft: Draft,
    ) -> Option<usize> {
        // The last frame of a burst has no later one to show that it is lost.
        let ask = self.liveness.expects_loss(now) && {
            cold_path();
            draft.room() >= LEAST_CHUNK
        };
        self.emit_data(now, host, start..self.buffer.unsent.place, (ask, is_open), draft)
    }

    /// Writes a status, if one is due.
    #[cold]
    fn status(&mut self, now: Time, host: &mut impl PathHost, buffer: &mut [u8]) -> Option<usize> {
        (self.report_due || self.probe_due).then(|| self.emit_status(now, host, buffer))
    }

    /// Sends what was lost, or else tries a longer frame if that is due.
    #[inline(never)]
    fn repeat_or_try(
        &mut self,
        now: Time,
        host: &mut impl PathHost,
        limit: usize,
        buffer: &mut [u8],
    ) -> Option<usize> {
        while let Some(lost) = self.lost.first() {
            if let Some(len) = self.repeat(now, host, lost, Draft::new(&mut buffer[..limit])) {
                return Some(len);
            }
        }
        if !self.buffer.has_unsent() {
            return None;
        }
        let len = self.mtu.trial(now, self.number, buffer.len() & !3)?;
        buffer[OVERHEAD..len].fill(0);
        self.emit_header(
            now,
            host,
            PADDED,
            Header { ack_req: true, horizon: self.horizon(), ..Header::default() },
            buffer,
        );
        Some(len)
    }

    /// Sends again as much of `lost` as fits, but nothing of queue pairs that have failed or gone.
    #[cold]
    fn repeat(
        &mut self,
        now: Time,
        host: &mut impl PathHost,
        lost: Range<u64>,
        mut draft: Draft,
    ) -> Option<usize> {
        let mut cursor = self.buffer.seek(lost.start);
        while cursor.place < lost.end
            && draft.room() >= LEAST_CHUNK
            && let Some(member) = self.buffer.owner(&mut cursor)
        {
            let room = draft.room().min(Chunk::HEADER_LEN + (lost.end - cursor.place) as usize);
            let written = host.visit(member.qpn(), |qp, host| {
                let into = &mut draft.bytes[draft.len..][..room];
                let len = qp.repeat_chunk(host, member, &self.buffer, &mut cursor, into)?;
                qp.pay_for_chunk(now, len);
                draft.is_ecn_capable &= qp.is_ecn_capable();
                Some(len)
            });
            match written.flatten() {
                Some(len) => draft.len += len,
                None => self.buffer.skip(member, &mut cursor, lost.end),
            }
        }
        self.lost.remove_below(cursor.place);
        let len = self.emit_data(now, host, lost.start..cursor.place, (true, true), draft);
        len.inspect(|_| host.count(Counter::FrameRepeated))
    }

    /// Gives turns until the frame is full, or no queue pair that may send has more.
    #[inline(always)]
    fn fill(&mut self, now: Time, host: &mut impl PathHost, is_open: bool, draft: &mut Draft) {
        self.scheduler.start_frame();
        while let Some((member, turn)) = self.next_turn(is_open) {
            self.give_turn::<false>(now, host, (member, turn), draft);
            if self.scheduler.is_empty() && !self.buffer.has_unsent() || draft.room() < LEAST_CHUNK
            {
                break;
            }
        }
    }

    /// If the path is known to be [`USUAL`](Self::usual_member), what that rules out is compiled out.
    #[inline(always)]
    fn give_turn<const USUAL: bool>(
        &mut self,
        now: Time,
        host: &mut impl PathHost,
        (member, turn): (Member, Turn),
        draft: &mut Draft,
    ) {
        let served = host.visit(
            member.qpn(),
            #[inline(always)]
            |qp, host| self.serve::<USUAL>(now, qp, host, (member, turn), draft),
        );
        if served.flatten().is_none() {
            self.pass_over((member, turn));
        }
    }

    #[inline(always)]
    fn next_turn(&mut self, is_open: bool) -> Option<(Member, Turn)> {
        let next = self.scheduler.next(is_open).filter(|_| self.buffer.has_room());
        // What did not fit the last frame goes first.
        match (self.buffer.next_owner(), next) {
            (Some(owner), Some((member, _))) if owner != member => Some((owner, Turn::Answer)),
            (Some(owner), None) => Some((owner, if is_open { Turn::Short } else { Turn::Answer })),
            _ => next,
        }
    }

    /// The member whose turn it is sends no stream any more.
    #[cold]
    fn pass_over(&mut self, (member, turn): (Member, Turn)) {
        self.buffer.skip_unsent(member);
        self.scheduler.end_turn((member, turn), 0, Demand::default(), &mut Demand::default());
    }

    /// One turn. Returns `None` if `member` sends no stream any more.
    #[inline(always)]
    fn serve<const USUAL: bool>(
        &mut self,
        now: Time,
        qp: &mut QueuePair,
        host: &mut impl Host,
        (member, turn): (Member, Turn),
        draft: &mut Draft,
    ) -> Option<()> {
        let (before, had_unsent) = (self.buffer.end(), !USUAL && self.buffer.has_unsent());
        let window = (turn != Turn::Answer).then(|| self.window_bytes());
        let into = &mut draft.bytes[draft.len..];
        let (len, mut wants) =
            qp.take_turn::<USUAL>(now, host, (member, window), &mut self.buffer, into)?;
        draft.len += len;
        if USUAL || len > 0 {
            draft.is_ecn_capable &= qp.is_ecn_capable();
        }
        // Answers are free, or a stream of them could keep the pacer closed to data.
        if qp.is_paced()
            && len > 0
            && (had_unsent || self.buffer.urgent() != self.buffer.end())
            && let Some(until) = qp.pay_for_chunk(now, len)
        {
            wants.data = false;
            if self.buffer.has_unsent() {
                self.timers.set(Timer::Remainder, until);
            }
        }
        let bytes = (self.buffer.end() - before) as usize;
        let queued = &mut qp.stream_mut()?.queued;
        if USUAL && wants == Demand::default() {
            self.scheduler.end_lone_turn(queued);
        } else {
            cold_path();
            self.scheduler.end_turn((member, turn), bytes, wants, queued);
        }
        Some(())
    }

    /// How many bytes a requester must be able to leave unacknowledged, to fill a long path alone.
    #[inline]
    fn window_bytes(&self) -> usize {
        if credit::is_long(&self.rtt) {
            cold_path();
            2 * self.cubic.limit() as usize * self.mtu.limit()
        } else {
            0
        }
    }

    /// Finishes a frame that covers `places` of the send buffer, unless nothing of them is in it.
    #[inline(always)]
    fn emit_data(
        &mut self,
        now: Time,
        host: &mut impl PathHost,
        places: Range<u64>,
        (ask, is_open): (bool, bool),
        draft: Draft,
    ) -> Option<usize> {
        let Range { start, end } = places;
        if draft.len == OVERHEAD {
            cold_path();
            if start < end {
                let before = self.buffer.delivered();
                self.buffer.on_delivered(start..end);
                self.release(now, before);
            }
            return None;
        }
        let is_exempt = !is_open;
        let horizon = self.horizon();
        self.sent.push(SentFrame {
            number: self.number,
            time: now,
            len: draft.len as u16,
            start,
            end,
            is_exempt,
        });
        let allowance = self.allowance;
        let ack_req = ask
            || 3 * (self.unasked + 1) > allowance
            || self.unasked as usize * draft.bytes.len() >= REPORT_BYTES
            || self.sent.in_window() == allowance && !is_exempt;
        self.unasked += 1;
        if ack_req {
            cold_path();
            self.unasked = 0;
        }
        self.is_ecn_capable = draft.is_ecn_capable;
        self.emit_header(
            now,
            host,
            DATA,
            Header { ack_req, horizon, ..Header::default() },
            draft.bytes,
        );
        if credit::is_long(&self.rtt)
            && !is_exempt
            && let Some(until) = self.credit.pace(now, &self.rtt, &self.cubic)
        {
            self.timers.set(Timer::Pacer, until);
        }
        self.await_report(now);
        Some(draft.len)
    }

    #[inline(never)]
    fn emit_status(&mut self, now: Time, host: &mut impl PathHost, buffer: &mut [u8]) -> usize {
        let mut header = Header { horizon: self.horizon(), ..Header::default() };
        if std::mem::take(&mut self.probe_due) {
            host.count(Counter::Probe);
            (header.ack_req, header.reroute) = (true, self.liveness.on_probe(now, &self.rtt));
            self.reroutes = self.reroutes.wrapping_add(header.reroute.into());
            self.unasked = 0;
            self.await_report(now);
        }
        self.emit_header(now, host, STATUS, header, buffer);
        OVERHEAD + self.received.list_older(&mut buffer[OVERHEAD..])
    }

    /// How far the oldest frame in flight lies behind the next.
    #[inline(always)]
    fn horizon(&self) -> u16 {
        if self.sent.in_flight() == 0 {
            return 0;
        }
        self.sent.oldest().map_or(0, |oldest| (self.number - oldest).try_into().unwrap_or(u16::MAX))
    }

    /// Completes `header`, which has only its flags and its horizon, and writes it.
    #[inline(always)]
    fn emit_header(
        &mut self,
        now: Time,
        host: &mut impl PathHost,
        opcode: Opcode,
        mut header: Header,
        buffer: &mut [u8],
    ) {
        if opcode == STATUS || !self.received.has_gaps() {
            self.received.report(now, &mut header);
            self.report_due = false;
            self.timers.stop(Timer::Report);
        }
        let header = Header {
            from: self.ends.ours.id,
            to: self.ends.peers.id,
            number: self.number,
            round: self.scheduler.round,
            credit: host.credit(),
            ..header
        };
        header.emit(opcode, self.ends.peers.qpn, buffer);
        self.number += 1;
    }
}
