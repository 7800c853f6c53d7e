//! A queue pair as the engine sees it: the transport under a lock, joined to memory, completion
//! queues, a link and the agenda.

use std::sync::Arc;
use std::task::Waker;

use rfx_transport::{
    Arrival, Atomic, Completion, Counter, Fault, Host, Overrun, Pending, QueuePair as Transport,
    Time, VerdictError,
};
use rfx_wire::{Frame, Operation, Qpn};

use super::Attributes;
use crate::counters::Stat;
use crate::cq::{Cq, Entry, Wakers};
use crate::engine::{Caller, Engine, Path};
use crate::memory::Regions;
use crate::port::frame_len;
use crate::sync::{Mutex, RwLock};
use crate::{Access, Error, Event};

/// How many packets a queue pair sends in one turn.
const TURN: usize = 32;
/// After this many ACKs in a row that each came with a reply, the next waits for its reply.
const CONVERSATION: u8 = 16;

pub(crate) type EventHandler = Box<dyn Fn(Event) + Send>;

pub(crate) struct Qp {
    pub qpn: Qpn,
    pub context: u64,
    pub regions: Arc<RwLock<Regions>>,
    pub send_cq: Arc<Cq>,
    pub receive_cq: Arc<Cq>,
    pub locked: Mutex<Locked>,
}

pub(crate) struct Locked {
    pub transport: Transport,
    /// All that was set since the last reset.
    pub attributes: Attributes,
    pub path: Option<Path>,
    pub events: Events,
    /// When the agenda calls. It may be early, so that a deadline that recedes costs nothing.
    timer: Option<Time>,
    /// It is on the agenda's ready list.
    ready: bool,
    /// The program has posted a send since the last ACK.
    pub replied: bool,
    conversation: u8,
}

#[derive(Default)]
pub(crate) struct Events {
    pub handler: Option<EventHandler>,
    pub failure: Option<Event>,
    pub report_drained: bool,
}

impl Locked {
    pub fn new(transport: Transport) -> Self {
        Self {
            transport,
            attributes: Attributes::default(),
            path: None,
            events: Events::default(),
            timer: None,
            ready: false,
            replied: false,
            conversation: 0,
        }
    }
}

impl Qp {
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
            let regions = &*self.regions.read();
            let mut session =
                Session { engine, qp: self, now, locked, regions, wakers: &mut wakers };
            let result = work(&mut session);
            session.set_timer();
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
        let result = self.with(engine, engine.now(), |session| {
            let result = session.step(step);
            session.transmit_now();
            result
        });
        engine.flush();
        result
    }

    pub fn decide(
        self: &Arc<Self>,
        engine: &Engine,
        verdict: impl FnOnce(&mut Transport, Time, &mut Surroundings) -> Result<(), VerdictError>,
    ) -> Result<(), Error> {
        engine.refuse_if_inherited()?;
        Ok(self.act(engine, verdict)?)
    }
}

impl std::fmt::Debug for Qp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Qp").field("qpn", &self.qpn).finish_non_exhaustive()
    }
}

