//! A peek tells whether frames wait, and a receive whether another thread is taking them.

use std::net::UdpSocket;

use rfx_interop::{Pair, wait_until};
use rfx_link::{Busy, XdpUse};

use super::end::*;

#[test]
fn each_link_tells_an_empty_queue_from_one_that_is_being_drained() {
    let Pair { a, b } = Pair::new();
    let (fast, slow) = (device(&a, XdpUse::Required), device(&b, XdpUse::Never));
    let (xdp, packet, local) = (fast.xdp.as_ref().unwrap(), &slow.packet, &slow.local);
    for (from, to, host, device) in
        [(xdp, packet, &b, &slow), (packet, xdp, &a, &fast), (local, local, &b, &slow)]
    {
        let frames = frames_to(host, device, 0..1, 64);
        assert_cross(from, to, &frames);
        assert_eq!((to.rx().has_frames(), to.rx().receive(&mut |_| {})), (false, Ok(0)), "{to:?}");

        send(from, &frames);
        wait_until("the frame shows", || to.rx().has_frames());
        let mut others = Vec::new();
        let taken = to.rx().receive(&mut |_| {
            if others.is_empty() {
                send(from, &frames);
                others.push((to.rx().has_frames(), to.rx().receive(&mut |_| {})));
            }
        });
        assert_eq!(others, [(true, Err(Busy))], "{to:?}");
        receive(to, 2 - taken.unwrap());
        assert!(!to.rx().has_frames(), "{to:?}");
    }
}

#[test]
fn of_many_queues_a_peek_soon_finds_any_and_a_receive_overlooks_none() {
    const QUEUES: usize = 16;
    let Pair { a, b } = Pair::with(rfx_interop::Link { mtu: 1500, queues: QUEUES as _ });
    let link = open(&b);
    a.enter(|| interface(&a).next_hop(a.ipv4().into(), b.ipv4().into())).unwrap();
    // The kernel spreads flows by hash.
    for flow in 0..200 {
        let socket = a.enter(|| UdpSocket::bind((a.ipv4(), 0))).unwrap();
        socket.send_to(&[0; 12], (b.ipv4(), ROCE_PORT)).unwrap();
        wait_until("the frame arrives", || readable(&link) == 1);
        if flow % 2 == 0 {
            assert!((0..QUEUES).any(|_| link.rx().has_frames()));
        }
        assert_eq!(link.rx().receive(&mut |_| {}), Ok(1));
        assert!(!(0..QUEUES).any(|_| link.rx().has_frames()));
    }
}
