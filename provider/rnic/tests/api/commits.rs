use std::time::Duration;

use rfx_rnic::limits::MAX_REPLY;
use rfx_rnic::{
    Arrival, CommitMode, Device, Error, Event, Reason, Reply, Status, VerdictError, Work,
};

use crate::{Side, join};

fn write_three(a: &Side, b: &Side) {
    for id in 0..3 {
        a.qp.post(Work::write(&[id], b.memory.remote(id.into())).id(id.into())).unwrap();
    }
}

fn outcomes<const N: usize>(side: &Side) -> [(Status, Option<Reason>); N] {
    [(); N].map(|()| side.completion()).map(|done| (done.status, done.reason))
}

fn stays_quiet(side: &Side) -> bool {
    side.cq.wait(Some(Duration::from_millis(50))).unwrap().is_none()
}

fn with_lone_rejects() -> (Side, Side) {
    let (a, b) = Side::pair(CommitMode::Explicit);
    for side in [&a, &b] {
        side.qp.change_commit_settings(|it| it.lone_rejects = true).unwrap();
    }
    (a, b)
}

const SUCCESS: (Status, Option<Reason>) = (Status::Success, None);
const FLUSHED: (Status, Option<Reason>) = (Status::Flushed, None);

#[test]
fn no_commit_covers_an_arrival_that_someone_else_holds() {
    let commits: [fn(&Side, Arrival); 3] = [
        |_, arrival| arrival.commit().unwrap(),
        |_, arrival| Arrival::commit_all([arrival]).unwrap(),
        |b, arrival| b.qp.commit(arrival.into_seq()).unwrap(),
    ];
    for commit in commits {
        let (a, b) = Side::pair(CommitMode::Explicit);
        write_three(&a, &b);
        let [first, second, third] = [(); 3].map(|()| b.arrival());
        assert_eq!(third.to_vec().unwrap(), [2]);
        assert!(matches!(b.qp.set_commit_mode(CommitMode::Off), Err(Error::Busy(_))));

        commit(&b, second);
        assert!(stays_quiet(&a));
        first.reject(7).unwrap();
        assert_eq!(
            outcomes(&a),
            [(Status::RemoteOperation, Some(Reason::Rejected(7))), FLUSHED, FLUSHED]
        );
        assert!(matches!(third.commit(), Err(Error::Verdict(VerdictError::Void))));
    }
}

#[test]
fn a_reply_comes_with_its_completion_and_one_too_long_commits_nothing() {
    let (a, b) = Side::pair(CommitMode::Explicit);
    a.qp.change_commit_settings(|it| it.replies = true).unwrap();
    write_three(&a, &b);
    let [first, second, third] = [(); 3].map(|()| b.arrival());
    second.commit_with([2; MAX_REPLY]).unwrap();
    first.commit().unwrap();
    assert_eq!(outcomes(&a), [SUCCESS; 2]);
    assert_eq!(a.qp.take_reply(), Some(Reply { id: 1, bytes: vec![2; MAX_REPLY] }));

    let refused = third.commit_with([3; MAX_REPLY + 1]);
    assert!(matches!(refused, Err(Error::Verdict(VerdictError::ReplyTooLong))));
    assert_eq!(outcomes(&a), [(Status::RemoteInvalidRequest, Some(Reason::Dropped))]);
    assert_eq!(a.qp.take_reply(), None);
}

#[test]
fn a_group_commit_covers_its_arrivals_and_none_after() {
    let commits: [fn(&Side, [Arrival; 2]); 2] = [
        |_, [first, second]| Arrival::commit_all([second, first]).unwrap(),
        |b, both| b.qp.commit(both.map(Arrival::into_seq)[1]).unwrap(),
    ];
    for commit in commits {
        let (a, b) = Side::pair(CommitMode::Explicit);
        write_three(&a, &b);
        let [first, second, third] = [(); 3].map(|()| b.arrival());
        commit(&b, [first, second]);
        assert!(outcomes(&a) == [SUCCESS; 2] && stays_quiet(&a));
        third.commit().unwrap();
        assert_eq!(outcomes(&a), [SUCCESS]);
    }
}

#[test]
fn a_dropped_arrival_has_an_unknown_outcome_even_with_lone_rejects() {
    let (a, b) = with_lone_rejects();
    write_three(&a, &b);
    let [first, second, third] = [(); 3].map(|()| b.arrival());
    drop(second);
    assert!(matches!(third.commit(), Err(Error::Verdict(VerdictError::Void))));
    first.commit().unwrap();
    let unknown = (Status::RemoteInvalidRequest, Some(Reason::Dropped));
    assert_eq!(outcomes(&a), [SUCCESS, unknown, FLUSHED]);
}

#[test]
fn a_reject_with_a_reason_out_of_range_still_rejects() {
    let (a, b) = with_lone_rejects();
    write_three(&a, &b);
    let [_, second, third] = [(); 3].map(|()| b.arrival().into_seq());
    assert!(matches!(b.qp.reject(second, u32::MAX), Err(Error::Invalid(_))));
    b.qp.commit(third).unwrap();
    assert_eq!(outcomes(&a), [SUCCESS, (Status::RemoteOperation, None), SUCCESS]);
}

#[test]
fn the_first_message_of_a_connection_gets_its_reason() {
    let (left, right) = Device::pair().unwrap();
    for round in 1..=100 {
        let (a, b) = (Side::new(&left), Side::new(&right));
        b.qp.set_commit_mode(CommitMode::Explicit).unwrap();
        if round % 2 == 0 {
            join(&a.qp, &b.qp)
        } else {
            join(&b.qp, &a.qp)
        }
        a.qp.post(Work::write(b"x", b.memory.remote(0))).unwrap();
        b.arrival().reject(round).unwrap();
        assert_eq!(a.completion().reason, Some(Reason::Rejected(round)));
    }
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
    let [first, _] = [(); 2].map(|()| b.arrival().into_seq());
    b.qp.commit(first).unwrap();
    drop(b);
    let expected = [Status::Success, Status::RemoteInvalidRequest, Status::Flushed];
    assert_eq!([(); 3].map(|()| a.completion().status), expected);
}
