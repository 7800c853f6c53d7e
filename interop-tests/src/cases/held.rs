//! The held ACK on a clean wire: an unmodified requester's success means "committed".

use std::time::{Duration, Instant};

use super::Case;
use super::hold::{A_WHILE, Arrival, Hold, Terms};
use super::peer::DUE;
use super::verbs::{Mode, Op, Status};

/// Well over the 1.9 s after which the requester gives up on a silent responder.
const LONG_HOLD: Duration = Duration::from_secs(5);

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for op in [Op::Send, Op::Write] {
        for rnr_retry in [7, 0] {
            let terms = Terms { rnr_retry: Some(rnr_retry), ..Terms::UNTOLD };
            let name = format!("{}_for_5_s_with_rnr_retry_{rnr_retry}", op.name());
            cases.push(Case::held(&name, terms, move |hold| long_hold(hold, op)));
        }
    }
    let polled = Terms { mode: Mode::Polled, ..Terms::UNTOLD };
    let brief = Terms { limit: Duration::from_secs(3), ..Terms::UNTOLD };
    cases.extend([
        Case::held("until_polled", polled, until_polled),
        Case::held("every_length", Terms::UNTOLD, every_length),
        Case::held("many_at_once", Terms::UNTOLD, many_at_once),
        Case::held("read_behind", Terms::UNTOLD, |hold| request_behind(hold, Op::Read, 5000)),
        Case::held("atomic_behind", Terms::UNTOLD, |hold| request_behind(hold, Op::FetchAdd, 8)),
        Case::held("fatal_error_behind", Terms::UNTOLD, fatal_error_behind),
        Case::held("missing_receive_behind", Terms::RNR_7, missing_receive_behind),
        Case::held("reject", Terms::UNTOLD, reject),
        Case::held("limit_when_unseen", brief, limit_when_unseen),
        Case::held("limit_when_seen", brief, limit_when_seen),
        Case::held("receiver_killed", Terms::UNTOLD, receiver_killed),
        Case::held("receiver_commits_and_exits", Terms::UNTOLD, receiver_commits_and_exits),
    ]);
    cases
}

fn long_hold(hold: &mut Hold, op: Op) {
    let (work, arrival) = hold.deliver(op, 3000);
    hold.expect_held(&work, LONG_HOLD);
    hold.commit(arrival);
    hold.expect_success([&work]);
    hold.expect_no_arrival();
}

fn until_polled(hold: &mut Hold) {
    for op in [Op::Send, Op::WriteImm] {
        let work = hold.plan(op, 3000);
        hold.post(&work);
        hold.expect_held(&work, A_WHILE);
        hold.expect_received(&work);
        hold.expect_sent(&work);
        hold.verify();
    }
}

/// The longest outgrows rxe's window, and arrives only if all but its last packet are acknowledged.
fn every_length(hold: &mut Hold) {
    for op in Op::MESSAGES {
        for length in [0, 1, 1023, 1024, 1025, 300_000] {
            let (work, arrival) = hold.deliver(op, length);
            hold.expect_held(&work, Duration::from_millis(40));
            hold.commit(arrival);
            hold.expect_success([&work]);
        }
        hold.reconnect();
        hold.relay().inspect(|relay| relay.reset());
    }
}

/// Each commit completes exactly the messages up to its own.
fn many_at_once(hold: &mut Hold) {
    let ops = Op::MESSAGES.repeat(12).into_iter().enumerate();
    let batch: Vec<_> = ops.map(|(index, op)| hold.plan(op, index * 40)).collect();
    hold.post_all(&batch);
    let arrivals: Vec<_> = batch.iter().map(|work| hold.expect_arrival(work)).collect();
    for step in [0..1, 1..2, 2..19, 19..47, 47..48] {
        hold.expect_held(&batch[step.start], A_WHILE / 2);
        hold.commit(arrivals[step.end - 1]);
        hold.expect_success(&batch[step]);
    }
}

