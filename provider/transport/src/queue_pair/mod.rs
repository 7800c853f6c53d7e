//! A queue pair: a requester and a responder that share a state.

mod admission;
mod extensions;
mod flow;
mod gauges;
mod hold;
mod integrity;
mod pacing;
mod post;
mod stream;
mod transit;
mod usual;

use rfx_wire::{Psn, Service};

pub use self::flow::Pending;
pub use self::post::PostError;
use self::stream::Stream;
pub(crate) use self::transit::PathProgress;
use self::usual::Watched;
use crate::congestion::Congestion;
use crate::host::Context;
use crate::negotiation::Negotiation;
use crate::requester::{Failed, Requester};
use crate::responder::Responder;
use crate::{Capacity, Completion, DigestMode, Event, Floor, Host, Kind, Params, Status, Time};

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

#[derive(Debug)]
pub struct QueuePair {
    service: Service,
    state: State,
    /// Read as they are needed. The PSNs count on entering RTR and RTS, and the MTU must not
    /// change after RTR.
    pub params: Params,
    capacity: Capacity,
    requester: Watched<Requester>,
    responder: Watched<Responder>,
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
    /// Its [traffic](Self::traffic) up to the last reset.
    earlier_traffic: [crate::Progress; 2],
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
            earlier_traffic: Default::default(),
            requester: Watched::new(Requester::new(Psn::default())),
            responder: Watched::new(Responder::new(Default::default())),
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
        self.expect_anything();
        match (self.state, state) {
            (_, State::Reset) => {
                self.earlier_traffic = self.traffic();
                self.responder.reset(host);
                self.negotiation.reset();
                self.congestion = Congestion::new(*self.congestion.settings());
                self.end_streams();
                *self.requester = Requester::new(Psn::default());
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
                *self.requester = Requester::new(self.params.sq_psn);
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
        self.expect_anything();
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

    pub fn use_receives(&mut self, now: Time, host: &mut impl Host) {
        self.respond(now, host, |responder, cx| responder.resume(cx));
    }

    #[inline(always)]
    fn is_sending(&self) -> bool {
        matches!(self.state, State::Rts | State::Sqd)
    }

    /// Makes the state follow from what either half just did.
    #[inline(always)]
    fn settle(&mut self, host: &mut impl Host) {
        if self.responder.is_closed() {
            self.flush(host);
        } else if self.draining {
            self.report_drain(host);
        }
    }

    #[cold]
    fn report_drain(&mut self, host: &mut impl Host) {
        if self.requester.is_drained() {
            self.draining = false;
            host.raise(Event::Drained);
        }
    }

    #[inline(always)]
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
                is_usual: false,
            },
        );
        if result.is_err() {
            self.responder.give_up();
        }
        self.settle(host);
        result.unwrap_or_default()
    }

    #[inline(always)]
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
                is_usual: false,
            },
        );
        self.settle(host);
        result
    }

    #[cold]
    fn flush(&mut self, host: &mut impl Host) {
        self.expect_anything();
        let newly = std::mem::replace(&mut self.state, State::Error) != State::Error;
        self.draining = false;
        self.negotiation.stop_asking();
        self.abandon_stream();
        self.responder.release_unused_claims(host);
        // Work leaves its queue only once it has completed, so that a panic loses none.
        self.requester.flush(|completion| _ = host.complete(completion));
        while let Some(receive) = self.responder.receives.front() {
            let _ = host.complete(Completion::new(receive.id, Kind::Receive, Status::Flushed, 0));
            self.responder.receives.discard_front();
        }
        if newly && host.shares_receives() {
            host.raise(Event::LastReceiveTaken);
        }
    }
}
