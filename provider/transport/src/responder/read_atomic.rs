//! The latest READs and atomics: their results are sent from here, and sent again on request.

use std::collections::VecDeque;

use rfx_wire::{
    Aeth, AtomicEth, Headers, Msn, Mtu, Operation, Packet, PacketView, Position, Reth, Syndrome,
};

use super::elsewhere::ReadAhead;
use crate::commit::Gate;
use crate::digest::{Scratch, Sum};
use crate::host::Context;
use crate::limits::{MAX_RD_ATOMIC, SEND_WINDOW};
use crate::seq::Seq;
use crate::{Access, CommitMode, Counter, Host, Snapshot, SnapshotError};

#[derive(Debug, Clone, Copy)]
pub(super) enum Request {
    /// With its XRC queue, if it has one.
    Read(Reth, Option<u32>),
    /// An ATOMIC WRITE or a FLUSH. An empty READ response says that it is done.
    Done(Operation, Reth),
    Atomic {
        operation: Operation,
        request: AtomicEth,
        original: u64,
    },
}

/// The part of a result that is yet to be sent.
#[derive(Debug, Clone, Copy)]
struct Stream {
    seq: Seq,
    /// How many of a READ's bytes are left.
    left: u32,
    /// Whether `seq` opens the response.
    opens: bool,
}

#[derive(Debug)]
struct Fetch {
    request: Request,
    first: Seq,
    last: Seq,
    msn: Msn,
    stream: Option<Stream>,
    /// Its result has not been sent whole even once.
    fresh: bool,
    /// The request had a digest, so the result gets one.
    digested: bool,
    source: Source,
}

/// Where a READ's bytes come from.
#[derive(Debug)]
enum Source {
    Memory,
    /// A staged region, as it was when the READ began.
    Snapshot(Snapshot),
    /// That snapshot is gone: the peer has sent more READs since than it may have in flight.
    Released,
}

impl Fetch {
    fn read(
        &self,
        host: &mut impl Host,
        offset: u64,
        into: &mut [u8],
    ) -> Result<(), SnapshotError> {
        let Request::Read(reth, srq) = self.request else { return Ok(()) };
        srq.map_or(Ok(()), |srq| host.select(srq))?;
        let addr = reth.addr.wrapping_add(offset);
        match &self.source {
            Source::Memory => Ok(host.read(reth.rkey, addr, into, Access::REMOTE_READ)?),
            Source::Snapshot(snapshot) => host.read_snapshot(snapshot, reth.rkey, addr, into),
            Source::Released => Err(SnapshotError::Lost),
        }
    }
}

/// What became of a duplicate.
pub(super) enum Replay {
    Started,
    /// Its PSN belongs to a READ or atomic, but it is not that request.
    Differs,
    Unknown,
}

/// A READ's memory went away before packet `seq` of its response was first sent.
pub(super) struct Vanished {
    pub seq: Seq,
}

#[derive(Debug, Default)]
pub(super) struct ReadAtomicResources {
    recent: VecDeque<Fetch>,
    /// One past the last packet of the newest.
    end: Seq,
    /// Whether any has a stream, and the index of the oldest that has.
    streaming: bool,
    oldest_streaming: usize,
    /// The last packet of the newest READ, as first sent. A held WRITE may since have changed
    /// that memory, or the program released it.
    saved: Option<Seq>,
    saved_payload: Vec<u8>,
    /// The program has cut the peer off from its memory.
    revoked: bool,
    ahead: ReadAhead,
}

