//! A queue pair: a requester and a responder that share a state.

use std::time::Duration;

use rfx_wire::{Packet, Psn, Service};

use crate::host::Context;
use crate::limits::MAX_MESSAGE;
use crate::requester::{Failed, Requester};
use crate::responder::Responder;
use crate::time::sooner;
use crate::{
    Capacity, CommitMode, CommitSettings, Completion, Data, Event, GRH_LEN, Host, Kind, Params,
    ReceiveRequest, SendOp, SendRequest, SettingsError, Status, Target, Time, VerdictError,
};

/// A queue pair's state. The values are those of `enum ibv_qp_state`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Empty and unconnected.
    Reset = 0,
    /// Receives can be posted.
    Init = 1,
    /// Ready to receive.
    Rtr = 2,
    /// Ready to send.
    Rts = 3,
    /// Sends that have started finish, and the rest wait.
    Sqd = 4,
    /// All work is flushed.
    Error = 6,
}

/// What a queue pair has to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pending {
    Nothing,
    /// Only an ACK that carries no verdict. It may wait a moment for a reply to go ahead of it.
    Ack,
    Packets,
}

/// Why work was not posted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum PostError {
    #[error("the queue is full")]
    Full,
    #[error("{0}")]
    Invalid(&'static str),
}

#[derive(Debug)]
pub struct QueuePair {
    service: Service,
    state: State,
    /// Read as they are needed. The PSNs count on entering RTR and RTS, and the MTU must not
    /// change after RTR.
    pub params: Params,
    capacity: Capacity,
    requester: Requester,
    responder: Responder,
    /// It reached RTR, so it has a peer to answer even in the error state.
    connected: bool,
    established: bool,
    /// A drain has started and not been reported.
    draining: bool,
    /// The halves take turns, so that neither starves the other.
    responders_turn: bool,
}

impl QueuePair {
    /// An RC queue pair.
    pub fn new(capacity: Capacity) -> Self {
        Self::with_service(Service::Rc, capacity)
    }

    pub fn with_service(service: Service, capacity: Capacity) -> Self {
        Self {
            service,
            state: State::Reset,
            params: Params::default(),
            capacity,
            requester: Requester::new(Psn::default()),
            responder: Responder::new(Default::default()),
            connected: false,
            established: false,
            draining: false,
            responders_turn: false,
        }
    }

    #[inline]
    pub fn state(&self) -> State {
        self.state
    }

    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// The PSNs of the next request to be posted and of the next to be received.
    pub fn psns(&self) -> (Psn, Psn) {
        (self.requester.posted().psn(), self.responder.expected())
    }

    /// Moves to `state`. The caller has checked that the transition is legal.
    ///
    /// Before a reset, call [`Self::hang_up`] and send what is left.
    pub fn enter(&mut self, host: &mut impl Host, state: State) {
        match (self.state, state) {
            (_, State::Reset) => {
                self.responder.reset();
                self.requester = Requester::new(Psn::default());
                self.params = Params::default();
                (self.connected, self.established, self.draining) = (false, false, false);
            }
            (_, State::Error) => self.responder.revoke(),
            (State::Init, State::Rtr) => {
                self.responder.start(self.params.rq_psn);
                self.connected = true;
            }
            (State::Rtr, State::Rts) => self.requester = Requester::new(self.params.sq_psn),
            (State::Rts, State::Sqd) => self.draining = true,
            (State::Sqd, State::Rts) => self.draining = false,
            _ => {}
        }
        self.requester.draining = state == State::Sqd;
        if state != State::Error {
            self.state = state;
        }
        self.settle(host);
    }

    /// Ends the connection without completing anything, as destroying or resetting does.
    /// Nothing is committed by it, but ACKs that are owed can still be sent.
    pub fn hang_up(&mut self) {
        self.state = State::Error;
        self.requester.flush().for_each(drop);
        self.responder.receives.clear();
        self.responder.revoke();
    }

    pub fn post_send(
        &mut self,
        host: &mut impl Host,
        request: SendRequest,
    ) -> Result<(), PostError> {
        self.post_send_to(host, request, Target::Peer)
    }

