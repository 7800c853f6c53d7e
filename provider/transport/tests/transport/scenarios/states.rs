//! What each queue pair state allows, and what posting refuses.

use super::prelude::*;

#[test]
fn each_state_allows_a_little_more() {
    let mut p = Pair::new();
    p.b.enter(State::Reset);
    p.b.qp.params = params();
    assert!(p.b.try_post_receive(0, &[]).is_err());
    p.b.enter(State::Init);
    p.b.expect(2, 8);
    p.a.send(8);
    p.a.send(8);
    p.run();
    assert_eq!(p.answers(), []);
    p.b.enter(State::Rtr);
    assert!(p.b.try_post(SEND, SendFlags::empty(), registered(&[])).is_err());
    p.wait(ms(100));
    assert_eq!((p.a.sent(), p.b.device.events), (vec![Success; 2], vec![Event::Established]));
}

#[test]
fn bad_work_is_refused_when_posted() {
    let read = SendOp::Read { from: remote(0) };
    let cases = [
        (SEND, registered(&[sge(0, 1); 5])),
        (SEND, registered(&[sge(0, 1 << 31), sge(0, 1)])),
        (SEND, registered(&[sge(0, 1 << 31); 2])),
        (SEND, Data::Inline([0; 513][..].into())),
        (read, Data::Inline([0; 8][..].into())),
        (SendOp::Atomic { at: remote(0), op: Atomic::FetchAdd(1) }, registered(&[sge(0, 4)])),
    ];
    let mut a = Pair::new().a;
    for (op, data) in cases {
        assert!(matches!(a.try_post(op, SendFlags::empty(), data), Err(PostError::Invalid(_))));
    }
    assert!(matches!(a.try_post_receive(0, &[sge(0, 1); 5]), Err(PostError::Invalid(_))));
    assert_eq!((a.qp.pending(), a.qp.state()), (Pending::Nothing, State::Rts));
}

#[test]
fn queues_fill_up() {
    let mut a = Pair::new().a;
    (0..a.qp.capacity().sends).for_each(|_| a.send(0));
    a.expect(a.qp.capacity().receives.into(), 0);
    assert_eq!(a.try_post(SEND, SendFlags::empty(), registered(&[])), Err(PostError::Full));
    assert_eq!(a.try_post_receive(0, &[]), Err(PostError::Full));
}

#[test]
fn the_error_state_flushes_old_work_and_new() {
    let mut p = Pair::new();
    p.a.send(8);
    p.a.expect(1, 8);
    p.burst(true);
    p.a.enter(State::Error);
    p.a.send(8);
    p.a.expect(1, 8);
    assert_eq!((p.a.sent(), p.a.received()), (vec![Flushed; 2], vec![Flushed; 2]));
    assert_eq!((p.a.qp.pending(), p.a.qp.deadline()), (Pending::Nothing, None));
}

#[test]
fn the_error_state_cuts_the_peer_off_from_memory() {
    let mut p = Pair::new();
    p.a.read(0, 600);
    p.burst(true);
    p.b.enter(State::Error);
    p.a.write(0, 8);
    p.wait(ms(1000));
    assert_eq!(p.a.sent(), [RetryExceeded, Flushed]);
    assert!(p.a.device.writes.is_empty() && p.b.device.writes.is_empty());
}

#[test]
fn a_reset_drops_work_and_the_queue_pair_connects_again() {
    let mut p = Pair::new();
    p.b.expect(1, 1 << 16);
    p.a.send(1 << 16);
    p.burst(true);
    for side in [&mut p.a, &mut p.b] {
        side.hang_up();
        side.enter(State::Reset);
        side.connect(params());
    }
    p.a.write(1 << 16, 8);
    p.run();
    assert_eq!((p.a.sent(), p.b.received()), (vec![Success], vec![]));
    assert_eq!((p.a.qp.psns().0, p.b.qp.psns().1), (START + 1, START + 1));
}

#[test]
fn a_drain_finishes_what_has_started_and_no_more() {
    let mut p = Pair::new();
    p.a.write(0, 200 * MTU);
    p.a.write(0, 8);
    p.burst(true);
    p.a.enter(State::Sqd);
    assert!(p.a.qp.is_draining());
    p.wait(ms(1000));
    assert_eq!((p.a.sent(), &p.a.device.events[..]), (vec![Success], &[Event::Drained][..]));
    p.a.enter(State::Rts);
    p.run();
    assert_eq!(p.a.sent(), [Success]);
}

#[test]
fn a_drain_that_is_called_off_is_not_reported() {
    let mut p = Pair::new();
    p.a.write(0, 8);
    p.burst(true);
    p.a.enter(State::Sqd);
    p.a.enter(State::Rts);
    p.run();
    assert_eq!((p.a.sent(), p.a.device.events), (vec![Success], vec![]));
}
