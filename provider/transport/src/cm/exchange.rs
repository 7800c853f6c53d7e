//! One side of one connection, or of one search for a datagram service.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rfx_wire::cm::{
    Datagram, Drep, Dreq, Message, Mra, Opaque, Rej, Rep, Req, Rtu, SidrRep, reason, status,
    subject,
};
use rfx_wire::{KeepAlive, KeepAliveKind, Mtu, Psn, Qpn, Service};

use super::{Event, Host, Route, WrongState};
use crate::Time;

/// What a REQ tells the peer of our patience: 4.3 s between tries, and 15 retries.
pub const CM_TIMEOUT: u8 = 20;
pub const CM_RETRIES: u8 = 15;
/// What our MRAs ask for, and the most that a peer's is granted: 69 s.
const SERVICE_TIMEOUT: u8 = 24;

/// Retries start sooner than the timeout and back off to it, so that one loss costs little.
const FIRST_RETRY: Duration = Duration::from_millis(250);
const SLOWEST_RETRY: Duration = timeout(CM_TIMEOUT);
/// Each wait is up to half as long again as its interval, so that clients which were turned away
/// together do not come back together.
const LONGEST_INTERVAL: Duration = SLOWEST_RETRY.saturating_mul(2).checked_div(3).unwrap();
const CONNECT_PATIENCE: Duration = SLOWEST_RETRY.saturating_mul(CM_RETRIES as u32 + 1);
/// Shorter, because a process that has exited leaves no kernel behind to answer for it.
const DISCONNECT_PATIENCE: Duration = SLOWEST_RETRY.saturating_mul(2);
const TIME_WAIT: Duration = Duration::from_secs(1);
/// How long a last word is kept for a peer that missed it: two of its retries.
const LINGER: Duration = SLOWEST_RETRY.saturating_mul(2).saturating_add(TIME_WAIT);

const fn timeout(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    DreqReceived,
    TimeWait,
    SidrSent,
    SidrReceived,
    /// A REJ or a SIDR REP has ended it, and is repeated if the peer asks again.
    Lingering,
    Closed,
}

use State::*;

#[derive(Debug, Default, Clone, Copy)]
struct Retry {
    interval: Duration,
    give_up: Time,
    /// An MRA has put that off, which it can do only once.
    extended: bool,
}

#[derive(Debug)]
pub(super) struct Exchange<V> {
    pub id: u32,
    pub remote_id: u32,
    pub route: Route<V>,
    pub state: State,
    pub transport: Service,
    pub timer: Option<Time>,
    transaction: u64,
    /// Our queue pair with the first PSN that it expects, and the peer's.
    qp: (Qpn, Psn),
    remote_qpn: Qpn,
    /// What was last said that may have to be said again.
    last: Option<Datagram>,
    retry: Retry,
    /// Whether we have said that we answer keep-alives, and the presence port of a peer that has.
    keeps_alive: bool,
    peer_port: Option<u16>,
    /// The peer has our DREQ, though its program has not answered.
    is_heard: bool,
}

impl<V: Copy> Exchange<V> {
    fn new(id: u32, route: Route<V>, state: State, transaction: u64) -> Self {
        Self {
            id,
            remote_id: 0,
            route,
            state,
            transport: Service::Ud,
            timer: None,
            transaction,
            qp: Default::default(),
            remote_qpn: Qpn::default(),
            last: None,
            retry: Retry::default(),
            keeps_alive: false,
            peer_port: None,
            is_heard: false,
        }
    }

    /// Sends a REQ or a SIDR REQ.
    pub fn active(
        now: Time,
        host: &mut impl Host<V>,
        id: u32,
        route: Route<V>,
        (mut message, modifier): (Message, u32),
    ) -> Self {
        let mut this = Self::new(id, route, SidrSent, id.into());
        match &mut message {
            Message::Req(req) => {
                req.local_id = id;
                this.transport = req.transport().unwrap_or(Service::Rc);
                (this.state, this.qp) = (ReqSent, (req.qpn, req.psn));
                this.keeps_alive = KeepAlive::announced_in(req.qkey).is_some();
            }
            Message::SidrReq(req) => req.request_id = id,
            _ => unreachable!("the manager starts exchanges only with requests"),
        }
        this.insist(now, host, message, modifier, CONNECT_PATIENCE);
        this
    }

