//! A listener faced with frames: those that real peers sent, and a flood.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use rfx_interop::{IFACE, PATIENCE, Pair, capture, wait_until};
use rfx_link::{Interface, Links, MAX_FRAME, XdpUse};
use rfx_rnic::{Config, ConnectRequest, Connection, Device, Listener, QpOptions};
use rfx_wire::cm::{Datagram, Dreq, IpHeader, Message, PortSpace, Rep, Req, Rtu};
use rfx_wire::{Bth, Envelope, Frame, Headers, Opcode, Operation, Packet, Psn, Qpn, Reth, Service};

/// Every CM datagram in a capture, each of which must be rebuilt to the bit.
fn datagrams(path: &Path) -> Vec<(Envelope, Datagram)> {
    let frames = capture::read(path);
    let frames = frames.iter().filter_map(|frame| Frame::parse(frame).ok());
    let parse = |Frame { envelope, packet }: Frame| {
        let datagram = Datagram::from_packet(&packet).expect("a captured datagram is refused");
        assert_eq!(datagram.encode(), packet.payload, "{datagram:?}");
        if let Message::Req(req) = datagram.message {
            let (header, _) = IpHeader::parse(&req.private).expect("an IP header");
            assert_eq!(header.encode(), req.private[..IpHeader::LEN]);
            assert_eq!(header.destination, envelope.ip.destination());
        }
        (envelope, datagram)
    };
    frames.filter(|frame| frame.packet.headers.bth.dest_qp == Qpn::new(1)).map(parse).collect()
}

/// A listener and a bare link, on hosts that have the addresses of a captured request.
struct Stage {
    listener: Listener,
    device: Device,
    peer: Links,
    envelope: Envelope,
    _hosts: Pair,
}

impl Stage {
    fn new(envelope: Envelope, req: &Req, backlog: u32) -> Self {
        let hosts = Pair::new();
        let (server, client) = (envelope.ip.destination(), envelope.ip.source());
        let sides =
            [(&hosts.a, server, envelope.destination_mac), (&hosts.b, client, envelope.source_mac)];
        for (host, ip, mac) in sides {
            let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
            host.ip(&format!("link set {IFACE} address {mac}"));
            host.ip(&format!("address flush dev {IFACE} scope global"));
            host.ip(&format!("address add {ip} dev {IFACE}"));
        }
        let open = || Links::open(&Interface::find(Some(IFACE)).unwrap(), XdpUse::Never).unwrap();
        let peer = hosts.b.enter(open);
        let (_, port) = PortSpace::of_service(req.service).unwrap();
        let (device, listener) = hosts.a.enter(|| {
            let mut config = Config::default();
            config.interface = Some(IFACE.into());
            let device = Device::open(&config).unwrap();
            (device.clone(), device.listen((server, port), backlog).unwrap())
        });
        Self { listener, device, peer, envelope, _hosts: hosts }
    }

    fn send(&self, datagram: Datagram) {
        self.send_packet(|buffer| datagram.emit_packet(Psn::new(0), buffer));
    }

    fn send_packet(&self, emit: impl Fn(&mut [u8]) -> usize) {
        let mut build = |frame: &mut [u8]| {
            let len = emit(&mut frame[self.envelope.packet_offset()..]);
            Some(self.envelope.seal(frame, len))
        };
        wait_until("the link has room", || {
            self.peer.packet.tx(0).transmit(1, MAX_FRAME, 1, &mut build) == 1
        });
        wait_until("the link is flushed", || self.peer.packet.tx(0).flush());
    }

    fn accept(&self, request: ConnectRequest) -> (Connection, Rep) {
        let cq = self.device.completion_queue(1).unwrap();
        let qp = self.device.protection_domain().queue_pair(&QpOptions::new(&cq, &cq)).unwrap();
        let connection = request.accept(qp, &[]).unwrap();

        let rep =
            self.answer(|message| if let Message::Rep(rep) = message { Some(rep) } else { None });
        (connection, rep)
    }

    /// The first answer that `pick` accepts.
    fn answer<T>(&self, pick: impl Fn(Message) -> Option<T>) -> T {
        let mut found = None;
        wait_until("the listener answers", || {
            let mut note = |frame: &[u8]| {
                let packet = Frame::parse(frame).unwrap().packet;
                if rfx_wire::Hello::from_packet(&packet).is_some() {
                    return;
                }
                let datagram = Datagram::from_packet(&packet).unwrap();
                found = found.take().or(pick(datagram.message));
            };
            self.peer.packet.rx().receive(&mut note).unwrap();
            found.is_some()
        });
        found.unwrap()
    }
}

