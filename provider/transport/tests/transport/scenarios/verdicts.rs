//! Rules 6 to 8 of docs/commit.md, and the calls that give a verdict.

use super::prelude::*;

/// `b` has polled `count` two-packet SENDs as arrivals 1 and on.
fn with_arrivals(count: usize) -> Pair {
    let mut p = Pair::holding(CommitMode::Explicit);
    (0..count).for_each(|_| p.a.send(300));
    p.run();
    assert_eq!(std::iter::from_fn(|| p.b.poll_arrival()).count(), count);
    p
}

#[test]
fn an_arrival_describes_its_message() {
    let mut p = Pair::holding(CommitMode::Explicit);
    p.a.write(40, 300);
    p.a.post(SendOp::Send { immediate: Some(9) }, &[sge(0, 5)]);
    p.run();
    let brief = |a: &Arrival| (a.seq, a.len, a.written, a.receive, a.immediate);
    let arrivals: Vec<_> = p.b.device.arrivals.iter().map(brief).collect();
    assert_eq!(arrivals, [(1, 300, Some(remote(40)), None, None), (2, 5, None, Some(0), Some(9))]);
}

#[test]
fn polling_a_receive_commits_nothing_in_explicit_mode() {
    let mut p = with_arrivals(1);
    assert_eq!(p.b.received(), [Success]);
    p.wait(ms(100));
    assert_eq!(p.a.sent(), []);
}

#[test]
fn a_commit_covers_all_before_it_and_wrong_verdicts_change_nothing() {
    let mut p = with_arrivals(3);
    p.a.send(8);
    p.run();
    assert_eq!(p.b.commit(4), Err(VerdictError::Unknown));
    for seq in [0, 5, u64::MAX] {
        assert_eq!([p.b.commit(seq), p.b.reject(seq)], [Err(VerdictError::Unknown); 2]);
    }
    assert_eq!([p.b.commit(2), p.b.commit(1)], [Ok(()); 2]);
    assert_eq!(p.b.reject(2), Err(VerdictError::Committed));
    p.wait(ms(100));
    assert_eq!(p.a.sent(), [Success; 2]);
}

#[test]
fn settings_are_checked() {
    let mut b = with_arrivals(1).b;
    let changes: [fn(&mut CommitSettings); 5] = [
        |settings| settings.mode = CommitMode::Off,
        |settings| settings.window = 0,
        |settings| settings.hold_limit = ms(0),
        |settings| settings.keep_alive = Some(ms(0)),
        |settings| settings.peer_rnr_retry = Some(8),
    ];
    let before = b.qp.commit_settings();
    for change in changes {
        let mut settings = before;
        change(&mut settings);
        assert!(b.qp.set_commit_settings(b.now, &mut b.device, settings).is_err());
    }
    assert_eq!(b.qp.commit_settings(), before);
}

#[test]
fn a_verdict_from_before_a_reset_finds_nothing() {
    let mut p = with_arrivals(1);
    for side in [&mut p.a, &mut p.b] {
        side.hang_up();
        side.enter(State::Reset);
        side.connect(params());
    }
    p.a.write(0, 8);
    p.run();
    assert_eq!(p.b.poll_arrival().map(|arrival| arrival.seq), Some(2));
    assert_eq!(p.b.commit(1), Err(VerdictError::Void));
    p.wait(ms(100));
    assert_eq!(p.a.sent(), []);
}

#[test]
fn rule_6_a_reject_is_final() {
    let mut p = with_arrivals(3);
    p.b.commit(1).unwrap();
    p.b.reject(2).unwrap();
    p.run();
    assert_eq!(p.a.sent(), [Success, RemoteOperation, Flushed]);
    assert_eq!([p.b.commit(2), p.b.commit(3)], [Err(VerdictError::Void); 2]);
    assert_eq!(p.b.received(), [&[Success][..], &[Flushed; 7]].concat());
    p.b.enter(State::Error);
    let requests = p.requests();
    assert_eq!(p.ask(&requests[1]), [Ack(1); 2]);
    for request in &requests[2..] {
        assert_eq!(p.ask(request), [Answer::Nak(Nak::RemoteOperation, 3)]);
    }
}

#[test]
fn rule_6_a_lost_reject_is_repeated() {
    let mut p = with_arrivals(2);
    p.lose_answer(Answer::Nak(Nak::RemoteOperation, 1), 3);
    p.b.reject(1).unwrap();
    p.a.read(0, 8);
    p.wait(ms(1000));
    assert_eq!(p.a.sent(), [RemoteOperation, Flushed, Flushed]);
}

#[test]
fn rule_6_a_reject_waits_for_its_turn_and_no_commit_covers_it() {
    let mut p = with_arrivals(3);
    p.b.reject(2).unwrap();
    p.wait(ms(100));
    assert_eq!((p.a.sent(), p.b.commit(3)), (vec![], Err(VerdictError::Void)));
    p.run();
    assert_eq!(p.a.sent(), [Success, RemoteOperation, Flushed]);
}

#[test]
fn a_message_can_be_rejected_before_its_arrival_is_polled() {
    let mut p = Pair::holding(CommitMode::Explicit);
    p.a.send(8);
    p.run();
    assert_eq!((p.b.received(), p.b.reject(1)), (vec![Success], Ok(())));
    p.run();
    assert_eq!((p.b.poll_arrival(), p.a.sent()), (None, vec![RemoteOperation]));
}

