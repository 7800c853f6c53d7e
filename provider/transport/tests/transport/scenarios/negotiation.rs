//! Hellos: lost, stale, refused and unanswered.

use rfx_wire::{Features, Hello, HelloKind, Packet, Qpn};

use super::prelude::*;

fn hellos(pair: &mut Pair) -> Vec<Owned> {
    pair.log.as_mut().unwrap().extract_if(.., |packet| packet.hello().is_some()).collect()
}

fn agreements(pair: &Pair) -> [Option<Agreement>; 2] {
    [pair.a.qp.agreement(), pair.b.qp.agreement()]
}

fn is_quiet(pair: &Pair) -> bool {
    [&pair.a, &pair.b].iter().all(|end| end.qp.deadline().is_none())
}

#[test]
fn five_hellos_settle_on_what_both_offer() {
    let mut pair = Pair::offering([Some(Features::all()), Some(Features::DIGEST)], params());
    pair.run();
    let [a, b] = agreements(&pair).map(Option::unwrap);
    assert_eq!((a.features, b.features), (Features::DIGEST, Features::DIGEST));
    assert_eq!((a.our_epoch, a.peer_epoch), (b.peer_epoch, b.our_epoch));
    assert_eq!(hellos(&mut pair).len(), 5);
    assert!(is_quiet(&pair));
}

#[test]
fn any_of_the_first_hellos_may_be_lost() {
    for pattern in 0..64_u32 {
        let mut pair = Pair::offering([Some(Features::REFLECTION); 2], params());
        let mut losses = (0..6).map(move |bit| pattern >> bit & 1 == 1);
        pair.lose(move |_| losses.next().unwrap_or(false));
        pair.wait(ms(2000));
        assert!(agreements(&pair).iter().all(Option::is_some) && is_quiet(&pair), "{pattern:b}");
    }
}

#[test]
fn a_refusal_ends_the_asking_and_silence_does_within_seconds() {
    for (stock, count) in [(Some(Features::empty()), 2), (None, 9)] {
        let mut pair = Pair::offering([Some(Features::all()), stock], params());
        pair.wait(ms(6200));
        assert_eq!((hellos(&mut pair).len(), agreements(&pair)), (count, [None; 2]));
        assert!(is_quiet(&pair));
    }
}

#[test]
fn a_peer_that_connects_after_the_last_ask_still_agrees() {
    let mut pair = Pair::offering([Some(Features::REFLECTION); 2], params());
    pair.b.enter(State::Reset);
    pair.wait(ms(60_000));
    pair.b.connect(params());
    pair.run();
    assert!(agreements(&pair).iter().all(Option::is_some));
}

#[test]
fn a_peer_that_resets_alone_is_noticed_and_its_old_hellos_are_not() {
    let mut pair = Pair::reflecting(CommitMode::Off);
    pair.b.qp.renegotiate(pair.b.now + ms(100));
    pair.run();
    let (old, stale) = (pair.a.qp.agreement().unwrap(), hellos(&mut pair));
    pair.b.enter(State::Reset);
    pair.b.connect(params());
    pair.b.receive(&stale[1].packet());
    assert_eq!(pair.b.qp.agreement(), None, "an answer to the last connection counted");

    pair.run();
    pair.a.receive(&stale[0].packet());
    assert_eq!(pair.a.qp.pending(), Pending::Nothing);
    assert_eq!(pair.a.qp.agreement().unwrap().peer_epoch, old.peer_epoch + 1);
}

#[test]
fn a_responder_that_resets_past_a_message_does_not_complete_it() {
    for lone_rejects in [false, true] {
        let mut pair = Pair::reflecting(CommitMode::Explicit);
        pair.a.configure(|settings| settings.lone_rejects = lone_rejects);
        pair.a.write(0, 64);
        pair.run();
        // Its NAK is lost.
        let (_, rq_psn) = pair.b.qp.psns();
        pair.b.enter(State::Reset);
        pair.b.connect(Params { rq_psn, ..params() });
        pair.b.configure(|settings| settings.mode = CommitMode::Off);
        pair.a.write(64, 64);
        pair.wait(ms(2000));
        assert_eq!(pair.a.sent(), [RetryExceeded, Flushed]);
    }
}

#[test]
fn a_responder_that_resets_to_before_a_message_does_not_get_it_again() {
    let mut pair = Pair::reflecting(CommitMode::Explicit);
    pair.a.write(0, 64);
    pair.run();
    // The commit's ACK is lost.
    pair.commit_one();
    pair.b.enter(State::Reset);
    pair.b.connect(params());
    pair.wait(ms(2000));
    assert_eq!((pair.a.sent(), pair.b.poll_arrival()), (vec![RetryExceeded], None));
}

/// `b` has had one WRITE, and `a` has reset alone and is in RTR again.
fn after_a_lone_reset() -> Pair {
    let mut pair = Pair::reflecting(CommitMode::Off);
    pair.b.qp.renegotiate(pair.b.now + ms(100));
    pair.a.write(0, 64);
    pair.run();
    assert_eq!(pair.a.sent(), [Success]);
    pair.a.enter(State::Reset);
    pair.a.qp.params = params();
    [State::Init, State::Rtr].into_iter().for_each(|state| pair.a.enter(state));
    pair
}

#[test]
fn a_requester_that_resets_alone_succeeds_only_where_its_peer_goes_on() {
    for agrees_in_rtr in [false, true] {
        for (sq_psn, status) in [(START, RetryExceeded), (START + 1, Success)] {
            let mut pair = after_a_lone_reset();
            if agrees_in_rtr {
                let stale = hellos(&mut pair);
                pair.run();
                pair.a.receive(&stale[0].packet());
            }
            pair.a.qp.params.sq_psn = sq_psn;
            pair.a.enter(State::Rts);
            pair.a.write(64, 64);
            pair.wait(ms(2000));
            assert_eq!((pair.a.sent(), pair.agree(64, 64)), (vec![status], status == Success));
        }
    }
}

