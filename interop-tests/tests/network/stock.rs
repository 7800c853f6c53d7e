//! Debian's programs across a router, and over IPv6.

use rfx_interop::IFACE;
use rfx_rnic::Status;

use crate::end::End;
use crate::net::{FAR_V4, FAR_V6, Net, rping};

pub fn pingpongs(net: &Net, flags: &[&str], gid: u8, address: &str) {
    for program in ["ibv_rc_pingpong -s 4096", "ibv_ud_pingpong -s 1000"] {
        net.pass(flags, &format!("{program} -c -e -n 20 -g {gid}"), address);
    }
}

#[test]
fn across_a_router() {
    let net = Net::routed();
    for (link, gid, address) in [("xdp", 1, FAR_V4), ("packet", 2, FAR_V6), ("xdp", 2, FAR_V6)] {
        let flags = &["--link", link][..];
        pingpongs(&net, flags, gid, FAR_V4);
        rping((&net.b, flags), (&net.a, flags), address, address);
    }
    net.pass(&[], "ib_write_bw -x 1 -n 50 -F", FAR_V4);
    net.pass(&[], "ib_read_bw -x 2 -n 50 -F", FAR_V4);
}

#[test]
fn between_link_local_addresses() {
    let net = Net::bridged();
    pingpongs(&net, &[], 0, "192.0.2.2");
    // One that no MAC gives has to be resolved.
    net.b.ip(&format!("address add fe80::77/64 dev {IFACE}"));
    for address in ["fe80::ff:fe00:2", "fe80::77"] {
        let address = format!("{address}%{IFACE}");
        rping((&net.b, &[]), (&net.a, &[]), &address, &address);
    }
}

#[test]
fn rdma_cm_sends_from_the_subnet_that_the_peer_is_in() {
    let net = Net::bridged();
    net.b.ip(&format!("address flush dev {IFACE} scope global"));
    for (network, rest) in [("203.0.113.", "24"), ("fd00::", "64 nodad")] {
        for (host, number) in [(&net.a, 1), (&net.b, 2)] {
            host.ip(&format!("address add dev {IFACE} {network}{number}/{rest}"));
        }
    }
    // The kernel lists the newest IPv6 address first.
    net.a.ip(&format!("address add dev {IFACE} fd01::1/64 nodad"));
    for address in ["203.0.113.2", "fd00::2"] {
        rping((&net.b, &[]), (&net.a, &[]), address, address);
    }
}

#[test]
fn connect_sends_from_the_address_in_its_endpoint() {
    let net = Net::bridged();
    net.b.ip(&format!("address flush dev {IFACE} scope global"));
    for (host, number) in [(&net.a, 1), (&net.b, 2)] {
        host.ip(&format!("address add dev {IFACE} 203.0.113.{number}/24"));
    }
    net.b.ip(&format!("route add 192.0.2.0/24 dev {IFACE}"));
    let (a, b) = (End::open(&net.a, |_| {}), End::open(&net.b, |_| {}));
    net.a.enter(|| a.qp.connect(&b.qp.endpoint())).unwrap();
    net.b.enter(|| b.qp.connect(&a.qp.endpoint())).unwrap();
    a.post_write(&b);
    assert_eq!(a.finish_write(&b), Status::Success);
}
