//! Staged regions and digests, with a requester that knows nothing of either.

use super::Case;
use super::connection::Work;
use super::hold::{Arrival, Hold, Terms};
use super::peer::DUE;
use super::verbs::{Op, Status};
use crate::bed::{Fate, Kind};

const RECORD: usize = 20_000;

pub(super) fn cases() -> Vec<Case> {
    let case =
        |name: &str, run: fn(&mut Hold)| Case::held(&format!("staged::{name}"), Terms::UNTOLD, run);
    vec![
        case("commit_and_reject", commit_and_reject),
        case("shadow_limit", shadow_limit),
        case("digests_fall_back_to_reading_back", digests),
        case("retried_read_is_whole", |hold| retried_read(hold, true)).with_relay(),
        case("retried_read_tears_unstaged", |hold| retried_read(hold, false)).with_relay(),
    ]
}

fn stage(hold: &mut Hold, shadow_limit: usize) {
    hold.responder.tell(&format!("stage {shadow_limit}"));
}

/// Checks that `work` arrives, and that no byte of memory has changed.
#[track_caller]
fn expect_staged(hold: &mut Hold, work: &Work) -> Arrival {
    let reply = hold.responder.try_ask(&format!("poll_arrival {}", DUE.as_millis()));
    let Some([seq, _, length, address]) = reply else { panic!("{work:?} never arrived") };
    assert_eq!(length as usize, work.local.len());
    let local = format!("digest {} {length}", work.local.start);
    let shadow = hold.responder.ask::<1>(&format!("digest_at {address} {length}"));
    assert_eq!(shadow, hold.requester.ask(&local), "the shadow of {work:?}");
    hold.verify();
    Arrival(seq)
}

fn commit_and_reject(hold: &mut Hold) {
    stage(hold, 1 << 20);
    for op in [Op::Write, Op::WriteImm] {
        let write = hold.plan(op, RECORD);
        let read = Work { remote: write.remote.clone(), ..hold.plan(Op::Read, RECORD) };
        hold.post_all([&write, &read]);
        let arrival = expect_staged(hold, &write);
        hold.commit(arrival);
        hold.expect_success([&write, &read]);
    }
    let write = hold.plan(Op::Write, RECORD);
    hold.post(&write);
    let arrival = expect_staged(hold, &write);
    hold.reject(arrival);
    hold.expect_failure(&write, Status::RemoteOperation);
    hold.verify();
}

fn shadow_limit(hold: &mut Hold) {
    stage(hold, RECORD);
    let writes = [RECORD, RECORD, RECORD + 1].map(|length| hold.plan(Op::Write, length));
    hold.post_all(&writes);
    for write in &writes[..2] {
        let arrival = expect_staged(hold, write);
        hold.expect_held(write, super::hold::A_WHILE);
        hold.expect_no_arrival();
        hold.commit(arrival);
        hold.expect_sent(write);
    }
    hold.expect_failure(&writes[2], Status::RemoteOperation);
    hold.verify();
}

/// The requester sends no digests, so rfx has only its own half to offer.
fn digests(hold: &mut Hold) {
    hold.responder.tell("digests 1");
    for op in Op::MESSAGES {
        let (work, arrival) = hold.deliver(op, RECORD);
        hold.commit(arrival);
        hold.expect_success([&work]);
    }
    hold.responder.tell("digests 2");
    let write = hold.plan(Op::Write, RECORD);
    hold.post(&write);
    hold.expect_failure(&write, Status::RemoteOperation);
    hold.verify();
}

/// The tail of a READ's response is lost until a WRITE to the same record has been committed.
fn retried_read(hold: &mut Hold, staged: bool) {
    if staged {
        stage(hold, 1 << 20);
    }
    let read = hold.plan(Op::Read, RECORD);
    let write = Work { remote: read.remote.clone(), ..hold.plan(Op::Write, RECORD) };
    let (first, last, commit) = (read.first_psn, read.last_psn, write.last_psn);
    let mut committed = false;
    hold.wire().rule(move |frame| {
        committed |= frame.acknowledges(commit);
        if frame.is_response() && frame.psn != first && !committed {
            Fate::Drop
        } else {
            Fate::Pass
        }
    });
    hold.post_all([&read, &write]);
    let reply = hold.responder.try_ask::<4>(&format!("poll_arrival {}", DUE.as_millis()));
    hold.commit(Arrival(reply.expect("the WRITE never arrived")[0]));
    hold.expect_sent(&read);
    hold.expect_sent(&write);
    let sent = hold.wire().count(|it| it.frame.kind == Kind::ReadResponse && it.frame.psn == last);
    assert!(sent >= 2, "the READ was not retried");

    hold.responder.verify("responder");
    assert_eq!(hold.requester.is_as_expected(), staged, "whether the READ is all old bytes");
}
