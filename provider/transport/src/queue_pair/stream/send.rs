//! A queue pair's turn on its path: adding packets to its stream, and cutting chunks from that.

use std::hint::cold_path;

use rfx_wire::delivery::{Chunk, OVERHEAD};

use super::UNDELIVERED;
use crate::limits::stream_window;
use crate::path::{Cursor, Demand, Member, SendBuffer};
use crate::{Access, Host, QueuePair, Time};

impl QueuePair {
    #[inline]
    pub(crate) fn is_streaming_as(&self, member: Member) -> bool {
        self.streaming && self.stream.as_ref().is_some_and(|stream| stream.member == member)
    }

    /// What it has for its path.
    #[inline(always)]
    pub(in crate::queue_pair) fn demand(&self) -> Demand {
        if !self.streaming || self.parting {
            return Demand::default();
        }
        if !self.is_calm() {
            cold_path();
            return self.demand_in_any_state();
        }
        let data = self.requester.can_transmit_as_usual(&self.params, &self.negotiation);
        Demand { answers: self.responder.owes_ack(), data }
    }

    #[inline(never)]
    fn demand_in_any_state(&self) -> Demand {
        let data = self.has_request() || self.responder.has_results();
        Demand { answers: self.responder.answer_is_next(), data: data && !self.is_held_by_pacer() }
    }

    /// Takes a turn: writes a chunk of what it has left unsent in `buffer`, and then of new packets,
    /// which it adds to that. Returns the chunk's length, which may be 0, and what it still has.
    ///
    /// Without a `window`, the bytes that the path asks a requester to allow, it adds only answers.
    /// On a `USUAL` path, `buffer` has room and nothing unsent. Returns `None` if it sends no stream
    /// any more.
    #[inline(always)]
    pub(crate) fn take_turn<const USUAL: bool>(
        &mut self,
        now: Time,
        host: &mut impl Host,
        (member, window): (Member, Option<usize>),
        buffer: &mut SendBuffer,
        into: &mut [u8],
    ) -> Option<(usize, Demand)> {
        let Some(stream) =
            self.stream.as_deref().filter(|it| self.streaming && it.member == member)
        else {
            cold_path();
            return None;
        };
        let (header, body) = into.split_at_mut(Chunk::HEADER_LEN);
        let (mut offset, mut len) = (stream.offset, 0);
        if !USUAL && buffer.has_unsent() {
            let mut cursor = buffer.unsent;
            (offset, len) = self.copy_kept(host, member, buffer, &mut cursor, body)?;
            buffer.unsent = cursor;
        }
        let (may_be_data, mut is_drained) = (self.admit_data(now, window), self.parting);
        // The first run is usually the only one, and a loop around it would cost more than it.
        if !is_drained && (USUAL || len < body.len() && buffer.has_room()) {
            let added;
            (added, is_drained) = self.add_run(now, host, may_be_data, buffer, &mut body[len..])?;
            len += added;
        }
        let mut wants = Demand::default();
        if !is_drained {
            let added;
            cold_path();
            (added, wants) = self.add_runs(now, host, may_be_data, buffer, &mut body[len..])?;
            len += added;
        }
        let tag = self.negotiation.tags.peers.expect("a stream starts once the tags are confirmed");
        header.copy_from_slice(&Chunk::header(self.params.dest_qp, tag, offset, len));
        Some((if len > 0 { Chunk::HEADER_LEN + len } else { 0 }, wants))
    }

    /// Adds runs until `into` is full. Returns how much it has put there, and what it still has.
    #[inline(never)]
    fn add_runs(
        &mut self,
        now: Time,
        host: &mut impl Host,
        may_be_data: bool,
        buffer: &mut SendBuffer,
        into: &mut [u8],
    ) -> Option<(usize, Demand)> {
        let mut len = 0;
        while len < into.len() && buffer.has_room() {
            match self.add_run(now, host, may_be_data, buffer, &mut into[len..])? {
                (added, true) => return Some((len + added, Demand::default())),
                (0, false) => break,
                (added, false) => len += added,
            }
        }
        Some((len, self.demand()))
    }

    /// Adds a run of packets to `buffer`, and puts as much of that `into` the frame as fits. Returns
    /// how much that is, and whether it has no more packets.
    #[inline(always)]
    fn add_run(
        &mut self,
        now: Time,
        host: &mut impl Host,
        may_be_data: bool,
        buffer: &mut SendBuffer,
        into: &mut [u8],
    ) -> Option<(usize, bool)> {
        let next = self.requester.next();
        buffer.begin_run(into.len());
        let is_drained = self.write_run(now, host, buffer, may_be_data);
        let stream = self.stream.as_deref_mut().expect("only its path takes the stream away");
        if !self.streaming {
            cold_path();
            stream.end = UNDELIVERED;
            return None;
        }
        if buffer.run_is_empty() {
            cold_path();
            return Some((0, is_drained));
        }
        let sent = buffer.end_run((stream.member, &mut stream.offset), into, |extent, into| {
            host.read(extent.sge.key, extent.sge.addr, into, Access::empty())
        });
        stream.end = buffer.end();
        if self.requester.next() != next {
            stream.transit.requests_end = buffer.end();
        }
        sent.map_or_else(|_| self.on_unreadable_payload(), |sent| Some((sent, is_drained)))
    }

