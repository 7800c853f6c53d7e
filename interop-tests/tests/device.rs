//! A device on AF_XDP, faced with frames that no sound peer would send.

use std::time::Duration;
use std::{ptr, thread};

use rfx_interop::{IFACE, PATIENCE, Pair, wait_until};
use rfx_link::{Interface, Link, XdpLink};
use rfx_rnic::{Access, Config, Device, Endpoint, Mtu, QpOptions, QueuePair, Remote, State};
use rfx_wire::{
    Bth, Envelope, Frame, Headers, Ip, Nak, Opcode, Operation, Packet, Psn, Qpn, Reth, Service,
    Syndrome,
};

/// A device on one host, connected to a bare link on the other.
struct Bench {
    device: Device,
    domain: rfx_rnic::ProtectionDomain,
    qp: QueuePair,
    peer: Link,
    hosts: Pair,
}

impl Bench {
    fn new(mut config: Config) -> Self {
        config.extensions = rfx_rnic::Features::empty();
        let hosts = Pair::new();
        let peer = hosts.b.enter(|| {
            XdpLink::open(&Interface::find(Some(IFACE)).unwrap(), 0..=u32::MAX, PATIENCE)
                .unwrap()
                .into()
        });
        let (device, domain, qp) = hosts.a.enter(|| {
            let device = Device::open(&config).unwrap();
            let (domain, cq) = (device.protection_domain(), device.completion_queue(16).unwrap());
            let qp = domain.queue_pair(&QpOptions::new(&cq, &cq)).unwrap();
            qp.connect(&Endpoint::new(hosts.b.ipv4().to_ipv6_mapped(), 9, 0, Mtu::B1024)).unwrap();
            (device, domain, qp)
        });
        Self { device, domain, qp, peer, hosts }
    }

    /// The connection's first request: a WRITE of `payload`.
    fn write<'a>(&self, to: Remote, payload: &'a [u8]) -> Frame<'a> {
        let Pair { a, b } = &self.hosts;
        let envelope = Envelope {
            source_mac: b.mac(),
            destination_mac: a.mac(),
            vlan: None,
            ip: Ip::V4 { source: b.ipv4(), destination: a.ipv4(), id: 1, dont_fragment: true },
            traffic_class: 0,
            hop_limit: 64,
            source_port: 0,
            udp_checksum: 0,
        };
        let opcode = Opcode::new(Service::Rc, Operation::WriteOnly);
        let headers = Headers {
            reth: Some(Reth { addr: to.addr, rkey: to.key, len: payload.len() as u32 }),
            ..Bth::new(opcode, Qpn::new(self.qp.qpn()), Psn::new(0)).into()
        };
        Frame { envelope, packet: Packet { headers, payload } }
    }

    fn send(&self, frame: &Frame, damage: impl Fn(&mut [u8])) {
        let queued = self.peer.tx(0).transmit(1, 2000, 1, &mut |buffer| {
            let len = frame.emit(buffer);
            damage(&mut buffer[..len]);
            Some(len)
        });
        assert!(queued == 1 && self.peer.tx(0).flush());
    }

    fn answer(&self) -> Syndrome {
        let mut answer = None;
        wait_until("the device answers", || {
            self.peer
                .rx()
                .receive(&mut |frame| answer = Frame::parse(frame).unwrap().packet.headers.aeth)
                .is_ok_and(|frames| frames > 0)
        });
        answer.unwrap().syndrome
    }

    fn counter(&self, name: &str) -> u64 {
        self.device.counters().get(name).unwrap()
    }
}

