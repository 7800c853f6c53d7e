//! The packet-socket link.

use std::thread;

use rfx_interop::{Host, IFACE, Pair};
use rfx_link::{Link, MAX_FRAME, PacketLink};

use super::end::*;

fn open_packet(host: &Host) -> Link {
    host.enter(|| PacketLink::open(&interface(host), EVERY_QPN, 256)).unwrap().into()
}

#[test]
fn every_size_crosses_to_and_from_af_xdp() {
    let Pair { a, b } = Pair::with(JUMBO);
    let (packet, xdp) = (open_packet(&a), open(&b));
    for (from, to, host) in [(&packet, &xdp, &b), (&xdp, &packet, &a)] {
        let sized = |len| frame(host.mac(), host.ipv4().into(), len, len);
        assert_cross(from, to, &(50..=MAX_FRAME).map(sized).collect::<Vec<_>>());
        assert_eq!(
            (to.control().dropped(), readable(to), from.rx().receive(&mut |_| {})),
            (0, 0, Ok(0))
        );
    }
}

#[test]
fn exactly_the_identifying_bits_matter() {
    let Pair { a, b } = Pair::new();
    let from = open_packet(&a);
    let to: Link =
        b.enter(|| PacketLink::open(&interface(&b), 0x9a_0000..=0x9b_ffff, 256)).unwrap().into();
    let ethernet = [&[0xff; 6][..], &[0; 6], &[0xff; 2]].concat();
    let ipv4 = [&[0xff, 0, 0, 0, 0, 0, 0x3f, 0xff, 0, 0xff, 0, 0][..], &[0; 4], &[0xff; 4]];
    let ipv6 = [&[0xf0, 0, 0, 0, 0, 0, 0xff, 0][..], &[0; 16], &[0xff; 16]];
    let rest = [0, 0, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xfe, 0, 0];

    for (address, ip) in b.addresses().into_iter().zip([ipv4, ipv6]) {
        let good = frame_to(b.mac(), address, 0x9a_0000, 0, 100);
        let mut significant = [&ethernet[..], &ip.concat(), &rest].concat();
        if address.is_ipv4() {
            // That flip turns 192 into 224, which is multicast.
            significant[30] ^= 0x20;
        }
        for (byte, bits) in significant.into_iter().enumerate() {
            let (mut sent, mut kept) = (Vec::new(), Vec::new());
            for bit in (0..8).map(|shift| 1 << shift) {
                let mut flipped = good.clone();
                flipped[byte] ^= bit;
                kept.extend((bits & bit == 0).then(|| flipped.clone()));
                sent.push(flipped);
            }
            [&mut sent, &mut kept].into_iter().for_each(|frames| frames.push(good.clone()));
            send(&from, &sent);
            assert!(receive(&to, kept.len()) == kept, "byte {byte} to {address}");
        }
    }
}

#[test]
fn a_priority_tag_is_taken_and_a_vlan_is_not() {
    let Pair { a, b } = Pair::new();
    let (from, to) = (open_packet(&a), open_packet(&b));
    let plain = frames_for(&b, 0..2, 100);
    let tagged = |frame: &[u8], id| [&frame[..12], &[0x81, 0, 0x60, id], &frame[12..]].concat();
    send(&from, &[tagged(&plain[0], 7), tagged(&plain[1], 0)]);
    assert_eq!(receive(&to, 1), plain[1..]);
}

#[test]
fn threads_share_the_queue() {
    let Pair { a, b } = Pair::with(JUMBO);
    let (from, to) = (open_packet(&a), open_packet(&b));
    let flows = [64, 1082, 4154, 4200].map(|len| frames_for(&b, 0..60, len));
    thread::scope(|scope| {
        for flow in &flows {
            scope.spawn(|| flow.chunks(3).for_each(|few| send(&from, few)));
        }
    });
    let arrived = receive(&to, 240);
    for flow in &flows {
        assert!(arrived.iter().filter(|frame| frame.len() == flow[0].len()).eq(flow));
    }
}

#[test]
fn an_overrun_is_counted() {
    let Pair { a, b } = Pair::new();
    let (from, to) = (open_packet(&a), open_packet(&b));
    let frames = frames_for(&b, 0..400, 64);
    send(&from, &frames);
    let kept = receive(&to, 256);
    assert!(kept.len() < 400 && kept == frames[..kept.len()]);
    assert_eq!([to.control().dropped(), to.control().dropped()], [400 - kept.len() as u64; 2]);
}

#[test]
fn it_outlasts_the_interface_going_down() {
    let Pair { a, b } = Pair::new();
    let (from, to) = (open_packet(&a), open_packet(&b));
    a.ip(&format!("link set {IFACE} down"));
    let frames = frames_for(&b, 0..1000, 1082);
    let room = queue(&from, &frames);
    assert!((1..frames.len()).contains(&room) && from.tx(0).flush());

    a.ip(&format!("link set {IFACE} up"));
    a.wait_for_link(IFACE);
    assert_eq!(readable(&from), 1, "the socket reports an error");
    from.control().attend();
    assert_eq!(readable(&from), 0);
    // The frames before these were lost.
    assert_cross(&from, &to, &frames[room..][..100]);
}
