use std::time::Duration;

use rfx_rnic::{CommitMode, Error, Event, Status, VerdictError, Work};

use crate::Side;

fn write_three(a: &Side, b: &Side) {
    for id in 0..3 {
        a.qp.post(Work::write(&[id], b.memory.remote(id.into())).id(id.into())).unwrap();
    }
}

#[test]
fn a_commit_covers_the_arrivals_before_it_and_none_after() {
    let (a, b) = Side::pair(CommitMode::Explicit);
    write_three(&a, &b);
    let [first, second, third] = [(); 3].map(|()| b.arrival());
    assert_eq!(third.to_vec().unwrap(), [2]);
    assert!(matches!(b.qp.set_commit_mode(CommitMode::Off), Err(Error::Busy(_))));

    second.commit().unwrap();
    assert!(matches!(first.reject(0), Err(Error::Verdict(VerdictError::Committed))));
    assert_eq!([(); 2].map(|()| a.completion().status), [Status::Success; 2]);
    assert_eq!(a.cq.wait(Some(Duration::from_millis(50))).unwrap(), None);
    third.commit().unwrap();
    assert_eq!(a.completion().status, Status::Success);
}

#[test]
fn a_dropped_arrival_is_rejected_in_its_turn() {
    let (a, b) = Side::pair(CommitMode::Explicit);
    write_three(&a, &b);
    let [_first, second, third] = [(); 3].map(|()| b.arrival());
    drop(second);
    assert!(matches!(third.commit(), Err(Error::Verdict(VerdictError::Void))));
    let expected = [Status::Success, Status::RemoteOperation, Status::Flushed];
    assert_eq!([(); 3].map(|()| a.completion().status), expected);
}

#[test]
fn a_hold_outlasts_the_senders_retries() {
    let (a, b) = Side::pair(CommitMode::Polled);
    b.qp.post_receive(1, [b.memory.slice(..)]).unwrap();
    a.qp.post(Work::send(b"hello")).unwrap();
    let longer = b.qp.peer_wait() + Duration::from_millis(500);
    assert_eq!(a.cq.wait(Some(longer)).unwrap(), None);
    assert_eq!(b.completion().status, Status::Success);
    assert_eq!(a.completion().status, Status::Success);
}

#[test]
fn an_unseen_message_expires_on_both_sides() {
    let (a, b) = Side::pair(CommitMode::Polled);
    b.qp.change_commit_settings(|it| it.hold_limit = Duration::from_millis(20)).unwrap();
    b.qp.post_receive(1, [b.memory.slice(..)]).unwrap();
    assert_eq!(a.run(Work::send(b"hello")), Status::RemoteOperation);
    assert_eq!(b.completion().status, Status::Flushed);
    assert!(matches!(b.qp.failure(), Some(Event::HoldExpired { seen: false, .. })));
}

#[test]
fn closing_right_after_a_commit_keeps_its_ack_and_commits_no_more() {
    let (a, b) = Side::pair(CommitMode::Explicit);
    write_three(&a, &b);
    let [first, second] = [(); 2].map(|()| b.arrival().into_seq());
    assert!(matches!(b.qp.reject(second, 0), Err(Error::Verdict(VerdictError::OutOfTurn))));
    b.qp.commit(first).unwrap();
    drop(b);
    let expected = [Status::Success, Status::RemoteInvalidRequest, Status::Flushed];
    assert_eq!([(); 3].map(|()| a.completion().status), expected);
}
