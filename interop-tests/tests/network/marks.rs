//! Traffic classes and priorities on the wire, and pause frames.

use std::time::{Duration, Instant};

use rfx_interop::{IFACE, Pair, Run};
use rfx_link::{Interface, Link, PacketLink};
use rfx_rnic::{LinkChoice, Status};

use crate::end::End;
use crate::net::{Net, rfx};

#[test]
fn the_service_level_is_the_tags_priority_and_the_traffic_class_the_dscp() {
    let net = Net::bridged();
    for (link, gid, dscp) in [("xdp", 1, "ip.dsfield.dscp"), ("packet", 2, "ipv6.tclass.dscp")] {
        let seen = net.watch(8, "greater 1000", &format!("vlan.priority vlan.id {dscp}"), || {
            let line = format!("ib_send_bw -b -e -n 20 -s 4096 -F -x {gid} -S 5 --tclass 104");
            net.pass(&["--link", link], &line, "192.0.2.2");
        });
        assert_eq!(seen, ["5 0 26"]);
    }
}

#[test]
fn the_tos_option_marks_a_connection_in_both_directions() {
    let net = Net::bridged();
    // Each side sends ten messages, so this many frames cannot all be the first side's.
    let seen = net.watch(20, "udp port 4791 and udp[12:4] > 1", "ip.src ip.dsfield.dscp", || {
        let mut server = rfx(&net.b, &[], "stdbuf -oL ucmatose -C 10").start();
        server.wait_for_line("starting server");
        rfx_interop::wait_until("the client connects", || {
            rfx(&net.a, &[], "ucmatose -C 10 -t 104 -s 192.0.2.2").start().wait().status.success()
        });
        server.succeed();
    });
    assert_eq!(seen, ["192.0.2.1 26", "192.0.2.2 26"]);
}

#[test]
fn a_pause_frame_holds_the_device_back() {
    /// 65535 quanta at a veth's 10 Gbit/s.
    const PAUSE: Duration = Duration::from_micros(3355);
    let mut frame = vec![1, 0x80, 0xc2, 0, 0, 1, 2, 0, 0, 0, 0, 2, 0x88, 8, 1, 1, 0, 1, 0xff, 0xff];
    frame.resize(60, 0);

    let Pair { a, b } = Pair::new();
    let switch = b.enter(|| PacketLink::open(&Interface::find(Some(IFACE))?, 0..=0, 1)).unwrap();
    let switch = Link::from(switch);
    for link in [LinkChoice::Xdp, LinkChoice::Packet] {
        let (sender, receiver) = End::connected(&a, &b, |config| config.link = link);
        for sent in 1..=10 {
            let start = Instant::now();
            switch.tx(0).transmit(1, frame.len(), 1, &mut |buffer| {
                buffer[..frame.len()].copy_from_slice(&frame);
                Some(frame.len())
            });
            assert!(switch.tx(0).flush());
            sender.wait_for_count("pause_frames", sent);
            assert_eq!(sender.write_to(&receiver), Status::Success);
            assert!(start.elapsed() >= PAUSE, "{:?}", start.elapsed());
        }
    }
}