    /// For a REQ or a SIDR REQ that has arrived.
    pub fn passive(id: u32, remote_id: u32, route: Route<V>, request: &Datagram) -> Self {
        let this = Self { remote_id, ..Self::new(id, route, SidrReceived, request.transaction) };
        let Message::Req(req) = &request.message else { return this };
        let transport = req.transport().unwrap_or(Service::Rc);
        let peer_port = KeepAlive::announced_in(req.qkey);
        Self { state: ReqReceived, transport, remote_qpn: req.qpn, peer_port, ..this }
    }

    /// Whether it may be using the peer's queue pair.
    pub fn is_live(&self) -> bool {
        matches!(self.state, ReqReceived | RepSent | RepReceived | Established)
    }

    /// Whether it waits for the peer to hear of its disconnect.
    pub fn is_parting(&self) -> bool {
        self.state == DreqSent && !self.is_heard
    }

    fn say(&mut self, host: &mut impl Host<V>, message: impl Into<Message>, modifier: u32) {
        let datagram =
            Datagram { transaction: self.transaction, modifier, message: message.into() };
        host.send(&self.route, self.last.insert(datagram));
    }

    pub fn repeat(&self, host: &mut impl Host<V>) {
        if let Some(last) = &self.last {
            host.repeat(&self.route, last);
        }
    }

    /// Says `message` until the state changes or `patience` runs out.
    fn insist(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        message: Message,
        modifier: u32,
        patience: Duration,
    ) {
        self.retry = Retry { interval: FIRST_RETRY, give_up: now + patience, extended: false };
        self.timer = Some(now + self.next_wait());
        self.say(host, message, modifier);
    }

    /// The jitter comes from the ID, which is random, and differs from one wait to the next.
    fn next_wait(&self) -> Duration {
        let seed = u64::from(self.id) ^ self.timer.map_or(0, |last| last.0);
        let share = (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u32;
        self.retry.interval + self.retry.interval * share / 512
    }

    fn enter(&mut self, now: Time, state: State) {
        self.state = state;
        self.timer = match state {
            TimeWait => Some(now + TIME_WAIT),
            Lingering => Some(now + LINGER),
            _ => None,
        };
    }

    /// Ends it without a word to anyone.
    pub fn close(&mut self) {
        (self.state, self.timer) = (Closed, None);
    }

    fn finish(&mut self, now: Time, host: &mut impl Host<V>, state: State, event: Event<V>) {
        self.enter(now, state);
        host.raise(self.id, event);
    }

    pub fn on_timeout(&mut self, now: Time, host: &mut impl Host<V>) {
        match self.state {
            TimeWait => self.finish(now, host, Closed, Event::TimeWaitOver),
            Lingering => self.enter(now, Closed),
            // The RTU was lost, but the peer's data shows that it was sent.
            RepSent if host.has_received(self.qp.0, self.qp.1) => {
                self.finish(now, host, Established, Event::Established);
            }
            _ if now < self.retry.give_up => {
                self.retry.interval = LONGEST_INTERVAL.min(self.retry.interval * 2);
                self.timer = Some(self.retry.give_up.min(now + self.next_wait()));
                self.repeat(host);
            }
            DreqSent => self.finish(now, host, TimeWait, Event::Disconnected),
            SidrSent => self.finish(now, host, Closed, Event::TimedOut),
            _ => {
                self.refuse(now, host, Rej { reason: reason::TIMEOUT, ..Rej::default() });
                host.raise(self.id, Event::TimedOut);
            }
        }
    }
}

/// What the program does.
impl<V: Copy> Exchange<V> {
    fn expect(&self, states: &[State]) -> Result<(), WrongState> {
        if states.contains(&self.state) { Ok(()) } else { Err(WrongState) }
    }