#[test]
fn a_commit_of_one_waits_for_its_turn_and_decides_no_other() {
    for (commits_first, sent) in [(true, [Success; 2]), (false, [RemoteOperation, Flushed])] {
        let mut p = with_arrivals(2);
        assert_eq!((p.b.commit_one(2), p.b.reject(2)), (Ok(()), Err(VerdictError::Committed)));
        p.wait(ms(100));
        assert_eq!(p.a.sent(), []);
        if commits_first { p.b.commit_one(1) } else { p.b.reject(1) }.unwrap();
        p.run();
        assert_eq!(p.a.sent(), sent);
    }
}

#[test]
fn a_commit_leaves_an_owned_arrival_alone_until_it_is_given_up() {
    let mut p = with_arrivals(4);
    p.b.qp.set_owned(2, true);
    p.b.commit(3).unwrap();
    p.run();
    assert_eq!(p.a.sent(), [Success]);
    p.b.qp.set_owned(2, false);
    p.b.commit(4).unwrap();
    p.run();
    assert_eq!(p.a.sent(), [Success; 3]);
}

#[test]
fn rule_7_an_abandoned_arrival_is_unknown_and_no_commit_covers_it() {
    let mut p = with_arrivals(3);
    p.b.abandon(2).unwrap();
    p.wait(ms(100));
    assert_eq!((p.a.sent(), p.b.commit(3)), (vec![], Err(VerdictError::Void)));
    p.run();
    assert_eq!(p.a.sent(), [Success, RemoteInvalidRequest, Flushed]);
    assert_eq!([1, 2, 3].map(|seq| p.b.qp.is_committed(seq)), [true, false, false]);
}

#[test]
fn rule_7_an_unseen_message_expires_as_rejected() {
    in_both_modes(|mut p| {
        p.a.send(8);
        p.wait(ms(29_999));
        assert_eq!(p.a.sent(), []);
        p.wait(ms(1));
        assert_eq!((p.a.sent(), p.b.poll_arrival()), (vec![RemoteOperation], None));
        assert_eq!(p.b.received(), [Flushed; 8]);
        let events = &p.b.device.events[..];
        assert!(matches!(events, [Event::HoldExpired { seen: false, sending: false, .. }]));
    });
}

#[test]
fn rule_7_a_seen_message_expires_as_unknown() {
    let looks: [fn(&mut Endpoint) -> bool; 2] =
        [|b| b.poll_arrival().is_some(), |b| b.poll_receive().is_some()];
    for look in looks {
        let mut p = Pair::holding(CommitMode::Explicit);
        p.b.configure(|settings| settings.hold_limit = ms(50));
        p.a.send(8);
        p.run();
        assert!(look(&mut p.b));
        p.wait(ms(50));
        assert_eq!(
            (p.a.sent(), p.b.commit(1)),
            (vec![RemoteInvalidRequest], Err(VerdictError::Void))
        );
        assert!(matches!(p.b.device.events[..], [Event::HoldExpired { seen: true, .. }]));
    }
}

#[test]
fn rule_7_programs_that_await_each_other_are_diagnosed() {
    let mut p = Pair::holding(CommitMode::Polled);
    p.a.configure(|settings| settings.mode = CommitMode::Polled);
    p.a.expect(1, 8);
    p.a.send(8);
    p.b.send(8);
    p.wait(ms(30_000));
    assert!(matches!(p.b.device.events[..], [Event::HoldExpired { sending: true, .. }]));
}

#[test]
fn rule_7_a_program_can_ask_how_long_its_peer_waits() {
    let mut b = Pair::holding(CommitMode::Explicit).b;
    assert_eq!(b.qp.peer_wait().as_millis(), 469);
    b.configure(|settings| settings.peer_rnr_retry = Some(7));
    assert_eq!(b.qp.peer_wait(), ms(30_000));
}

#[test]
fn rule_8_hanging_up_sends_the_commit_and_commits_no_more() {
    in_both_modes(|mut p| {
        (0..2).for_each(|_| p.a.send(8));
        p.run();
        p.commit_one();
        p.b.hang_up();
        p.burst(false);
        assert_eq!(p.a.sent(), [Success, RemoteOperation]);
    });
}

#[test]
fn rule_8_a_read_that_is_cut_off_does_not_take_the_commit_with_it() {
    in_both_modes(|mut p| {
        p.a.send(8);
        p.a.read(0, 600);
        p.a.read(0, 8);
        p.run();
        p.commit_one();
        p.b.hang_up();
        p.burst(false);
        assert_eq!((p.distinct_answers(), p.a.sent()), (vec![Ack(0)], vec![Success]));
    });
}

#[test]
fn rule_8_a_failed_queue_pair_commits_nothing() {
    let mut p = with_arrivals(1);
    p.b.post(SEND, &[Sge { key: NO_KEY, ..sge(0, 8) }]);
    p.run();
    assert_eq!((p.a.sent(), p.b.commit(1)), (vec![RemoteInvalidRequest], Err(VerdictError::Void)));
}

#[test]
fn a_committed_receive_that_is_handed_over_after_a_reset_still_stands() {
    let mut p = Pair::holding(CommitMode::Polled);
    (0..3).for_each(|_| p.a.send(1));
    p.run();
    p.b.device.receives.swap(0, 1);
    assert_eq!(p.b.poll_receive().unwrap().status, Success);
    p.b.hang_up();
    p.b.enter(State::Reset);
    assert_eq!(p.b.received(), [Success, Flushed]);
}
