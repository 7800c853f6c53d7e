//! The responder: takes requests in order, executes each once, and answers through the gate.
//!
//! Requests take effect strictly in order. One that cannot yet, or whose answer would
//! acknowledge a held message by implication, waits in the backlog with all that follows it.

mod elsewhere;
mod execute;
mod fetch;
mod history;
mod keep_alive;
mod read_atomic;
mod reflection;
mod refusal;
mod reply;
mod reservations;
mod rxe_stall;
mod shadow;
mod tracked;
mod unreliable;
mod verdict;

use std::collections::VecDeque;
use std::hint::cold_path;

use bytes::Bytes;
use rfx_wire::{Headers, Mtu, Nak, Operation, Packet, PacketView, Psn};

use self::execute::Message;
use self::history::{History, Shape};
use self::keep_alive::HoldState;
use self::read_atomic::{ReadAtomicResources, Replay};
use self::reflection::Reflection;
use self::refusal::Refusal;
use self::reply::PendingAcks;
use self::reservations::Reservations;
pub use self::shadow::Shadow;
use self::shadow::Shadows;
use self::tracked::Tracked;
pub use self::unreliable::GRH_LEN;
use crate::commit::{Closed, Gate};
use crate::host::Context;
use crate::limits::MAX_BACKLOG;
use crate::ring::Ring;
use crate::seq::Seq;
use crate::{
    CommitMode, Completion, Counter, Event, Host, Kind, Progress, ReceiveRequest, Status, Time,
};

/// A request that waits its turn.
#[derive(Debug)]
struct Parked {
    seq: Seq,
    headers: Headers,
    payload: Bytes,
}

impl Parked {
    fn with_view<T>(&self, look: impl FnOnce(&PacketView) -> T) -> T {
        Packet { headers: self.headers, payload: &self.payload }.with_view(look)
    }
}

/// What we know of packets that are missing before `expected`'s successors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Gap {
    None,
    Seen,
    /// A NAK has asked for `expected`. Only one does, however many packets follow.
    Reported,
}

#[derive(Debug)]
pub(crate) struct Responder {
    pub receives: Ring<ReceiveRequest>,
    pub gate: Gate,
    /// What the requests that were executed have brought.
    pub taken: Progress,
    /// The next packet to take from the wire. The backlog lies between the gate and it.
    expected: Seq,
    backlog: VecDeque<Parked>,
    max_backlog: usize,
    /// How the next packet failed, while its NAK waits for the verdicts before it.
    failure: Option<Refusal>,
    gap: Gap,
    hold: HoldState,
    reservations: Reservations,
    /// Since when the next packet has waited for a place that another queue pair has claimed.
    blocked_since: Option<Time>,
    asked: elsewhere::Asked,
    /// The XRC queue of another process that was last asked for a receive.
    lender: Option<u32>,
    /// The SEND or WRITE whose last packet has not come yet.
    message: Option<Message>,
    tracked: Tracked,
    history: History,
    read_atomic: ReadAtomicResources,
    shadows: Option<Box<Shadows>>,
    owed: PendingAcks,
    reflection: Reflection,
}

impl Responder {
    pub fn new(gate: Gate) -> Self {
        Self {
            receives: Ring::default(),
            expected: gate.next(),
            gate,
            taken: Progress::default(),
            backlog: VecDeque::new(),
            max_backlog: MAX_BACKLOG,
            failure: None,
            gap: Gap::None,
            hold: HoldState::default(),
            reservations: Reservations::default(),
            blocked_since: None,
            asked: Vec::new(),
            lender: None,
            message: None,
            tracked: Tracked::default(),
            history: History::default(),
            read_atomic: ReadAtomicResources::default(),
            shadows: None,
            owed: PendingAcks::default(),
            reflection: Reflection::default(),
        }
    }

