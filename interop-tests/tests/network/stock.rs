//! Debian's programs across a router, and over IPv6.

use rfx_interop::IFACE;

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
