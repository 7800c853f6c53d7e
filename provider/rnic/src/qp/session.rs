//! A queue pair as the engine sees it: the transport under a lock, joined to memory, completion
//! queues, a link and the agenda.

use std::collections::VecDeque;
use std::sync::Arc;

use rfx_transport::{QueuePair as Transport, State, Time, VerdictError};
use rfx_wire::{Bth, Frame, Ip, Operation, Psn, Qpn};

use super::surroundings::{Carriage, Events, Sources, Surroundings};
use super::turns::Turns;
use super::{Attributes, QpType};
use crate::counters::Stat;
use crate::cq::{Cq, Wakers};
use crate::engine::{Engine, Path, persist};
use crate::memory::{Regions, User};
use crate::network::NextHop;
use crate::recorder::Trail;
use crate::srq::{Srq, XrcQueues};
use crate::sync::Mutex;
use crate::{Error, Grh, sys};

pub(crate) struct Qp {
    pub qpn: Qpn,
    pub context: u64,
    pub kind: QpType,
    pub domain: u64,
    /// The queues that the receiving end of an XRC connection serves.
    pub xrc: Option<XrcQueues>,
    pub send_cq: Arc<Cq>,
    pub receive_cq: Arc<Cq>,
    pub locked: Mutex<Locked>,
}

pub(crate) struct Locked {
    pub transport: Transport,
    /// All that was set since the last reset.
    pub attributes: Attributes,
    pub path: Option<Path>,
    /// Keeps `path` up to date, if that leaves this host.
    pub next_hop: Option<Arc<NextHop>>,
    /// What `connect` starts at. It is new after each reset, or the peer could take new messages
    /// for duplicates of old ones, and acknowledge them unplaced.
    pub first_psn: Psn,
    /// The peer's retry counts as the program set them, while a handshake has lowered them.
    pub set_retries: Option<(Option<u8>, Option<u8>)>,
    /// The way for each send of a UD queue pair that has not left yet.
    pub datagrams: VecDeque<Path>,
    pub sources: Sources,
    pub carriage: Carriage,
    pub events: Events,
    /// When the agenda calls. It may be early, so that a deadline that recedes costs nothing.
    timer: Option<Time>,
    pub turns: Turns,
}

impl Locked {
    pub fn new(transport: Transport, srq: Option<Arc<Srq>>) -> Self {
        Self {
            transport,
            attributes: Attributes::default(),
            path: None,
            next_hop: None,
            first_psn: Psn::new(sys::random()),
            set_retries: None,
            datagrams: VecDeque::new(),
            sources: Sources { srq, ..Sources::default() },
            carriage: Carriage::default(),
            events: Events::default(),
            timer: None,
            turns: Turns::default(),
        }
    }
}

impl Qp {
    pub fn user(&self) -> User {
        User { domain: self.domain, qpn: self.qpn }
    }

    /// Runs `work` under the queue pair's lock, then sets its timer and wakes who waits.
    #[inline]
    pub fn with<T>(
        self: &Arc<Self>,
        engine: &Engine,
        now: Time,
        work: impl FnOnce(&mut Session) -> T,
    ) -> T {
        let mut wakers = Wakers::default();
        let result = {
            let locked = &mut *self.locked.lock();
            let regions = &*engine.regions.read();
            let mut session =
                Session { engine, qp: self, now, locked, regions, wakers: &mut wakers };
            let result = work(&mut session);
            session.set_timer();
            session.settle_loan();
            if session.locked.events.cause.is_some() {
                session.record();
            }
            result
        };
        wakers.wake();
        result
    }

    /// Takes one step for the program, and has what follows from it on its way before returning.
    #[inline]
    pub fn act<T>(
        self: &Arc<Self>,
        engine: &Engine,
        step: impl FnOnce(&mut Transport, Time, &mut Surroundings) -> T,
    ) -> T {
        let (result, owing) = self
            .with(engine, engine.now(), |session| (session.step(step), session.transmit_answers()));
        engine.flush();
        if owing {
            self.pay_answers(engine);
        }
        result
    }

    /// Sends the ACKs that are owed even if the link is full for now: the program may exit next.
    pub fn pay_answers(self: &Arc<Self>, engine: &Engine) {
        persist(|| self.try_to_pay(engine));
    }

    /// Returns whether there is nothing left to wait for.
    pub fn try_to_pay(self: &Arc<Self>, engine: &Engine) -> bool {
        let owing = self.with(engine, engine.now(), |session| {
            // Peers on this host do not need the port.
            session.transmit_answers() && (session.locked.next_hop.is_none() || engine.port().up)
        });
        engine.flush();
        !owing
    }

    pub fn decide(
        self: &Arc<Self>,
        engine: &Engine,
        verdict: impl FnOnce(&mut Transport, Time, &mut Surroundings) -> Result<(), VerdictError>,
    ) -> Result<(), Error> {
        engine.refuse_if_inherited()?;
        Ok(engine.recorder.watch(|| self.act(engine, verdict))?)
    }
}

impl std::fmt::Debug for Qp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Qp").field("qpn", &self.qpn).finish_non_exhaustive()
    }
}

