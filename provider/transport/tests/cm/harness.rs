//! Two managers, a wire between them, and virtual time.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use rfx_transport::Time;
use rfx_transport::cm::{Addressee, Event, Host, Manager, Presence, Route};
use rfx_wire::cm::{Datagram, Message, Rep, Req};
use rfx_wire::{KeepAlive, Mtu, Psn, Qpn, Service};

pub const LISTENER: u64 = 1;
pub const RC_SERVICE: u64 = 100;
pub const UD_SERVICE: u64 = 200;
pub const SOMEONE_ELSES: u64 = 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Seen {
    Requested,
    Replied,
    Established,
    Rejected(u16),
    /// With the path MTU that is asked for next.
    Retried(Mtu),
    TimedOut,
    Disconnected,
    TimeWaitOver,
    Answered(u8),
}

#[derive(Debug, Default)]
pub struct Device {
    pub outbox: VecDeque<Datagram>,
    /// Each with its exchange, and the queue pair that a REQ or a REP named.
    pub events: VecDeque<(u32, Seen, u32)>,
    pub has_data: bool,
    pub keep_alives: Vec<KeepAlive>,
    /// What the peer's kernel says, and what it said when it was last asked.
    pub presence: [Option<Presence>; 2],
    last_id: u32,
}

impl Host<()> for Device {
    fn send(&mut self, _: &Route<()>, datagram: &Datagram) {
        self.outbox.push_back(Datagram::parse(&datagram.encode()).unwrap());
    }

    fn send_keep_alive(&mut self, _: &Route<()>, keep_alive: KeepAlive) {
        self.keep_alives.push(keep_alive);
    }

    fn presence(&mut self, _: SocketAddr, _: u32) -> Presence {
        let [now, last] = &mut self.presence;
        std::mem::replace(last, *now).unwrap_or(Presence::Unknown)
    }

    fn raise(&mut self, id: u32, event: Event<()>) {
        let qpn = |datagram: &Datagram| match datagram.message {
            Message::Req(Req { qpn, .. }) | Message::Rep(Rep { qpn, .. }) => qpn.get(),
            _ => 0,
        };
        let (seen, qpn) = match event {
            Event::Requested { datagram, .. } => (Seen::Requested, qpn(datagram)),
            Event::Replied(datagram) => (Seen::Replied, qpn(datagram)),
            Event::Established => (Seen::Established, 0),
            Event::Rejected(rej) => (Seen::Rejected(rej.reason), 0),
            Event::Retried { req, .. } => (Seen::Retried(req.path_mtu().unwrap()), 0),
            Event::TimedOut => (Seen::TimedOut, 0),
            Event::Disconnected => (Seen::Disconnected, 0),
            Event::TimeWaitOver => (Seen::TimeWaitOver, 0),
            Event::Answered(rep) => (Seen::Answered(rep.status), 0),
        };
        self.events.push_back((id, seen, qpn));
    }

    fn fresh_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    fn answers_for(&mut self, _: u32) -> bool {
        true
    }

    fn addressee(&mut self, _: &Route<()>, service: u64, _: &[u8]) -> Addressee {
        match service {
            RC_SERVICE => Addressee::Listener(LISTENER, Service::Rc),
            UD_SERVICE => Addressee::Listener(LISTENER, Service::Ud),
            SOMEONE_ELSES => Addressee::Elsewhere,
            _ => Addressee::Nobody,
        }
    }

    fn mtu(&self) -> Mtu {
        Mtu::B1024
    }

    fn has_received(&mut self, _: Qpn, _: Psn) -> bool {
        self.has_data
    }
}

#[derive(Debug)]
pub struct Side {
    pub cm: Manager<()>,
    pub device: Device,
    pub route: Route<()>,
    pub now: Time,
}

impl Side {
    pub fn new(local: u8, peer: u8) -> Self {
        let address = |host| IpAddr::from(Ipv4Addr::new(192, 0, 2, host));
        let route = Route { local: address(local), peer: address(peer), via: () };
        let device = Device { last_id: u32::from(local) << 24, ..Device::default() };
        let mut cm = Manager::default();
        cm.listen(LISTENER, 8);
        Self { cm, device, route, now: Time(0) }
    }

    pub fn connect(&mut self, req: Req) -> u32 {
        self.cm.connect(self.now, &mut self.device, self.route, req, 0)
    }

    pub fn accept(&mut self, id: u32, qpn: u32) -> bool {
        let rep = Rep { qpn: Qpn::new(qpn), qkey: KeepAlive::announce(2), ..Rep::default() };
        self.cm.accept(self.now, &mut self.device, id, rep, 0).is_ok()
    }

