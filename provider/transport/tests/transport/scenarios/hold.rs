//! Rules 1 to 5 of docs/commit.md: what is on the wire while a message is held.

use super::prelude::*;

#[test]
fn success_waits_for_each_commit() {
    in_both_modes(|mut p| {
        (0..3).for_each(|_| p.a.send(600));
        for _ in 0..3 {
            p.wait(ms(5000));
            assert_eq!(p.a.sent(), []);
            p.commit_one();
            p.run();
            assert_eq!(p.a.sent(), [Success]);
        }
        assert_eq!((p.a.device.counted(Counter::Retransmit), p.b.qp.deadline()), (0, None));
    });
}

#[test]
fn a_plain_write_is_held_only_in_explicit_mode() {
    for (mode, sent) in [(CommitMode::Polled, vec![Success]), (CommitMode::Explicit, vec![])] {
        let mut p = Pair::holding(mode);
        p.a.write(0, 8);
        p.wait(ms(100));
        assert!(p.a.sent() == sent && p.agree(0, 8));
    }
}

#[test]
fn rule_1_nothing_behind_a_held_message_is_answered() {
    const NOWHERE: Remote = Remote { addr: 0, key: NO_KEY };
    let cases: [(fn(&mut Endpoint), _); 3] = [
        (|a| a.read(800, 600), Success),
        (|a| a.fetch_add(800, 1), Success),
        (|a| a.post(SendOp::Write { to: NOWHERE, immediate: None }, &[sge(0, 8)]), RemoteAccess),
    ];
    for (behind, status) in cases {
        in_both_modes(|mut p| {
            p.a.send(8);
            behind(&mut p.a);
            p.wait(ms(1000));
            assert_eq!((p.distinct_answers(), p.b.qp.state()), (vec![Ack(-1)], State::Rts));
            assert_eq!(p.b.device.atomics, []);
            p.commit_one();
            p.run();
            assert_eq!(p.a.sent(), [Success, status]);
        });
    }
}

#[test]
fn rule_1_a_placed_write_waits_for_the_send_before_it() {
    let mut p = Pair::holding(CommitMode::Polled);
    p.a.send(8);
    p.a.write(800, 100 * MTU);
    p.wait(ms(100));
    assert_eq!(p.distinct_answers(), [Ack(-1)]);
    p.commit_one();
    p.run();
    assert_eq!(p.a.sent(), [Success; 2]);
}

#[test]
fn rule_1_an_rnr_nak_waits_for_the_verdicts_before_it() {
    in_both_modes(|mut p| {
        (0..9).for_each(|_| p.a.send(8));
        p.wait(ms(100));
        assert_eq!(p.distinct_answers(), [Ack(-1)]);
        (0..8).for_each(|_| p.commit_one());
        p.run();
        assert_eq!((p.distinct_answers(), p.a.sent()), (vec![Ack(7), Rnr(8)], vec![Success; 8]));
    });
}

#[test]
fn rule_1_a_failure_waits_its_turn_and_is_not_tried_again() {
    in_both_modes(|mut p| {
        p.a.send(8);
        p.run();
        p.b.device.queues_are_full = true;
        p.a.send(4);
        p.wait(ms(100));
        p.b.device.queues_are_full = false;
        assert_eq!(p.a.sent(), []);
        p.commit_one();
        p.run();
        assert_eq!(
            (p.a.sent(), p.b.device.writes),
            (vec![Success, RemoteOperation], vec![0..8, 0..4])
        );
    });
}

#[test]
fn rule_2_all_but_the_held_packet_is_acknowledged() {
    in_both_modes(|mut p| {
        p.a.send(300 * MTU);
        p.wait(ms(16));
        assert_eq!((p.answers().pop(), p.a.sent()), (Some(Ack(298)), vec![]));
        assert!(p.agree(0, 300 * MTU));
    });
}

#[test]
fn rule_3_the_ack_repeats_on_time() {
    for (timeout, keep_alive, repeats) in [(18, None, 10), (12, None, 38), (14, Some(ms(40)), 4)] {
        in_both_modes(|mut p| {
            p.b.qp.params.timeout = timeout;
            p.b.configure(|settings| settings.keep_alive = keep_alive);
            p.a.send(8);
            p.wait(ms(160));
            assert_eq!(p.answers(), vec![Ack(-1); repeats]);
        });
    }
}

