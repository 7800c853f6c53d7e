//! Frames cross exact and in order.

use std::net::UdpSocket;
use std::thread;

use rfx_interop::{IFACE, Pair, wait_until};
use rfx_link::{Link, MAX_FRAME, XdpMode};

use super::end::*;

#[test]
fn every_size_crosses_both_ways() {
    let (pair, a, b) = linked(JUMBO);
    assert_eq!(a.max_frame(), MAX_FRAME);
    for (from, to, host) in [(&a, &b, &pair.b), (&b, &a, &pair.a)] {
        let sized = |len| frame(host.mac(), host.ipv4().into(), len, len);
        // Thrice, so that frames of two chunks straddle the end of every ring.
        let frames: Vec<_> = [(); 3].iter().flat_map(|()| (50..=MAX_FRAME).map(sized)).collect();
        assert_cross(from, to, &frames);
        assert_eq!(to.control().dropped(), 0);
    }
}

#[test]
fn a_batch_may_end_within_a_frame() {
    let (pair, a, b) = linked(JUMBO);
    let frames = [frames_for(&pair.b, 0..1, 64), frames_for(&pair.b, 1..200, 4154)].concat();
    send(&a, &frames);
    assert!(receive(&b, frames.len()) == frames);
}

#[test]
fn a_frame_of_three_chunks_arrives_whole() {
    let Pair { a, b } = Pair::with(rfx_interop::Link { mtu: 9000, queues: 1 });
    let link = open(&b);
    let payload: Vec<u8> = (0..8900).map(|at| (at % 251) as u8).collect();
    let socket = a.enter(|| UdpSocket::bind((a.ipv4(), 0))).unwrap();
    socket.send_to(&payload, (b.ipv4(), ROCE_PORT)).unwrap();
    assert!(receive(&link, 1)[0][42..] == payload);
}

#[test]
fn frames_of_several_chunks_are_delivered_where_the_kernel_put_them() {
    let (pair, a, b) = linked(JUMBO);
    send(&a, &frames_for(&pair.b, 0..20, 4154));
    let mut places = Vec::new();
    wait_until("the frames arrive", || {
        b.rx().receive(&mut |frame| places.push(frame.as_ptr().addr())).unwrap();
        places.len() == 20
    });
    // Each takes two chunks, of which the kernel fills 3840 bytes.
    assert!(places.windows(2).all(|pair| pair[1] == pair[0] + 2 * 3840), "{places:x?}");
}

#[test]
fn every_gid_is_served_even_if_the_kernel_lacks_it() {
    let Pair { a, b } = Pair::new();
    b.ip(&format!("address flush dev {IFACE} scope link"));
    b.ip(&format!("address add 198.51.100.2/24 dev {IFACE}"));
    let gids = interface(&b).gids();
    let expected = ["fe80::ff:fe00:2", "::ffff:192.0.2.2", "::ffff:198.51.100.2", "2001:db8::2"];
    assert_eq!(gids.iter().map(ToString::to_string).collect::<Vec<_>>(), expected);

    let frames: Vec<_> = gids.iter().map(|gid| frame(b.mac(), gid.to_canonical(), 0, 99)).collect();
    assert_cross(&open(&a), &open(&b), &frames);
}

#[test]
fn every_queue_is_served() {
    const FLOWS: usize = 200;
    let Pair { a, b } = Pair::with(rfx_interop::Link { mtu: 1500, queues: 4 });
    let link = open(&b);
    assert_eq!((link.control().frame_descriptors().len(), readable(&link)), (4, 0));

    // The kernel spreads flows by hash. Resolving first keeps it from queueing them.
    a.enter(|| interface(&a).next_hop(a.ipv4().into(), b.ipv4().into())).unwrap();
    a.enter(|| {
        for _ in 0..FLOWS {
            let socket = UdpSocket::bind((a.ipv4(), 0)).unwrap();
            socket.send_to(&[0; 12], (b.ipv4(), ROCE_PORT)).unwrap();
        }
    });
    wait_until("every queue has frames", || readable(&link) == 4);
    assert_eq!(receive(&link, FLOWS).len(), FLOWS);
    assert_eq!(readable(&link), 0);
}

#[test]
fn a_driver_without_xdp_gets_generic_mode() {
    let Pair { a, b } = Pair::with(JUMBO);
    b.ip(&format!("link add macvlan0 link {IFACE} address 02:00:00:00:00:09 up type macvlan"));
    b.ip("address add 198.51.100.9/24 dev macvlan0");
    let native = a.enter(|| open_here(IFACE)).unwrap();
    let generic = b.enter(|| open_here("macvlan0")).unwrap();
    assert_eq!([native.mode(), generic.mode()], [XdpMode::NativeCopy, XdpMode::Generic]);
    let (native, generic) = (native.into(), generic.into());

    let there = |len| frame([2, 0, 0, 0, 0, 9], [198, 51, 100, 9].into(), len, len);
    assert_cross(&native, &generic, &[64, 1082, 3840, 3841, 4154].map(there));
    assert_cross(&generic, &native, &frames_for(&a, 0..50, 4154));
}

