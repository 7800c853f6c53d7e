//! UC, and the operations beyond plain RC, where packets are lost.

use rfx_wire::{Deth, Packet, Psn, Reth, Service};

use super::prelude::*;

fn uc_pair() -> Pair {
    let mut pair = Pair::new();
    for side in [&mut pair.a, &mut pair.b] {
        side.qp = QueuePair::with_service(Service::Uc, side.qp.capacity());
        side.connect(params());
    }
    pair
}

#[test]
fn uc_delivers_only_whole_messages_whichever_packet_is_lost() {
    for lost in 0..6 {
        let mut p = uc_pair();
        p.b.expect(3, 1000);
        p.lose_request(lost, 1);
        p.a.send(600);
        p.a.send(700);
        p.a.send(1);
        p.wait(ms(1000));
        assert_eq!(p.a.sent(), [Success; 3]);
        let received: Vec<_> = p.b.device.receives.iter().map(|it| (it.id, it.len)).collect();
        assert_eq!(received, [(0, if lost < 3 { 700 } else { 600 }), (1, 1)], "lost {lost}");
        assert_eq!(p.answers(), []);
        assert_eq!(p.request_numbers(), [0, 1, 2, 3, 4, 5, 6]);
    }
}

#[test]
fn uc_never_joins_the_halves_of_two_messages() {
    let mut p = uc_pair();
    p.b.expect(2, 1000);
    p.lose(|packet| (1..=2).contains(&packet.number()));
    p.a.send(300);
    p.a.send(300);
    p.run();
    assert_eq!(p.b.received(), []);
}

#[test]
fn an_atomic_write_whose_answer_is_lost_is_not_stored_again() {
    let mut p = Pair::new();
    p.lose_answer(Answer::Result(0), 1);
    let value = Data::Inline(b"8 bytes!".as_slice().into());
    p.a.try_post(SendOp::AtomicWrite { at: remote(8) }, SendFlags::SIGNALED, value).unwrap();
    let placement = rfx_wire::feth::GLOBAL as u8;
    p.a.post(SendOp::Flush { at: remote(8), len: Some(8), placement }, &[]);
    p.wait(ms(200));
    assert_eq!(p.a.sent(), [Success; 2]);
    assert_eq!(&p.b.device.memory[8..16], b"8 bytes!");
    assert_eq!(p.b.device.writes.len(), 1);
    assert_eq!(p.request_numbers(), [0, 1, 0, 1]);
}

#[test]
fn local_work_waits_for_the_work_before_it_and_holds_back_the_rest() {
    let mut p = Pair::new();
    p.lose_request(0, 1);
    p.a.write(0, 8);
    p.a.post(SendOp::Invalidate { key: NO_KEY }, &[]);
    p.a.write(8, 8);
    p.run();
    assert_eq!(p.a.sent(), []);
    p.wait(ms(200));
    assert_eq!(p.a.sent(), [Success, Bind, Flushed]);
    assert_eq!(p.request_numbers(), [0, 0]);
}

/// Any opcode of `service` near the expected PSN, with fields that are often nearly right.
fn arbitrary_packet(rng: &mut fastrand::Rng, service: Service, psn: Psn) -> Vec<u8> {
    let mut bytes: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(64).collect();
    (bytes[0], bytes[1]) = (service as u8 | rng.u8(..32) & rng.u8(..32), 0);
    let mut headers = Packet::parse(&bytes).unwrap().headers;
    let payload = vec![7; rng.choice([0, 8, 255, 256, 257]).unwrap()];
    let len = rng.choice([payload.len() as u32, 264, u32::MAX]).unwrap();
    let addr = rng.choice([0, MEMORY as u64 - 8, u64::MAX]).unwrap();
    headers.bth.psn = psn + u32::from(rng.u8(..8) == 0);
    headers.reth = headers.reth.map(|_| Reth { addr, rkey: KEY, len });
    headers.deth = headers.deth.map(|deth| Deth { qkey: rng.u32(..2), ..deth });
    bytes.resize(400, 0);
    let len = Packet { headers, payload: &payload }.emit(&mut bytes);
    rfx_wire::Bth::set_pkey(&mut bytes, rfx_wire::Bth::DEFAULT_PKEY);
    bytes.truncate(len);
    bytes
}

#[test]
fn a_flush_to_persistence_is_refused_by_the_responder() {
    let mut p = Pair::new();
    let placement = rfx_wire::feth::PERSISTENT as u8;
    p.a.post(SendOp::Flush { at: remote(8), len: Some(8), placement }, &[]);
    p.run();
    assert_eq!(p.a.sent(), [RemoteAccess]);
}

#[test]
fn no_packet_makes_an_unreliable_queue_pair_answer_or_fail() {
    for service in [Service::Uc, Service::Ud] {
        let (mut rng, mut side) = (fastrand::Rng::with_seed(4791), Endpoint::new(vec![0; MEMORY]));
        side.qp = QueuePair::with_service(service, side.qp.capacity());
        side.connect(params());
        let mut statuses = Vec::new();
        for _ in 0..50_000 {
            // A receive that no datagram fits would stay for ever.
            let least = if service == Service::Ud { GRH_LEN as u32 } else { 0 };
            let _ = side.try_post_receive(0, &[sge(0, rng.u32(least..600))]);
            let bytes = arbitrary_packet(&mut rng, service, side.qp.psns().1);
            let packet = Packet::parse(&bytes).unwrap();
            side.receive(&packet);
            packet.with_view(|packet| {
                side.qp.receive_datagram(side.now, &mut side.device, packet, &[0; GRH_LEN])
            });
            assert_eq!((side.qp.pending(), side.qp.state()), (Pending::Nothing, State::Rts));
            statuses.extend(side.received());
        }
        let count = |status| statuses.iter().filter(|&&it| it == status).count();
        assert!(count(Success) > 100, "{service:?}");
        // A datagram that is too long for its receive is dropped.
        assert!(if service == Service::Uc {
            count(LocalLength) > 100
        } else {
            count(LocalLength) == 0
        });
    }
}