impl ReadAtomicResources {
    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.streaming
    }

    /// Whether the next packet's bytes have yet to come from another process.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.ahead.is_waiting()
    }

    /// Whether a new request has to wait: a READ for room, any other for all results, since its ACK
    /// could not pass them.
    #[inline]
    pub fn is_busy(&self, read: bool) -> bool {
        self.streaming && (!read || self.unsent_results() >= MAX_RD_ATOMIC.into())
    }

    #[inline(never)]
    fn unsent_results(&self) -> usize {
        self.recent.iter().rev().take_while(|fetch| fetch.fresh).count()
    }

    pub fn push(
        &mut self,
        cx: &mut Context<impl Host>,
        request: Request,
        first: Seq,
        msn: Msn,
        digested: bool,
    ) {
        let left = if let Request::Read(reth, _) = request { reth.len } else { 0 };
        let last = (first + cx.params.mtu.packets(left)).previous();
        let snapshot = match request {
            // One packet is read in one step, so it is whole each time that it is sent.
            Request::Read(reth, _) if first != last => {
                cx.host.snapshot(reth.rkey, reth.addr, reth.len)
            }
            _ => None,
        };
        let source = snapshot.map_or(Source::Memory, Source::Snapshot);
        if self.recent.len() >= MAX_RD_ATOMIC.into() {
            self.recent.pop_front();
        }
        let stream = Some(Stream { seq: first, left, opens: true });
        self.recent.push_back(Fetch {
            request,
            first,
            last,
            msn,
            stream,
            fresh: true,
            digested,
            source,
        });
        let answered = self.recent.iter_mut().nth_back(cx.params.max_dest_rd_atomic.into());
        if let Some(Fetch { source: source @ Source::Snapshot(_), fresh: false, .. }) = answered {
            *source = Source::Released;
        }
        self.end = last + 1;
        self.update_streaming();
    }

    /// Whether the next packet to be sent is the very first of the result that starts at `first`.
    pub fn starts_next(&self, first: Seq) -> bool {
        let next = self.recent.iter().find_map(|fetch| Some((fetch, fetch.stream?.seq)));
        next.is_some_and(|(fetch, seq)| fetch.fresh && fetch.first == first && seq == first)
    }

    pub fn has_result_at(&self, seq: Seq) -> bool {
        self.recent.iter().any(|fetch| (fetch.first..=fetch.last).contains(&seq))
    }

    fn find(&mut self, seq: Seq) -> Option<&mut Fetch> {
        let newest = self.recent.iter_mut().rev().take_while(|fetch| seq <= fetch.last);
        newest.into_iter().find(|fetch| fetch.first <= seq)
    }

    /// Answers a duplicate: an atomic from its saved result, a READ from where it asks.
    pub fn replay(&mut self, seq: Seq, packet: &PacketView, mtu: Mtu) -> Replay {
        let Some(fetch) = self.find(seq) else { return Replay::Unknown };
        let Headers { bth, reth, atomic, .. } = packet.packet().headers;
        let left = match (fetch.request, bth.opcode.operation(), reth) {
            (Request::Read(whole, _), Some(Operation::ReadRequest), Some(part)) => {
                let offset = (seq - fetch.first) as u32 * mtu.bytes();
                let same_place =
                    part.rkey == whole.rkey && part.addr == whole.addr.wrapping_add(offset.into());
                (same_place && part.len <= whole.len - offset).then_some(part.len)
            }
            (Request::Done(operation, original), again, _) => {
                (again == Some(operation) && reth == Some(original)).then_some(0)
            }
            (Request::Atomic { operation, request, .. }, again, _) => {
                (again == Some(operation) && atomic == Some(request)).then_some(0)
            }
            _ => None,
        };
        let Some(left) = left else { return Replay::Differs };
        fetch.digested |= packet.digest().is_some();
        fetch.stream = Some(Stream { seq, left, opens: true });
        self.update_streaming();
        Replay::Started
    }

    /// Stands in for an ACK of `seq` if that belongs to a READ or atomic, which rxe would
    /// complete without its result. Returns whether it does.
    #[inline(always)]
    pub fn repeat_instead_of_ack(&mut self, seq: Seq, mtu: Mtu) -> bool {
        seq < self.end && self.repeat_at(seq, mtu)
    }

    #[cold]
    fn repeat_at(&mut self, seq: Seq, mtu: Mtu) -> bool {
        let Some(fetch) = self.find(seq) else { return false };
        if seq == fetch.last {
            let left = match fetch.request {
                Request::Read(reth, _) => reth.len - (seq - fetch.first) as u32 * mtu.bytes(),
                _ => 0,
            };
            fetch.stream = Some(Stream { seq, left, opens: seq == fetch.first });
            self.update_streaming();
        }
        true
    }

    /// Sends again the response that ends at `last`, if it has several packets. A requester that
    /// has sent past it can lack only what its window spans.
    pub fn repeat_read_ending_at(&mut self, last: Seq, mtu: Mtu) {
        let is_idle = |fetch: &&mut Fetch| fetch.last == last && fetch.stream.is_none();
        let Some(fetch) = self.find(last).filter(is_idle) else { return };
        if let Request::Read(reth, _) = fetch.request
            && fetch.first != last
        {
            let skipped = mtu.packets(reth.len).saturating_sub(SEND_WINDOW);
            let (seq, left) = (fetch.first + skipped, reth.len - skipped * mtu.bytes());
            fetch.stream = Some(Stream { seq, left, opens: skipped == 0 });
            self.update_streaming();
        }
    }

    /// Stops every result that reaches `from` or beyond.
    pub fn cancel_from(&mut self, from: Seq) {
        for fetch in self.recent.iter_mut().filter(|fetch| fetch.last >= from) {
            (fetch.stream, fetch.fresh) = (None, false);
        }
        self.update_streaming();
    }

    /// The first packet of the oldest READ that was never answered whole, and the MSN before it.
    pub fn oldest_unsent_read(&self) -> Option<(Seq, Msn)> {
        let unsent = |fetch: &&Fetch| fetch.fresh && matches!(fetch.request, Request::Read(..));
        let fetch = self.recent.iter().find(unsent)?;
        Some((fetch.first, Msn::new(fetch.msn.get().wrapping_sub(1))))
    }

    pub fn revoke(&mut self) {
        self.revoked = true;
    }

    /// Writes the next packet of the oldest result, or nothing if that turns out unreadable.
    pub fn transmit(
        &mut self,
        cx: &mut Context<impl Host>,
        gate: &Gate,
        buffer: &mut [u8],
    ) -> Result<Option<usize>, Vanished> {
        let Some(fetch) = self.recent.get_mut(self.oldest_streaming) else { return Ok(None) };
        let Some(Stream { seq, left, opens }) = fetch.stream else { return Ok(None) };
        let Some(acked) = gate.allow_ack(seq) else {
            (fetch.stream, fetch.fresh) = (None, false);
            self.update_streaming();
            return Ok(None);
        };
        // A READ's last packet keeps the peer waiting, should the next message be held.
        let save = gate.settings().mode != CommitMode::Off;
        let len = left.min(cx.params.mtu.bytes());
        let closes = len == left;
        let relayed = match fetch.request {
            Request::Read(reth, Some(srq))
                if len > 0 && !self.revoked && cx.host.is_elsewhere(srq) =>
            {
                let offset = (seq - fetch.first) as u32 * cx.params.mtu.bytes();
                let bytes = self.ahead.get(cx.host, (srq, reth, fetch.first), offset, len);
                let Some(bytes) = bytes else { return Ok(None) };
                Some(bytes)
            }
            _ => None,
        };
        let (operation, atomic_ack) = match fetch.request {
            Request::Atomic { original, .. } => (Operation::AtomicAck, Some(original)),
            _ => (Operation::read_response(Position::new(opens, closes)), None),
        };
        let bth = cx.response_bth(operation, acked);
        let aeth = (opens || closes).then_some(Aeth { syndrome: Syndrome::ACK, msn: fetch.msn });
        let headers = || Headers { aeth, atomic_ack, ..bth.into() };
        let mut fill = |payload: &mut [u8]| match fetch.request {
            Request::Read(..) if len == 0 => Ok(()),
            Request::Read(..) if self.saved == Some(seq) => {
                // A duplicate may ask for less than the original, never for more.
                payload.copy_from_slice(&self.saved_payload[..payload.len()]);
                Ok(())
            }
            Request::Read(..) if self.revoked => Err(SnapshotError::Fault),
            Request::Read(..) if let Some(bytes) = relayed => {
                payload.copy_from_slice(bytes?);
                Ok(())
            }
            Request::Read(reth, _) => {
                let offset = (seq - fetch.first) * u64::from(cx.params.mtu.bytes());
                fetch.read(cx.host, offset, payload)?;
                if save && fetch.fresh && offset + u64::from(len) == reth.len.into() {
                    self.saved = Some(seq);
                    payload[..].clone_into(&mut self.saved_payload);
                }
                Ok(())
            }
            _ => Ok(()),
        };
        let (packet_len, read) = if fetch.digested {
            // The memory may change at any moment, so it is read only once, and not into the frame.
            let mut scratch: Scratch = [0; _];
            let payload = &mut scratch[..len as usize];
            let (read, mut headers) = (fill(payload), headers());
            Sum::of(payload).attach(&mut headers);
            (Packet { headers, payload }.emit(buffer), read)
        } else {
            let (packet_len, payload) = headers().emit(len as usize, buffer);
            (packet_len, fill(payload))
        };

        if read.is_ok() && !closes {
            fetch.stream = Some(Stream { seq: seq + 1, left: left - len, opens: false });
            return Ok(Some(packet_len));
        }
        fetch.stream = None;
        let fresh = std::mem::take(&mut fetch.fresh);
        self.update_streaming();
        match read {
            Ok(()) => Ok(Some(packet_len)),
            Err(SnapshotError::Fault) if fresh && !self.revoked => Err(Vanished { seq }),
            // The duplicate may be a stale one, so it is no reason to end the connection.
            Err(SnapshotError::Fault) => Ok(None),
            // To the peer this is loss, and it runs out of retries.
            Err(SnapshotError::Lost) => {
                cx.host.count(Counter::SnapshotLost);
                Ok(None)
            }
        }
    }

    fn update_streaming(&mut self) {
        let oldest = self.recent.iter().position(|fetch| fetch.stream.is_some());
        (self.streaming, self.oldest_streaming) = (oldest.is_some(), oldest.unwrap_or(0));
    }
}