#[test]
fn a_refusal_from_beside_the_peer_lets_no_request_go_before_its_answer() {
    let mut pair = after_a_lone_reset();
    pair.a.enter(State::Rts);
    let mut buffer = [0; 512];
    let ask = Hello::from_packet(&pair.a.transmit(&mut buffer).unwrap()).unwrap();
    let len = Hello { kind: HelloKind::Refusal, ..ask }.emit(&mut buffer);
    pair.a.receive(&Packet::parse(&buffer[..len]).unwrap());
    pair.a.write(64, 64);
    pair.wait(ms(2000));
    assert_eq!(pair.a.sent(), [RetryExceeded]);
}

#[test]
fn requests_that_were_taken_before_a_late_hello_are_not_held_against_the_peer() {
    let mut pair = Pair::offering([Some(Features::REFLECTION); 2], params());
    pair.lose(|packet| packet.hello().is_some());
    pair.a.write(0, 600);
    pair.wait(ms(7000));
    pair.heal();
    pair.a.qp.renegotiate(pair.a.now);
    pair.run();
    pair.a.write(600, 64);
    pair.run();
    assert!(pair.a.sent() == [Success; 2] && pair.agree(0, 664));
}

#[test]
fn requests_and_answers_that_the_hellos_overtake_still_count() {
    for late_answers in [false, true] {
        let mut pair = Pair::offering([Some(Features::REFLECTION); 2], params());
        pair.lose(move |packet| {
            packet.hello().is_some() || packet.answer().is_some() == late_answers
        });
        pair.a.write(0, 600);
        pair.run();
        hellos(&mut pair);
        let late = if late_answers { pair.responses() } else { pair.requests() };
        pair.heal();
        pair.wait(ms(13));
        assert!(agreements(&pair).iter().all(Option::is_some));
        let to = if late_answers { &mut pair.a } else { &mut pair.b };
        late.iter().for_each(|packet| to.receive(&packet.packet()));
        pair.run();
        assert_eq!((pair.a.sent(), pair.a.device.counted(Counter::Retransmit)), (vec![Success], 0));
    }
}

#[test]
fn a_requester_that_resets_alone_is_not_served_until_its_hello_comes() {
    let mut pair = after_a_lone_reset();
    pair.lose(|packet| packet.hello().is_some());
    pair.a.enter(State::Rts);
    pair.a.write(64, 64);
    pair.wait(ms(8000));
    assert!(pair.a.sent() == [RetryExceeded] && !pair.agree(64, 64));
}

#[test]
fn a_hello_without_a_tag_is_refused() {
    let mut pair = Pair::offering([Some(Features::all()), None], params());
    let mut buffer = [0; 512];
    let ours = Hello::from_packet(&pair.a.transmit(&mut buffer).unwrap()).unwrap();
    let len = Hello { epoch: 7, echo: ours.epoch, tag: 0, ..ours }.emit(&mut buffer);
    pair.a.receive(&Packet::parse(&buffer[..len]).unwrap());
    pair.run();
    let kinds: Vec<_> = hellos(&mut pair).iter().map(|it| it.hello().unwrap().kind).collect();
    assert_eq!((kinds, pair.a.qp.agreement()), (vec![HelloKind::Refusal], None));
    assert!(is_quiet(&pair));
}

#[test]
fn a_peer_that_resets_second_may_use_its_old_psns_though_its_hello_is_lost() {
    let mut pair = after_a_lone_reset();
    pair.a.enter(State::Rts);
    pair.run();
    pair.wait(ms(10));
    pair.b.enter(State::Reset);
    pair.b.connect(params());
    pair.b.transmit(&mut [0; 512]).unwrap();
    pair.a.read(64, 64);
    // The second ask is due by then, but no resend.
    pair.wait(ms(13));
    assert!(pair.a.sent() == [Success] && pair.agree(64, 64));
}

#[test]
fn an_ack_from_before_the_peers_reset_counts_though_its_hello_overtakes_it() {
    let mut pair = Pair::reflecting(CommitMode::Off);
    pair.lose_answer(Ack(0), 1);
    pair.a.write(0, 64);
    pair.run();
    let ack = pair.responses().remove(0);
    pair.b.enter(State::Reset);
    pair.b.connect(Params { rq_psn: START + 1000, ..params() });
    pair.run();
    pair.a.receive(&ack.packet());
    assert_eq!(pair.a.sent(), [Success]);
}

#[test]
fn a_hello_about_another_connection_is_ignored() {
    let mut pair = Pair::offering([Some(Features::all()), None], params());
    pair.run();
    let ours = hellos(&mut pair)[0].hello().unwrap();
    let answer = Hello { kind: HelloKind::Answer, echo: ours.epoch, ..ours };
    let other = Qpn::new(77);
    for (hello, counts) in [
        (Hello { from: other, ..answer }, false),
        (Hello { to: other, ..answer }, false),
        (answer, true),
    ] {
        let mut buffer = [0; 512];
        let len = hello.emit(&mut buffer);
        pair.a.receive(&Packet::parse(&buffer[..len]).unwrap());
        assert_eq!(pair.a.qp.agreement().is_some(), counts);
    }
}

#[test]
fn asking_afresh_is_rate_limited() {
    let mut pair = Pair::reflecting(CommitMode::Off);
    for _ in 0..800 {
        pair.a.qp.renegotiate(pair.a.now);
        pair.wait(ms(1) / 10);
    }
    assert!((2 * 9..=2 * 10).contains(&hellos(&mut pair).len()));
}