    /// Forgets the connection, but not the commit settings.
    pub fn reset(&mut self, host: &mut impl Host) {
        self.release_claims(host);
        *self = Self::new(self.gate.renewed());
    }

    pub fn start(&mut self, psn: Psn) {
        self.gate.start(psn);
        self.expected = self.gate.next();
    }

    /// For a connection that has failed.
    pub fn release_unused_claims(&mut self, host: &mut impl Host) {
        self.reservations.release_unused(host);
        self.return_receive(host);
    }

    /// For a connection that the program has ended.
    pub fn release_claims(&mut self, host: &mut impl Host) {
        self.reservations.release_all(host);
        self.return_receive(host);
    }

    /// Says whether the peer sends a stream, and how many packets its window then has at most.
    /// Such a peer never loses its place, so no record of past packets is kept for it.
    pub fn expect_stream(&mut self, window: Option<usize>) {
        self.max_backlog = window.unwrap_or(MAX_BACKLOG);
        self.history = if window.is_some() { History::Off } else { History::default() };
    }

    #[inline]
    pub fn expected(&self) -> Seq {
        self.expected
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.gate.closed().is_some()
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether none of the conditions holds that its code asks of [`Context::rarely`].
    pub fn has_nothing_rare(&self) -> bool {
        self.gate.settings().mode == CommitMode::Off
            && self.gate.is_open()
            && !(self.is_closed() || self.has_unconfirmed() || self.has_backlog())
            && !(self.has_results() || self.is_waiting())
            && self.failure.is_none()
            && self.gap == Gap::None
            && self.hold.pending_nak.is_none()
            && self.owed.is_one_ack_at_most()
            && self.reservations.is_idle()
            && self.reflection.is_idle()
    }

    /// A usual responder is given only a plain SEND or WRITE that it expects.
    ///
    /// Returns whether the packet lies before the one that was expected.
    #[inline(always)]
    pub fn on_request(&mut self, cx: &mut Context<impl Host>, packet: &PacketView) -> bool {
        if cx.rarely(packet.psn() != self.expected.psn() || self.is_closed() || self.has_backlog())
        {
            return self.on_request_out_of_turn(&mut cx.spill(), &packet.spill());
        }
        let seq = self.expected;
        self.expect_next(cx, packet);
        if !self.take_turn(cx, packet) {
            self.park(seq, &packet.spill());
        }
        false
    }

    #[inline(never)]
    fn on_request_out_of_turn(&mut self, cx: &mut Context<impl Host>, packet: &PacketView) -> bool {
        let seq = self.expected.nearest(packet.psn());
        let is_old = seq < self.expected;
        if let Some(closed) = self.gate.closed().filter(|closed| seq >= closed.from) {
            self.owed.fatal = closed.nak.is_some();
        } else if is_old {
            cx.host.count(Counter::Duplicate);
            self.on_duplicate(cx, seq, packet);
        } else if seq > self.expected || self.backlog.len() >= self.max_backlog {
            cx.host.count(Counter::OutOfSequence);
            if self.gap == Gap::None {
                self.gap = Gap::Seen;
            }
        } else {
            self.expect_next(cx, packet);
            self.park(seq, packet);
        }
        is_old
    }

    /// `packet` is the one that was expected.
    #[inline(always)]
    fn expect_next(&mut self, cx: &Context<impl Host>, packet: &PacketView) {
        if cx.rarely(self.gap != Gap::None || self.owed.rnr) {
            (self.gap, self.owed.rnr) = (Gap::None, false);
        }
        self.expected += psns_in(cx, packet);
    }

    #[cold]
    fn park(&mut self, seq: Seq, packet: &PacketView) {
        let payload = Bytes::copy_from_slice(packet.payload);
        self.backlog.push_back(Parked { seq, headers: packet.packet().headers, payload });
    }

    /// Executes as much of the backlog as may go now.
    #[inline]
    pub fn resume(&mut self, cx: &mut Context<impl Host>) {
        if self.has_backlog() {
            self.execute_backlog(cx);
        }
    }

    #[inline(never)]
    fn execute_backlog(&mut self, cx: &mut Context<impl Host>) {
        while let Some(parked) = self.backlog.pop_front() {
            if !parked.with_view(|packet| self.take_turn(cx, packet)) {
                return self.backlog.push_front(parked);
            }
        }
    }

    /// Deals with the next packet, or returns false if it has to wait.
    #[inline(always)]
    fn take_turn(&mut self, cx: &mut Context<impl Host>, packet: &PacketView) -> bool {
        let is_unusual =
            !packet.marks.is_empty() || self.has_unconfirmed() || self.failure.is_some();
        let outcome = if !cx.rarely(is_unusual) {
            self.execute(cx, packet)
        } else if let Some(failure) = self.failure.take() {
            Err(failure)
        } else {
            self.execute_reflected(&mut cx.spill(), &packet.spill())
        };
        if let Err(refusal) = outcome {
            return self.on_refusal(&mut cx.spill(), refusal);
        }
        let seq = self.gate.next();
        if cx.rarely(self.blocked_since.is_some()) {
            self.blocked_since = None;
        }
        self.pass(cx, packet);
        if !matches!(self.history, History::Off) {
            cold_path();
            self.history.record(seq, Shape::of(packet), self.gate.msn());
        }
        true
    }

    /// Returns false if the packet has to wait.
    #[cold]
    fn on_refusal(&mut self, cx: &mut Context<impl Host>, refusal: Refusal) -> bool {
        let blocked_since = self.blocked_since.take();
        match refusal {
            // No verdict of ours is due, so this wait needs keep-alives and a limit of its own.
            Refusal::Occupied if self.gate.is_open() => {
                if blocked_since.is_none() {
                    self.hold = HoldState::new(cx.now, self.gate.settings(), cx.params);
                }
                self.blocked_since = blocked_since.or(Some(cx.now));
                return false;
            }
            Refusal::Wait | Refusal::Occupied => return false,
            // Any NAK for this packet would complete the held messages before it.
            Refusal::NotReady if !self.gate.is_open() => return false,
            failure if !self.gate.is_open() => {
                self.failure = Some(failure);
                return false;
            }
            Refusal::NotReady => {
                self.backlog.clear();
                self.expected = self.gate.next();
                self.gap = Gap::Reported;
                self.owed.rnr = true;
            }
            Refusal::Fatal(nak, event) => self.fail(cx, nak, event),
            Refusal::WrongLength { len, is_last } => {
                cx.report_unequal_mtu(len, is_last);
                self.fail(cx, Nak::InvalidRequest, Event::InvalidRequest);
            }
            Refusal::Reject(reason, event) => {
                self.fail(cx, Nak::RemoteOperation, event);
                self.explain(cx, reason, cx.now);
            }
            Refusal::BadReceive(nak, status) => {
                self.fail_receive(cx.host, status);
                self.close_at_next(Some(nak));
            }
        }
        true
    }

    /// Takes `packet`, which has just been executed, through the gate.
    #[inline(always)]
    fn pass(&mut self, cx: &Context<impl Host>, packet: &PacketView) {
        let (now, host) = (cx.now, &*cx.host);
        if self.gate.pass(now, packet, psns_in(cx, packet), move || host.clock()) {
            self.hold = HoldState::new(now, self.gate.settings(), cx.params);
        }
        if cx.rarely(!self.gate.is_open()) {
            self.report_placed(cx, packet);
        }
        if cx.rarely(!self.reservations.is_idle()) {
            self.watch_for_stall(cx);
        }
        self.count(packet);
    }

    #[inline(always)]
    fn count(&mut self, packet: &PacketView) {
        let messages = packet.is_last().into();
        self.taken += Progress { bytes: packet.payload.len() as u64, messages };
    }

    #[cold]
    fn on_duplicate(&mut self, cx: &mut Context<impl Host>, seq: Seq, packet: &PacketView) {
        // It may be a READ that waits for a confirmation which was lost.
        if self.has_unconfirmed() {
            self.owed.ack(false);
        }
        let shape = Shape::of(packet);
        let (original, msn) = if seq >= self.gate.next() {
            let parked = self.backlog.binary_search_by_key(&seq, |parked| parked.seq).ok();
            (parked.map(|index| self.backlog[index].with_view(Shape::of)), None)
        } else {
            match self.read_atomic.replay(seq, packet, cx.params.mtu) {
                Replay::Started => return self.hold.on_duplicate(self.gate.settings(), false),
                Replay::Differs => return self.on_lost_place(cx, seq),
                Replay::Unknown => self.history.find(seq).unzip(),
            }
        };
        if original.is_some_and(|original| original != shape) {
            return self.on_lost_place(cx, seq);
        }

        let (frontier, _) = self.gate.frontier();
        let is_held = self.waiting_since().is_some() && seq == frontier + 1;
        self.hold.on_duplicate(self.gate.settings(), is_held);
        let bth = packet.bth();
        let message = bth.opcode.operation().filter(|op| op.is_send() || op.is_write());
        if message.is_some_and(|operation| bth.ack_req || operation.position().is_last()) {
            let decided = seq <= frontier;
            let twice = decided && self.gate.settings().mode != CommitMode::Off;
            // An ACK that runs ahead of a retransmission makes rxe lose its place.
            self.owed.ack_duplicate(msn.filter(|_| decided).map(|msn| (seq, msn)), twice);
        }
    }

    /// The peer has numbered its packets anew, so an ACK would no longer mean what we mean by it.
    fn on_lost_place(&mut self, cx: &mut Context<impl Host>, seq: Seq) {
        if self.is_closed() {
            return;
        }
        let (frontier, msn) = self.gate.frontier();
        let at = seq.min(frontier + 1);
        let from = self.gate.oldest().map_or(at, |held| held.first.min(at));
        cx.host.raise(Event::InvalidRequest);
        self.close(Closed { from, nak: Some((Nak::InvalidRequest, at)), msn });
    }

    fn fail(&mut self, cx: &mut Context<impl Host>, nak: Nak, event: Event) {
        cx.host.raise(event);
        self.close_at_next(Some(nak));
    }

    fn fail_receive(&mut self, host: &mut impl Host, status: Status) {
        if let Some(receive) = self.receives.front() {
            let _ = host.complete(Completion::new(receive.id, Kind::Receive, status, 0));
            self.receives.discard_front();
        }
    }

    fn close_at_next(&mut self, nak: Option<Nak>) {
        let (next, msn) = (self.gate.next(), self.gate.msn());
        let from = self.message.map_or(next, |message| message.first);
        self.close(Closed { from, nak: nak.map(|nak| (nak, next)), msn });
    }

    fn close(&mut self, closed: Closed) {
        self.gate.close(closed);
        self.reflection.reason = 0;
        (self.hold.pending_nak, self.blocked_since) = (None, None);
        self.backlog = VecDeque::new();
        self.message = None;
        self.gap = Gap::None;
        self.read_atomic.cancel_from(closed.from);
        self.owed.close(closed.nak.is_some());
    }
}

/// How many PSNs a request takes.
#[inline(always)]
pub(crate) fn psns(packet: &PacketView, mtu: Mtu) -> u32 {
    match packet.operation() {
        Some(Operation::ReadRequest) => packet.reth().map_or(1, |reth| mtu.packets(reth.len)),
        _ => 1,
    }
}

#[inline(always)]
fn psns_in<H>(cx: &Context<H>, packet: &PacketView) -> u32 {
    if cx.rarely(!packet.is_plain()) { psns(packet, cx.params.mtu) } else { 1 }
}
