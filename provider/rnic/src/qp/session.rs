//! A queue pair as the engine sees it: the transport under a lock, joined to memory, completion
//! queues, a link and the agenda.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread;

use rfx_transport::{QueuePair as Transport, State, Time};
use rfx_wire::{Bth, Frame, Ip, Operation, Psn, Qpn};

use super::events::Events;
use super::surroundings::{Carriage, Sources, Surroundings};
use super::turns::Turns;
use super::{Attributes, QpType};
use crate::callbacks::{Callbacks, contain};
use crate::counters::Stat;
use crate::cq::Cq;
use crate::engine::{Engine, Path, persist};
use crate::memory::{Regions, User};
use crate::network::NextHop;
use crate::recorder::Trail;
use crate::srq::{Srq, XrcQueues};
use crate::sync::Mutex;
use crate::{Grh, sys};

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

    /// Runs `work` under the queue pair's lock, and then sets its timer. If either panics, the
    /// queue pair has failed before the lock is released.
    #[inline]
    fn lock<T>(
        self: &Arc<Self>,
        engine: &Engine,
        now: Time,
        callbacks: &mut Callbacks,
        work: impl FnOnce(&mut Session) -> T,
    ) -> thread::Result<T> {
        let locked = &mut *self.locked.lock();
        let regions = &*engine.regions.read();
        let mut session = Session { engine, qp: self, now, locked, regions, callbacks };
        let result = session.attempt(work);
        if result.is_err() {
            session.recover();
        }
        result
    }

    /// Runs `work` for a call of the program's on this queue pair. A panic goes on to the caller.
    #[inline]
    pub fn with<T>(
        self: &Arc<Self>,
        engine: &Engine,
        now: Time,
        work: impl FnOnce(&mut Session) -> T,
    ) -> T {
        let mut callbacks = Callbacks::default();
        let result = self.lock(engine, now, &mut callbacks, work);
        callbacks.run(engine);
        result.unwrap_or_else(|payload| {
            engine.flush();
            engine.recorder.panicked(&*payload);
            resume_unwind(payload)
        })
    }

    /// Runs `work` for the device, which goes on to its other queue pairs even after a panic.
    #[inline]
    pub fn serve<T: Default>(
        self: &Arc<Self>,
        engine: &Engine,
        now: Time,
        work: impl FnOnce(&mut Session) -> T,
    ) -> T {
        let mut callbacks = Callbacks::default();
        let result = self.lock(engine, now, &mut callbacks, work);
        let result = result.map_err(|payload| callbacks.record(payload));
        callbacks.run(engine);
        result.unwrap_or_default()
    }

    /// Takes a frame, or says why it is dropped. The caller may hold an RX ring's lock.
    #[inline]
    pub fn receive(
        self: &Arc<Self>,
        engine: &Engine,
        now: Time,
        frame: &Frame,
        callbacks: &mut Callbacks,
    ) -> Result<(), Stat> {
        self.lock(engine, now, callbacks, |session| session.receive(frame)).unwrap_or_else(
            |payload| {
                callbacks.record(payload);
                Ok(())
            },
        )
    }

    /// Takes one step for the program, and sends what follows from it as far as the link has room.
    #[inline]
    pub fn act<T>(
        self: &Arc<Self>,
        engine: &Engine,
        step: impl FnOnce(&mut Transport, Time, &mut Surroundings) -> T,
    ) -> T {
        let (result, _) =
            self.with(engine, engine.now(), |session| (session.step(step), session.transmit()));
        engine.flush();
        result
    }

    /// As [`Self::act`], but it waits until the kernel has every answer that the peer is owed.
    #[inline]
    pub fn act_and_answer<T>(
        self: &Arc<Self>,
        engine: &Engine,
        step: impl FnOnce(&mut Transport, Time, &mut Surroundings) -> T,
    ) -> T {
        let (result, owing) = self
            .with(engine, engine.now(), |session| (session.step(step), session.transmit_answers()));
        if !engine.flush() || owing {
            persist(|| self.try_to_pay(engine));
        }
        result
    }

    /// Sends the answers that are owed. Returns whether there is nothing left to wait for.
    pub fn try_to_pay(self: &Arc<Self>, engine: &Engine) -> bool {
        let (owing, is_remote) = self.serve(engine, engine.now(), |session| {
            (session.transmit_answers(), session.locked.path.is_some_and(|path| !path.is_loopback))
        });
        let is_flushed = engine.flush();
        // A peer on this host needs no port, and one elsewhere cannot be reached without it.
        if is_remote { !owing && is_flushed || !engine.port().up } else { !owing }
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
    callbacks: &'a mut Callbacks,
}

impl Session<'_> {
    #[inline]
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> thread::Result<T> {
        catch_unwind(AssertUnwindSafe(|| {
            let result = work(self);
            self.set_timer();
            self.settle_loan();
            if self.locked.sources.awaits_claim {
                self.settle_claim();
            }
            if self.locked.events.cause.is_some() {
                self.record();
            }
            result
        }))
    }

    /// Fails the queue pair after a panic. If that panics too, it is cut off from the device.
    #[cold]
    fn recover(&mut self) {
        let failed = self.attempt(|session| {
            session.step(|qp, _, host| qp.recover(host));
            session.transmit();
        });
        if failed.is_err() {
            let _ = self.attempt(|session| session.step(|qp, _, host| qp.hang_up(host)));
            contain(|| self.disconnect());
        }
    }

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
            callbacks: self.callbacks,
        };
        step(transport, self.now, &mut host)
    }

    /// Takes a frame, or says why it is dropped.
    #[inline]
    fn receive(&mut self, frame: &Frame) -> Result<(), Stat> {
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

    /// A queue pair with no message left to place must not keep others waiting behind it.
    #[cold]
    fn settle_claim(&mut self) {
        let Locked { transport, sources, .. } = &mut *self.locked;
        if let Some(srq) = sources.srq.as_ref().filter(|_| !transport.has_backlog()) {
            sources.awaits_claim = false;
            srq.claims.stop_waiting(self.engine, self.qp);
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
