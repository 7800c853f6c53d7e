//! A path that is too small for a connection's frames is named, with the cause.

use rfx_interop::{Host, IFACE, Output, Pair, Run};
use rfx_rnic::{Features, Status};

use crate::end::End;
use crate::net::{FAR_V4, Net, assert_says, rfx};

/// What a client prints whose longest frames never arrive. With standard packets it fails. With
/// `delivery` it succeeds, since that cuts its frames to fit.
fn output(a: &Host, b: &Host, (gid, delivery): (u8, bool), address: &str) -> Output {
    let line = format!("ib_write_bw -n 5 -s 8192 -F -u 15 -m 4096 -x {gid}");
    let mut server = rfx(b, &[], &line).start();
    server.wait_for_port(18515);
    let output = rfx(a, &[], &line)
        .arg(address)
        .env("RFX_EXTENSIONS", if delivery { "on" } else { "off" })
        .start()
        .wait();
    assert_eq!(output.status.success(), delivery, "{output}");
    output
}

#[test]
fn by_a_router() {
    let Net { a, b, middle } = &Net::routed();
    for host in [a, b] {
        host.ip(&format!("link set {IFACE} mtu 4200"));
    }
    middle.ip("link set near mtu 4200");
    for (gid, router) in [(1, "192.0.2.254"), (2, "2001:db8::254")] {
        let output = output(a, b, (gid, gid == 2), FAR_V4);
        assert_says(&output, &format!("router {router} reports an MTU of 1500"));
        assert_says(&output, "or use a path MTU of 1024");
    }
}

#[test]
fn by_a_switch_that_says_nothing() {
    let Net { a, b, middle } = &Net::bridged();
    for host in [a, b] {
        host.ip(&format!("link set {IFACE} mtu 4200"));
    }
    middle.ip("link set near mtu 4200");
    middle.ip("link set far mtu 2500");
    for (gid, peer) in [(1, "192.0.2.2"), (2, "2001:db8::2")] {
        // Delivery may never lose a frame that it needs, and then has nothing to say.
        output(a, b, (gid, true), "192.0.2.2");
        let output = output(a, b, (gid, false), "192.0.2.2");
        assert_says(&output, &format!("the path to {peer} is too small for a path MTU of 4096"));
        assert_says(
            &output,
            "vanish, while short ones are answered; raise the MTU all along the path, or use a path MTU of 2048",
        );
    }
}

#[test]
fn by_our_interface_or_a_route() {
    for (change, cause) in [
        ("link set veth0 mtu 700", r#"the MTU of "veth0" is now 700"#),
        ("route add 192.0.2.2 dev veth0 mtu 700", "the route has an MTU of 700"),
    ] {
        let Pair { a, b } = Pair::new();
        let (near, far) = End::connected(&a, &b, |_| {});
        assert_eq!(near.write_to(&far), Status::Success);
        a.ip(change);
        let warning = near.warning();
        assert!(warning.contains(cause) && warning.ends_with("a path MTU of 512"), "{warning}");
        assert_eq!(near.device.counters().get("paths_too_small"), Some(1));
    }
}

#[test]
fn a_peer_that_is_gone_is_not_called_a_small_path() {
    let Pair { a, b } = Pair::new();
    let (near, far) = End::connected(&a, &b, |config| config.extensions = Features::empty());
    let mut reset = rfx_rnic::Attributes::default();
    reset.state = Some(rfx_rnic::State::Reset);
    far.qp.modify(&reset).unwrap();
    assert_eq!(near.write_to(&far), Status::RetryExceeded);
    assert_eq!(near.device.counters().get("paths_too_small"), Some(0));
}