#[test]
fn rule_3_a_saved_result_is_repeated_in_place_of_an_ack() {
    for fetch in [|a: &mut Endpoint| a.read(0, 300), |a: &mut Endpoint| a.fetch_add(256, 1)] {
        in_both_modes(|mut p| {
            fetch(&mut p.a);
            p.a.send(8);
            p.run();
            let last = p.responses().pop().unwrap();
            p.b.device.memory.fill(0);
            p.b.device.deregistered = true;
            p.wait(ms(1600));
            assert_eq!((p.responses(), p.a.sent()), (vec![last; 100], vec![Success]));
        });
    }
}

#[test]
fn rule_3_the_tail_of_a_read_response_is_repeated_ever_more_rarely() {
    for (packets, oldest_repeated) in [(3, 0), (200, 72)] {
        in_both_modes(|mut p| {
            p.a.read(800, packets * MTU);
            p.a.send(8);
            p.run();
            let original = p.responses();
            p.wait(ms(1000));
            let repeated = p.responses();
            assert!(repeated.iter().all(|packet| original[oldest_repeated..].contains(packet)));
            assert_eq!(repeated.iter().filter(|&p| *p == original[oldest_repeated]).count(), 4);
        });
    }
}

#[test]
fn rule_3_no_ack_interrupts_a_read_response() {
    in_both_modes(|mut p| {
        p.a.read(0, 3 * MTU);
        p.a.send(2 * MTU);
        p.run();
        let read = p.requests().remove(0);
        p.b.receive(&read.packet());
        p.b.transmit(&mut [0; 512]).unwrap();
        p.responses();
        p.b.advance(Time(0) + ms(16));
        p.run();
        assert_eq!(p.answers(), [Answer::Result(1), Answer::Result(2), Ack(3)]);
    });
}

/// Holds packet 0 for a second, while packet 1 of 3 is lost `losses` times. Returns the NAKs.
fn naks_for_a_gap(p: &mut Pair, losses: u32) -> Vec<Answer> {
    p.lose_request(1, losses);
    (0..3).for_each(|_| p.a.send(8));
    p.wait(ms(1000));
    assert_eq!(p.a.sent(), []);
    p.answers().into_iter().filter(|&answer| answer != Ack(-1)).collect()
}

fn assert_recovers(mut p: Pair) {
    for _ in 0..3 {
        p.commit_one();
        p.wait(ms(100));
    }
    assert_eq!(p.a.sent(), [Success; 3]);
}

#[test]
fn rule_4_a_gap_gets_one_sequence_nak_on_the_held_psn() {
    in_both_modes(|mut p| {
        assert_eq!(naks_for_a_gap(&mut p, 2), [Answer::Nak(Nak::Sequence, 0)]);
        assert_recovers(p);
    });
}

#[test]
fn rule_4_a_peer_without_retries_gets_no_nak() {
    in_both_modes(|mut p| {
        p.b.configure(|settings| settings.peer_retry_cnt = Some(0));
        assert_eq!(naks_for_a_gap(&mut p, 1), []);
        assert_recovers(p);
    });
}

#[test]
fn rule_4_rnr_naks_fill_a_gap_if_the_peer_outlasts_them() {
    in_both_modes(|mut p| {
        p.b.configure(|settings| settings.peer_rnr_retry = Some(7));
        let naks = naks_for_a_gap(&mut p, 3);
        assert!(naks.len() >= 3 && naks.iter().all(|&nak| nak == Rnr(0)), "{naks:?}");
        assert_eq!(p.b.qp.undecided(), 3);
        assert_recovers(p);
    });
}

#[test]
fn rule_4_rnr_naks_probe_for_a_lost_tail_ever_more_rarely() {
    in_both_modes(|mut p| {
        p.b.configure(|settings| settings.peer_rnr_retry = Some(7));
        p.lose_request(1, 1);
        (0..2).for_each(|_| p.a.send(8));
        p.wait(ms(1000));
        assert_eq!((p.b.qp.undecided(), p.b.device.counted(Counter::RnrSent)), (2, 4));
    });
}

