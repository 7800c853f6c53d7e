//! The device as the communication manager sees it: its IDs, ports, queue pairs and links.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rfx_link::Slot;
use rfx_transport::Time;
use rfx_transport::cm::{self, Addressee, Host, Manager, Presence, Route, Terms};
use rfx_wire::cm::{Datagram, IpHeader, Message, PortSpace, QPN, Req, status};
use rfx_wire::{Envelope, KeepAlive, KeepAliveKind, Mtu, Psn, Qpn, UDP_PORT};

use super::order::HeldBack;
use super::ports::{Ports, number_of};
use super::record::{Hop, Record, Stage};
use super::{Channel, Event, Key, Notice, Offer};
use crate::network::{Address, PortEvent};
use crate::nic::Nic;
use crate::sys;
use crate::worker::Callbacks;
use crate::worker::{QpState, Workers};

#[derive(Debug, Default)]
pub(crate) struct Ids {
    pub records: BTreeMap<Key, Box<Record>>,
    pub by_exchange: BTreeMap<u32, Key>,
    pub ports: Ports,
    /// The process is ending, so its listeners take no more requests.
    pub is_leaving: bool,
    alarms: BTreeSet<(Time, Key)>,
    pub(super) held_back: HeldBack,
    /// QP1's own, which nobody checks.
    psn: Psn,
}

impl Ids {
    pub fn add(&mut self, record: Record) -> Key {
        // The IDs of several devices can share a channel, where only their keys tell them apart.
        static NEXT_KEY: AtomicU64 = AtomicU64::new(1);
        let key = NEXT_KEY.fetch_add(1, Relaxed);
        self.records.insert(key, Box::new(record));
        key
    }

    pub fn next_alarm(&self) -> Option<Time> {
        self.alarms.first().map(|&(at, _)| at).into_iter().chain(self.held_back.next_look).min()
    }
}

pub(crate) struct CmEnv<'a> {
    pub nic: &'a Nic,
    pub workers: &'a Workers,
    pub now: Time,
    pub ids: &'a mut Ids,
    pub callbacks: &'a mut Callbacks,
}

