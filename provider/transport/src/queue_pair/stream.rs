//! A queue pair's place on a [path](crate::path), and the packets that go through it.
//!
//! It joins a path, and takes in the peer's stream, once the ends have agreed. It sends a stream of
//! its own once the agreement is confirmed, since the peer has joined by then. From there on the
//! path recovers what is lost, in place of go-back-N.

use std::hint::cold_path;

use rfx_wire::delivery::{Chunk, End, OVERHEAD, record};
use rfx_wire::{Features, PacketView, Qpn};

use super::transit::Transit;
use super::{QueuePair, State};
use crate::limits::stream_window;
use crate::path::{Assembler, Cursor, Demand, Ends, Member, Reassembly, Refusal, SendBuffer};
use crate::requester::Recovery;
use crate::{Access, Counter, Event, Host, PathId, Time};

/// A queue pair with this many requests on their way gathers up to so many more.
const BUSY: usize = 64;
const GATHER: usize = 128;

/// The end of a stream whose last bytes the path has passed over. It counts those as delivered, but
/// an answer among them has to be repeated.
const UNDELIVERED: u64 = u64::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The peer may not have joined the path yet.
    Unconfirmed,
    Sending,
    /// It sends no more of its stream, but still takes the peer's.
    Abandoned,
    /// Either end has reset, so both streams are over.
    Outdated,
}

#[derive(Debug)]
pub(crate) struct Stream {
    pub path: PathId,
    pub member: Member,
    pub queued: Demand,
    /// Its part of what the path keeps from beyond gaps.
    pub kept: usize,
    phase: Phase,
    /// The offset of the next byte of our stream.
    offset: u32,
    /// Where our last packet ends in the path's send buffer, or [`UNDELIVERED`].
    end: u64,
    pub(super) transit: Transit,
    /// `None` once the peer's stream is broken, by bad framing or by a panic.
    assembler: Option<Assembler>,
    /// The last answer is to be repeated outside the stream, unless it has arrived.
    wants_to_part: bool,
}

impl QueuePair {
    /// Has it offer a path with this end. Without one, packets travel bare.
    ///
    /// From RTR on the end is fixed. Another then means that its packets are to go another way than
    /// the path's, so it sends them bare.
    pub fn set_path_end(&mut self, end: Option<End>) {
        if !self.connected {
            self.negotiation.end = end;
        } else if self.negotiation.end != end {
            self.abandon_stream();
            self.requester.start_over();
        }
    }

    #[inline]
    pub fn path(&self) -> Option<PathId> {
        self.stream.as_ref().map(|stream| stream.path)
    }

