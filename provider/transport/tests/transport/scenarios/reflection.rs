//! What two rfx devices make of a hold, each time beside what standard packets do.

use std::time::Duration;

use rfx_wire::{Features, Opcode};

use super::prelude::*;

fn outcomes(end: &mut Endpoint) -> Vec<(Status, Option<Reason>)> {
    end.device.sends.drain(..).map(|done| (done.status, Reason::from_code(done.reason))).collect()
}

fn with_lone_rejects() -> Pair {
    let mut pair = Pair::reflecting(CommitMode::Explicit);
    pair.a.configure(|settings| settings.lone_rejects = true);
    pair.b.configure(|settings| settings.lone_rejects = true);
    pair
}

fn lose_first(pair: &mut Pair, opcode: Opcode, mut times: u32) {
    pair.lose(move |packet| {
        let lost = times > 0 && packet.headers.bth.opcode == opcode;
        times -= u32::from(lost);
        lost
    });
}

const SUCCESS: (Status, Option<Reason>) = (Success, None);
const REJECTED: (Status, Option<Reason>) = (RemoteOperation, Some(Reason::Rejected(REASON)));

#[test]
fn a_ten_second_hold_resends_nothing_and_needs_no_retry() {
    // The responder's keep-alive is slower than the requester's timeout of 67 ms.
    let hold = |features, retry_cnt| {
        let mut pair = Pair::offering([Some(features); 2], Params { retry_cnt, ..params() });
        pair.b.configure(|settings| {
            (settings.mode, settings.keep_alive) = (CommitMode::Explicit, Some(ms(200)));
        });
        pair.a.write(0, 4 * MTU);
        pair.wait(ms(10_000));
        let placed = pair.a.qp.awaiting_verdict();
        pair.commit_one();
        pair.run();
        (pair.a.sent(), placed, pair.a.device.counted(Counter::Retransmit))
    };
    assert_eq!(hold(Features::REFLECTION, 0), (vec![Success], 1, 0));
    assert_eq!(hold(Features::empty(), 0), (vec![RetryExceeded], 0, 0));
    let (sent, _, resent) = hold(Features::empty(), 7);
    assert!(sent == [Success] && resent > 100, "{resent}");
}

#[test]
fn lost_keep_alives_and_a_lost_verdict_cost_no_data() {
    let mut pair = Pair::reflecting(CommitMode::Explicit);
    pair.a.write(0, 4 * MTU);
    pair.wait(ms(20));
    pair.lose(|_| true);
    pair.wait(ms(150));
    pair.commit_one();
    pair.wait(ms(150));
    pair.heal();
    pair.wait(ms(100));
    assert_eq!((pair.a.sent(), pair.a.device.counted(Counter::Retransmit)), (vec![Success], 0));
}

#[test]
fn a_requester_that_never_got_its_answer_still_asks_for_a_lost_verdict() {
    let mut pair = Pair::offering([Some(Features::REFLECTION); 2], params());
    pair.b.configure(|settings| settings.mode = CommitMode::Explicit);
    let ours =
        |packet: &Owned| packet.hello().is_some_and(|hello| hello.mode == 2 && hello.echo != 0);
    pair.burst(false);
    pair.lose(ours);
    pair.a.write(0, 8);
    pair.wait(ms(7000));
    assert!(pair.a.qp.agreement().is_none() && pair.a.qp.awaiting_verdict() == 1);
    pair.lose_answer(Ack(0), 2);
    pair.commit_one();
    pair.wait(ms(100));
    assert_eq!(pair.a.sent(), [Success]);
}

#[test]
fn a_peer_that_dies_or_never_gets_the_data_takes_the_usual_time_to_fail() {
    for answers_probes in [false, true] {
        let mut pair = Pair::reflecting(CommitMode::Explicit);
        pair.a.write(0, 8);
        if !answers_probes {
            pair.wait(ms(100));
        }
        pair.lose(move |packet| !answers_probes || packet.headers.bth.opcode.operation().is_some());
        pair.wait(ms(6 * 67));
        assert_eq!(pair.a.sent(), []);
        pair.wait(ms(70));
        assert_eq!(pair.a.sent(), [RetryExceeded]);
    }
}