impl CmEnv<'_> {
    pub fn record(&mut self, key: Key) -> &mut Record {
        self.ids.records.get_mut(&key).expect("a record lasts as long as its key is in use")
    }

    pub fn tell(&mut self, key: Key, event: Event) {
        self.ids.records[&key].channel.push(Notice { key, event }, self.callbacks);
    }

    pub fn set_alarm(&mut self, key: Key, after: Duration, event: Event) {
        let at = self.now + after;
        self.take_alarm(key);
        self.record(key).alarm = Some((at, event));
        self.ids.alarms.insert((at, key));
    }

    pub fn take_alarm(&mut self, key: Key) -> Option<Event> {
        let (at, event) = self.record(key).alarm.take()?;
        self.ids.alarms.remove(&(at, key));
        Some(event)
    }

    pub fn ring_alarms(&mut self) {
        self.release_held_back(self.now);
        while let Some(&(_, key)) = self.ids.alarms.first().filter(|(at, _)| *at <= self.now) {
            let event = self.take_alarm(key).expect("an alarm is listed only while it is set");
            if self.record(key).stage == Stage::Resolving {
                self.record(key).stage = Stage::Bound;
            }
            self.tell(key, event);
        }
    }

    /// Ends an ID, and the requests that wait for it.
    pub fn remove(&mut self, manager: &mut Manager<Hop>, key: Key) {
        self.take_alarm(key);
        self.unpin_port(key);
        let record = self.ids.records.remove(&key).expect("it was there a moment ago");
        record.channel.withdraw(|notice| notice.key == key);
        manager.stop_listening(key);
        if let Some(port) = record.port() {
            self.ids.ports.unbind(port, key);
        }
        if let Ok(id) = record.exchange() {
            self.release(manager, id, key);
        }
        record.waiting.into_iter().for_each(|request| self.remove(manager, request));
    }

    pub fn release(&mut self, manager: &mut Manager<Hop>, id: u32, key: Key) {
        if self.ids.by_exchange.get(&id) == Some(&key) {
            self.ids.by_exchange.remove(&id);
            manager.release(self.now, self, id);
        }
    }

    /// Ends every exchange, and tells every ID that the interface is gone.
    pub fn on_removal(&mut self, manager: &mut Manager<Hop>) {
        self.release_held_back(Time::NEVER);
        for key in self.ids.records.keys().copied().collect::<Vec<_>>() {
            let record = self.record(key);
            let is_request = |event: &Event| matches!(event, Event::Request { .. });
            record.channel.withdraw(|notice| notice.key == key && is_request(&notice.event));
            if let Ok(id) = record.exchange() {
                self.release(manager, id, key);
            }
            self.tell(key, Event::DeviceRemoved);
        }
    }

    fn unpin_port(&mut self, key: Key) {
        let record = self.record(key);
        if let Some(port) = record.port().filter(|_| record.pins_port) {
            record.pins_port = false;
            self.ids.ports.unpin(port);
        }
    }

    /// Makes an ID for a request, and tells its listener.
    fn admit(&mut self, id: u32, listener: Key, mut route: Route<Hop>, datagram: &Datagram) {
        let on_vlan = self.nic.port().ethernet.vlan.is_some();
        let parent = self.record(listener);
        let mut record = Record::new(Channel::default(), parent.space, parent.transport);
        let (mut offer, private) = match &datagram.message {
            Message::Req(req) => {
                let Address { traffic_class, flow_label, service_level, .. } =
                    &mut route.via.address;
                (*traffic_class, *flow_label) = (req.traffic_class, req.flow_label);
                // Outside a VLAN a peer's service level does not mean that it understands tags.
                *service_level = if on_vlan { req.service_level } else { 0 };
                record.terms = Some(Terms::passive(req, record.psn));
                record.req = Some(Box::new(*req));
                (Offer::of_req(req), &req.private[..])
            }
            Message::SidrReq(req) => (Offer::default(), &req.private[..]),
            _ => unreachable!("only requests start exchanges"),
        };
        let (header, private) = IpHeader::parse(private).expect("its addressee was found by it");
        (offer.private_data, offer.options) = (private.into(), datagram.modifier);

        let (space, port) = parent.port().expect("a listener is bound");
        record.local = Some(SocketAddr::new(header.destination, port));
        (record.peer, record.route) = (Some(header.source), Some(route));
        (record.stage, record.options, record.pins_port) =
            (Stage::Passive(id), parent.options, true);
        let key = self.ids.add(record);
        self.ids.ports.pin((space, port));
        self.ids.by_exchange.insert(id, key);
        self.record(listener).waiting.insert(key);
        self.tell_in_order(route.peer, listener, Event::Request { key, offer });
    }

    /// Moves an ID to the exchange that asks again. The program hears nothing, and its timeout stands.
    fn follow_retry(&mut self, key: Key, (old, new): (u32, u32), req: &Req) {
        self.ids.by_exchange.remove(&old);
        self.ids.by_exchange.insert(new, key);
        let record = self.record(key);
        (record.stage, record.req) = (Stage::Active(new), Some(Box::new(*req)));
    }

    pub(super) fn is_true_of(&self, qpn: Qpn, test: impl FnOnce(&mut QpState) -> bool) -> bool {
        self.workers.find_qp(qpn).and_then(|qp| self.workers.inspect(qp, test)) == Some(true)
    }

    /// A connection can outlast its next hop's MAC, which the monitor follows for its queue pair.
    fn as_followed(&self, route: &Route<Hop>) -> Route<Hop> {
        let followed = self.nic.network.next_hops.get((route.local, route.peer));
        let mac = followed.map_or(route.via.mac, |hop| hop.macs()[1]);
        Route { via: Hop { mac, ..route.via }, ..*route }
    }

    /// A datagram that finds no room counts as lost. `emit` is given its PSN.
    fn transmit(&mut self, route: &Route<Hop>, emit: impl Fn(Psn, &mut [u8]) -> usize) {
        let Hop { address, mac, from_roce_port } = route.via;
        let Ok(mut av) = self.nic.network.resolve_via(&address, QPN, QPN, mac) else { return };
        if from_roce_port {
            av.envelope.source_port = UDP_PORT;
        }
        let (link, psn) = (self.nic.links().towards(&av), self.ids.psn);
        let max_len = Envelope::MAX_OVERHEAD + Datagram::PACKET_LEN;
        let sent = link.link.tx(0).transmit(QPN.get(), max_len, 1, &mut |frame| {
            let len = emit(psn, &mut frame[av.envelope.packet_offset()..]);
            Some(av.envelope.seal(frame, len))
        });
        self.nic.stats.add(link.sent, sent);
        self.ids.psn = psn + 1;
    }
}

