//! CM datagrams: through the parser, and into a manager whose program does anything at any time.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use rfx_transport::Time;
use rfx_transport::cm::{Addressee, Event, Host, MAX_LINGERING, Manager, Presence, Route};
use rfx_wire::cm::{Datagram, IpHeader, Message, Rej, Rep, Req, SidrRep, SidrReq};
use rfx_wire::{KeepAlive, KeepAliveKind, Mtu, Psn, Qpn, Service};

const BACKLOG: u32 = 3;
const PRESENCES: [Presence; 5] =
    [Presence::Unknown, Presence::Running, Presence::Slow, Presence::Stopped, Presence::Absent];
const KINDS: [KeepAliveKind; 3] =
    [KeepAliveKind::Ask, KeepAliveKind::Connected, KeepAliveKind::NotConnected];

bitflags::bitflags! {
    /// The events that an input brought about.
    #[derive(Debug, Default, Clone, Copy)]
    pub struct Depth: u8 {
        const REQUESTED = 1;
        const REPLIED = 1 << 1;
        const ESTABLISHED = 1 << 2;
        const REJECTED = 1 << 3;
        const TIMED_OUT = 1 << 4;
        const DISCONNECTED = 1 << 5;
        const TIME_WAIT_OVER = 1 << 6;
        const ANSWERED = 1 << 7;
    }
}

#[derive(Debug, Arbitrary)]
enum Step {
    /// A valid datagram with small IDs, and then any two of its bytes set to anything. With
    /// the top bit of `qpn`, its sender is an rfx device, and with the next a keep-alive follows.
    Receive {
        peer: bool,
        kind: u8,
        ids: [u8; 2],
        qpn: u8,
        edits: [(u8, u8); 2],
    },
    Wait {
        quarter_seconds: u8,
    },
    Connect {
        peer: bool,
    },
    Ask,
    Accept(u8),
    Confirm(u8),
    Establish(u8),
    Reject(u8),
    Answer(u8),
    Disconnect(u8),
    Release(u8),
    DataArrives(bool),
}

#[derive(Debug, Default)]
struct Device {
    last_id: u32,
    has_data: bool,
    sent: usize,
    presence: usize,
    /// The exchanges that the program has not released, each with its events so far.
    open: BTreeMap<u32, Depth>,
    waiting: Vec<u32>,
    depth: Depth,
}

impl Host<()> for Device {
    fn send(&mut self, _: &Route<()>, datagram: &Datagram) {
        assert_eq!(Datagram::parse(&datagram.encode()), Ok(*datagram));
        self.sent += 1;
    }

    fn send_keep_alive(&mut self, _: &Route<()>, _: KeepAlive) {
        self.sent += 1;
    }

    fn presence(&mut self, _: SocketAddr, _: u32) -> Presence {
        PRESENCES[self.presence % PRESENCES.len()]
    }

    fn raise(&mut self, id: u32, event: Event<()>) {
        let ends = Depth::REJECTED | Depth::TIMED_OUT | Depth::DISCONNECTED | Depth::ANSWERED;
        let (flag, not_after) = match event {
            Event::Requested { .. } => {
                assert!(self.open.insert(id, Depth::empty()).is_none(), "an ID is used twice");
                self.waiting.push(id);
                (Depth::REQUESTED, Depth::all())
            }
            Event::Retried { successor, .. } => {
                let so_far = self.open.remove(&id).expect("a released exchange asks again");
                assert!(so_far.is_empty(), "a retry after {so_far:?}");
                assert!(self.open.insert(successor, so_far).is_none(), "an ID is used twice");
                return;
            }
            Event::Replied(_) => (Depth::REPLIED, Depth::all()),
            Event::Answered(_) => (Depth::ANSWERED, Depth::all()),
            Event::Established => (Depth::ESTABLISHED, !Depth::REQUESTED),
            Event::Rejected(_) => (Depth::REJECTED, ends),
            Event::TimedOut => (Depth::TIMED_OUT, ends | Depth::ESTABLISHED),
            Event::Disconnected => (Depth::DISCONNECTED, ends),
            Event::TimeWaitOver => (Depth::TIME_WAIT_OVER, Depth::TIME_WAIT_OVER),
        };
        if let Some(so_far) = self.open.get_mut(&id) {
            assert!(!so_far.intersects(not_after), "{flag:?} after {so_far:?}");
            *so_far |= flag;
            self.depth |= flag;
        }
    }

