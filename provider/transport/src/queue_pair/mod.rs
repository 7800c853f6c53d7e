//! A queue pair: a requester and a responder that share a state.

mod admission;
mod extensions;
mod flow;
mod gauges;
mod hold;
mod integrity;
mod pacing;
mod stream;
mod transit;

use rfx_wire::{Marks, Psn, Service};

pub use self::flow::Pending;
use self::stream::Stream;
pub(crate) use self::transit::PathProgress;
use crate::congestion::Congestion;
use crate::host::Context;
use crate::limits::MAX_MESSAGE;
use crate::negotiation::Negotiation;
use crate::requester::{Failed, Requester};
use crate::responder::Responder;
use crate::{
    Capacity, Completion, Data, DigestMode, Event, Floor, Host, Kind, Params, ReceiveRequest,
    SendOp, SendRequest, Status, Target, Time,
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
    negotiation: Negotiation,
    congestion: Congestion,
    digest: DigestMode,
    floor: Floor,
    stream: Option<Box<Stream>>,
    /// Its packets go into the stream. While it is parting, its responses go bare all the same.
    streaming: bool,
    parting: bool,
    /// Something has happened that [`Paths::update`](crate::Paths::update) has yet to follow.
    path_news: bool,
    /// It reached RTR, so it has a peer to answer even in the error state.
    connected: bool,
    established: bool,
    /// A drain has started and not been reported.
    draining: bool,
    /// Requests and results take turns, so that neither starves the other.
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
            negotiation: Negotiation::default(),
            congestion: Congestion::default(),
            digest: DigestMode::Off,
            floor: Floor::default(),
            stream: None,
            streaming: false,
            parting: false,
            path_news: false,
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
        (self.requester.posted().psn(), self.responder.expected().psn())
    }

    /// Whether a request has arrived that cannot be executed yet.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.responder.has_backlog()
    }

    /// Moves to `state`. The caller has checked that the transition is legal.
    ///
    /// Before a reset, call [`Self::hang_up`] and send what is left.
    pub fn enter(&mut self, host: &mut impl Host, state: State) {
        match (self.state, state) {
            (_, State::Reset) => {
                self.responder.reset(host);
                self.negotiation.reset();
                self.congestion = Congestion::new(*self.congestion.settings());
                self.end_streams();
                self.requester = Requester::new(Psn::default());
                self.params = Params::default();
                (self.connected, self.established, self.draining) = (false, false, false);
            }
            (_, State::Error) => self.responder.revoke(),
            (State::Init, State::Rtr) => {
                self.responder.start(self.params.rq_psn);
                self.connected = true;
                self.negotiation.connect(self.params.dest_qp, self.responder.expected());
            }
            (State::Rtr, State::Rts) => {
                self.requester = Requester::new(self.params.sq_psn);
                self.choose_recovery();
                self.check_peers_start();
            }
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
    pub fn hang_up(&mut self, host: &mut impl Host) {
        self.state = State::Error;
        self.requester.flush(drop);
        self.negotiation.stop_asking();
        self.responder.receives.clear();
        self.responder.revoke();
        self.part();
        self.abandon_stream();
        self.responder.release_claims(host);
    }

    /// Fails the queue pair after a call on it has panicked, wherever that left off.
    pub fn recover(&mut self, host: &mut impl Host) {
        self.responder.revoke();
        host.raise(Event::InternalError);
        self.flush(host);
    }

    pub fn post_send(
        &mut self,
        host: &mut impl Host,
        request: SendRequest,
    ) -> Result<(), PostError> {
        self.post_send_to(host, request, Target::Peer)
    }

    #[inline(always)]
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
            let marks = self.floor.raise(*self.responder.gate.settings()).marks();
            // The peer may have connected long after our last ask.
            if marks.contains(Marks::REQUIRE_COMMIT) && !self.negotiation.tags.are_confirmed() {
                self.negotiation.start();
            }
            self.requester.post(&self.params, request, target, len);
            if !marks.is_empty() {
                self.requester.mark_newest(host, marks);
            }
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
            Data::Chunks(_) if self.service != Service::Uc => {
                return Err("only a UC queue pair can write in chunks");
            }
            Data::Chunks(chunks) => chunks.bytes(),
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
            &mut Context {
                now,
                service: self.service,
                params: &self.params,
                negotiation: &self.negotiation,
                digest: self.digest,
                host,
            },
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
            &mut Context {
                now,
                service: self.service,
                params: &self.params,
                negotiation: &self.negotiation,
                digest: self.digest,
                host,
            },
        );
        self.settle(host);
        result
    }

    #[cold]
    fn flush(&mut self, host: &mut impl Host) {
        let newly = std::mem::replace(&mut self.state, State::Error) != State::Error;
        self.draining = false;
        self.negotiation.stop_asking();
        self.abandon_stream();
        self.responder.release_unused_claims(host);
        // Work leaves its queue only once it has completed, so that a panic loses none.
        self.requester.flush(|completion| _ = host.complete(completion));
        while let Some(receive) = self.responder.receives.front() {
            let _ = host.complete(Completion::new(receive.id, Kind::Receive, Status::Flushed, 0));
            self.responder.receives.pop_front();
        }
        if newly && host.shares_receives() {
            host.raise(Event::LastReceiveTaken);
        }
    }
}
