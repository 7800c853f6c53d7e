//! UC, and the operations beyond plain RC, where packets are lost.

use rfx_wire::Service;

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
    p.a.post(SendOp::Flush { at: remote(8), len: Some(8) }, &[]);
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
