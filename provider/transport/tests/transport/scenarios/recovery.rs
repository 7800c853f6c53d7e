//! Loss, duplicates, timeouts and RNR.

use super::prelude::*;

#[test]
fn a_gap_gets_one_nak_and_the_requester_goes_back() {
    let mut p = Pair::new();
    p.lose_request(2, 1);
    p.a.write(0, 5 * MTU);
    p.run();
    assert_eq!(p.request_numbers(), [0, 1, 2, 3, 4, 2, 3, 4]);
    assert_eq!(p.answers(), [Answer::Nak(Nak::Sequence, 2), Ack(4)]);
    assert!(p.a.sent() == [Success] && p.agree(0, 5 * MTU));
}

#[test]
fn a_lost_tail_is_resent_after_the_timeout() {
    let mut p = Pair::new();
    p.lose_request(0, 1);
    p.a.write(0, 8);
    p.wait(ms(67));
    assert_eq!(p.a.sent(), []);
    p.wait(ms(1));
    assert_eq!(p.a.sent(), [Success]);
}

#[test]
fn retries_run_out() {
    for retry_cnt in [0, 3, 7] {
        let mut p = Pair::with(Params { retry_cnt, ..params() });
        p.lose(|_| true);
        p.a.write(0, 8);
        p.a.write(0, 8);
        p.wait(ms(1000));
        assert_eq!(p.requests().len(), 2 * (usize::from(retry_cnt) + 1));
        assert_eq!((p.a.sent(), p.a.qp.state()), (vec![RetryExceeded, Flushed], State::Error));
    }
}

#[test]
fn progress_restores_the_retries() {
    let mut p = Pair::with(Params { retry_cnt: 1, ..params() });
    for number in 0..4 {
        p.lose_request(number, 1);
        p.a.write(0, 8);
        p.wait(ms(100));
    }
    assert_eq!(p.a.sent(), [Success; 4]);
}

#[test]
fn a_timeout_of_zero_waits_for_ever() {
    let mut p = Pair::with(Params { timeout: 0, ..params() });
    p.lose(|_| true);
    p.a.write(0, 8);
    p.run();
    assert_eq!((p.a.qp.deadline(), p.a.sent()), (None, vec![]));
}

#[test]
fn duplicates_are_answered_and_never_executed() {
    let mut p = Pair::new();
    let before = p.b.device.word(800);
    p.b.expect(2, 8);
    p.lose(|packet| packet.answer().is_some());
    p.a.send(8);
    p.a.write(400, 8);
    p.a.fetch_add(800, 1);
    p.wait(ms(150));
    p.heal();
    p.wait(ms(100));
    assert_eq!((p.a.sent(), p.b.received()), (vec![Success; 3], vec![Success]));
    assert_eq!(p.b.device.writes, [0..8, 400..408]);
    assert_eq!((p.a.device.word(800), p.b.device.word(800)), (before, before + 1));
}

#[test]
fn a_read_resumes_where_its_response_broke_off() {
    let mut p = Pair::new();
    p.lose_answer(Answer::Result(2), 1);
    p.a.read(0, 4 * MTU + 1);
    p.run();
    let again = &p.requests()[1];
    let reth = again.headers.reth.unwrap();
    assert_eq!((again.number(), reth.addr, reth.len), (2, 512, 513));
    assert!(p.a.sent() == [Success] && p.agree(0, 4 * MTU + 1));
}

#[test]
fn a_later_ack_does_not_complete_a_read_or_an_atomic() {
    for fetch in [|a: &mut Endpoint| a.read(0, 8), |a: &mut Endpoint| a.fetch_add(0, 0)] {
        let mut p = Pair::new();
        p.lose_answer(Answer::Result(0), 2);
        fetch(&mut p.a);
        p.a.write(8, 8);
        p.run();
        assert_eq!(p.a.sent(), []);
        p.wait(ms(100));
        assert!(p.a.sent() == [Success; 2] && p.agree(0, 16));
    }
}

#[test]
fn a_resumed_read_may_start_with_a_middle_response() {
    let mut p = Pair::new();
    p.lose(|packet| packet.answer().is_some() && packet.number() > 0);
    p.a.read(0, 3 * MTU);
    p.wait(ms(70));
    p.responses()[1..3].iter().for_each(|response| p.a.receive(&response.packet()));
    assert!(p.a.sent() == [Success] && p.agree(0, 3 * MTU));
}

#[test]
fn answers_to_nothing_in_flight_are_ignored() {
    let mut p = Pair::new();
    p.lose(|_| true);
    p.a.write(0, 8);
    p.run();
    for syndrome in [Syndrome::ACK, Syndrome::Nak(Nak::RemoteOperation)] {
        for number in [-2, -1, 1, 1 << 22] {
            p.a.receive(&ack_packet(syndrome, number).packet());
        }
    }
    p.a.receive(&ack_packet(Syndrome::Reserved(0x7f), 0).packet());
    assert_eq!((p.a.sent(), p.a.qp.state()), (vec![], State::Rts));
}

#[test]
fn a_late_receive_is_waited_for() {
    let write = SendOp::Write { to: remote(0), immediate: Some(1) };
    for (op, refused) in [(SEND, 0), (write, 2)] {
        let mut p = Pair::new();
        p.a.post(op, &[sge(0, 600)]);
        p.wait(ms(1000));
        assert_eq!((p.distinct_answers(), p.a.sent()), (vec![Rnr(refused)], vec![]));
        p.b.expect(1, 600);
        p.wait(ms(1));
        assert!(p.a.sent() == [Success] && p.agree(0, 600));
    }
}

#[test]
fn rnr_retries_run_out() {
    for rnr_retry in [0, 3] {
        let mut p = Pair::with(Params { rnr_retry, ..params() });
        p.a.write(0, 8);
        p.a.send(8);
        p.wait(ms(10));
        assert_eq!(p.b.device.counted(Counter::RnrSent), u64::from(rnr_retry) + 1);
        assert_eq!((p.a.sent(), p.b.qp.state()), (vec![Success, RnrRetryExceeded], State::Rts));
    }
}

#[test]
fn the_rnr_wait_is_the_responders_choice() {
    let mut p = Pair::new();
    p.b.qp.params.min_rnr_timer = rfx_wire::RnrTimer::new(0);
    p.a.send(8);
    p.wait(ms(655));
    assert_eq!(p.request_numbers(), [0]);
    p.wait(ms(1));
    assert_eq!(p.request_numbers(), [0]);
}

#[test]
fn a_read_of_half_of_all_psns_is_still_known_as_a_duplicate() {
    let mut p = Pair::new();
    let all = Sge { addr: 0, len: limits::MAX_MESSAGE, key: VAST };
    p.a.post(SendOp::Read { from: Remote { addr: 0, key: VAST } }, &[all]);
    p.burst(true);
    let mut buffer = [0; 512];
    p.b.transmit(&mut buffer).unwrap();
    p.a.receive(&p.b.transmit(&mut buffer).unwrap());
    p.burst(true);
    p.a.receive(&p.b.transmit(&mut buffer).unwrap());
    assert_eq!((p.request_numbers(), p.a.device.vast_written), (vec![0, 0], 256));
}