    /// Whether its packets go through its path.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.streaming
    }

    /// Whether [`Self::transmit`] is the way for what is [`Self::pending`] next.
    #[inline]
    pub fn sends_bare(&self) -> bool {
        !self.streaming || self.parting || self.negotiation.is_due()
    }

    /// Whether the requests that have not left had better wait a moment for more, to share frames
    /// and a system call. Behind so many others, they lose little by it.
    #[inline]
    pub fn would_gather(&self) -> bool {
        self.requester.outstanding() > BUSY
            && self.streaming
            && !self.responder.owes_answer()
            && self
                .requester
                .small_backlog()
                .is_some_and(|(sent, unsent)| sent >= BUSY && unsent < GATHER)
    }

    /// Has an answer that the peer may lack sent once more, since nobody may be left to repeat it.
    ///
    /// It goes bare: in the stream, it would be stuck behind any frame that is lost.
    pub fn part(&mut self) {
        if let Some(stream) = &mut self.stream {
            (stream.wants_to_part, self.path_news) = (true, true);
        }
    }

    /// Gives up our stream, so that nothing in it is sent again, and falls back to go-back-N.
    ///
    /// A request that has been flushed must not turn up later, when the program may have written
    /// something newer. So a queue pair does this when it fails.
    pub(super) fn abandon_stream(&mut self) {
        if self
            .stream
            .as_ref()
            .is_some_and(|it| matches!(it.phase, Phase::Unconfirmed | Phase::Sending))
        {
            self.part();
            self.set_phase(Phase::Abandoned);
        }
    }

    /// An end that has reset knows nothing of the streams. The requester recovers what was in them.
    pub(super) fn end_streams(&mut self) {
        self.set_phase(Phase::Outdated);
        self.path_news = true;
    }

    fn set_phase(&mut self, phase: Phase) {
        let Some(stream) = &mut self.stream else { return };
        stream.phase = phase;
        if std::mem::replace(&mut self.streaming, phase == Phase::Sending) != self.streaming {
            self.parting = false;
            self.choose_recovery();
        }
    }

    pub(super) fn choose_recovery(&mut self) {
        self.requester.set_recovery(if self.streaming {
            Recovery::Stream
        } else {
            Recovery::GoBackN
        });
    }

    pub(crate) fn qpn(&self) -> Qpn {
        self.negotiation.qpn()
    }

    #[inline]
    pub(crate) fn stream_mut(&mut self) -> Option<&mut Stream> {
        self.stream.as_deref_mut()
    }

    /// Whether [`Paths::update`](crate::Paths::update) has anything to do for it.
    #[inline]
    pub fn has_path_news(&self) -> bool {
        self.path_news
    }

    /// Takes note that the news is being followed, and says whether it has to leave its path.
    pub(crate) fn take_path_news(&mut self) -> bool {
        self.path_news = false;
        self.stream.as_ref().is_some_and(|stream| stream.phase == Phase::Outdated)
    }

    /// The ends of the path that the connection belongs on.
    pub(crate) fn wanted_ends(&self) -> Option<Ends> {
        let agreed = self.agreement().filter(|it| it.features.contains(Features::DELIVERY))?;
        let (ours, peers) = self.negotiation.end.zip(agreed.peer_end)?;
        Some(Ends { ours, peers, peer_max_frame: agreed.peer_max_frame })
    }

    pub(crate) fn join(&mut self, path: PathId, member: Member) {
        self.stream = Some(Box::new(Stream {
            path,
            member,
            queued: Demand::default(),
            kept: 0,
            phase: if self.state == State::Error { Phase::Abandoned } else { Phase::Unconfirmed },
            offset: 0,
            end: 0,
            transit: Transit::default(),
            assembler: Some(Assembler::default()),
            wants_to_part: false,
        }));
        self.responder.expect_stream(Some(stream_window(usize::MAX, self.params.mtu) as usize));
    }

    pub(crate) fn leave(&mut self) -> Option<Box<Stream>> {
        self.set_phase(Phase::Outdated);
        self.responder.expect_stream(None);
        self.stream.take()
    }

    /// Starts our stream once it may, and settles a wish to part, given how much of the path's send
    /// buffer has been `delivered`. Returns whether there was such a wish.
    pub(crate) fn follow_path(&mut self, delivered: u64) -> bool {
        let Some(stream) = &mut self.stream else { return false };
        let wants_to_part = std::mem::take(&mut stream.wants_to_part);
        if wants_to_part && delivered < stream.end {
            self.responder.repeat_answer();
        }
        if stream.phase == Phase::Unconfirmed && self.negotiation.tags.are_confirmed() {
            self.set_phase(Phase::Sending);
        }
        self.parting |= wants_to_part && self.streaming && self.responder.owes_answer();
        wants_to_part
    }

    /// Returns false if the chunk lies beyond a gap, and there is no room to keep it.
    #[inline(always)]
    pub(crate) fn receive_chunk(
        &mut self,
        now: Time,
        host: &mut impl Host,
        path: PathId,
        chunk: &Chunk,
        shared: &mut Reassembly,
    ) -> bool {
        let is_ours = |stream: &&mut Stream| {
            stream.path == path
                && stream.phase != Phase::Outdated
                && chunk.tag == self.negotiation.tags.ours
        };
        let Some(stream) = self.stream.as_deref_mut().filter(is_ours) else {
            // Its sender may be the peer, and have missed a hello.
            cold_path();
            host.count(Counter::BadPkey);
            self.renegotiate(now);
            return true;
        };
        if stream.assembler.as_mut().is_some_and(|it| it.begin_direct(chunk.offset)) {
            let rest = self.receive_records(now, host, chunk.bytes);
            let assembler = self.stream.as_mut().and_then(|it| it.assembler.as_mut());
            if assembler.is_some_and(|it| it.end_direct(chunk.bytes.len(), rest, shared).is_err()) {
                self.on_framing_error(now, host);
            }
            return true;
        }
        cold_path();
        self.assemble(now, host, (chunk.offset, chunk.bytes), shared)
    }

    /// As [`Self::receive_chunk`], for bytes that have to be joined with others.
    #[inline(never)]
    fn assemble(
        &mut self,
        now: Time,
        host: &mut impl Host,
        bytes: (u32, &[u8]),
        shared: &mut Reassembly,
    ) -> bool {
        let Some(stream) = &mut self.stream else { return true };
        let assembler = stream.assembler.take().filter(|assembler| !assembler.was_interrupted());
        let Some(mut assembler) = assembler else { return true };
        // What it keeps is counted afresh below. After a panic, it keeps nothing.
        let mut kept = std::mem::take(&mut stream.kept);
        shared.kept -= kept;
        let result = assembler
            .take(bytes, (shared, &mut kept), |bytes| self.receive_records(now, host, bytes));
        if result == Err(Refusal::Framing) {
            self.on_framing_error(now, host);
        } else if let Some(stream) = &mut self.stream {
            (stream.assembler, stream.kept) = (Some(assembler), kept);
            shared.kept += kept;
        }
        result != Err(Refusal::Full)
    }

    /// Takes the whole records that `bytes` start with, and returns the rest.
    #[inline(always)]
    fn receive_records<'a>(
        &mut self,
        now: Time,
        host: &mut impl Host,
        mut bytes: &'a [u8],
    ) -> &'a [u8] {
        while let Some(record) = record::take(&mut bytes) {
            self.receive_record(now, host, record);
        }
        bytes
    }

    /// Inlined into the loop, it would have the addresses that its rare calls need worked out ahead.
    #[inline(never)]
    fn receive_record(&mut self, now: Time, host: &mut impl Host, record: &[u8]) {
        match PacketView::parse(record) {
            Ok(packet) => {
                host.carried(false, record);
                self.receive_packet(now, host, &packet);
            }
            // As on a link: the gap in the PSNs will have it sent again.
            Err(_) => {
                cold_path();
                host.count(Counter::Malformed);
            }
        }
    }

    #[cold]
    fn on_framing_error(&mut self, now: Time, host: &mut impl Host) {
        self.stream.iter_mut().for_each(|stream| stream.assembler = None);
        if !self.responder.is_closed() {
            host.count(Counter::Malformed);
            host.raise(Event::InvalidRequest);
            self.respond(now, host, |responder, _| responder.give_up());
        }
    }

    #[inline]
    pub(crate) fn is_streaming_as(&self, member: Member) -> bool {
        self.streaming && self.stream.as_ref().is_some_and(|stream| stream.member == member)
    }

    /// What it has for its path.
    #[inline(always)]
    pub(super) fn demand(&self) -> Demand {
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
    #[inline(never)]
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
