//! Hellos: lost, stale, refused and unanswered.

use rfx_wire::{Features, Hello, HelloKind, Qpn};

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
fn three_hellos_settle_on_what_both_offer() {
    let mut pair = Pair::offering([Some(Features::all()), Some(Features::DIGEST)], params());
    pair.run();
    let [a, b] = agreements(&pair).map(Option::unwrap);
    assert_eq!((a.features, b.features), (Features::DIGEST, Features::DIGEST));
    assert_eq!((a.our_epoch, a.peer_epoch), (b.peer_epoch, b.our_epoch));
    assert_eq!(hellos(&mut pair).len(), 3);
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
        pair.a.receive(&rfx_wire::Packet::parse(&buffer[..len]).unwrap());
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
