//! A queue pair as the engine sees it: the transport under a lock, joined to memory, completion
//! queues, a link and the agenda.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use rfx_transport::{Pending, QueuePair as Transport, State, Time, VerdictError};
use rfx_wire::{Bth, Frame, Ip, Operation, Psn, Qpn};

use super::surroundings::{Carriage, Events, Sources, Surroundings};
use super::{Attributes, QpType};
use crate::counters::Stat;
use crate::cq::{Cq, Wakers};
use crate::engine::{Caller, Engine, Loan, Path, persist};
use crate::memory::{Regions, User};
use crate::network::NextHop;
use crate::port::frame_len;
use crate::recorder::Trail;
use crate::srq::{Srq, XrcQueues};
use crate::sync::Mutex;
use crate::{Error, Features, Grh, sys};

/// How many packets a queue pair sends in one turn.
pub(crate) const TURN: usize = 32;
const VLAN_TAG: usize = 4;
const ICRC: usize = 4;
/// After this many ACKs in a row that each came with a reply, the next waits for its reply.
const CONVERSATION: u8 = 16;
/// How long it waits, while the program polls.
const REPLY_TIME: Duration = Duration::from_micros(15);
/// How long a program that keeps posting has its small requests gathered.
const GATHER_TIME: Duration = Duration::from_micros(30);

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
    /// It is on the agenda's ready list.
    ready: bool,
    /// The last turn ended because the link had no room.
    pub link_was_full: bool,
    /// The program has posted a send since the last ACK.
    pub replied: bool,
    conversation: u8,
    /// Until when the ACK that is owed waits for a reply.
    ack_by: Option<Time>,
    /// Since when requests have been waiting for more to be posted.
    gathering: Option<Time>,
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
            ready: false,
            link_was_full: false,
            replied: false,
            conversation: 0,
            ack_by: None,
            gathering: None,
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
        let mut wakers = Wakers::new();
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
        wakers.into_iter().for_each(Waker::wake);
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
    engine: &'a Engine,
    pub qp: &'a Arc<Qp>,
    now: Time,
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

    /// Answers a batch of frames.
    ///
    /// An ACK costs as much as a reply, so where replies come at once it goes out behind them.
    #[inline]
    pub fn answer(&mut self, caller: Caller) -> usize {
        let locked = &mut *self.locked;
        if locked.ack_by.is_none() && locked.transport.pending() == Pending::Ack {
            let replied = std::mem::take(&mut locked.replied);
            locked.conversation = if replied { locked.conversation.saturating_add(1) } else { 0 };
            locked.ack_by = (locked.conversation >= CONVERSATION).then(|| self.now + REPLY_TIME);
        }
        self.transmit_unless_deferred(caller)
    }

    /// Takes the turn that the ready list gave.
    pub fn resume(&mut self, caller: Caller) -> usize {
        self.locked.ready = false;
        self.transmit_unless_deferred(caller)
    }

    #[inline]
    fn transmit_unless_deferred(&mut self, caller: Caller) -> usize {
        let locked = &mut *self.locked;
        match locked.ack_by.filter(|_| locked.transport.pending() == Pending::Ack) {
            // The reply did not come: the program may itself be waiting for an ACK.
            Some(by) if by <= self.now => locked.conversation = 0,
            Some(by) if caller == Caller::Program => {
                locked.ready = locked.ready || self.engine.agenda.try_defer(self.qp, by);
                if locked.ready {
                    return 0;
                }
            }
            _ => {}
        }
        self.transmit()
    }

    pub fn on_timeout(&mut self) {
        // A timer that is still ahead was set after the one that is calling, and stays.
        self.locked.timer.take_if(|at| *at <= self.now);
        self.step(|qp, now, host| qp.on_timeout(now, host));
        self.transmit();
    }

    /// Sends what the program has just posted, or in a stream of small requests leaves it for the
    /// next post or poll.
    #[inline]
    pub fn transmit_posted(&mut self) -> usize {
        let locked = &mut *self.locked;
        if locked.transport.would_gather()
            && self.now - *locked.gathering.get_or_insert(self.now) < GATHER_TIME
        {
            locked.ready = locked.ready || self.engine.agenda.try_defer(self.qp, self.now);
            if locked.ready {
                return 0;
            }
        }
        self.transmit()
    }

    /// Queues one turn of packets on the link, and leaves any more to the agenda.
    #[inline]
    pub fn transmit(&mut self) -> usize {
        if let Some(loan) = &mut self.locked.carriage.loan {
            loan.collect();
        }
        if !self.is_pending() {
            return 0;
        }
        (self.locked.ack_by, self.locked.gathering) = (None, None);
        let sent = match self.locked.path {
            Some(path) => self.transmit_on(&path, TURN),
            None if self.qp.kind == QpType::Ud => self.transmit_datagrams(),
            None => return 0,
        };
        // A turn that was cut short may have left frames that need no loan.
        let will_be_called = sent < TURN
            && !self.locked.link_was_full
            && self.locked.carriage.loan.as_ref().is_some_and(Loan::is_waiting);
        if self.is_pending() && !will_be_called && !std::mem::replace(&mut self.locked.ready, true)
        {
            self.engine.agenda.send_later(self.qp);
        }
        sent
    }

    fn transmit_datagrams(&mut self) -> usize {
        let mut sent = 0;
        while let Some(path) = self.locked.datagrams.front().copied()
            && sent < TURN
            && self.transmit_on(&path, 1) == 1
        {
            self.locked.datagrams.pop_front();
            sent += 1;
        }
        sent
    }

    #[inline]
    fn transmit_on(&mut self, path: &Path, limit: usize) -> usize {
        let (engine, offset) = (self.engine, path.envelope.packet_offset());
        if engine.network.pauses.hold(path, self.now) {
            self.locked.link_was_full = true;
            return 0;
        }
        let lane = engine.lane(path);
        let envelope = path.envelope.ecn_capable(self.locked.transport.is_ecn_capable());
        let mut max_len = frame_len(self.locked.transport.params.mtu);
        if !path.is_loopback && self.locked.transport.offered().contains(Features::DELIVERY) {
            let carriage = &mut self.locked.carriage;
            let tag = path.envelope.vlan.map_or(0, |_| VLAN_TAG);
            carriage.loan.get_or_insert_with(|| Loan::new(engine, path));
            (carriage.max_frame, carriage.overhead) =
                (usize::from(path.max_frame) - tag, offset - tag + ICRC);
            max_len = max_len.max(carriage.max_frame + tag);
        }
        let mut offered = 0;
        let sent = self.step(|qp, now, host| {
            lane.link.transmit_to(path.remote.get(), max_len, limit, &mut |frame| {
                offered += 1;
                let len = qp.transmit(now, host, &mut frame[offset..])?;
                #[cfg(feature = "corruption")]
                host.regions.corrupter.sending(&mut frame[offset..][..len]);
                host.events.trail.note(now, true, &frame[offset..]);
                Some(envelope.seal(frame, len))
            })
        });
        self.locked.link_was_full = offered == sent && sent < limit;
        engine.stats.add(lane.sent, sent);
        sent
    }

    /// Transmits, and says whether the peer is still owed an answer.
    pub fn transmit_answers(&mut self) -> bool {
        self.transmit();
        self.locked.path.is_some() && self.locked.transport.owes_answer()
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
    fn is_pending(&self) -> bool {
        self.locked.transport.pending() != Pending::Nothing
    }

    #[inline]
    fn settle_loan(&mut self) {
        if let Some(loan) = &mut self.locked.carriage.loan {
            loan.settle(self.engine, self.locked.transport.claim());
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

#[cfg(all(test, not(loom)))]
mod tests {
    use std::thread;

    use crate::device::engine_pair;
    use crate::{Access, CommitMode, Device, QpOptions, QpType, Status, Work};

    #[test]
    fn a_commit_waits_for_room_on_a_full_link() {
        let (left, right) = engine_pair(|link| Box::new(link)).unwrap();
        let [a, b] = [left, right].map(|engine| {
            let device = Device::without_thread(engine);
            let (domain, cq) = (device.protection_domain(), device.completion_queue(4).unwrap());
            let qp = |kind| domain.queue_pair(&QpOptions { kind, ..QpOptions::new(&cq, &cq) });
            let (rc, uc) = (qp(QpType::Rc).unwrap(), qp(QpType::Uc).unwrap());
            (domain.allocate(8 << 20, Access::all()).unwrap(), cq, rc, uc)
        });
        let ((_, a_cq, a_rc, a_uc), (memory, b_cq, b_rc, b_uc)) = (a, b);
        b_rc.set_commit_mode(CommitMode::Explicit).unwrap();
        for (qp, peer) in [(&a_rc, &b_rc), (&b_rc, &a_rc), (&b_uc, &a_uc)] {
            qp.connect(&peer.endpoint()).unwrap();
        }
        a_rc.post(Work::write(b"x", memory.remote(0))).unwrap();
        let arrival = b_cq.poll_arrival().unwrap();
        b_uc.post(Work::send(memory.slice(..))).unwrap();
        (0..100).for_each(|_| assert_eq!(b_cq.poll_one().unwrap(), None));

        // No thread is left to send for `b` once the commit returns.
        let commit = thread::spawn(|| arrival.commit().unwrap());
        thread::sleep(super::Duration::from_millis(20));
        let mut done = None;
        while !commit.is_finished() {
            done = done.or(a_cq.poll_one().unwrap());
        }
        let done = done.or_else(|| (0..100).find_map(|_| a_cq.poll_one().unwrap()));
        assert_eq!(done.map(|done| done.status), Some(Status::Success));
    }
}
