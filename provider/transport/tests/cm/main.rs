//! The communication manager, in scripted scenarios and on a seeded, lossy wire.

mod harness;
mod keep_alive;
mod lossy;

use rfx_transport::cm::{MAX_LINGERING, Terms};
use rfx_wire::cm::{Datagram, Dreq, Message, Rej, Rep, Req, SidrRep, SidrReq, reason, status};
use rfx_wire::{Mtu, Psn, Qpn, Service};

use self::harness::Seen::*;
use self::harness::{Pair, SOMEONE_ELSES, UD_SERVICE, req};

#[test]
fn a_connection_ends_in_time_wait_and_leaves_nothing() {
    let (mut pair, active, passive) = Pair::established();
    assert_eq!(pair.deadline(), None);
    pair.a.disconnect(active);
    pair.deliver();
    assert_eq!((pair.a.seen(), pair.b.seen()), (vec![], vec![Disconnected]));
    pair.b.disconnect(passive);
    pair.run(2);
    assert_eq!(
        (pair.a.seen(), pair.b.seen()),
        (vec![Disconnected, TimeWaitOver], vec![TimeWaitOver])
    );
    pair.a.release(active);
    pair.b.release(passive);
    assert_eq!((pair.a.cm.exchanges(), pair.b.cm.exchanges(), pair.deadline()), (0, 0, None));
}

#[test]
fn each_message_sets_the_requester_of_its_receiver() {
    let (psn, qpn) = (Psn::new(1), Qpn::new(20));
    let (responder_resources, initiator_depth) = (200, 4);
    let req =
        Req { psn, responder_resources, initiator_depth, rnr_retry: 3, retry_count: 5, ..req(10) };
    let rep = Rep { psn: psn + 1, qpn, responder_resources: 2, rnr_retry: 7, ..Rep::default() };
    let summary = |t: Terms| {
        (t.dest_qp.get(), t.sq_psn.get(), t.rq_psn.get(), t.max_rd_atomic, t.retry_cnt, t.rnr_retry)
    };
    assert_eq!(summary(Terms::active(&req, &rep)), (20, 2, 1, 2, 5, 7));
    assert_eq!(summary(Terms::passive(&req, rep.psn)), (10, 1, 2, 32, 5, 3));
}

#[test]
fn a_silent_peer_is_given_up_on_after_about_a_minute() {
    let mut pair = Pair::new();
    pair.a.connect(req(10));
    assert!((20..=28).contains(&pair.run_cut(68)) && pair.a.seen().is_empty());
    pair.run_cut(1);
    assert_eq!(pair.a.seen(), [TimedOut]);
}

#[test]
fn a_slow_program_is_waited_for_but_not_for_ever() {
    let mut pair = Pair::new();
    pair.a.connect(req(10));
    pair.run(130);
    let passive = pair.b.request();
    assert_eq!(pair.a.seen(), []);
    pair.run(10);
    assert_eq!((pair.a.seen(), pair.b.seen()), (vec![TimedOut], vec![Rejected(reason::TIMEOUT)]));
    assert!(!pair.b.accept(passive, 20));

    let (mut pair, active, _) = Pair::replied();
    pair.run(130);
    assert!(pair.a.confirm(active));
    pair.deliver();
    assert_eq!((pair.a.seen(), pair.b.seen()), (vec![], vec![Established]));
}

#[test]
fn a_lost_rtu_is_made_up_for() {
    let lost_rtu = || {
        let (mut pair, active, passive) = Pair::replied();
        assert!(pair.a.confirm(active));
        pair.a.lose();
        (pair, active, passive)
    };
    let (mut by_retry, ..) = lost_rtu();
    by_retry.run(1);
    assert_eq!((by_retry.a.seen(), by_retry.b.seen()), (vec![], vec![Established]));

    let (mut by_data, ..) = lost_rtu();
    by_data.b.device.has_data = true;
    assert_eq!((by_data.run_cut(1), by_data.b.seen()), (0, vec![Established]));

    let (Pair { mut b, .. }, _, passive) = lost_rtu();
    assert!(b.cm.establish(b.now, &mut b.device, passive).is_ok());
    assert_eq!((b.seen(), b.cm.deadline()), (vec![Established], None));

    let (mut by_dreq, active, _) = lost_rtu();
    by_dreq.a.disconnect(active);
    by_dreq.deliver();
    assert_eq!(by_dreq.b.seen(), [Established, Disconnected]);
}