/// A locked queue pair.
pub(crate) struct Session<'a> {
    pub engine: &'a Engine,
    qp: &'a Arc<Qp>,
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
        let Locked { transport, events, .. } = &mut *self.locked;
        let mut host = Surroundings {
            engine: self.engine,
            qp: self.qp,
            peer_qpn: transport.params.dest_qp,
            regions: self.regions,
            events,
            wakers: self.wakers,
        };
        step(transport, self.now, &mut host)
    }

    /// Takes a frame, or says why it is dropped.
    #[inline]
    pub fn receive(&mut self, frame: &Frame) -> Result<(), Stat> {
        let path = self.locked.path.as_ref().ok_or(Stat::UnknownQp)?;
        if !path.is_answered_by(&frame.envelope) {
            return Err(Stat::ForeignSource);
        }
        self.step(|qp, now, host| qp.receive(now, host, &frame.packet));
        // Requests behind a READ wait for its response, so that is not left to the batch's end.
        let headers = &frame.packet.headers;
        if headers.atomic.is_some()
            || headers.bth.opcode.operation() == Some(Operation::ReadRequest)
        {
            self.transmit();
        }
        Ok(())
    }

    /// Answers a batch of frames.
    ///
    /// An ACK costs as much as a reply, so where replies come at once it goes out behind them.
    #[inline]
    pub fn answer(&mut self, caller: Caller) {
        let locked = &mut *self.locked;
        if locked.transport.pending() == Pending::Ack {
            let replied = std::mem::take(&mut locked.replied);
            locked.conversation = if replied { locked.conversation.saturating_add(1) } else { 0 };
            if caller == Caller::Program && locked.conversation >= CONVERSATION {
                locked.ready = locked.ready || self.engine.agenda.try_defer(self.qp);
                if locked.ready {
                    return;
                }
            }
        }
        self.transmit();
    }

    /// Takes the turn that the ready list gave.
    pub fn resume(&mut self) {
        self.locked.ready = false;
        self.transmit();
    }

    pub fn on_timeout(&mut self) {
        // A timer that is still ahead was set after the one that is calling, and stays.
        self.locked.timer.take_if(|at| *at <= self.now);
        self.step(|qp, now, host| qp.on_timeout(now, host));
        self.transmit();
    }

    /// Queues one turn of packets on the link, and leaves any more to the agenda.
    #[inline]
    pub fn transmit(&mut self) -> usize {
        let Some(path) = self.locked.path.filter(|_| self.is_pending()) else { return 0 };
        let (engine, offset) = (self.engine, path.envelope.packet_offset());
        let lane = engine.lane(&path);
        let max_len = frame_len(self.locked.transport.params.mtu);
        let sent = self.step(|qp, now, host| {
            lane.link.transmit_to(qp.params.dest_qp.get(), max_len, TURN, &mut |frame| {
                let len = qp.transmit(now, host, &mut frame[offset..])?;
                Some(path.envelope.seal(frame, len))
            })
        });
        engine.stats.add(lane.sent, sent);
        if self.is_pending() && !std::mem::replace(&mut self.locked.ready, true) {
            engine.agenda.send_later(self.qp);
        }
        sent
    }

    /// As [`Self::transmit`], for a verdict or a last ACK: the program may exit next, so a link
    /// that is full gets a few chances to make room.
    pub fn transmit_now(&mut self) {
        for _ in 0..8 {
            if self.transmit() > 0 || !self.is_pending() {
                return;
            }
            self.engine.flush();
            std::thread::yield_now();
        }
    }

    /// Ends the connection, as destroying or resetting the queue pair does.
    pub fn hang_up(&mut self) {
        self.locked.transport.hang_up();
        self.transmit_now();
        self.locked.path = None;
        self.qp.receive_cq.settle(self.qp.qpn, |seq| self.locked.transport.is_committed(seq));
        self.engine.agenda.move_timer(self.qp, self.locked.timer.take(), None);
    }

    #[inline]
    fn is_pending(&self) -> bool {
        self.locked.transport.pending() != Pending::Nothing
    }

    #[inline]
    fn set_timer(&mut self) {
        let Locked { transport, timer, .. } = &mut *self.locked;
        if let Some(deadline) = transport.deadline().filter(|&at| timer.is_none_or(|set| at < set))
        {
            self.engine.agenda.move_timer(self.qp, timer.replace(deadline), Some(deadline));
        }
    }
}

/// What the transport sees of the device.
pub(crate) struct Surroundings<'a> {
    engine: &'a Engine,
    qp: &'a Arc<Qp>,
    peer_qpn: Qpn,
    regions: &'a Regions,
    events: &'a mut Events,
    wakers: &'a mut Wakers,
}

impl Host for Surroundings<'_> {
    #[inline]
    fn check(&mut self, key: u32, addr: u64, len: u32, access: Access) -> Result<(), Fault> {
        self.regions.check(key, addr, len, access)
    }

    #[inline]
    fn read(&mut self, key: u32, addr: u64, into: &mut [u8], access: Access) -> Result<(), Fault> {
        self.regions.read(key, addr, into, access)
    }

    #[inline]
    fn write(&mut self, key: u32, addr: u64, bytes: &[u8], access: Access) -> Result<(), Fault> {
        self.regions.write(key, addr, bytes, access)
    }

    fn atomic(&mut self, key: u32, addr: u64, op: Atomic) -> Result<u64, Fault> {
        self.regions.atomic(key, addr, op)
    }

    #[inline]
    fn complete(&mut self, completion: Completion) -> Result<(), Overrun> {
        let qp = self.qp;
        let cq = if completion.is_receive() { &qp.receive_cq } else { &qp.send_cq };
        let holder = completion.held.map(|_| qp.clone());
        let entry = Entry { completion, qpn: qp.qpn, peer_qpn: self.peer_qpn, holder };
        cq.push(self.engine, entry, self.wakers)
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.qp.receive_cq.push_arrival(self.engine, self.qp.clone(), arrival, self.wakers);
    }

    fn raise(&mut self, event: Event) {
        match event {
            Event::Drained if !self.events.report_drained => return,
            Event::Drained | Event::Established => {}
            failure => drop(self.events.failure.get_or_insert(failure)),
        }
        if let Some(handler) = &self.events.handler {
            handler(event);
        }
    }

    fn count(&mut self, counter: Counter) {
        self.engine.stats.add(counter.into(), 1);
    }
}