/// Plays a capture's client, and returns whether there was one.
fn accepts(path: &Path) -> bool {
    let Some(&(envelope, first)) = datagrams(path).first() else { return false };
    let Message::Req(req) = first.message else {
        panic!("{} starts with {first:?}", path.display())
    };
    let stage = Stage::new(envelope, &req, 1);
    stage.send(first);
    let request = stage.listener.wait(Some(PATIENCE)).expect("a request");
    assert_eq!(request.peer_addr().ip(), envelope.ip.source());
    assert_eq!(request.private_data(), &req.private[IpHeader::LEN..]);
    let (connection, rep) = stage.accept(request);
    let ours = connection.query();
    assert_eq!((rep.remote_id, rep.qpn.get()), (req.local_id, connection.qpn()));
    assert_eq!((ours.sq_psn, ours.rq_psn), (Some(req.psn.get()), Some(rep.psn.get())));
    assert_eq!((ours.dest_qpn, ours.rnr_retry), (Some(req.qpn.get()), Some(req.rnr_retry)));
    let settings = connection.commit_settings();
    assert_eq!(
        (settings.peer_retry_cnt, settings.peer_rnr_retry),
        (Some(req.retry_count), Some(7))
    );

    let (local_id, remote_id) = (req.local_id, rep.local_id);
    stage.send(Datagram { message: Rtu { local_id, remote_id, ..Rtu::default() }.into(), ..first });
    connection.wait_established(Some(PATIENCE)).unwrap();
    let dreq = Dreq { local_id, remote_id, remote_qpn: rep.qpn, ..Dreq::default() };
    stage.send(Datagram { message: dreq.into(), ..first });
    stage.answer(|message| matches!(message, Message::Drep(_)).then_some(()));
    connection.wait_closed(Some(PATIENCE))
}

fn count_accepted(folder: &Path) -> usize {
    capture::files(folder).iter().filter(|path| accepts(path)).count()
}

#[test]
fn rxe_requests_are_rebuilt_and_accepted() {
    assert_eq!(count_accepted(&capture::rxe_folder()), 3);
}

#[test]
#[ignore = "needs RFX_TEST_CAPTURES"]
fn connectx_requests_are_rebuilt_and_accepted() {
    assert_eq!(
        capture::extra_folders().iter().map(|folder| count_accepted(folder)).sum::<usize>(),
        3
    );
}

fn rxe_request() -> (Envelope, Datagram, Req) {
    let (envelope, first) = datagrams(&capture::rxe_folder().join("cm_rping.pcap"))[0];
    let Message::Req(req) = first.message else { panic!("{first:?}") };
    (envelope, first, req)
}

#[test]
fn data_establishes_a_connection_whose_rtu_was_lost() {
    let (envelope, first, req) = rxe_request();
    let stage = Stage::new(envelope, &req, 1);
    stage.send(first);
    let (connection, rep) = stage.accept(stage.listener.wait(Some(PATIENCE)).unwrap());
    stage.answer(|again| (again == rep.into()).then_some(()));
    assert!(connection.wait_established(Some(Duration::ZERO)).is_err());

    let bth = Bth::new(Opcode::new(Service::Rc, Operation::WriteOnly), rep.qpn, rep.psn);
    let headers = Headers { reth: Some(Reth::default()), ..bth.into() };
    stage.send_packet(|buffer| Packet { headers, payload: &[] }.emit(buffer));
    connection.wait_established(Some(PATIENCE)).unwrap();
}

#[test]
fn a_flood_is_held_to_the_backlog() {
    let (envelope, first, req) = rxe_request();
    let stage = Stage::new(envelope, &req, 8);
    let received = || stage.device.counters().get("firewall_accepted_frames").unwrap();
    for n in 1..=5000 {
        stage.send(Datagram {
            message: Req { local_id: n, qpn: Qpn::new(n), ..req }.into(),
            ..first
        });
        wait_until("the device keeps up", || received() + 128 >= n.into());
    }
    wait_until("the flood has arrived", || received() >= 5000);
    assert_eq!(std::iter::from_fn(|| stage.listener.poll()).count(), 8);

    stage.send(first);
    assert!(stage.listener.wait(Some(PATIENCE)).is_some());
}

#[test]
fn another_host_cannot_ask_for_a_loopback_address() {
    let (envelope, first, mut req) = rxe_request();
    let mut stage = Stage::new(envelope, &req, 1);
    let (mut header, _) = IpHeader::parse(&req.private).unwrap();
    header.destination = IpAddr::from([127, 0, 0, 1]);
    req.private.0[..IpHeader::LEN].copy_from_slice(&header.encode());
    let at = (header.destination, stage.listener.local_addr().port());
    stage.listener = stage.device.listen(at, 1).unwrap();

    stage.send(Datagram { message: req.into(), ..first });
    let reason =
        stage.answer(|answer| if let Message::Rej(rej) = answer { Some(rej.reason) } else { None });
    assert_eq!(reason, 8);
    assert!(stage.listener.wait(Some(Duration::ZERO)).is_none());
}
