//! Every exchange of a device: finding the one that a datagram is for, and bounding how many the
//! network can make.

mod keep_alive;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rfx_wire::cm::{
    Datagram, Drep, Message, Rej, Rep, Req, SidrRep, SidrReq, reason, status, subject,
};
use rfx_wire::{Qpn, Service};

use self::keep_alive::Watches;
use super::exchange::{Exchange, State};
use super::{Addressee, Event, Host, Route, WrongState};
use crate::Time;
use crate::time::sooner;

/// The most exchanges that outlive their release, to repeat a last word. The oldest goes first.
pub const MAX_LINGERING: usize = 1024;
/// The same for those whose DREQ is unanswered: one for each queue pair that a device can have.
const MAX_PARTING: usize = 1 << 17;

/// A peer's name for its request. SIDR requests are numbered apart.
type RequestKey = (IpAddr, u32, bool);
/// A peer's queue pair: its address, GUID and number.
type QpKey = (IpAddr, u64, u32);

#[derive(Debug)]
struct Entry<V> {
    exchange: Exchange<V>,
    request: Option<RequestKey>,
    peer_qp: Option<QpKey>,
    /// The listener in whose backlog it waits.
    queued: Option<u64>,
    released: Option<Time>,
}

/// `V` is what the host needs in order to reach a peer.
#[derive(Debug)]
pub struct Manager<V> {
    entries: BTreeMap<u32, Box<Entry<V>>>,
    by_request: BTreeMap<RequestKey, u32>,
    by_peer_qp: BTreeMap<QpKey, u32>,
    timers: BTreeSet<(Time, u32)>,
    /// Those that have been released, and are not `parting`.
    released: BTreeSet<(Time, u32)>,
    parting: BTreeSet<u32>,
    watches: Watches,
    /// The places left in each listener's backlog.
    room: BTreeMap<u64, u32>,
}

impl<V> Default for Manager<V> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            by_request: BTreeMap::new(),
            by_peer_qp: BTreeMap::new(),
            timers: BTreeSet::new(),
            released: BTreeSet::new(),
            parting: BTreeSet::new(),
            watches: Watches::default(),
            room: BTreeMap::new(),
        }
    }
}

/// What the program does.
impl<V: Copy> Manager<V> {
    /// Lets up to `backlog` requests wait for `listener`. More are dropped, to be sent again.
    pub fn listen(&mut self, listener: u64, backlog: u32) {
        self.room.insert(listener, backlog);
    }

    /// The requests that wait for `listener` are still the caller's to release.
    pub fn stop_listening(&mut self, listener: u64) {
        self.room.remove(&listener);
    }

    /// The program has taken request `id` from the backlog.
    pub fn take(&mut self, id: u32) {
        let listener = self.entries.get_mut(&id).and_then(|entry| entry.queued.take());
        if let Some(room) = listener.and_then(|listener| self.room.get_mut(&listener)) {
            *room += 1;
        }
    }

    /// Sends `req`, with the attribute modifier `options`, and returns the exchange's ID.
    pub fn connect(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        route: Route<V>,
        req: Req,
        options: u32,
    ) -> u32 {
        let id = self.unused_id(host);
        self.insert(Exchange::active(now, host, id, route, (req.into(), options)));
        id
    }

    /// Asks for a datagram service, and returns the exchange's ID.
    pub fn ask(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        route: Route<V>,
        req: SidrReq,
    ) -> u32 {
        let id = self.unused_id(host);
        self.insert(Exchange::active(now, host, id, route, (req.into(), 0)));
        id
    }

    pub fn accept(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        id: u32,
        rep: Rep,
        options: u32,
    ) -> Result<(), WrongState> {
        self.with(now, id, |exchange| exchange.accept(now, host, rep, options))?
    }

    /// Sends the RTU.
    pub fn confirm(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        id: u32,
    ) -> Result<(), WrongState> {
        self.with(now, id, |exchange| exchange.confirm(now, host))?
    }

    /// Stops waiting for the RTU, because the peer's data has arrived.
    pub fn establish(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        id: u32,
    ) -> Result<(), WrongState> {
        self.with(now, id, |exchange| exchange.establish(now, host))?
    }