#[test]
fn a_lost_rej_is_repeated_and_makes_no_second_request() {
    let mut pair = Pair::new();
    pair.a.connect(req(10));
    pair.deliver();
    let passive = pair.b.request();
    pair.b.release(passive);
    pair.b.lose();
    pair.run(20);
    assert_eq!((pair.a.seen(), pair.b.seen()), (vec![Rejected(reason::CONSUMER)], vec![]));
    assert_eq!(pair.b.cm.exchanges(), 0);
}

#[test]
fn both_sides_may_disconnect_at_once() {
    let (mut pair, active, passive) = Pair::established();
    pair.a.disconnect(active);
    pair.b.disconnect(passive);
    pair.deliver();
    assert_eq!((pair.a.seen(), pair.b.seen()), (vec![Disconnected], vec![Disconnected]));
}

#[test]
fn a_disconnect_ends_even_if_the_peer_is_gone_or_has_forgotten() {
    let (mut pair, active, _) = Pair::established();
    pair.a.disconnect(active);
    pair.run_cut(9);
    assert_eq!(pair.a.seen(), [Disconnected]);

    let (mut pair, active, _) = Pair::established();
    pair.b = Pair::new().b;
    pair.a.disconnect(active);
    pair.deliver();
    assert_eq!(pair.a.seen(), [Disconnected]);
}

#[test]
fn a_queue_pair_that_asks_again_ends_its_stale_connection() {
    let (mut pair, active, _) = Pair::established();
    pair.a.release(active);
    pair.a.lose();
    pair.a.connect(req(10));
    pair.deliver();
    assert!(pair.a.seen().contains(&Rejected(reason::STALE_CONNECTION)));
    assert_eq!(pair.b.seen(), [Disconnected]);
    pair.a.connect(req(10));
    pair.deliver();
    pair.b.request();
}

#[test]
fn a_reply_from_a_queue_pair_that_is_still_connected_is_stale() {
    let (mut pair, ..) = Pair::established();
    pair.a.connect(req(11));
    pair.deliver();
    let second = pair.b.request();
    assert!(pair.b.accept(second, 20));
    pair.deliver();
    assert_eq!(pair.a.seen(), [Rejected(reason::STALE_CONNECTION)]);
    assert_eq!(pair.b.seen(), [Disconnected, Rejected(reason::STALE_CONNECTION)]);
}

#[test]
fn unusable_requests_are_refused_without_state() {
    let uc = Req::for_transport(Service::Uc).unwrap().basic_transport;
    for (req, expected) in [
        (Req { service: 5, ..req(10) }, vec![Rejected(reason::INVALID_SERVICE_ID)]),
        (Req { basic_transport: uc, ..req(10) }, vec![Rejected(reason::INVALID_TRANSPORT)]),
        (Req { service: UD_SERVICE, ..req(10) }, vec![Rejected(reason::INVALID_TRANSPORT)]),
        (Req { mtu: 0, ..req(10) }, vec![Rejected(reason::INVALID_MTU)]),
        (Req { service: SOMEONE_ELSES, ..req(10) }, vec![]),
    ] {
        let mut pair = Pair::new();
        pair.a.connect(req);
        pair.run(1);
        assert_eq!((pair.a.seen(), pair.b.cm.exchanges()), (expected, 0));
    }
}

#[test]
fn a_request_is_tried_again_with_the_mtu_that_the_peer_names() {
    let mut pair = Pair::new();
    pair.a.connect(Req { mtu: Mtu::B4096 as u8, ..req(10) });
    // The request comes twice, and so does its refusal.
    let first = pair.a.lose();
    pair.a.device.outbox.extend([first; 2]);
    pair.deliver();
    let passive = pair.b.request();
    assert!(pair.b.accept(passive, 20));
    pair.deliver();
    assert_eq!(pair.a.seen(), [Retried(Mtu::B1024), Replied]);
    assert_eq!((pair.a.cm.exchanges(), pair.b.cm.exchanges()), (1, 1));
}

