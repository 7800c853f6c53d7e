//! An undecided message keeps its bytes.

use rfx_transport::Claim;

use super::prelude::*;

fn claiming() -> Pair {
    let mut p = Pair::new();
    p.b.configure(|settings| settings.mode = CommitMode::Explicit);
    p.b.device.claims = Some(Default::default());
    p
}

/// Has `a` send the `len` bytes at `from` to address `to`, by WRITE or into a receive.
fn put(p: &mut Pair, writes: bool, (from, to): (u64, u64), len: u32) {
    if writes {
        p.a.post(SendOp::Write { to: remote(to), immediate: None }, &[sge(from, len)]);
    } else {
        p.b.try_post_receive(0, &[sge(to, 100), sge(to + 100, 5000)]).unwrap();
        p.a.post(SEND, &[sge(from, len)]);
    }
}

fn has(p: &Pair, (from, to): (usize, usize), len: u32) -> bool {
    p.a.device.memory[from..][..len as usize] == p.b.device.memory[to..][..len as usize]
}

#[test]
fn a_later_message_to_the_same_place_waits_for_the_verdict() {
    for (first_writes, second_writes) in
        [(true, true), (true, false), (false, true), (false, false)]
    {
        // The second overlaps only the first's last byte.
        for len in [4, 700] {
            let (mut p, to) = (claiming(), len as usize - 1);
            put(&mut p, first_writes, (10_000, 0), len);
            put(&mut p, second_writes, (20_000, to as u64), len);
            p.wait(ms(1000));
            assert!(has(&p, (10_000, 0), len) && p.b.qp.undecided() == 1);
            p.commit_one();
            p.run();
            assert!(has(&p, (20_000, to), len));
            p.commit_one();
            p.run();
            assert_eq!(p.a.sent(), [Success; 2]);
        }
    }
}

#[test]
fn a_message_keeps_only_the_bytes_that_it_filled() {
    for writes in [true, false] {
        let mut p = claiming();
        put(&mut p, writes, (10_000, 0), 700);
        put(&mut p, writes, (20_000, 700), 700);
        p.run();
        assert!(has(&p, (10_000, 0), 700) && has(&p, (20_000, 700), 700));
        assert_eq!(p.b.qp.undecided(), 2);
    }
}

/// Another queue pair of `b`'s shared queue has an undecided message at address 0.
fn behind_another_queue_pair() -> (Pair, Claim) {
    let (mut p, mut other) = (claiming(), Claim::default());
    let claims = p.b.device.claims.as_mut().unwrap();
    claims.exchange(&mut other, std::iter::once(0..8).collect()).unwrap();
    put(&mut p, true, (10_000, 0), 8);
    (p, other)
}

#[test]
fn a_message_that_waits_for_another_queue_pair_keeps_its_sender_waiting() {
    let (mut p, mut other) = behind_another_queue_pair();
    p.wait(ms(10_000));
    assert!(p.a.sent().is_empty() && !has(&p, (10_000, 0), 8));
    p.b.device.claims.as_mut().unwrap().exchange(&mut other, Claim::default()).unwrap();
    p.b.qp.use_receives(p.b.now, &mut p.b.device);
    p.commit_one();
    p.run();
    assert_eq!(p.a.sent(), [Success]);
}

#[test]
fn that_wait_ends_at_the_hold_limit() {
    let (mut p, _other) = behind_another_queue_pair();
    p.wait(ms(30_000));
    assert!(p.a.sent() == [RemoteOperation] && !has(&p, (10_000, 0), 8));
    assert!(matches!(p.b.device.events[..], [Event::HoldExpired { seen: false, .. }]));
}

#[test]
fn a_connection_that_ends_gives_up_its_claims() {
    let ends: [fn(&mut Endpoint); 3] =
        [Endpoint::hang_up, |b| b.enter(State::Error), |b| b.enter(State::Reset)];
    for end in ends {
        let mut p = claiming();
        put(&mut p, true, (10_000, 0), 8);
        put(&mut p, true, (10_000, 100), 700);
        p.lose_request(3, 1);
        p.run();
        end(&mut p.b);
        assert!(is_unclaimed(&p.b));
    }
}

fn is_unclaimed(end: &Endpoint) -> bool {
    end.device.claims.as_ref().unwrap().is_free(&std::iter::once(0..u64::MAX).collect())
}

#[test]
fn a_staged_write_is_not_published_over_a_later_send() {
    let mut p = claiming();
    p.b.device.stage = Some(Default::default());
    for (writes, from) in [(true, 10_000), (true, 15_000), (false, 20_000)] {
        put(&mut p, writes, (from, 0), 8);
    }
    p.run();
    assert_eq!(p.b.qp.undecided(), 2, "only the SEND waits");
    for from in [10_000, 20_000, 20_000] {
        p.commit_one();
        p.run();
        assert!(has(&p, (from, 0), 8));
    }
    assert!(p.a.sent() == [Success; 3] && is_unclaimed(&p.b));
}

#[test]
fn a_void_arrival_keeps_its_bytes_until_the_program_is_done_with_it() {
    let mut p = claiming();
    put(&mut p, true, (10_000, 0), 8);
    p.run();
    let seq = p.b.poll_arrival().unwrap().seq;
    p.wait(ms(30_000));
    assert!(p.b.qp.state() == State::Error && !is_unclaimed(&p.b));
    assert!(p.b.commit(seq).is_err() && is_unclaimed(&p.b));
}

#[test]
fn a_message_whose_sender_has_stopped_loses_its_place_only_if_another_wants_it() {
    let mut p = claiming();
    p.b.device.claims_are_shared = true;
    put(&mut p, true, (10_000, 0), 700);
    p.lose(|packet| packet.number() > 0);
    p.wait(ms(100_000));
    assert!(p.b.qp.state() == State::Rts && !is_unclaimed(&p.b));
    p.b.device.claims_are_awaited = true;
    p.wait(ms(15_000));
    assert!(p.b.qp.state() == State::Error && is_unclaimed(&p.b));
}