#[test]
fn each_kind_of_bad_frame_is_counted_and_dropped() {
    let bench = Bench::new(Config::default());
    let memory = bench.domain.allocate(4, Access::all()).unwrap();
    let good = bench.write(memory.remote(0), b"good");
    let bad = bench.write(memory.remote(0), b"evil");
    let changed = |change: fn(&mut Frame)| {
        let mut frame = bad;
        change(&mut frame);
        frame
    };
    let foreign = changed(|frame| match &mut frame.envelope.ip {
        Ip::V4 { source, .. } => *source = [192, 0, 2, 99].into(),
        _ => unreachable!(),
    });
    let intact: fn(&mut [u8]) = |_| {};
    for (counter, frame, damage) in [
        ("dropped_foreign_source", foreign, intact),
        ("dropped_bad_pkey", changed(|frame| frame.packet.headers.bth.pkey = 0x8001), intact),
        ("dropped_malformed", changed(|frame| frame.packet.headers.reth = None), intact),
        ("dropped_bad_icrc", bad, |bytes| bytes[bytes.len() - 5] ^= 1),
    ] {
        bench.send(&frame, damage);
        wait_until(counter, || bench.counter(counter) == 1);
    }
    let mut stray = bad;
    stray.packet.headers.bth.dest_qp = Qpn::new(bench.qp.qpn() ^ 4);
    bench.send(&stray, intact);
    wait_until("the stray frame is counted", || bench.counter("dropped_unknown_qp") == 1);
    let own = bench.hosts.a.ipv4();
    stray.envelope.ip = Ip::V4 { source: own, destination: own, id: 1, dont_fragment: true };
    bench.send(&stray, intact);
    wait_until("our own address is foreign on the wire", || {
        bench.counter("dropped_foreign_source") == 2
    });
    assert_eq!(memory.to_vec(..).unwrap(), [0; 4]);
    assert_eq!((bench.counter("xdp_tx_frames"), bench.qp.state()), (0, State::Rts));

    bench.send(&good, intact);
    assert_eq!(bench.answer(), Syndrome::ACK);
    assert_eq!(memory.to_vec(..).unwrap(), b"good");
}

const RIGHTS: libc::c_int = libc::PROT_READ | libc::PROT_WRITE;
const FLAGS: libc::c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

fn registered_page(bench: &Bench) -> (*mut libc::c_void, rfx_rnic::MemoryRegion) {
    // SAFETY: the mapping is new, and only the device touches it.
    unsafe {
        let base = libc::mmap(ptr::null_mut(), 4096, RIGHTS, FLAGS, -1, 0);
        (base, bench.domain.register(base.cast(), 4096, 0, Access::all()).unwrap())
    }
}

#[test]
fn protected_memory_is_an_access_error() {
    let bench = Bench::new(Config::default());
    let (base, memory) = registered_page(&bench);
    let mut frame = bench.write(memory.remote(1), b"checked");
    bench.send(&frame, |_| {});
    assert_eq!(bench.answer(), Syndrome::ACK);
    assert_eq!(memory.to_vec(1..8).unwrap(), b"checked");

    // SAFETY: only the device touches the page. It stays reserved, so nothing else can come to lie there.
    assert_eq!(unsafe { libc::mprotect(base, 4096, libc::PROT_NONE) }, 0);
    frame.packet.headers.bth.psn = Psn::new(1);
    bench.send(&frame, |_| {});
    assert_eq!(bench.answer(), Syndrome::Nak(Nak::RemoteAccess));
}

#[test]
fn a_late_duplicate_of_a_read_does_not_reach_a_later_mapping() {
    let bench = Bench::new(Config::default());
    let (base, memory) = registered_page(&bench);
    let mut frame = bench.write(memory.remote(0), b"read");
    frame.packet.headers.bth.opcode = Opcode::new(Service::Rc, Operation::ReadRequest);
    frame.packet.payload = &[];
    bench.send(&frame, |_| {});
    assert_eq!(bench.answer(), Syndrome::ACK);

    // SAFETY: only the device touches the page.
    assert_eq!(unsafe { libc::mmap(base, 4096, RIGHTS, FLAGS | libc::MAP_FIXED, -1, 0) }, base);
    bench.send(&frame, |_| {});

    // The duplicate gets no response, and the connection goes on.
    frame.packet.headers.bth.psn = Psn::new(1);
    let other = bench.domain.allocate(4, Access::all()).unwrap();
    let Remote { addr, key } = other.remote(0);
    frame.packet.headers.reth = Some(Reth { addr, rkey: key, len: 4 });
    bench.send(&frame, |_| {});
    let mut answered = Vec::new();
    wait_until("the device answers", || {
        let mut note =
            |frame: &[u8]| answered.push(Frame::parse(frame).unwrap().packet.headers.bth.psn);
        bench.peer.rx().receive(&mut note).unwrap() > 0
    });
    assert_eq!(answered, [Psn::new(1)]);
}

#[test]
fn an_idle_device_never_wakes() {
    let bench = Bench::new(Config::default());
    let memory = bench.domain.allocate(4, Access::all()).unwrap();
    bench.send(&bench.write(memory.remote(0), b"once"), |_| {});
    assert_eq!(bench.answer(), Syndrome::ACK);
    let quiet = Duration::from_millis(600);
    let spells = PATIENCE.as_millis() / quiet.as_millis();
    assert!((0..spells).any(|_| {
        let before = bench.counter("background_wakeups");
        thread::sleep(quiet);
        bench.counter("background_wakeups") == before
    }));
}