#[test]
fn a_peer_that_refuses_every_mtu_is_asked_down_to_256() {
    let ends = [Retried(Mtu::B256), Rejected(reason::INVALID_MTU)];
    let halving = [Mtu::B2048, Mtu::B1024, Mtu::B512].map(Retried);
    // It names none, nonsense, the one that it has refused, or 512 in the byte's low half.
    for (detail_len, code, steps) in
        [(0, 0x10, &halving[..]), (1, 0xff, &halving), (1, 0x50, &halving), (1, 2, &halving[2..])]
    {
        let Pair { mut a, .. } = Pair::new();
        a.connect(Req { mtu: Mtu::B4096 as u8, ..req(10) });
        while let Some(datagram) = a.device.outbox.pop_front() {
            let Message::Req(Req { local_id: remote_id, .. }) = datagram.message else { panic!() };
            let mut rej =
                Rej { remote_id, reason: reason::INVALID_MTU, detail_len, ..Rej::default() };
            rej.detail.0[0] = code;
            a.receive(&Datagram { message: rej.into(), ..datagram });
        }
        assert_eq!((a.seen(), a.cm.exchanges()), ([steps, &ends].concat(), 1));
    }
}

#[test]
fn a_listener_that_is_a_moment_late_gets_the_retry() {
    let mut pair = Pair::new();
    let remote_id = pair.a.connect(req(10));
    let rej = Rej { remote_id, reason: reason::INVALID_SERVICE_ID, ..Rej::default() };
    let refusal = Datagram { message: rej.into(), ..pair.a.lose() };
    pair.a.receive(&refusal);
    pair.run(1);
    pair.b.request();
    assert_eq!(pair.a.seen(), []);
}

#[test]
fn only_the_peer_with_every_number_right_can_end_a_connection() {
    let (Pair { mut b, .. }, active, passive) = Pair::established();
    let datagram = |message: Message| Datagram { transaction: 0, modifier: 0, message };
    let dreq =
        Dreq { local_id: active, remote_id: passive, remote_qpn: Qpn::new(20), ..Dreq::default() };
    b.receive(&datagram(Dreq { local_id: 1, ..dreq }.into()));
    b.receive(&datagram(Dreq { remote_qpn: Qpn::new(21), ..dreq }.into()));
    b.receive(&datagram(
        Rej { local_id: 1, remote_id: passive, subject: 2, ..Rej::default() }.into(),
    ));
    let stranger = rfx_transport::cm::Route { peer: [192, 0, 2, 9].into(), ..b.route };
    b.cm.receive(b.now, &mut b.device, stranger, &datagram(dreq.into()));
    assert_eq!(b.seen(), []);
    b.receive(&datagram(dreq.into()));
    assert_eq!(b.seen(), [Disconnected]);
}

#[test]
fn a_datagram_service_is_found_once_despite_loss() {
    let mut pair = Pair::new();
    let Pair { a, .. } = &mut pair;
    for service in [5, UD_SERVICE] {
        a.cm.ask(a.now, &mut a.device, a.route, SidrReq { service, ..SidrReq::default() });
    }
    pair.run(1);
    assert_eq!(pair.a.seen(), [Answered(status::UNSUPPORTED)]);
    let (id, b) = (pair.b.request(), &mut pair.b);
    b.cm.answer(b.now, &mut b.device, id, SidrRep::default()).unwrap();
    b.lose();
    b.release(id);
    pair.run(20);
    assert_eq!((pair.a.seen(), pair.b.seen()), (vec![Answered(status::FOUND)], vec![]));
    assert_eq!(pair.b.cm.exchanges(), 0);
}

#[test]
fn a_flood_is_held_to_the_backlog() {
    let Pair { mut b, .. } = Pair::new();
    let flood = |n| {
        let message = Req { local_id: n, ..req(n) }.into();
        Datagram { transaction: 0, modifier: 0, message }
    };
    (1..=10_000).for_each(|n| b.receive(&flood(n)));
    assert_eq!((b.device.events.len(), b.cm.exchanges(), b.device.outbox.len()), (8, 8, 0));

    // A program that turns them down as fast as they come is bounded too.
    for n in 10_001..=20_000 {
        let (id, ..) = b.device.events.pop_front().unwrap();
        b.release(id);
        b.receive(&flood(n));
    }
    assert_eq!((b.device.events.len(), b.cm.exchanges()), (8, 8 + MAX_LINGERING));
}
