//! Next hops come from the kernel's routes and neighbours.

use std::net::IpAddr;

use rfx_interop::{Host, IFACE, Pair};
use rfx_link::Error;
use rustix::thread::CapabilitySet;

use super::end::{give_up, interface};

/// Asks from `host`'s address of the destination's family, with no privilege.
pub fn next_hop(host: &Host, destination: &str) -> Result<[u8; 6], Error> {
    let destination: IpAddr = destination.parse().unwrap();
    let source = host.addresses()[usize::from(destination.to_canonical().is_ipv6())];
    let interface = interface(host);
    host.enter(|| {
        give_up(CapabilitySet::all());
        interface.next_hop(source, destination)
    })
}

#[test]
fn an_unknown_neighbour_is_resolved() {
    let Pair { a, b } = Pair::new();
    b.ip(&format!("address add fe80::2/64 dev {IFACE} nodad"));
    for destination in ["192.0.2.2", "::ffff:192.0.2.2", "2001:db8::2", "fe80::2"] {
        a.ip("neighbour flush all");
        assert_eq!(next_hop(&a, destination).unwrap(), b.mac(), "{destination}");
    }
}

#[test]
fn a_static_neighbour_is_believed() {
    let Pair { a, b: _b } = Pair::new();
    a.ip(&format!("neighbour add 192.0.2.2 lladdr 02:00:00:00:00:77 dev {IFACE}"));
    assert_eq!(next_hop(&a, "192.0.2.2").unwrap(), [2, 0, 0, 0, 0, 0x77]);
}

#[test]
fn a_routed_destination_goes_to_the_gateway() {
    let Pair { a, b } = Pair::new();
    a.ip("route add 198.51.100.0/24 via 192.0.2.2");
    a.ip("route add 203.0.113.0/24 via inet6 2001:db8::2");
    a.ip("route add 2001:db8:1::/64 via 2001:db8::2");
    a.ip(&format!("route add 2001:db8:2::/64 via fe80::ff:fe00:2 dev {IFACE}"));
    for destination in ["198.51.100.7", "203.0.113.7", "2001:db8:1::7", "2001:db8:2::7"] {
        a.ip("neighbour flush all");
        assert_eq!(next_hop(&a, destination).unwrap(), b.mac(), "{destination}");
    }
}

#[test]
fn a_better_route_on_another_interface_is_ignored() {
    let Pair { a, b } = Pair::new();
    a.ip("link add other0 up type veth peer name other1");
    a.ip("link set other1 up");
    a.ip("route add 192.0.2.2/32 dev other0");
    a.ip("route add 2001:db8::2/128 dev other0");
    for destination in ["192.0.2.2", "2001:db8::2"] {
        assert_eq!(next_hop(&a, destination).unwrap(), b.mac(), "{destination}");
    }
}

#[test]
fn gid_0_is_reachable_with_ipv6_off() {
    let Pair { a, b } = Pair::new();
    for host in [&a, &b] {
        host.sysctl("net/ipv6/conf/all/disable_ipv6", "1");
    }
    assert_eq!(next_hop(&a, &interface(&b).gids()[0].to_string()).unwrap(), b.mac());
}

#[test]
fn own_and_multicast_addresses_need_no_neighbour() {
    let Pair { a, b: _b } = Pair::new();
    assert_eq!(next_hop(&a, "192.0.2.1").unwrap(), a.mac());
    assert_eq!(next_hop(&a, "239.129.2.3").unwrap(), [0x01, 0x00, 0x5e, 1, 2, 3]);
    assert_eq!(next_hop(&a, "ff0e::102:304").unwrap(), [0x33, 0x33, 1, 2, 3, 4]);
}
