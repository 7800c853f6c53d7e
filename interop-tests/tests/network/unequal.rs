//! The two ends of a connection have different path MTUs.

use rfx_interop::{IFACE, Link, PATIENCE, Pair, Run};
use rfx_rnic::{Config, Features, LinkChoice, QpOptions, QpType, Status, Work};

use crate::end::End;
use crate::net::{assert_says, rfx};

/// `a` has an active MTU of 1024, and `b` one of 512. A veth takes frames up to its own MTU, so
/// `b`'s is raised again once its queue pair is connected.
fn ends(Pair { a, b }: &Pair, change: impl Fn(&mut Config)) -> (End<'_>, End<'_>) {
    b.ip(&format!("link set {IFACE} mtu 700"));
    let ends = End::connected(a, b, |config| {
        config.link = LinkChoice::Udp;
        change(config);
    });
    b.ip(&format!("link set {IFACE} mtu 1500"));
    ends
}

fn line(end: &End, ours: u32, peer: &str, theirs: &str) -> String {
    format!(
        "queue pair {:#08x} has a path MTU of {ours}, but its peer at {peer} has one of {theirs}; \
         give both ends a path MTU of 512",
        end.qp.qpn()
    )
}

#[test]
fn a_responder_names_both_sizes() {
    for extensions in [Features::empty(), Features::all()] {
        let pair = Pair::new();
        let (large, small) = ends(&pair, |config| config.extensions = extensions);
        assert_eq!(small.write_to(&large), Status::RemoteInvalidRequest);
        assert_eq!(large.warning(), line(&large, 1024, "192.0.2.2", "512"));

        let pair = Pair::new();
        let (large, small) = ends(&pair, |config| config.extensions = extensions);
        large.qp.post(Work::write(large.memory.slice(..600), small.memory.remote(0))).unwrap();
        assert_eq!(small.warning(), line(&small, 512, "192.0.2.1", "1024 or more"));
    }
}

#[test]
fn a_reader_names_both_sizes() {
    for extensions in [Features::empty(), Features::all()] {
        let pair = Pair::new();
        let (large, small) = ends(&pair, |config| config.extensions = extensions);
        large.qp.post(Work::read(large.memory.slice(..), small.memory.remote(0))).unwrap();
        assert_eq!(large.cq.wait(Some(PATIENCE)).unwrap().unwrap().status, Status::BadResponse);
        assert_eq!(large.warning(), line(&large, 1024, "192.0.2.2", "512"));
    }
}

#[test]
fn an_unreliable_stream_gets_one_line() {
    let Pair { a, b } = Pair::new();
    let (mut near, mut far) = (End::open(&a, |_| {}), End::open(&b, |_| {}));
    for end in [&mut near, &mut far] {
        let mut options = QpOptions::new(&end.cq, &end.cq);
        options.kind = QpType::Uc;
        end.qp = end.domain.queue_pair(&options).unwrap();
    }
    let mut narrowed = far.qp.endpoint();
    narrowed.mtu = rfx_rnic::Mtu::B512;
    a.enter(|| near.qp.connect(&narrowed)).unwrap();
    b.enter(|| far.qp.connect(&near.qp.endpoint())).unwrap();
    let (tell, told) = std::sync::mpsc::channel();
    far.device.on_event(move |_, event| _ = tell.send(event));
    for _ in 0..10 {
        near.post_write(&far);
    }
    far.wait_for_count("dropped_unwanted", 10);
    let expected = rfx_rnic::PortEvent::Warning(line(&far, 1024, "192.0.2.1", "512"));
    assert_eq!(told.recv_timeout(PATIENCE), Ok(expected));
    assert!(told.try_recv().is_err());
}

#[test]
fn a_stock_program_prints_the_line() {
    let Pair { a, b } = Pair::with(Link { mtu: 4200, ..Link::default() });
    let pingpong = |host, mtu| rfx(host, &[], &format!("ibv_rc_pingpong -g 1 -s 8192 -m {mtu}"));
    let mut server = pingpong(&b, 1024).start();
    server.wait_for_port(18515);
    assert!(!pingpong(&a, 4096).arg("192.0.2.2").start().wait().status.success());
    assert_says(&server.wait(), "a path MTU of 1024, but its peer at 192.0.2.1 has one of 4096");
}