#[test]
fn rule_4_no_nak_restarts_a_resend_that_has_yet_to_reach_the_gap() {
    in_both_modes(|mut p| {
        p.b.configure(|settings| settings.peer_rnr_retry = Some(7));
        p.lose_request(11, 2);
        p.a.send(8);
        p.a.send(12 * MTU);
        p.run();
        for duplicate in &p.requests()[1..11] {
            p.ask(duplicate);
            p.wait(ms(15));
        }
        assert_eq!(p.distinct_answers(), [Ack(-1)]);
        p.wait(ms(32));
        assert!(p.answers().contains(&Rnr(0)));
    });
}

#[test]
fn rule_4_duplicates_that_keep_coming_get_an_rnr_nak_only_at_7() {
    for (peer_rnr_retry, last) in [(Some(7), Rnr(0)), (Some(6), Ack(-1)), (None, Ack(-1))] {
        in_both_modes(|mut p| {
            p.b.configure(|settings| settings.peer_rnr_retry = peer_rnr_retry);
            p.a.send(8);
            p.run();
            let held = p.requests().remove(0);
            assert_eq!(p.ask(&held), [Ack(-1)]);
            assert_eq!(p.ask(&held).pop(), Some(last));
        });
    }
}

#[test]
fn rule_5_a_duplicate_gets_the_verdict_twice_and_is_not_placed() {
    in_both_modes(|mut p| {
        p.a.send(8);
        p.run();
        p.commit_one();
        p.run();
        assert_eq!(p.answers(), [Ack(0)]);
        let duplicate = p.requests().remove(0);
        assert_eq!(p.ask(&duplicate), [Ack(0); 2]);
        assert_eq!((p.b.device.writes.len(), p.b.qp.undecided()), (1, 0));
    });
}

#[test]
fn rule_5_a_commit_during_a_resend_is_acknowledged_twice() {
    in_both_modes(|mut p| {
        p.a.send(600);
        p.run();
        let first = p.requests().remove(0);
        p.ask(&first);
        p.commit_one();
        p.run();
        assert_eq!(p.answers(), [Ack(2); 2]);
    });
}

#[test]
fn rule_5_a_duplicate_that_differs_ends_the_connection() {
    for (operation, len) in [(Operation::SendOnly, 0), (Operation::SendLast, 8)] {
        in_both_modes(|mut p| {
            (0..3).for_each(|_| p.a.send(8));
            p.run();
            p.commit_one();
            p.run();
            // The NAK may not be for PSN 2, which would complete the held message at 1.
            let impostor = Owned::new(operation, START + 2, &vec![0; len]);
            assert_eq!(p.ask(&impostor), [Answer::Nak(Nak::InvalidRequest, 1)]);
            assert_eq!(p.b.poll_arrival(), None);
            assert!(p.b.received().ends_with(&[Flushed; 7]));
        });
    }
}

#[test]
fn the_window_bounds_the_undecided() {
    in_both_modes(|mut p| {
        p.b.configure(|settings| settings.window = 2);
        (0..5).for_each(|_| p.a.send(8));
        p.wait(ms(1000));
        assert_eq!(p.b.device.receives.len(), 2);
        for left in (0..5).rev() {
            p.commit_one();
            assert_eq!(p.b.qp.undecided(), left.min(2));
        }
        p.run();
        assert_eq!(p.a.sent(), [Success; 5]);
    });
}

#[test]
fn the_backlog_is_bounded_and_what_it_dropped_is_asked_for() {
    let mut p = Pair::holding(CommitMode::Explicit);
    p.b.configure(|settings| settings.window = 1);
    p.b.expect(2, 0);
    for i in 0..limits::MAX_BACKLOG as u32 + 144 {
        assert_eq!(p.ask(&Owned::new(Operation::SendOnly, START + i, &[])), []);
    }
    let kept = 1 + limits::MAX_BACKLOG as i32;
    for _ in 0..kept {
        p.b.expect(1, 0);
        p.commit_one();
    }
    p.burst(false);
    assert_eq!(p.answers(), [Ack(kept - 1), Answer::Nak(Nak::Sequence, kept)]);
}