    pub fn reject(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        id: u32,
        rej: Rej,
    ) -> Result<(), WrongState> {
        self.with(now, id, |exchange| exchange.reject(now, host, rej))?
    }

    /// Answers a SIDR REQ.
    pub fn answer(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        id: u32,
        rep: SidrRep,
    ) -> Result<(), WrongState> {
        self.with(now, id, |exchange| exchange.answer(now, host, rep))?
    }

    /// Starts a disconnect, or answers the peer's. It does nothing if there is nothing to end.
    pub fn disconnect(&mut self, now: Time, host: &mut impl Host<V>, id: u32) {
        let _ = self.with(now, id, |exchange| exchange.disconnect(now, host));
    }

    /// Ends the exchange in whichever way its state calls for. Ignore its later events.
    pub fn release(&mut self, now: Time, host: &mut impl Host<V>, id: u32) {
        self.take(id);
        let Some(entry) = self.entries.get_mut(&id) else { return };
        entry.released.get_or_insert(now);
        let _ = self.with(now, id, |exchange| exchange.abandon(now, host));
        while self.released.len() > MAX_LINGERING
            && let Some(&(_, oldest)) = self.released.first()
        {
            let _ = self.with(now, oldest, Exchange::close);
        }
    }

    /// The exchanges whose DREQ the peer is not known to have.
    pub fn unheard_disconnects(&self) -> &BTreeSet<u32> {
        &self.parting
    }

    /// Sends such a DREQ again, ahead of its time.
    pub fn repeat_disconnect(&self, host: &mut impl Host<V>, id: u32) {
        if self.parting.contains(&id) {
            self.entries[&id].exchange.repeat(host);
        }
    }

    /// How many exchanges it keeps.
    pub fn exchanges(&self) -> usize {
        self.entries.len()
    }

    /// When [`Self::on_timeout`] is next needed.
    pub fn deadline(&self) -> Option<Time> {
        sooner(self.timers.first().map(|&(at, _)| at), self.watches.deadline())
    }

    pub fn on_timeout(&mut self, now: Time, host: &mut impl Host<V>) {
        while let Some(&(_, id)) = self.timers.first().filter(|(at, _)| *at <= now) {
            let _ = self.with(now, id, |exchange| exchange.on_timeout(now, host));
        }
        self.run_watches(now, host);
    }

    fn unused_id(&self, host: &mut impl Host<V>) -> u32 {
        loop {
            let id = host.fresh_id();
            if id != 0 && !self.entries.contains_key(&id) {
                return id;
            }
        }
    }

    fn insert(&mut self, exchange: Exchange<V>) -> &mut Entry<V> {
        let id = exchange.id;
        self.timers.extend(exchange.timer.map(|at| (at, id)));
        let entry = Entry { exchange, request: None, peer_qp: None, queued: None, released: None };
        self.entries.entry(id).or_insert(Box::new(entry))
    }

    /// Changes an exchange, and brings the tables into line with it.
    fn with<T>(
        &mut self,
        now: Time,
        id: u32,
        change: impl FnOnce(&mut Exchange<V>) -> T,
    ) -> Result<T, WrongState> {
        let entry = self.entries.get_mut(&id).ok_or(WrongState)?;
        if let Some(at) = entry.exchange.timer {
            self.timers.remove(&(at, id));
        }
        let watched = entry.exchange.watched();
        let result = change(&mut entry.exchange);
        match (watched, entry.exchange.watched()) {
            (None, Some(process)) => self.watches.add(now, process, id),
            (Some(process), None) => self.watches.remove(process, id),
            _ => {}
        }
        self.parting.remove(&id);
        entry.released.inspect(|&released| _ = self.released.remove(&(released, id)));
        if entry.exchange.is_parting() && self.parting.len() < MAX_PARTING {
            self.parting.insert(id);
        } else if let Some(released) = entry.released {
            self.released.insert((released, id));
        }
        self.timers.extend(entry.exchange.timer.map(|at| (at, id)));
        if let Some(key) = entry.peer_qp.take_if(|_| !entry.exchange.is_live()) {
            self.by_peer_qp.remove(&key);
        }
        if let Some(released) = entry.released.filter(|_| entry.exchange.state == State::Closed) {
            self.released.remove(&(released, id));
            if let Some(key) = entry.request {
                self.by_request.remove(&key);
            }
            self.entries.remove(&id);
        }
        Ok(result)
    }
}