impl Host<Hop> for CmEnv<'_> {
    fn send(&mut self, route: &Route<Hop>, datagram: &Datagram) {
        let is_dreq = matches!(datagram.message, Message::Dreq(_));
        let route = if is_dreq { self.as_followed(route) } else { *route };
        self.transmit(&route, |psn, buffer| datagram.emit_packet(psn, buffer));
    }

    /// It leaves from port 4791, which also keeps a stateful firewall open for the peer's.
    fn send_keep_alive(&mut self, route: &Route<Hop>, keep_alive: KeepAlive) {
        let is_ask = keep_alive.kind == KeepAliveKind::Ask;
        let mut route = if is_ask { self.as_followed(route) } else { *route };
        route.via.from_roce_port = true;
        self.transmit(&route, |_, buffer| keep_alive.emit(buffer));
    }

    fn presence(&mut self, process: SocketAddr, id: u32) -> Presence {
        let nic = self.nic;
        if nic.port().index_of(process.ip()).is_some() {
            // A silent process on this host is stopped, or waits for a core, while it has its slot.
            if nic.slot.is_live(Slot::of(id)) { Presence::Stopped } else { Presence::Absent }
        } else if nic.network.has_outage.load(Relaxed) {
            // Silence says nothing while our own link is down.
            Presence::Stopped
        } else {
            nic.network.presence_of(process)
        }
    }

    fn repeat(&mut self, route: &Route<Hop>, datagram: &Datagram) {
        self.send(&Route { via: Hop { from_roce_port: true, ..route.via }, ..*route }, datagram);
    }

    fn raise(&mut self, id: u32, event: cm::Event<Hop>) {
        if let cm::Event::Requested { listener, route, datagram } = event {
            return self.admit(id, listener, route, datagram);
        }
        let Some(&key) = self.ids.by_exchange.get(&id) else { return };
        if let cm::Event::Retried { successor, req } = event {
            return self.follow_retry(key, (id, successor), req);
        }
        self.unpin_port(key);
        // A timeout is called off.
        self.take_alarm(key);
        let record = self.record(key);
        let peer = record.route.expect("an ID with an exchange has a route").peer;
        let event = match event {
            cm::Event::Replied(&Datagram { message: Message::Rep(ref rep), modifier, .. }) => {
                let terms = record.req.as_ref().map(|req| Terms::active(req, rep));
                record.terms = terms;
                Event::Reply(Offer { options: modifier, ..Offer::of_rep(rep, record.transport) })
            }
            cm::Event::Established => Event::Established,
            cm::Event::Rejected(rej) => {
                Event::Rejected { reason: rej.reason, private_data: rej.private.to_vec() }
            }
            cm::Event::TimedOut => {
                let network = &self.nic.network;
                let is_here = network.port().index_of(peer).is_some();
                let why = is_here.then(|| network.other_users_device(QPN)).flatten();
                why.into_iter().for_each(|why| self.callbacks.raise(PortEvent::Warning(why)));
                Event::TimedOut
            }
            cm::Event::Disconnected => Event::Disconnected,
            cm::Event::TimeWaitOver => Event::TimeWaitOver,
            cm::Event::Answered(rep) => match record.address() {
                Some(address) if rep.status == status::FOUND => {
                    Event::Found { offer: Offer::of_sidr_rep(rep), address }
                }
                _ => Event::NotFound { status: rep.status, private_data: rep.private.to_vec() },
            },
            cm::Event::Requested { .. } | cm::Event::Retried { .. } | cm::Event::Replied(_) => {
                return;
            }
        };
        self.tell_in_order(peer, key, event);
    }

    fn fresh_id(&mut self) -> u32 {
        let random = sys::random();
        random & 0xff00_0000 | self.nic.slot.id(random)
    }

    fn answers_for(&mut self, id: u32) -> bool {
        let (slot, owner) = (&self.nic.slot, Slot::of(id));
        owner == slot.number() || !slot.is_live(owner) && slot.is_lowest_live()
    }

    fn addressee(&mut self, route: &Route<Hop>, service: u64, private: &[u8]) -> Addressee {
        let port = PortSpace::of_service(service);
        let Some(port) = port.filter(|&port| self.ids.ports.holds(port)) else {
            let slot = &self.nic.slot;
            let claimed = port.is_some_and(|port| slot.is_number_claimed(number_of(port)));
            let ours_to_refuse = !claimed && slot.is_lowest_live();
            return if ours_to_refuse { Addressee::Nobody } else { Addressee::Elsewhere };
        };
        // Only this host can ask for a loopback address.
        let from_here = self.nic.port().index_of(route.peer).is_some();
        let asked = IpHeader::parse(private).map(|(header, _)| header.destination);
        let asked = asked.filter(|&asked| asked == route.local || asked.is_loopback() && from_here);
        match asked.and_then(|asked| self.ids.ports.listener(port, asked)) {
            _ if self.ids.is_leaving => Addressee::Nobody,
            Some(key) => Addressee::Listener(key, self.record(key).transport),
            None if self.ids.ports.may_listen_soon(port) => Addressee::Elsewhere,
            None => Addressee::Nobody,
        }
    }

    fn mtu(&self) -> Mtu {
        self.nic.port().active_mtu
    }

    fn has_received(&mut self, qpn: Qpn, first: Psn) -> bool {
        self.is_true_of(qpn, |qp| {
            qp.data.attributes.rq_psn == Some(first.get()) && qp.transport.psns().1 != first
        })
    }
}