    fn fresh_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    fn answers_for(&mut self, id: u32) -> bool {
        id < 8
    }

    fn addressee(&mut self, _: &Route<()>, service: u64, private: &[u8]) -> Addressee {
        check_ip_header(private);
        match service % 4 {
            0 => Addressee::Listener(0, Service::Rc),
            1 => Addressee::Listener(0, Service::Ud),
            2 => Addressee::Nobody,
            _ => Addressee::Elsewhere,
        }
    }

    fn mtu(&self) -> Mtu {
        Mtu::B1024
    }

    fn has_received(&mut self, _: Qpn, _: Psn) -> bool {
        self.has_data
    }
}

pub fn run(input: &[u8]) -> Depth {
    check_bytes(input);
    let (mut manager, mut device, mut now) = (Manager::default(), Device::default(), Time(0));
    manager.listen(0, BACKLOG);
    let mut input = Unstructured::new(input);
    while let Some(step) = (!input.is_empty()).then(|| input.arbitrary().ok()).flatten() {
        take(&mut manager, &mut device, &mut now, step);
        assert!(device.waiting.len() <= BACKLOG as usize, "the backlog is exceeded");
        assert!(manager.exchanges() <= device.open.len() + MAX_LINGERING);
    }

    for id in std::mem::take(&mut device.open).into_keys() {
        manager.release(now, &mut device, id);
    }
    let limit = now + Duration::from_secs(20);
    while let Some(deadline) = manager.deadline() {
        assert!(deadline < limit, "a released exchange lives on");
        manager.on_timeout(deadline, &mut device);
    }
    assert_eq!(manager.exchanges(), 0);
    device.depth
}

fn take(manager: &mut Manager<()>, device: &mut Device, now: &mut Time, step: Step) {
    let at = *now;
    match step {
        Step::Receive { peer, kind, ids, qpn, edits } => {
            let [from, to] = ids.map(|id| u32::from(id % 16));
            let mut arrived = datagram(kind, [from, to], qpn % 4);
            if let Message::Req(Req { qkey, .. }) | Message::Rep(Rep { qkey, .. }) =
                &mut arrived.message
                && qpn & 0x80 != 0
            {
                *qkey = KeepAlive::announce((qpn % 2).into());
            }
            let mut bytes = arrived.encode();
            for (index, value) in edits.into_iter().filter(|&(index, _)| index >= 24) {
                bytes[usize::from(index)] = value;
            }
            let before = device.sent;
            manager.receive(at, device, route(peer), &Datagram::parse(&bytes).unwrap());
            assert!(device.sent - before <= 2, "one datagram draws many");
            if qpn & 0x40 != 0 {
                let keep_alive = KeepAlive { kind: KINDS[usize::from(kind / 9 % 3)], from, to };
                let before = device.sent;
                manager.receive_keep_alive(at, device, route(peer), keep_alive, kind % 2 == 0);
                assert!(device.sent - before <= 1, "one keep-alive draws many");
            }
        }
        Step::Wait { quarter_seconds } => {
            *now = at + Duration::from_millis(250) * quarter_seconds.into();
            device.presence = quarter_seconds.into();
            manager.on_timeout(*now, device);
            assert!(manager.deadline().is_none_or(|deadline| deadline > *now));
        }
        Step::Connect { peer } => {
            let req = Req { mtu: Mtu::B1024 as u8, qkey: KeepAlive::announce(1), ..Req::default() };
            let id = manager.connect(at, device, route(peer), req, 0);
            device.open.insert(id, Depth::empty());
        }
        Step::Ask => {
            let id = manager.ask(at, device, route(false), SidrReq::default());
            device.open.insert(id, Depth::empty());
        }
        Step::DataArrives(has_data) => device.has_data = has_data,
        Step::Accept(n) => {
            let rep = Rep { qkey: KeepAlive::announce(1), ..Rep::default() };
            act(manager, device, n, |m, d, id| m.accept(at, d, id, rep, 0))
        }
        Step::Confirm(n) => act(manager, device, n, |m, d, id| m.confirm(at, d, id)),
        Step::Establish(n) => act(manager, device, n, |m, d, id| m.establish(at, d, id)),
        Step::Reject(n) => act(manager, device, n, |m, d, id| m.reject(at, d, id, Rej::default())),
        Step::Answer(n) => {
            act(manager, device, n, |m, d, id| m.answer(at, d, id, SidrRep::default()))
        }
        Step::Disconnect(n) => act(manager, device, n, |m, d, id| m.disconnect(at, d, id)),
        Step::Release(n) => act(manager, device, n, |manager, device, id| {
            device.open.remove(&id);
            manager.release(at, device, id);
        }),
    }
}