/// What peers do.
impl<V: Copy> Manager<V> {
    /// Takes a datagram. An answer to it would go by `from`.
    pub fn receive(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        from: Route<V>,
        datagram: &Datagram,
    ) {
        let (id, sender) = match &datagram.message {
            Message::Req(req) => return self.on_req(now, host, from, req, datagram),
            Message::SidrReq(req) => return self.on_sidr_req(now, host, from, req, datagram),
            message => self.ids_in(from.peer, message),
        };
        let exchange = self.entries.get(&id).map(|entry| &entry.exchange);
        match (exchange.filter(|exchange| exchange.route.peer == from.peer), &datagram.message) {
            (Some(&Exchange { state: State::ReqSent, transport, .. }), Message::Rep(rep)) => {
                let _ = self.with(now, id, |exchange| exchange.on_rep(now, rep));
                let key = qp_key(from.peer, rep.guid, rep.queue_pair(transport));
                if self.end_stale(now, host, key) {
                    let _ = self.with(now, id, |exchange| exchange.turn_down_as_stale(now, host));
                } else {
                    self.note_peer_qp(id, key);
                    host.raise(id, Event::Replied(datagram));
                }
            }
            (Some(refused), Message::Rej(rej))
                if let Some((req, options)) = refused.smaller_request(rej) =>
            {
                let successor = self.connect(now, host, refused.route, req, options);
                let _ = self.with(now, id, Exchange::close);
                self.release(now, host, id);
                host.raise(id, Event::Retried { successor, req: &req });
            }
            (Some(_), _) => {
                if self.with(now, id, |known| known.receive(now, host, sender, datagram))
                    != Ok(true)
                {
                    disown(host, &from, datagram);
                }
            }
            (None, Message::Rep(_) | Message::Dreq(_)) if host.answers_for(id) => {
                disown(host, &from, datagram);
            }
            (None, _) => {}
        }
    }

    /// Whether `message` belongs to an exchange that is under way with `peer`. No request does.
    pub fn expects(&self, peer: IpAddr, message: &Message) -> bool {
        let (id, _) = self.ids_in(peer, message);
        self.entries.get(&id).is_some_and(|entry| entry.exchange.route.peer == peer)
    }

    /// Our ID for the exchange that a message from `peer` names, and the peer's. 0 stands for none.
    fn ids_in(&self, peer: IpAddr, message: &Message) -> (u32, u32) {
        match message {
            Message::Req(req) => (0, req.local_id),
            Message::SidrReq(req) => (0, req.request_id),
            // Its sender gave up before it learnt our ID.
            Message::Rej(rej) if rej.remote_id == 0 => {
                let id = self.by_request.get(&(peer, rej.local_id, false));
                (id.copied().unwrap_or(0), rej.local_id)
            }
            Message::Rej(rej) => (rej.remote_id, rej.local_id),
            Message::Mra(mra) => (mra.remote_id, mra.local_id),
            Message::Rep(rep) => (rep.remote_id, rep.local_id),
            Message::Rtu(rtu) => (rtu.remote_id, rtu.local_id),
            Message::Dreq(dreq) => (dreq.remote_id, dreq.local_id),
            Message::Drep(drep) => (drep.remote_id, drep.local_id),
            Message::SidrRep(rep) => (rep.request_id, 0),
        }
    }