    pub fn accept(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        rep: Rep,
        modifier: u32,
    ) -> Result<(), WrongState> {
        self.expect(&[ReqReceived])?;
        (self.state, self.qp) = (RepSent, (rep.queue_pair(self.transport), rep.psn));
        self.keeps_alive = KeepAlive::announced_in(rep.qkey).is_some();
        let rep = Rep { local_id: self.id, remote_id: self.remote_id, ..rep };
        self.insist(now, host, rep.into(), modifier, CONNECT_PATIENCE);
        Ok(())
    }

    pub fn confirm(&mut self, now: Time, host: &mut impl Host<V>) -> Result<(), WrongState> {
        // A peer that has left already did accept, and the program is about to hear the rest.
        self.expect(&[RepReceived, DreqReceived])?;
        if self.state == RepReceived {
            self.enter(now, Established);
            self.say(
                host,
                Rtu { local_id: self.id, remote_id: self.remote_id, ..Rtu::default() },
                0,
            );
        }
        Ok(())
    }

    pub fn establish(&mut self, now: Time, host: &mut impl Host<V>) -> Result<(), WrongState> {
        self.expect(&[RepSent])?;
        self.finish(now, host, Established, Event::Established);
        Ok(())
    }

    pub fn reject(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        rej: Rej,
    ) -> Result<(), WrongState> {
        self.expect(&[ReqSent, ReqReceived, RepSent, RepReceived])?;
        self.refuse(now, host, rej);
        Ok(())
    }

    pub fn refuse(&mut self, now: Time, host: &mut impl Host<V>, mut rej: Rej) {
        (rej.local_id, rej.remote_id) = (self.id, self.remote_id);
        rej.subject = match self.state {
            ReqReceived => subject::REQ,
            RepReceived => subject::REP,
            _ => subject::OTHER,
        };
        // The peer may not have told us its ID, so it finds the exchange by ours and our GUID.
        let guid = self.last.and_then(|last| match last.message {
            Message::Req(req) => Some(req.guid),
            Message::Rep(rep) => Some(rep.guid),
            _ => None,
        });
        if let Some(guid) = guid.filter(|_| rej.reason == reason::TIMEOUT) {
            rej.detail_len = 8;
            rej.detail = Opaque::new(&[&guid.to_be_bytes()]).expect("eight bytes fit");
        }
        self.enter(now, Lingering);
        self.say(host, rej, 0);
    }

    pub fn answer(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        rep: SidrRep,
    ) -> Result<(), WrongState> {
        self.expect(&[SidrReceived])?;
        self.enter(now, Lingering);
        self.say(host, SidrRep { request_id: self.remote_id, ..rep }, 0);
        Ok(())
    }

    /// Starts a disconnect, or answers the peer's. In any other state there is nothing to end.
    pub fn disconnect(&mut self, now: Time, host: &mut impl Host<V>) {
        let (local_id, remote_id, remote_qpn) = (self.id, self.remote_id, self.remote_qpn);
        match self.state {
            RepSent | Established => {
                (self.state, self.transaction) = (DreqSent, 1 << 32 | u64::from(self.id));
                let dreq = Dreq { local_id, remote_id, remote_qpn, ..Dreq::default() };
                self.insist(now, host, dreq.into(), 0, DISCONNECT_PATIENCE);
            }
            DreqReceived => {
                self.enter(now, TimeWait);
                self.send_drep(host);
            }
            _ => {}
        }
    }

    fn send_drep(&mut self, host: &mut impl Host<V>) {
        self.say(host, Drep { local_id: self.id, remote_id: self.remote_id, ..Drep::default() }, 0);
    }

