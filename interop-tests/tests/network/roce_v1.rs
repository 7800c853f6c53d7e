//! RoCEv1 through its own GID entries.

use std::sync::mpsc::channel;

use rfx_interop::{PATIENCE, Run};
use rfx_rnic::cm::{Channel, Id, Offer, PortSpace, Service};
use rfx_rnic::{Config, Device};
use rfx_wire::{Frame, Ip};

use crate::net::{FAR_V4, Net, assert_says, rfx};
use crate::stock::pingpongs;

#[test]
fn over_roce_v1() {
    let net = Net::bridged();
    let listing = rfx(&net.a, &[], "ibv_devinfo -v").run().stdout;
    let gids = listing.lines().filter(|line| line.contains("GID["));
    let gids: Vec<String> = gids.map(|line| line.split_whitespace().collect()).collect();
    let expected = [
        "GID[0]:fe80::ff:fe00:1,RoCEv2",
        "GID[1]:::ffff:192.0.2.1,RoCEv2",
        "GID[2]:2001:db8::1,RoCEv2",
        "GID[32]:fe80:0000:0000:0000:0000:00ff:fe00:0001,RoCEv1",
        "GID[33]:0000:0000:0000:0000:0000:ffff:c000:0201,RoCEv1",
        "GID[34]:2001:0db8:0000:0000:0000:0000:0000:0001,RoCEv1",
    ];
    assert_eq!(gids, expected);

    let fields = "eth.type infiniband.grh.sgid infiniband.grh.paylen infiniband.bth.opcode";
    let seen = net.watch(8, "greater 1000", fields, || {
        let mut server = rfx(&net.b, &[], "ibv_rc_pingpong -g 33 -e -n 20 -s 1024").start();
        server.wait_for_port(18515);
        rfx(&net.a, &[], "ibv_rc_pingpong -g 33 -e -n 20 -s 1024 192.0.2.2")
            .env("RFX_EXTENSIONS", "off")
            .run();
        server.succeed();
    });
    assert_eq!(seen, ["0x8915 ::ffff:192.0.2.1 1040 4", "0x8915 ::ffff:192.0.2.2 1040 4"]);
    pingpongs(&net, &["--link", "xdp"], 32, "192.0.2.2");
    pingpongs(&net, &["--link", "packet"], 33, "192.0.2.2");

    // Between two processes of one host.
    let mut server = rfx(&net.a, &[], "ibv_ud_pingpong -g 34 -e -n 20").start();
    server.wait_for_port(18515);
    rfx(&net.a, &[], "ibv_ud_pingpong -g 34 -e -n 20 127.0.0.1").run();
    server.succeed();
}

#[test]
fn roce_v1_is_refused_across_a_router() {
    let net = Net::routed();
    let mut server = rfx(&net.b, &[], "ibv_rc_pingpong -g 33").start();
    server.wait_for_port(18515);
    let _client = rfx(&net.a, &[], "ibv_rc_pingpong -g 33").arg(FAR_V4).start();
    assert_says(&server.wait(), "RoCEv1, which cannot cross router 198.51.100.254");
}

#[test]
fn a_connection_request_is_answered_in_the_version_that_it_came_in() {
    let (answers, answer) = channel();
    let (client, _server) = Device::pair_through(&Config::default(), move |bytes, deliver| {
        let mut frame = Frame::parse(bytes).unwrap();
        match frame.envelope.ip {
            Ip::V4 { source, destination, .. } if source.octets()[3] == 1 => {
                let [source, destination] = [source, destination].map(|ip| ip.to_ipv6_mapped());
                frame.envelope.ip = Ip::Grh { source, destination, flow_label: 0 };
                let mut buffer = [0; 512];
                let len = frame.emit(&mut buffer);
                deliver(&buffer[..len]);
            }
            ip => _ = answers.send(ip),
        }
    })
    .unwrap();
    let id = Id::new(&client, &Channel::default(), PortSpace::Tcp, Service::Rc);
    id.resolve_address(None, "192.0.2.2:7".parse().unwrap(), PATIENCE).unwrap();
    id.resolve_route().unwrap();
    id.connect(&Offer::default(), None).unwrap();
    assert!(answer.recv_timeout(PATIENCE).unwrap().is_roce_v1());
}