#[test]
fn threads_share_the_transmit_ring() {
    const EACH: usize = 300;
    let (pair, a, b) = linked(JUMBO);
    let flows = [64, 1082, 4154, 4200].map(|len| frames_for(&pair.b, 0..EACH, len));
    // In rounds, since a veth drops what exceeds its own ring of 256.
    for round in (0..EACH).step_by(50).map(|start| start..start + 50) {
        thread::scope(|scope| {
            for flow in &flows {
                scope.spawn(|| flow[round.clone()].chunks(3).for_each(|few| send(&a, few)));
            }
        });
        let arrived = receive(&b, flows.len() * round.len());
        for flow in &flows {
            let own = arrived.iter().filter(|frame| frame.len() == flow[0].len());
            assert!(own.eq(&flow[round.clone()]));
        }
    }
}

#[test]
fn deliver_may_transmit() {
    let (pair, a, b) = linked(JUMBO);
    let replies = frames_for(&pair.a, 0..1, 62);
    send(&a, &frames_for(&pair.b, 0..1, 64));
    wait_until("the request arrives", || b.rx().receive(&mut |_| send(&b, &replies)) == Ok(1));
    assert_eq!(receive(&a, 1), replies);
}

#[test]
fn transmit_stops_at_the_limit() {
    let (pair, a, b) = linked(JUMBO);
    let frame = &frames_for(&pair.b, 0..1, 64)[0];
    let mut build = |buffer: &mut [u8]| {
        buffer[..64].copy_from_slice(frame);
        Some(64)
    };
    assert_eq!(
        [0, 1, 40].map(|limit| a.tx(0).transmit(ANY_QPN, 64, limit, &mut build)),
        [0, 1, 40]
    );
    assert!(a.tx(0).flush(), "one flush sends more than the kernel's batch");
    assert_eq!(receive(&b, 41).len(), 41);
}

#[test]
fn an_overrun_is_counted() {
    const SENT: usize = 3000;
    let (pair, a, b) = linked(rfx_interop::Link::default());
    for burst in frames_for(&pair.b, 0..SENT, 64).chunks(100) {
        send(&a, burst);
    }
    wait_until("the excess is dropped", || b.control().dropped() == (SENT - 2048) as u64);
    assert!(receive(&b, 2048) == frames_for(&pair.b, 0..2048, 64));
    assert_cross(&a, &b, &frames_for(&pair.b, 0..100, 64));
}

/// How many frames of a burst are lost, after the receiver has long kept up.
fn lost_of_a_burst(before: fn(&Link), after: fn(&Link)) -> u64 {
    const BURST: usize = 1500;
    let (pair, a, b) = linked(rfx_interop::Link::default());
    let one = frames_for(&pair.b, 0..1, 64);
    before(&b);
    (0..2500).for_each(|_| assert_cross(&a, &b, &one));
    after(&b);
    frames_for(&pair.b, 0..BURST, 64).chunks(100).for_each(|frames| send(&a, frames));
    let mut received = 0;
    wait_until("each frame has arrived or is lost", || {
        received += b.rx().receive(&mut |_| {}).unwrap();
        received + b.control().dropped() as usize == BURST
    });
    b.control().dropped()
}

#[test]
fn a_shallow_ring_gives_its_room_back_on_request() {
    assert!(lost_of_a_burst(|_| {}, |_| {}) > 1000);
    assert_eq!(lost_of_a_burst(|_| {}, |link| link.control().make_room()), 0);
    assert_eq!(lost_of_a_burst(|link| link.control().keep_all_room(), |_| {}), 0);
}

#[test]
fn while_the_interface_is_down_a_ring_of_frames_waits_and_the_rest_are_lost() {
    let (pair, a, b) = linked(JUMBO);
    pair.a.ip(&format!("link set {IFACE} down"));
    let frames = frames_for(&pair.b, 0..1000, 4154);
    let room = queue(&a, &frames);
    assert!((1..frames.len()).contains(&room));
    assert!(a.tx(0).flush());
    assert_eq!(queue(&a, &frames), frames.len());

    pair.a.ip(&format!("link set {IFACE} up"));
    pair.a.wait_for_link(IFACE);
    wait_until("the frames are sent", || a.tx(0).flush());
    assert!(receive(&b, room) == frames[..room]);
    assert_cross(&a, &b, &frames);
}

#[test]
fn frames_without_a_carrier_are_lost_and_their_buffers_are_not() {
    let (pair, a, b) = linked(JUMBO);
    pair.b.ip(&format!("link set {IFACE} down"));
    send(&a, &frames_for(&pair.b, 0..1000, 4154));

    pair.b.ip(&format!("link set {IFACE} up"));
    pair.b.wait_for_link(IFACE);
    assert_cross(&a, &b, &frames_for(&pair.b, 0..600, 4154));
}