    /// Tells the peer that the program has lost interest, however far things had come.
    pub fn abandon(&mut self, now: Time, host: &mut impl Host<V>) {
        match self.state {
            ReqSent => self.refuse(now, host, Rej { reason: reason::TIMEOUT, ..Rej::default() }),
            ReqReceived | RepReceived => {
                self.refuse(now, host, Rej { reason: reason::CONSUMER, ..Rej::default() });
            }
            SidrSent => self.enter(now, Closed),
            SidrReceived => {
                let _ = self.answer(
                    now,
                    host,
                    SidrRep { status: status::REJECTED, ..SidrRep::default() },
                );
            }
            _ => self.disconnect(now, host),
        }
    }
}

/// What the peer does.
impl<V: Copy> Exchange<V> {
    /// The request that started it has come again.
    pub fn on_duplicate(&mut self, now: Time, host: &mut impl Host<V>) {
        match self.state {
            ReqReceived => self.ask_for_time(host, subject::REQ),
            RepSent | Lingering => self.repeat(host),
            // The peer never saw our REP, and the connection is over.
            DreqSent | TimeWait | Closed if self.transport != Service::Ud => {
                let (remote_id, reason) = (self.remote_id, reason::STALE_CONNECTION);
                let message = Rej { remote_id, reason, ..Rej::default() }.into();
                host.send(
                    &self.route,
                    &Datagram { transaction: self.transaction, modifier: 0, message },
                );
            }
            _ => {}
        }
        if self.state == Lingering {
            self.enter(now, Lingering);
        }
    }

    fn ask_for_time(&mut self, host: &mut impl Host<V>, subject: u8) {
        let (local_id, remote_id, service_timeout) = (self.id, self.remote_id, SERVICE_TIMEOUT);
        self.say(host, Mra { local_id, remote_id, subject, service_timeout, ..Mra::default() }, 0);
    }

    /// The peer's queue pair is asking for another connection, so this one is dead.
    pub fn on_stale(&mut self, now: Time, host: &mut impl Host<V>) {
        if matches!(self.state, RepSent | Established) {
            self.disconnect(now, host);
        } else {
            self.turn_down_as_stale(now, host);
        }
    }

    pub fn turn_down_as_stale(&mut self, now: Time, host: &mut impl Host<V>) {
        let rej = Rej { reason: reason::STALE_CONNECTION, ..Rej::default() };
        self.refuse(now, host, rej);
        host.raise(self.id, Event::Rejected(&rej));
    }

    /// The REQ to send next, with its attribute modifier, if `rej` refuses ours for a path MTU that
    /// can still be lowered.
    pub fn smaller_request(&self, rej: &Rej) -> Option<(Req, u32)> {
        let is_refused = self.state == ReqSent && rej.reason == reason::INVALID_MTU;
        let Datagram { message: Message::Req(req), modifier, .. } =
            self.last.filter(|_| is_refused)?
        else {
            return None;
        };
        let (refused, largest) = (req.path_mtu()?, rej.largest_mtu().unwrap_or(Mtu::B4096));
        let mtu = Mtu::ALL.into_iter().rfind(|&mtu| mtu < refused && mtu <= largest)?;
        Some((Req { mtu: mtu as u8, ..req }, modifier))
    }

    /// Takes the first REP. The manager tells the program, unless it finds it stale.
    pub fn on_rep(&mut self, now: Time, rep: &Rep) {
        (self.remote_id, self.remote_qpn) = (rep.local_id, rep.queue_pair(self.transport));
        self.peer_port = KeepAlive::announced_in(rep.qkey);
        self.enter(now, RepReceived);
    }

    /// Takes any other message from its peer, who calls the exchange `sender`. Returns whether
    /// the message was meant for it.
    pub fn receive(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        sender: u32,
        datagram: &Datagram,
    ) -> bool {
        match (self.state, &datagram.message) {
            (SidrSent, Message::SidrRep(rep)) => {
                self.finish(now, host, Closed, Event::Answered(rep))
            }
            (ReqSent, Message::Mra(mra)) if mra.subject == subject::REQ => self.on_mra(now, mra),
            // Programs such as perftest tell their client to connect, and only then listen. That
            // race is lost on a busy host, so only the answer to a retry counts.
            (ReqSent, Message::Rej(Rej { reason: reason::INVALID_SERVICE_ID, .. }))
                if self.retry.interval == FIRST_RETRY => {}
            (ReqSent, Message::Rej(rej)) => self.finish(now, host, Closed, Event::Rejected(rej)),
            // It overtook the REP, or that was lost: the REQ's retry will find out.
            (ReqSent, Message::Dreq(_)) => {}
            _ if sender != self.remote_id || self.transport == Service::Ud => return false,

            (RepReceived, Message::Rep(_)) => self.ask_for_time(host, subject::REP),
            (Established | Lingering, Message::Rep(_)) => self.repeat(host),
            (Closed, Message::Rep(_)) => return false,
            (RepSent, Message::Mra(mra)) if mra.subject == subject::REP => self.on_mra(now, mra),
            (RepSent, Message::Rtu(_)) => self.finish(now, host, Established, Event::Established),
            (_, Message::Rej(rej)) if rej.subject == subject::REQ => {}
            (_, Message::Rej(rej)) if self.is_live() => {
                self.finish(now, host, Closed, Event::Rejected(rej));
            }
            (DreqSent, Message::Rej(_) | Message::Drep(_)) => {
                self.finish(now, host, TimeWait, Event::Disconnected);
            }
            (_, Message::Dreq(dreq)) if dreq.remote_qpn == self.qp.0 => {
                self.on_dreq(now, host, datagram.transaction);
            }
            _ => {}
        }
        true
    }

