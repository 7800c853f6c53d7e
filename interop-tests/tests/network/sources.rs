//! Which of an interface's addresses a connection is sent from.

use rfx_interop::IFACE;
use rfx_rnic::Status;

use crate::end::End;
use crate::net::{Net, rping};

/// The hosts share 203.0.113.0/24, and `b` is not in the subnet of `a`'s first address.
fn on_a_second_subnet() -> Net {
    let net = Net::bridged();
    net.b.ip(&format!("address flush dev {IFACE} scope global"));
    net.a.ip(&format!("address add dev {IFACE} 203.0.113.1/24"));
    net.b.ip(&format!("address add dev {IFACE} 203.0.113.2/24"));
    net
}

#[test]
fn rdma_cm_sends_from_the_subnet_that_the_peer_is_in() {
    let net = on_a_second_subnet();
    // The kernel lists the newest IPv6 address first.
    for (host, address) in [(&net.a, "fd00::1"), (&net.b, "fd00::2"), (&net.a, "fd01::1")] {
        host.ip(&format!("address add dev {IFACE} {address}/64 nodad"));
    }
    for address in ["203.0.113.2", "fd00::2"] {
        rping((&net.b, &[]), (&net.a, &[]), address, address);
    }
}

#[test]
fn connect_sends_from_the_address_in_its_endpoint() {
    let net = on_a_second_subnet();
    net.b.ip(&format!("route add 192.0.2.0/24 dev {IFACE}"));
    let (a, b) = (End::open(&net.a, |_| {}), End::open(&net.b, |_| {}));
    net.a.enter(|| a.qp.connect(&b.qp.endpoint())).unwrap();
    net.b.enter(|| b.qp.connect(&a.qp.endpoint())).unwrap();
    a.post_write(&b);
    assert_eq!(a.finish_write(&b), Status::Success);
}
