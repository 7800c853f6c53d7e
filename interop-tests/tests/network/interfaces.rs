//! A program with a device on each of two interfaces.

use rfx_interop::{Host, IFACE, Link, Pair, Run};

use crate::net::{assert_says, rfx, rping};

const BOTH: &[&str] = &["--iface", IFACE, "--iface", "second"];

/// `a` also has the interface `second`, at 203.0.113.1, which leads to a host at 203.0.113.3.
fn hosts() -> (Host, Host, Host) {
    let (Pair { a, b }, c) = (Pair::new(), Host::new(3));
    c.plug_into(&a, "second", Link::default());
    for (host, iface, number) in [(&a, "second", 1), (&c, IFACE, 3)] {
        host.ip(&format!("link set {iface} address 02:00:00:00:01:0{number} up"));
        host.ip(&format!("address add 203.0.113.{number}/24 dev {iface}"));
    }
    a.wait_for_link("second");
    c.wait_for_link(IFACE);
    (a, b, c)
}

#[test]
fn each_interface_is_a_device_in_the_order_given() {
    let (a, b, c) = hosts();
    let listing = rfx(&a, BOTH, "ibv_devices").run().stdout;
    let words: Vec<_> = listing.lines().skip(2).flat_map(str::split_whitespace).collect();
    assert_eq!(words, ["rfx0", "000000fffe000001", "rfx1", "000000fffe000101"]);
    for (device, peer, address) in [("rfx0", &b, "192.0.2.2"), ("rfx1", &c, "203.0.113.3")] {
        let line = "ibv_rc_pingpong -g 1 -c -e -n 20";
        let mut server = rfx(peer, &[], line).start();
        server.wait_for_port(18515);
        rfx(&a, BOTH, line).args(["-d", device, address]).run();
        server.succeed();
    }
    assert_says(&rfx(&a, &["--iface", "second,second"], "true").start().wait(), "twice");
}

#[test]
fn rdma_cm_finds_the_device_by_address_route_and_scope() {
    let (a, b, c) = hosts();
    for (peer, ours, theirs) in [(&b, "192.0.2.1", "192.0.2.2"), (&c, "203.0.113.1", "203.0.113.3")]
    {
        rping((&a, BOTH), (peer, &[]), "0.0.0.0", ours);
        rping((&a, BOTH), (peer, &[]), ours, ours);
        rping((peer, &[]), (&a, BOTH), theirs, theirs);
    }
    rping((&c, &[]), (&a, BOTH), "::", "fe80::ff:fe00:103%second");
    rping((&a, BOTH), (&a, BOTH), "0.0.0.0", "203.0.113.1");
}