/// The response to a READ or an atomic would acknowledge the held message, so it has to wait.
fn request_behind(hold: &mut Hold, op: Op, length: usize) {
    let (held, arrival) = hold.deliver(Op::Write, 64);
    let behind = hold.plan(op, length);
    hold.post(&behind);
    hold.expect_held(&held, A_WHILE);
    hold.commit(arrival);
    hold.expect_success([&held, &behind]);

    let (held, arrival) = hold.deliver(Op::Write, 64);
    let behind = hold.plan(op, length);
    hold.post(&behind);
    hold.expect_held(&held, A_WHILE);
    hold.reject(arrival);
    hold.expect_failure(&held, Status::RemoteOperation);
    hold.expect_failure(&behind, Status::Flushed);
    hold.verify();
}

fn fatal_error_behind(hold: &mut Hold) {
    let (held, arrival) = hold.deliver(Op::Write, 64);
    let mut bad = hold.plan(Op::Write, 64);
    bad.rkey ^= 0x55;
    hold.post(&bad);
    hold.expect_held(&held, A_WHILE);
    hold.commit(arrival);
    hold.expect_sent(&held);
    hold.expect_failure(&bad, Status::RemoteAccess);
    hold.verify();
}

/// An RNR NAK for the later message would acknowledge the held one too.
fn missing_receive_behind(hold: &mut Hold) {
    let (held, arrival) = hold.deliver(Op::Write, 64);
    let early = hold.plan_unprepared(Op::Send, 64);
    hold.post(&early);
    hold.expect_held(&held, A_WHILE);
    hold.commit(arrival);
    hold.expect_success([&held]);
    hold.prepare(&early);
    let arrival = hold.expect_arrival(&early);
    hold.commit(arrival);
    hold.expect_success([&early]);
}

/// Commits one message and rejects the next, with a third behind them.
pub(super) fn reject(hold: &mut Hold) {
    let (accepted, first) = hold.deliver(Op::Write, 3000);
    let (refused, second) = hold.deliver(Op::Write, 3000);
    let (void, Arrival(third)) = hold.deliver(Op::Send, 3000);
    hold.commit(first);
    hold.reject(second);
    hold.expect_sent(&accepted);
    hold.expect_failure(&refused, Status::RemoteOperation);
    hold.expect_failure(&void, Status::Flushed);
    hold.expect_held(&refused, Duration::ZERO);
    expect_too_late(hold, third);
    expect_flushed_receive(hold);
    hold.verify();
}

fn limit_when_unseen(hold: &mut Hold) {
    let work = hold.plan(Op::Send, 64);
    let posted = Instant::now();
    hold.post(&work);
    hold.expect_failure(&work, Status::RemoteOperation);
    assert!(posted.elapsed() >= hold.terms.limit, "the hold expired early");
    hold.expect_no_arrival();
    expect_flushed_receive(hold);
}

/// The program may have acted on the message, so the requester must not hear "not committed".
fn limit_when_seen(hold: &mut Hold) {
    let posted = Instant::now();
    let (work, Arrival(seq)) = hold.deliver(Op::Write, 64);
    hold.expect_failure(&work, Status::RemoteInvalidRequest);
    assert!(posted.elapsed() >= hold.terms.limit, "the hold expired early");
    expect_too_late(hold, seq);
    hold.expect_held(&work, Duration::ZERO);
}

/// This also shows that the requester does give up when nothing keeps it waiting.
fn receiver_killed(hold: &mut Hold) {
    let (work, _) = hold.deliver(Op::Write, 3000);
    hold.expect_held(&work, A_WHILE);
    hold.responder.process.kill();
    hold.expect_failure(&work, Status::RetriesExceeded);
    hold.expect_held(&work, Duration::ZERO);
}

fn receiver_commits_and_exits(hold: &mut Hold) {
    let (work, Arrival(seq)) = hold.deliver(Op::Write, 3000);
    hold.responder.process.send_line(&format!("commit_and_exit {seq}"));
    hold.responder.process.succeed();
    hold.expect_sent(&work);
}

#[track_caller]
fn expect_too_late(hold: &mut Hold, seq: u64) {
    let errno = hold.responder.ask(&format!("commit {seq}"));
    assert_eq!(errno, [libc::ECANCELED as u64], "a late rfxdv_commit's errno");
}

#[track_caller]
fn expect_flushed_receive(hold: &mut Hold) {
    let status = hold.responder.poll_recv(DUE).map(|completion| completion.status);
    assert_eq!(status, Some(Status::Flushed), "the receive of a message that was not committed");
}