    pub fn confirm(&mut self, id: u32) -> bool {
        self.cm.confirm(self.now, &mut self.device, id).is_ok()
    }

    pub fn disconnect(&mut self, id: u32) {
        self.cm.disconnect(self.now, &mut self.device, id);
    }

    pub fn release(&mut self, id: u32) {
        self.cm.release(self.now, &mut self.device, id);
    }

    pub fn receive(&mut self, datagram: &Datagram) {
        self.cm.receive(self.now, &mut self.device, self.route, datagram);
    }

    pub fn tick(&mut self, now: Time) {
        self.now = now;
        self.cm.on_timeout(now, &mut self.device);
    }

    pub fn seen(&mut self) -> Vec<Seen> {
        self.device.events.drain(..).map(|(_, seen, _)| seen).collect()
    }

    /// Takes the one request that has arrived.
    #[track_caller]
    pub fn request(&mut self) -> u32 {
        let id = self.device.events.front().expect("an event").0;
        assert_eq!(self.seen(), [Seen::Requested]);
        self.cm.take(id);
        id
    }

    /// Takes the one datagram that it has sent off the wire.
    #[track_caller]
    pub fn lose(&mut self) -> Datagram {
        assert_eq!(self.device.outbox.len(), 1, "{:?}", self.device.outbox);
        self.device.outbox.pop_front().unwrap()
    }
}

pub fn req(qpn: u32) -> Req {
    Req { service: RC_SERVICE, qpn: Qpn::new(qpn), mtu: Mtu::B1024 as u8, ..Req::default() }
}

/// `a` connects and `b` listens.
#[derive(Debug)]
pub struct Pair {
    pub a: Side,
    pub b: Side,
}

impl Pair {
    pub fn new() -> Self {
        Self { a: Side::new(1, 2), b: Side::new(2, 1) }
    }

    /// With the REP delivered, and the IDs of both sides.
    pub fn replied() -> (Self, u32, u32) {
        let mut pair = Self::new();
        let active = pair.a.connect(req(10));
        pair.deliver();
        let passive = pair.b.request();
        assert!(pair.b.accept(passive, 20));
        pair.deliver();
        assert_eq!(pair.a.seen(), [Seen::Replied]);
        (pair, active, passive)
    }

    pub fn established() -> (Self, u32, u32) {
        let (mut pair, active, passive) = Self::replied();
        assert!(pair.a.confirm(active));
        pair.deliver();
        assert_eq!(pair.b.seen(), [Seen::Established]);
        (pair, active, passive)
    }

    pub fn deliver(&mut self) {
        let is_quiet = |it: &Side| it.device.outbox.is_empty() && it.device.keep_alives.is_empty();
        while !(is_quiet(&self.a) && is_quiet(&self.b)) {
            let [from_a, from_b] = [&mut self.a, &mut self.b].map(|s| s.device.outbox.split_off(0));
            from_a.iter().for_each(|datagram| self.b.receive(datagram));
            from_b.iter().for_each(|datagram| self.a.receive(datagram));
            let [a, b] = [&mut self.a, &mut self.b].map(|s| s.device.keep_alives.split_off(0));
            for (to, arrived) in [(&mut self.b, a), (&mut self.a, b)] {
                for it in arrived {
                    to.cm.receive_keep_alive(to.now, &mut to.device, to.route, it, true);
                }
            }
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.a.cm.deadline().into_iter().chain(self.b.cm.deadline()).min()
    }

    /// Lets time pass on a perfect wire.
    pub fn run(&mut self, seconds: u64) {
        self.run_with(seconds, Self::deliver);
    }

    /// Lets time pass on a wire that is cut, and returns how many datagrams were lost.
    pub fn run_cut(&mut self, seconds: u64) -> usize {
        let mut lost = 0;
        self.run_with(seconds, |Self { a, b }| {
            lost += a.device.outbox.drain(..).count() + b.device.outbox.drain(..).count();
            [a, b].into_iter().for_each(|side| side.device.keep_alives.clear());
        });
        lost
    }

    fn run_with(&mut self, seconds: u64, mut wire: impl FnMut(&mut Self)) {
        let end = self.a.now + Duration::from_secs(seconds);
        wire(self);
        while self.a.now < end {
            let now = self.deadline().map_or(end, |deadline| deadline.min(end));
            self.a.tick(now);
            self.b.tick(now);
            wire(self);
        }
    }
}