    #[inline]
    pub fn post_send_to(
        &mut self,
        host: &mut impl Host,
        request: SendRequest,
        target: Target,
    ) -> Result<(), PostError> {
        let len = self.check_send(&request).map_err(PostError::Invalid)?;
        match (self.service, target) {
            (Service::Rc | Service::Uc, Target::Peer)
            | (Service::Xrc, Target::Srq(_))
            | (Service::Ud, Target::Datagram { .. }) => {}
            _ if request.op.is_local() => {}
            _ => {
                return Err(PostError::Invalid(
                    "the destination does not suit this type of queue pair",
                ));
            }
        }
        if self.state == State::Error {
            let _ =
                host.complete(Completion::new(request.id, request.op.kind(), Status::Flushed, 0));
        } else if self.requester.outstanding() >= self.capacity.sends as usize {
            return Err(PostError::Full);
        } else {
            self.requester.post(&self.params, request, target, len);
        }
        Ok(())
    }

    /// Checks that all of `requests` could be posted, given suitable targets.
    #[inline]
    pub fn admits<'a>(
        &self,
        requests: impl Iterator<Item = &'a SendRequest>,
    ) -> Result<(), PostError> {
        let mut outstanding = self.requester.outstanding();
        for request in requests {
            self.check_send(request).map_err(PostError::Invalid)?;
            outstanding += 1;
        }
        if outstanding > self.capacity.sends as usize { Err(PostError::Full) } else { Ok(()) }
    }

    /// Returns the message's length.
    #[inline]
    fn check_send(&self, request: &SendRequest) -> Result<u32, &'static str> {
        if !matches!(self.state, State::Rts | State::Sqd | State::Error) {
            return Err("the queue pair is not ready to send");
        }
        if !request.op.is_offered_by(self.service) {
            return Err("this type of queue pair does not offer the operation");
        }
        let len = match &request.data {
            // The value is part of the request, and takes none of the room for inline data.
            Data::Inline(bytes) if matches!(request.op, SendOp::AtomicWrite { .. }) => {
                bytes.len() as u64
            }
            Data::Inline(_) if request.op.has_result() => {
                return Err("a READ or atomic cannot be inline");
            }
            Data::Inline(bytes) if bytes.len() > self.capacity.inline_bytes as usize => {
                return Err("more inline data than the queue pair was created for");
            }
            Data::Registered(list) if list.entries().len() > self.capacity.send_sges as usize => {
                return Err("more buffers in a send than the queue pair was created for");
            }
            Data::Inline(bytes) => bytes.len() as u64,
            Data::Registered(list) => list.bytes(),
        };
        if self.service == Service::Ud && len > self.params.mtu.bytes().into() {
            return Err("a datagram can be at most as long as the port's MTU");
        }
        if matches!(request.op, SendOp::Flush { .. }) && len != 0 {
            return Err("a flush has no buffers");
        }
        if matches!(request.op, SendOp::Atomic { .. } | SendOp::AtomicWrite { .. }) && len != 8 {
            return Err("an atomic needs a buffer of exactly 8 bytes");
        }
        let len = u32::try_from(len).ok().filter(|&len| len <= MAX_MESSAGE);
        len.ok_or("a message can be at most 2 GiB long")
    }

    pub fn post_receive(
        &mut self,
        now: Time,
        host: &mut impl Host,
        request: ReceiveRequest,
    ) -> Result<(), PostError> {
        if self.queue_receive(request)? {
            self.use_receives(now, host);
        }
        Ok(())
    }

    /// The half of [`Self::post_receive`] that needs no host. If it returns true, something is
    /// waiting for the receive, and [`Self::use_receives`] must follow.
    #[inline]
    pub fn queue_receive(&mut self, request: ReceiveRequest) -> Result<bool, PostError> {
        if self.state == State::Reset {
            return Err(PostError::Invalid("the queue pair is in the reset state"));
        }
        if request.buffers.entries().len() > self.capacity.receive_sges as usize {
            let why = "more buffers in a receive than the queue pair was created for";
            return Err(PostError::Invalid(why));
        }
        if self.responder.receives.len() >= self.capacity.receives as usize {
            return Err(PostError::Full);
        }
        self.responder.receives.push_back(request);
        Ok(self.responder.has_backlog() || self.responder.is_closed())
    }

    pub fn use_receives(&mut self, now: Time, host: &mut impl Host) {
        self.respond(now, host, |responder, cx| responder.resume(cx));
    }

    /// Takes a packet whose ICRC, source address and P_Key have been checked.
    pub fn receive(&mut self, now: Time, host: &mut impl Host, packet: &Packet) {
        let opcode = packet.headers.bth.opcode;
        if !self.connected || opcode.service() != Some(self.service) || self.service == Service::Ud
        {
            return;
        }
        if self.state == State::Rtr && !std::mem::replace(&mut self.established, true) {
            host.raise(Event::Established);
        }
        match opcode.operation().filter(|operation| operation.is_response()) {
            _ if self.service == Service::Uc && self.state == State::Error => {}
            _ if self.service == Service::Uc => {
                self.respond(now, host, |responder, cx| responder.on_unreliable(cx, packet))
            }
            Some(op) => {
                self.request(now, host, |requester, cx| requester.on_response(cx, op, packet))
            }
            None => self.respond(now, host, |responder, cx| responder.on_request(cx, packet)),
        }
    }

    /// Takes a UD packet, whose receive is to start with `grh`.
    pub fn receive_datagram(
        &mut self,
        now: Time,
        host: &mut impl Host,
        packet: &Packet,
        grh: &[u8; GRH_LEN],
    ) {
        let listening = self.service == Service::Ud && self.connected && self.state != State::Error;
        if listening && packet.headers.bth.opcode.service() == Some(Service::Ud) {
            self.respond(now, host, |responder, cx| responder.on_datagram(cx, packet, grh));
        }
    }

    #[inline]
    pub fn pending(&self) -> Pending {
        if self.is_sending() && self.requester.can_transmit(&self.params) {
            Pending::Packets
        } else {
            self.responder.pending()
        }
    }

    /// Whether the peer has yet to be told how a message ended.
    pub fn owes_answer(&self) -> bool {
        self.responder.owes_answer()
    }

    /// Writes the next packet, from its BTH through its pad, and returns its length.
    ///
    /// `buffer` must hold the path MTU and [`rfx_wire::Headers::MAX_LEN`], or for RC
    /// [`rfx_wire::Headers::MAX_RC_LEN`].
    pub fn transmit(
        &mut self,
        now: Time,
        host: &mut impl Host,
        buffer: &mut [u8],
    ) -> Option<usize> {
        // A reply goes ahead of an ACK, so each burst starts with the requester.
        if !std::mem::take(&mut self.responders_turn)
            && let Some(len) = self.request(now, host, |half, cx| half.transmit(cx, buffer))
        {
            self.responders_turn = self.responder.pending() != Pending::Nothing;
            return Some(len);
        }
        self.respond(now, host, |responder, cx| responder.transmit(cx, buffer))
            .or_else(|| self.request(now, host, |requester, cx| requester.transmit(cx, buffer)))
    }

    /// When [`Self::on_timeout`] is next needed.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        sooner(self.requester.deadline(), self.responder.gate.deadline())
    }

    pub fn on_timeout(&mut self, now: Time, host: &mut impl Host) {
        let sending = self.requester.outstanding() > 0;
        self.respond(now, host, |responder, cx| responder.on_timeout(cx, sending));
        self.request(now, host, |requester, cx| requester.on_timeout(cx));
    }

    #[inline]
    fn is_sending(&self) -> bool {
        matches!(self.state, State::Rts | State::Sqd)
    }

    /// Makes the state follow from what either half just did.
    #[inline]
    fn settle(&mut self, host: &mut impl Host) {
        if self.responder.is_closed() {
            self.flush(host);
        } else if self.draining && self.requester.is_drained() {
            self.draining = false;
            host.raise(Event::Drained);
        }
    }

    #[inline]
    fn request<H: Host, T: Default>(
        &mut self,
        now: Time,
        host: &mut H,
        step: impl FnOnce(&mut Requester, &mut Context<H>) -> Result<T, Failed>,
    ) -> T {
        if !self.is_sending() {
            return T::default();
        }
        let result = step(
            &mut self.requester,
            &mut Context { now, service: self.service, params: &self.params, host },
        );
        if result.is_err() {
            self.responder.give_up();
        }
        self.settle(host);
        result.unwrap_or_default()
    }

    #[inline]
    fn respond<H: Host, T>(
        &mut self,
        now: Time,
        host: &mut H,
        step: impl FnOnce(&mut Responder, &mut Context<H>) -> T,
    ) -> T {
        let result = step(
            &mut self.responder,
            &mut Context { now, service: self.service, params: &self.params, host },
        );
        self.settle(host);
        result
    }

    #[cold]
    fn flush(&mut self, host: &mut impl Host) {
        let newly = std::mem::replace(&mut self.state, State::Error) != State::Error;
        self.draining = false;
        let receives = self.responder.receives.drain(..);
        let receives = receives.map(|r| Completion::new(r.id, Kind::Receive, Status::Flushed, 0));
        for completion in self.requester.flush().chain(receives) {
            let _ = host.complete(completion);
        }
        if newly && host.shares_receives() {
            host.raise(Event::LastReceiveTaken);
        }
    }
}