    fn on_mra(&mut self, now: Time, mra: &Mra) {
        if !std::mem::replace(&mut self.retry.extended, true) {
            let asked = timeout(mra.service_timeout.min(SERVICE_TIMEOUT));
            self.retry.give_up = self.retry.give_up.max(now + asked + CONNECT_PATIENCE);
        }
    }

    fn on_dreq(&mut self, now: Time, host: &mut impl Host<V>, transaction: u64) {
        if self.state == RepSent {
            // Only a peer that has sent its RTU disconnects.
            self.finish(now, host, Established, Event::Established);
        }
        self.transaction = transaction;
        match self.state {
            RepReceived | Established => self.finish(now, host, DreqReceived, Event::Disconnected),
            DreqSent => {
                self.send_drep(host);
                self.finish(now, host, TimeWait, Event::Disconnected);
            }
            // The DREP waits for the program, and an rfx peer that is exiting need not.
            DreqReceived if self.keeps_alive && self.peer_port.is_some() => {
                self.send_keep_alive(host, KeepAliveKind::NotConnected);
            }
            TimeWait | Closed => self.send_drep(host),
            Lingering => self.repeat(host),
            _ => {}
        }
    }
}

/// Keep-alives.
impl<V: Copy> Exchange<V> {
    /// The peer's process, while this connection depends on it.
    pub fn watched(&self) -> Option<SocketAddr> {
        let port = self.peer_port.filter(|_| self.keeps_alive && self.is_live())?;
        Some(SocketAddr::new(self.route.peer, port))
    }

    /// Whether `peer`, which calls it `sender`, is its other end. Until the REP, any ID may be.
    pub fn is_with(&self, peer: IpAddr, sender: u32) -> bool {
        self.route.peer == peer && (self.remote_id == sender || self.state == ReqSent)
    }

    /// Whether this end is connected, or on its way to that.
    pub fn is_wanted(&self) -> bool {
        self.is_live() || self.state == ReqSent
    }

    pub fn send_keep_alive(&self, host: &mut impl Host<V>, kind: KeepAliveKind) {
        host.send_keep_alive(&self.route, KeepAlive { kind, from: self.id, to: self.remote_id });
    }

    /// A REP waits for as long as its receiver is stopped.
    pub fn on_peer_stopped(&mut self, now: Time) {
        self.retry.give_up = self.retry.give_up.max(now + CONNECT_PATIENCE);
    }

    /// The program hears what it would if the peer's kernel had cleaned up after the peer.
    pub fn on_peer_gone(&mut self, now: Time, host: &mut impl Host<V>) {
        match self.state {
            // The peer's data shows that it was connected, so only its RTU was lost.
            RepSent if host.has_received(self.qp.0, self.qp.1) => {
                self.finish(now, host, Established, Event::Established);
                self.finish(now, host, DreqReceived, Event::Disconnected);
            }
            RepSent => {
                let rej = Rej { reason: reason::TIMEOUT, ..Rej::default() };
                self.finish(now, host, Closed, Event::Rejected(&rej));
            }
            RepReceived | Established => self.finish(now, host, DreqReceived, Event::Disconnected),
            DreqSent => self.is_heard = true,
            _ => {}
        }
    }
}