    /// Whether a turn with this `window` may add more than answers.
    #[inline(always)]
    fn admit_data(&mut self, now: Time, window: Option<usize>) -> bool {
        if self.congestion.is_paced() {
            cold_path();
            self.congestion.advance(now);
            if self.is_held_by_pacer() {
                return false;
            }
        }
        let Some(bytes) = window else { return false };
        self.requester.as_usual().set_stream_window(stream_window(bytes, self.params.mtu));
        true
    }

    /// Writes packets while the run takes them: answers, and others if there `may_be_data`. Returns
    /// whether it has no more.
    #[inline(always)]
    fn write_run(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut SendBuffer,
        may_be_data: bool,
    ) -> bool {
        if self.responder.is_usual() && self.responder.owes_ack() {
            buffer.push(
                true,
                #[inline(always)]
                |bytes, _| {
                    let written = self.respond_as_usual(
                        now,
                        host,
                        #[inline(always)]
                        |responder, cx| responder.transmit_answer(cx, bytes),
                    );
                    carried(host, bytes, written)
                },
            );
        }
        if !(self.responder.is_usual() && self.requester.is_usual()) {
            cold_path();
            return self.write_run_in_any_state(now, host, buffer, may_be_data);
        }
        if !self.requester.has_unsent_work() {
            return true;
        }
        if !may_be_data || !buffer.run_has_room() {
            cold_path();
            return false;
        }
        // Sending a request gives the responder nothing to do, so it need not be asked again.
        if !self.write_request(now, host, buffer) || !self.requester.has_unsent_work() {
            return true;
        }
        cold_path();
        self.write_requests(now, host, buffer)
    }

    /// Goes on with a usual requester's packets. Returns whether it has no more.
    #[inline(never)]
    fn write_requests(&mut self, now: Time, host: &mut impl Host, buffer: &mut SendBuffer) -> bool {
        while buffer.run_has_room() && self.requester.is_usual() {
            if !self.write_request(now, host, buffer) {
                return true;
            }
        }
        self.requester.is_usual() && !self.requester.has_unsent_work()
    }

    #[inline(always)]
    fn write_request(&mut self, now: Time, host: &mut impl Host, buffer: &mut SendBuffer) -> bool {
        buffer.push(
            false,
            #[inline(always)]
            |bytes, extent| {
                let written = self.request_as_usual(
                    now,
                    host,
                    #[inline(always)]
                    |requester, cx| requester.transmit(cx, bytes, extent),
                );
                carried(host, bytes, written)
            },
        )
    }

    #[inline(never)]
    fn write_run_in_any_state(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut SendBuffer,
        may_be_data: bool,
    ) -> bool {
        while buffer.run_has_room() && self.streaming {
            let is_answer = self.responder.answer_is_next();
            if !is_answer && !may_be_data {
                break;
            }
            let is_written = buffer.push(is_answer, |bytes, extent| {
                let written = match is_answer {
                    true => self.transmit_answer(now, host, bytes),
                    false => self.transmit_packet(now, host, bytes, extent),
                };
                carried(host, bytes, written)
            });
            if !is_written {
                return true;
            }
        }
        false
    }

    /// Writes a chunk of the bytes that it has at `cursor`, and returns the length with the header.
    ///
    /// Returns `None` if those bytes must not or cannot be sent any more.
    pub(crate) fn repeat_chunk(
        &mut self,
        host: &mut impl Host,
        member: Member,
        buffer: &SendBuffer,
        cursor: &mut Cursor,
        into: &mut [u8],
    ) -> Option<usize> {
        let tag = self.negotiation.tags.peers.filter(|_| self.is_streaming_as(member))?;
        let (header, body) = into.split_first_chunk_mut()?;
        let (offset, len) = self.copy_kept(host, member, buffer, cursor, body)?;
        *header = Chunk::header(self.params.dest_qp, tag, offset, len);
        Some(Chunk::HEADER_LEN + len)
    }

    /// As [`SendBuffer::copy`].
    #[inline(always)]
    fn copy_kept(
        &mut self,
        host: &mut impl Host,
        member: Member,
        buffer: &SendBuffer,
        cursor: &mut Cursor,
        into: &mut [u8],
    ) -> Option<(u32, usize)> {
        let copied = buffer.copy(member, cursor, into, |extent, skip, into| {
            if self.requester.is_acknowledged(extent.seq) {
                // The memory is the program's again, and the peer will not execute the packet twice.
                into.fill(0);
                return Ok(());
            }
            host.read(extent.sge.key, extent.sge.addr + u64::from(skip), into, Access::empty())
        });
        copied.ok().or_else(|| self.on_unreadable_payload())
    }

    /// Go-back-N meets the same fault, and reports it once the work before it has completed.
    #[cold]
    fn on_unreadable_payload<T>(&mut self) -> Option<T> {
        self.abandon_stream();
        self.requester.start_over();
        self.stream.as_mut()?.end = UNDELIVERED;
        None
    }

    #[inline(always)]
    pub(crate) fn is_paced(&self) -> bool {
        self.congestion.is_paced()
    }

    /// Charges a chunk to the queue pair's pacer. Returns until when that is now closed, if it is.
    #[cold]
    pub(crate) fn pay_for_chunk(&mut self, now: Time, len: usize) -> Option<Time> {
        self.congestion.charge(now, OVERHEAD + len);
        self.congestion.closed_until()
    }
}

/// Tells `host` of the packet that starts `bytes`, if one has been `written`.
#[inline(always)]
fn carried(host: &mut impl Host, bytes: &[u8], written: Option<usize>) -> Option<usize> {
    match written {
        Some(len) => host.carried(true, &bytes[..len]),
        None => cold_path(),
    }
    written
}