/// The held ACK.
impl QueuePair {
    pub fn commit_settings(&self) -> CommitSettings {
        *self.responder.gate.settings()
    }

    pub fn set_commit_settings(
        &mut self,
        now: Time,
        host: &mut impl Host,
        settings: CommitSettings,
    ) -> Result<(), SettingsError> {
        if self.service != Service::Rc && settings.mode != CommitMode::Off {
            return Err(SettingsError::OutOfRange("only an RC queue pair can hold its ACKs"));
        }
        self.respond(now, host, |responder, cx| {
            responder.gate.configure(settings).map(|()| responder.resume(cx))
        })
    }

    pub fn undecided(&self) -> usize {
        self.responder.gate.undecided()
    }

    /// How long a hold can last, whichever kind of device the peer is.
    pub fn peer_wait(&self) -> Duration {
        self.responder.gate.settings().peer_wait(&self.params)
    }

    /// Call this as the program is handed the receive completion of held message `seq`. In polled
    /// mode, that commits it. If this returns false, hand over a flushed completion instead.
    pub fn hand_over_receive(&mut self, now: Time, host: &mut impl Host, seq: u64) -> bool {
        self.respond(now, host, |responder, cx| responder.hand_over(cx, seq, false))
    }

    /// Call this as the program is handed arrival `seq`. If it returns false, drop the arrival.
    pub fn hand_over_arrival(&mut self, now: Time, host: &mut impl Host, seq: u64) -> bool {
        self.respond(now, host, |responder, cx| responder.hand_over(cx, seq, true))
    }

    /// Whether message `seq` of this connection is committed.
    pub fn is_committed(&mut self, seq: u64) -> bool {
        self.responder.gate.find(seq).is_err_and(|error| error == VerdictError::Committed)
    }

    /// Commits arrival `seq` and all before it.
    pub fn commit(
        &mut self,
        now: Time,
        host: &mut impl Host,
        seq: u64,
    ) -> Result<(), VerdictError> {
        self.respond(now, host, |responder, cx| responder.commit(cx, seq))
    }

    /// Rejects the oldest undecided arrival, which ends the connection.
    pub fn reject(
        &mut self,
        now: Time,
        host: &mut impl Host,
        seq: u64,
    ) -> Result<(), VerdictError> {
        self.respond(now, host, |responder, cx| responder.reject(cx, seq))
    }

    /// Rejects arrival `seq` in its turn. No later commit covers it.
    pub fn abandon(
        &mut self,
        now: Time,
        host: &mut impl Host,
        seq: u64,
    ) -> Result<(), VerdictError> {
        self.respond(now, host, |responder, cx| responder.abandon(cx, seq))
    }
}