#[test]
fn a_prompt_commit_and_mode_off_send_only_the_standard_two_packets() {
    for mode in [CommitMode::Off, CommitMode::Explicit] {
        let mut pair = Pair::reflecting(mode);
        pair.a.write(0, 8);
        pair.run();
        if mode == CommitMode::Explicit {
            pair.commit_one();
        }
        pair.wait(ms(1000));
        let sent: Vec<_> = pair.log.unwrap().iter().map(Owned::operation).collect();
        assert_eq!(sent, [Operation::WriteOnly, Operation::Ack]);
    }
}

#[test]
fn a_reason_reaches_only_a_peer_that_reflects() {
    let fail = |mut pair: Pair, how: fn(&mut Pair, u64)| {
        pair.a.write(0, 8);
        pair.run();
        let seq = pair.b.poll_arrival().unwrap().seq;
        lose_first(&mut pair, Opcode::REPORT, 1);
        how(&mut pair, seq);
        pair.wait(ms(100));
        assert_eq!(pair.a.qp.state(), State::Error);
        outcomes(&mut pair.a)[0]
    };
    let reflecting = || Pair::reflecting(CommitMode::Explicit);
    let reject = |pair: &mut Pair, seq| pair.b.reject(seq).unwrap();
    assert_eq!(fail(reflecting(), reject), REJECTED);
    assert_eq!(fail(Pair::holding(CommitMode::Explicit), reject), (RemoteOperation, None));
    let dropped = fail(reflecting(), |pair, seq| pair.b.abandon(seq).unwrap());
    assert_eq!(dropped, (RemoteInvalidRequest, Some(Reason::Dropped)));
    let expired = fail(reflecting(), |pair, _| pair.wait(Duration::from_secs(30)));
    assert_eq!(expired, (RemoteInvalidRequest, Some(Reason::Expired)));
}

/// `b` has rejected the first message of a connection, whose hellos are all lost so far.
fn with_first_message_rejected(offer: Option<Features>) -> Pair {
    let mut pair = Pair::offering([offer, Some(Features::all())], params());
    // `b` has long stopped asking by the time that `a` connects.
    pair.a.enter(State::Reset);
    pair.wait(ms(8000));
    pair.a.connect(params());
    pair.b.configure(|settings| settings.mode = CommitMode::Explicit);
    pair.lose(|packet| packet.hello().is_some());
    pair.a.write(0, 8);
    pair.run();
    let seq = pair.b.poll_arrival().unwrap().seq;
    pair.b.reject(seq).unwrap();
    pair.run();
    assert_eq!((pair.b.qp.state(), pair.a.sent()), (State::Error, vec![]));
    pair
}

#[test]
fn the_first_message_gets_its_reason_though_it_overtakes_the_hellos() {
    let mut pair = with_first_message_rejected(Some(Features::all()));
    pair.heal();
    pair.wait(ms(13));
    assert_eq!(outcomes(&mut pair.a), [REJECTED]);
}

#[test]
fn a_peer_that_says_nothing_gets_its_nak_before_it_spends_a_retry() {
    let mut pair = with_first_message_rejected(None);
    pair.wait(ms(250));
    assert_eq!(outcomes(&mut pair.a), [(RemoteOperation, None)]);
    assert_eq!(pair.a.device.counted(Counter::Timeout), 0);
}

#[test]
fn a_lone_reject_survives_the_loss_of_its_report_or_its_confirmation() {
    for (lost, times) in [(Opcode::REPORT, 0), (Opcode::REPORT, 3), (Opcode::PROBE, 3)] {
        let mut pair = with_lone_rejects();
        pair.a.write(0, 8);
        pair.a.try_post(SEND, SendFlags::empty(), registered(&[sge(8, 600)])).unwrap();
        pair.a.write(1000, 8);
        pair.a.read(2000, 8);
        pair.run();
        let seqs = [(); 3].map(|()| pair.b.poll_arrival().unwrap().seq);
        lose_first(&mut pair, lost, times);
        pair.b.commit(seqs[0]).unwrap();
        pair.b.reject(seqs[1]).unwrap();
        pair.b.commit(seqs[2]).unwrap();
        assert_eq!(pair.b.commit(seqs[1]), Err(VerdictError::Void));
        pair.wait(ms(300));
        assert_eq!(outcomes(&mut pair.a), [SUCCESS, REJECTED, SUCCESS, SUCCESS]);
        assert_eq!(pair.b.received(), [Flushed]);
        assert_eq!([pair.a.qp.state(), pair.b.qp.state()], [State::Rts; 2]);
    }
}