/// Makes a call on one of the open exchanges, which takes that from the backlog.
fn act<T>(
    manager: &mut Manager<()>,
    device: &mut Device,
    choice: u8,
    call: impl FnOnce(&mut Manager<()>, &mut Device, u32) -> T,
) {
    if let Some(&id) = device.open.keys().cycle().nth(choice.into()) {
        device.waiting.retain(|&waiting| waiting != id);
        manager.take(id);
        call(manager, device, id);
    }
}

fn route(other_peer: bool) -> Route<()> {
    let address = |host| IpAddr::from(Ipv4Addr::new(192, 0, 2, host));
    Route { local: address(1), peer: address(2 + u8::from(other_peer)), via: () }
}

fn datagram(kind: u8, [local_id, remote_id]: [u32; 2], qpn: u8) -> Datagram {
    use rfx_wire::cm::{Drep, Dreq, Mra, Rtu};
    let (subject, qpn) = (qpn, Qpn::new(qpn.into()));
    let message: Message = match kind % 9 {
        0 => Req { local_id, qpn, mtu: 1, ..Req::default() }.into(),
        1 => Mra { local_id, remote_id, subject, ..Mra::default() }.into(),
        2 => Rej { local_id, remote_id, subject, ..Rej::default() }.into(),
        3 => Rep { local_id, remote_id, qpn, ..Rep::default() }.into(),
        4 => Rtu { local_id, remote_id, ..Rtu::default() }.into(),
        5 => Dreq { local_id, remote_id, remote_qpn: qpn, ..Dreq::default() }.into(),
        6 => Drep { local_id, remote_id, ..Drep::default() }.into(),
        7 => SidrReq { request_id: local_id, service: 1, ..SidrReq::default() }.into(),
        _ => SidrRep { request_id: remote_id, ..SidrRep::default() }.into(),
    };
    Datagram { transaction: 0, modifier: 0, message }
}

/// Parses the input as it is, and as the data of a message that its length chooses.
fn check_bytes(input: &[u8]) {
    let check = |bytes: &[u8]| {
        let Ok(parsed) = Datagram::parse(bytes) else { return };
        let rebuilt = parsed.encode();
        assert!(
            rebuilt.iter().zip(bytes).all(|(ours, theirs)| ours & !theirs == 0),
            "a bit appeared"
        );
        assert_eq!(Datagram::parse(&rebuilt), Ok(parsed));
    };
    check(input);
    check_ip_header(input);
    let mut bytes = datagram(input.len() as u8, [0; 2], 0).encode();
    bytes[24..].iter_mut().zip(input).for_each(|(byte, value)| *byte = *value);
    check(&bytes);
}

fn check_ip_header(private: &[u8]) {
    if let Some((header, rest)) = IpHeader::parse(private) {
        assert_eq!(rest.len(), private.len() - IpHeader::LEN);
        assert_eq!(IpHeader::parse(&header.encode()), Some((header, &[][..])));
    }
}