/// A locked queue pair.
pub(crate) struct Session<'a> {
    pub(super) engine: &'a Engine,
    pub qp: &'a Arc<Qp>,
    pub(super) now: Time,
    pub locked: &'a mut Locked,
    regions: &'a Regions,
    wakers: &'a mut Wakers,
}

impl Session<'_> {
    #[inline]
    pub fn step<T>(
        &mut self,
        step: impl FnOnce(&mut Transport, Time, &mut Surroundings) -> T,
    ) -> T {
        let Locked { transport, sources, carriage, events, .. } = &mut *self.locked;
        let mut host = Surroundings {
            engine: self.engine,
            qp: self.qp,
            peer_qpn: transport.params.dest_qp,
            now: self.now,
            regions: self.regions,
            sources,
            carriage,
            events,
            wakers: self.wakers,
        };
        step(transport, self.now, &mut host)
    }

    /// Takes a frame, or says why it is dropped.
    #[inline]
    pub fn receive(&mut self, frame: &Frame) -> Result<(), Stat> {
        if self.qp.kind == QpType::Ud {
            self.receive_datagram(frame);
            return Ok(());
        }
        let path = self.locked.path.as_ref().ok_or(Stat::UnknownQp)?;
        if !path.is_answered_by(&frame.envelope) {
            return Err(Stat::ForeignSource);
        }
        self.locked.events.trail.received(self.now, &frame.packet);
        if frame.envelope.is_marked() {
            self.answer_mark(self.engine, frame);
        }
        let packet = &frame.packet;
        #[cfg(feature = "corruption")]
        let payload = &*self.regions.corrupter.received(packet);
        #[cfg(feature = "corruption")]
        let packet = &rfx_wire::Packet { payload, ..*packet };
        self.step(|qp, now, host| qp.receive(now, host, packet));
        // Requests behind a READ wait for its response, so that is not left to the batch's end.
        let headers = &frame.packet.headers;
        if headers.atomic.is_some()
            || headers.bth.opcode.operation() == Some(Operation::ReadRequest)
        {
            self.transmit();
        }
        Ok(())
    }

    fn receive_datagram(&mut self, Frame { envelope, packet }: &Frame) {
        let headers_len = Bth::LEN + if packet.headers.immediate.is_some() { 12 } else { 8 };
        let grh = envelope.grh(headers_len + packet.payload.len().next_multiple_of(4));
        self.locked.events.trail.received(self.now, packet);
        self.locked.sources.grh =
            Some(if let Ip::V4 { .. } = envelope.ip { Grh::Ipv4 } else { Grh::Ipv6 });
        self.step(|qp, now, host| qp.receive_datagram(now, host, packet, &grh));
    }

    pub fn on_timeout(&mut self) {
        // A timer that is still ahead was set after the one that is calling, and stays.
        self.locked.timer.take_if(|at| *at <= self.now);
        self.step(|qp, now, host| qp.on_timeout(now, host));
        self.transmit_patiently();
    }

    /// Lets go of a connection that has been hung up on.
    pub fn disconnect(&mut self) {
        (self.locked.path, self.locked.next_hop) = (None, None);
        if let Some(loan) = self.locked.carriage.loan.take() {
            loan.end(self.engine);
        }
        self.locked.datagrams.clear();
        self.qp.receive_cq.settle(self.qp.qpn, |seq| self.locked.transport.is_committed(seq));
        self.engine.agenda.move_timer(self.qp, self.now, self.locked.timer.take(), None);
    }

    /// Forgets all that belonged to the last connection.
    pub fn forget(&mut self) {
        self.disconnect();
        self.qp.send_cq.discard(self.qp.qpn);
        self.qp.receive_cq.discard(self.qp.qpn);
        self.locked.attributes = Attributes::default();
        (self.locked.events.failure, self.locked.events.recorded) = (None, false);
        self.locked.events.trail = Trail::default();
        self.locked.first_psn = Psn::new(sys::random());
        if let Some(retries) = self.locked.set_retries.take() {
            let mut settings = self.locked.transport.commit_settings();
            (settings.peer_retry_cnt, settings.peer_rnr_retry) = retries;
            // They were accepted before.
            let _ = self.step(|qp, now, host| qp.set_commit_settings(now, host, settings));
        }
    }

    /// Has a flight record made, unless what went wrong is part of a working connection's life.
    #[cold]
    fn record(&mut self) {
        let Locked { transport, events, path, .. } = &mut *self.locked;
        let Some(cause) = events.cause.take() else { return };
        if transport.state() == State::Error && !std::mem::replace(&mut events.recorded, true) {
            self.engine.record(cause, self.qp, path.as_ref(), &events.trail, self.now);
        }
    }

    #[inline]
    fn settle_loan(&mut self) {
        if let Some(loan) = &mut self.locked.carriage.loan {
            loan.settle(self.engine, self.locked.transport.take_claim());
        }
    }

    #[inline]
    fn set_timer(&mut self) {
        let Locked { transport, timer, .. } = &mut *self.locked;
        if let Some(deadline) = transport.deadline().filter(|&at| timer.is_none_or(|set| at < set))
        {
            self.engine.agenda.move_timer(
                self.qp,
                self.now,
                timer.replace(deadline),
                Some(deadline),
            );
        }
    }
}