#[test]
fn more_lone_rejects_than_a_report_holds_all_arrive() {
    let mut pair = with_lone_rejects();
    (0..100).for_each(|_| pair.a.write(0, 8));
    pair.run();
    for n in 0..100 {
        let seq = pair.b.poll_arrival().unwrap().seq;
        if n % 4 == 0 { pair.b.commit(seq) } else { pair.b.reject(seq) }.unwrap();
    }
    pair.run();
    assert_eq!(outcomes(&mut pair.a), [SUCCESS, REJECTED, REJECTED, REJECTED].repeat(25));
}

#[test]
fn a_reject_ends_the_connection_unless_both_ends_asked_otherwise() {
    for sender_asks in [false, true] {
        let mut pair = Pair::reflecting(CommitMode::Explicit);
        pair.a.configure(|settings| settings.lone_rejects = sender_asks);
        pair.b.configure(|settings| settings.lone_rejects = !sender_asks);
        (0..2).for_each(|_| pair.a.write(0, 8));
        pair.run();
        let seq = pair.b.poll_arrival().unwrap().seq;
        pair.b.reject(seq).unwrap();
        pair.run();
        assert_eq!(outcomes(&mut pair.a), [REJECTED, (Flushed, None)]);
    }
}

#[test]
fn work_that_requires_a_commit_never_succeeds_without_one() {
    use CommitMode::{Explicit, Off, Polled};
    let rfx = Some(Features::REFLECTION);
    for (peer, mode, reason) in [
        (Some(Features::empty()), Off, Reason::NoReflection),
        (Some(Features::DIGEST), Explicit, Reason::NoReflection),
        (None, Off, Reason::NoReflection),
        (rfx, Off, Reason::NotHeld),
        (rfx, Polled, Reason::NotHeld),
    ] {
        for require in [true, false] {
            let mut pair = Pair::offering([rfx, peer], params());
            pair.a.configure(|settings| settings.require_commit = require);
            pair.b.configure(|settings| settings.mode = mode);
            pair.a.write(0, 8);
            pair.wait(ms(6200));
            if require {
                assert_eq!(outcomes(&mut pair.a), [(RemoteOperation, Some(reason))]);
                assert_eq!(pair.b.device.writes, []);
            } else if mode != Explicit {
                assert_eq!(pair.a.sent(), [Success]);
            }
        }
    }
}

#[test]
fn a_mode_that_changes_midway_is_told_and_fails_what_requires_a_commit() {
    let mut pair = Pair::reflecting(CommitMode::Polled);
    pair.a.configure(|settings| settings.require_commit = true);
    assert_eq!(pair.a.qp.peer_commit_mode(), Some(CommitMode::Polled));
    pair.a.send(8);
    pair.run();
    pair.commit_one();
    pair.a.send(3 * MTU);
    pair.lose_request(3, 1);
    pair.run();
    pair.b.configure(|settings| settings.mode = CommitMode::Off);
    pair.wait(ms(100));
    assert_eq!(pair.a.qp.peer_commit_mode(), Some(CommitMode::Off));
    assert_eq!(outcomes(&mut pair.a), [SUCCESS, (RemoteOperation, Some(Reason::NotHeld))]);
    assert_eq!(pair.b.device.events, [Event::CommitRequired]);
}

#[test]
fn stage_times_show_the_gap() {
    for mut pair in [Pair::reflecting(CommitMode::Explicit), Pair::holding(CommitMode::Explicit)] {
        pair.a.configure(|settings| settings.stage_times = true);
        pair.b.configure(|settings| settings.stage_times = true);
        pair.a.write(0, 8);
        pair.a.advance(Time(0) + ms(1));
        pair.b.advance(Time(0) + ms(1));
        pair.wait(ms(2));
        let seq = pair.b.poll_arrival().unwrap().seq;
        pair.wait(ms(4));
        pair.b.commit(seq).unwrap();
        pair.a.advance(Time(0) + ms(8));
        pair.run();

        let [sent, held] = [&mut pair.a, &mut pair.b].map(|end| end.qp.take_stage_times().unwrap());
        let at = |millis: [u64; 3]| millis.map(|millis| Some(ms(millis)));
        assert_eq!([sent.posted, sent.first_sent, sent.completed], at([0, 1, 8]));
        assert_eq!([held.placed, held.seen, held.decided], at([1, 3, 7]));
        let told = if pair.a.qp.agreement().is_some() { at([1, 3, 7]) } else { [None; 3] };
        assert_eq!([sent.placed, sent.seen, sent.decided], told);
        assert_eq!((held.id, held.received, pair.a.qp.take_stage_times()), (seq, true, None));
    }
}