    fn on_req(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        from: Route<V>,
        req: &Req,
        datagram: &Datagram,
    ) {
        let key = (from.peer, req.local_id, false);
        if self.is_duplicate(now, host, key) {
            return;
        }
        let peer_qp = qp_key(from.peer, req.guid, req.qpn);
        let mut rej = Rej { remote_id: req.local_id, subject: subject::REQ, ..Rej::default() };
        rej.reason = match host.addressee(&from, req.service, &req.private) {
            Addressee::Elsewhere => return,
            Addressee::Nobody => reason::INVALID_SERVICE_ID,
            Addressee::Listener(_, served) if req.transport() != Some(served) => {
                reason::INVALID_TRANSPORT
            }
            _ if req.path_mtu().is_none_or(|mtu| mtu > host.mtu()) => {
                rej.set_largest_mtu(host.mtu());
                reason::INVALID_MTU
            }
            _ if self.end_stale(now, host, peer_qp) => reason::STALE_CONNECTION,
            Addressee::Listener(listener, _) => {
                if let Some(id) = self.admit(host, listener, key, from, datagram) {
                    self.note_peer_qp(id, peer_qp);
                }
                return;
            }
        };
        respond(host, &from, datagram, rej);
    }

    fn on_sidr_req(
        &mut self,
        now: Time,
        host: &mut impl Host<V>,
        from: Route<V>,
        req: &SidrReq,
        datagram: &Datagram,
    ) {
        let SidrReq { request_id, service, .. } = *req;
        let key = (from.peer, request_id, true);
        if self.is_duplicate(now, host, key) {
            return;
        }
        match host.addressee(&from, service, &req.private) {
            Addressee::Elsewhere => {}
            Addressee::Listener(listener, Service::Ud) => {
                self.admit(host, listener, key, from, datagram);
            }
            Addressee::Listener(..) | Addressee::Nobody => {
                let status = status::UNSUPPORTED;
                let rep = SidrRep { request_id, service, status, ..SidrRep::default() };
                respond(host, &from, datagram, rep);
            }
        }
    }

    fn is_duplicate(&mut self, now: Time, host: &mut impl Host<V>, key: RequestKey) -> bool {
        let known = self.by_request.get(&key).copied();
        known.is_some_and(|id| self.with(now, id, |known| known.on_duplicate(now, host)).is_ok())
    }

    /// Starts an exchange for a request, if the backlog has room.
    fn admit(
        &mut self,
        host: &mut impl Host<V>,
        listener: u64,
        key: RequestKey,
        route: Route<V>,
        datagram: &Datagram,
    ) -> Option<u32> {
        let room = self.room.get_mut(&listener)?;
        *room = room.checked_sub(1)?;
        let id = self.unused_id(host);
        let entry = self.insert(Exchange::passive(id, key.1, route, datagram));
        (entry.request, entry.queued) = (Some(key), Some(listener));
        self.by_request.insert(key, id);
        host.raise(id, Event::Requested { listener, route, datagram });
        Some(id)
    }

    /// Ends the connection that is using a peer's queue pair, and returns whether there was one.
    fn end_stale(&mut self, now: Time, host: &mut impl Host<V>, key: QpKey) -> bool {
        let stale = self.by_peer_qp.get(&key).copied();
        stale.is_some_and(|id| self.with(now, id, |stale| stale.on_stale(now, host)).is_ok())
    }

    fn note_peer_qp(&mut self, id: u32, key: QpKey) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.peer_qp = Some(key);
            self.by_peer_qp.insert(key, id);
        }
    }
}

fn qp_key(peer: IpAddr, guid: u64, qpn: Qpn) -> QpKey {
    (peer, guid, qpn.get())
}

/// Spares the sender of a message for an unknown connection its retries.
fn disown<V>(host: &mut impl Host<V>, from: &Route<V>, datagram: &Datagram) {
    match &datagram.message {
        Message::Dreq(dreq) => {
            let (local_id, remote_id) = (dreq.remote_id, dreq.local_id);
            respond(host, from, datagram, Drep { local_id, remote_id, ..Drep::default() });
        }
        Message::Rep(rep) => {
            let (local_id, remote_id) = (rep.remote_id, rep.local_id);
            let (subject, reason) = (subject::REP, reason::INVALID_COMMUNICATION_ID);
            let rej = Rej { local_id, remote_id, subject, reason, ..Rej::default() };
            respond(host, from, datagram, rej);
        }
        _ => {}
    }
}

/// Answers without keeping anything.
fn respond<V>(host: &mut impl Host<V>, to: &Route<V>, asked: &Datagram, with: impl Into<Message>) {
    host.send(to, &Datagram { transaction: asked.transaction, modifier: 0, message: with.into() });
}
