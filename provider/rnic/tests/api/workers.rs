//! Queues that different workers have, and what outlives a queue pair.

use std::thread;

use rfx_rnic::{Attributes, Error, State, VerdictError};

use super::*;

/// A queue pair that completes its sends in `send_cq`, and is connected to a new one of `peer`.
fn add_qp(side: &Side, send_cq: &CompletionQueue, peer: &Side) -> [QueuePair; 2] {
    let near = side.domain.queue_pair(&QpOptions::new(send_cq, &side.cq)).unwrap();
    let far = peer.domain.queue_pair(&QpOptions::new(&peer.cq, &peer.cq)).unwrap();
    join(&near, &far);
    [near, far]
}

#[test]
fn a_queue_that_two_workers_come_to_share_keeps_its_entries_and_their_order() {
    const EACH: u64 = 500;
    let (left, right) = Device::pair().unwrap();
    // New queues go to the workers in turn.
    let [(a, a_peer), (b, b_peer)] =
        [(); 2].map(|()| Side::connect(&left, &right, CommitMode::Off));
    a.qp.post(Work::write(b"x", a_peer.memory.remote(0)).id(0)).unwrap();
    a.qp.post(Work::write(b"x", a_peer.memory.remote(0)).id(1)).unwrap();
    assert_eq!(a.completion().id, 0);
    let [other, _far] = add_qp(&b, &a.cq, &b_peer);

    let mut next = [1, 0];
    thread::scope(|scope| {
        for (qp, peer, first) in [(&a.qp, &a_peer, 2), (&other, &b_peer, 0)] {
            scope.spawn(move || {
                for id in first..EACH {
                    let post = || qp.post(Work::write(b"x", peer.memory.remote(0)).id(id));
                    while matches!(post(), Err(Error::QueueFull)) {
                        thread::yield_now();
                    }
                }
            });
        }
        while next != [EACH; 2] {
            let done = a.completion();
            let next = &mut next[usize::from(done.qpn == other.qpn())];
            assert_eq!((done.status, done.id), (Status::Success, *next));
            *next += 1;
        }
    });
}

#[test]
fn a_poll_of_one_queue_keeps_another_workers_long_message_going() {
    let (left, right) = Device::pair().unwrap();
    let [(a, _), (b, peer)] = [(); 2].map(|()| Side::connect(&left, &right, CommitMode::Off));
    b.memory.write(0, &pattern(1 << 20)).unwrap();
    b.qp.post(Work::write(b.memory.slice(..), peer.memory.remote(0))).unwrap();
    let start = std::time::Instant::now();
    while peer.memory.to_vec((1 << 20) - 8..).unwrap() == [0; 8] {
        assert!(a.cq.poll_one().unwrap().is_none() && Some(start.elapsed()) < PATIENCE);
    }
    assert_eq!(peer.memory.to_vec(..).unwrap(), pattern(1 << 20));
}

#[test]
fn a_reset_takes_only_its_own_completions_out_and_frees_their_room() {
    let (a, b) = Side::pair(CommitMode::Off);
    let [other, _far] = add_qp(&a, &a.cq, &b);
    let to = |state| {
        let mut attributes = Attributes::default();
        attributes.state = Some(state);
        attributes
    };
    for qp in [&a.qp, &other] {
        qp.modify(&to(State::Error)).unwrap();
    }
    for id in 0..3 {
        [&a.qp, &other].iter().for_each(|qp| qp.post_receive(id, []).unwrap());
    }
    a.qp.modify(&to(State::Reset)).unwrap();
    a.cq.resize(3).unwrap();
    let left: Vec<_> = std::iter::from_fn(|| a.cq.poll_one().unwrap()).collect();
    assert!(left.iter().map(|done| (done.qpn, done.id)).eq((0..3).map(|id| (other.qpn(), id))));
}

#[test]
fn an_arrival_that_outlives_its_queue_pair_decides_nothing_of_a_later_one() {
    let (a, b) = Side::pair(CommitMode::Explicit);
    a.qp.post(Work::write(b"old", b.memory.remote(0))).unwrap();
    let old = b.arrival();
    drop(b.qp);

    let near = a.domain.queue_pair(&QpOptions::new(&a.cq, &a.cq)).unwrap();
    let far = b.domain.queue_pair(&QpOptions::new(&b.cq, &b.cq)).unwrap();
    far.set_commit_mode(CommitMode::Explicit).unwrap();
    join(&near, &far);
    near.post(Work::write(b"new", b.memory.remote(8))).unwrap();
    let new = b.cq.wait_arrival(PATIENCE).unwrap();
    assert_eq!(new.seq(), old.seq());
    assert!(matches!(old.commit(), Err(Error::Verdict(VerdictError::Void))));
    assert_eq!(far.undecided(), 1);
}
