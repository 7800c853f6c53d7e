//! Plain RC, with rfx at either end, on a clean wire and on one that loses frames.

use std::time::Duration;

use super::connection::{Connection, Role, Settings, Work};
use super::verbs::{Op, Status, access};
use super::{Case, Conditions};
use crate::bed::{Bed, Fate, Frame, Ip, Kind, Psn, Syndrome};

/// More packets than rxe keeps in flight.
const MANY_PACKETS: usize = 140;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for conditions in Conditions::all() {
        let mut add = |name: &str, round: Box<dyn Fn(&mut Connection) + Send>| {
            cases.push(conditions.case(name, move |bed| repeat(bed, conditions, &round)));
        };
        for op in Op::MESSAGES.into_iter().chain([Op::Read]) {
            add(op.name(), Box::new(move |connection| every_length(connection, op)));
        }
        add("atomics", Box::new(atomics));
        add("path_mtus", Box::new(path_mtus));
        add("psn_wrap", Box::new(psn_wrap));
        add("rnr", Box::new(rnr));
        add("access_errors", Box::new(access_errors));
        if conditions.lossy && conditions.ip == Ip::V4 && conditions.role == Role::Responder {
            let run = move |bed: &Bed| empty_read_again(bed, conditions);
            cases.push(conditions.case("empty_read_again", run));
        }
    }
    cases
}

/// Plays `round` once, or under loss until frames have really been lost in both directions.
fn repeat(bed: &Bed, Conditions { role, ip, lossy }: Conditions, round: &dyn Fn(&mut Connection)) {
    let mut connection = Connection::open(bed, role, ip);
    let Some(relay) = connection.relay().filter(|_| lossy) else { return round(&mut connection) };
    connection.usual = Settings::PERSISTENT;
    relay.lose_at_random(usize::MAX);
    let enough = (0..500).any(|_| {
        round(&mut connection);
        relay.losses().iter().all(|&lost| lost >= 2)
    });
    assert!(enough, "the relay lost only {:?} frames", relay.losses());
}

fn every_length(connection: &mut Connection, op: Op) {
    connection.connect(connection.defaults());
    let mtu = connection.settings.mtu;
    let lengths = [0, 1, mtu - 1, mtu, mtu + 1, MANY_PACKETS * mtu + 3];
    let apart = op == Op::Read && connection.role == Role::Requester;
    let lengths = &lengths[usize::from(apart)..];
    let batch: Vec<_> = lengths.iter().map(|&length| connection.plan(op, length)).collect();
    connection.perform(&batch);
    assert_eq!(connection.responder.poll_recv(Duration::ZERO), None, "a message came twice");
    if apart {
        empty_read(connection);
    }
}

/// rxe 6.12 ignores the duplicate of an empty READ, so nothing recovers from losing its response.
fn empty_read(connection: &mut Connection) {
    let read = connection.plan(Op::Read, 0);
    connection.post(&read);
    expect_unless_unanswered(connection, &read, Status::Success);
    connection.verify();
}

/// Checks the status of `work`. A timeout is excused only if the relay dropped its final answer.
#[track_caller]
fn expect_unless_unanswered(connection: &mut Connection, work: &Work, status: Status) {
    let outcome = connection.next_completion(work).status;
    let is_answer = |frame: &Frame| {
        let is_final = frame.says(Syndrome::Fatal) || frame.kind == Kind::ReadResponse;
        is_final && frame.psn == work.first_psn
    };
    let lost = connection.relay().is_some_and(|relay| {
        relay.count(|record| record.fate == Fate::Drop && is_answer(&record.frame)) > 0
    });
    let excused = lost && outcome == Status::RetriesExceeded;
    assert!(outcome == status || excused, "{work:?} ended with {outcome:?}, not {status:?}");
}

/// rfx answers the duplicate of an empty READ, which random loss seldom brings about.
fn empty_read_again(bed: &Bed, Conditions { role, ip, .. }: Conditions) {
    let mut connection = Connection::open(bed, role, ip);
    let relay = connection.relay().expect("a lossy case has a relay");
    relay.drop_next(1, Frame::is_response);
    connection.connect(connection.defaults());
    let read = connection.plan(Op::Read, 0);
    connection.perform(&[read]);
    assert_eq!(relay.losses().iter().sum::<usize>(), 1, "the response was not lost");
}

/// A run of atomics on one word, where each result shows that those before it ran exactly once.
fn atomics(connection: &mut Connection) {
    connection.connect(connection.defaults());
    let swaps = connection.plan(Op::CompareSwap, 8);
    let mut batch = vec![swaps.clone()];
    for op in Op::ATOMICS.repeat(8) {
        // These comparisons fail, being made for another word.
        batch.push(Work { remote: swaps.remote.clone(), ..connection.plan(op, 8) });
    }
    connection.perform(&batch);
}

fn path_mtus(connection: &mut Connection) {
    let largest = connection.requester.device.mtu.min(connection.responder.device.mtu);
    for mtu in [256, 512, 1024, 2048, 4096].into_iter().filter(|&mtu| mtu <= largest) {
        connection.connect(Settings { mtu, ..connection.defaults() });
        let batch = [Op::Send, Op::WriteImm, Op::Read].map(|op| connection.plan(op, 3 * mtu + 1));
        connection.perform(&batch);
    }
}

/// The PSN wraps inside each kind of message, and between two.
fn psn_wrap(connection: &mut Connection) {
    for (op, length) in [(Op::Send, 8000), (Op::Write, 8000), (Op::Read, 8000), (Op::FetchAdd, 8)] {
        connection.connect(Settings { psn: Psn(0) - 3, ..connection.defaults() });
        let batch = [(); 5].map(|()| connection.plan(op, length));
        connection.perform(&batch);
    }
}

/// A message waits for its receive for as long as `rnr_retry` allows.
fn rnr(connection: &mut Connection) {
    for (op, length) in [(Op::Send, 64), (Op::SendImm, 5000), (Op::WriteImm, 5000)] {
        connection.connect(connection.defaults());
        let (early, behind) =
            (connection.plan_unprepared(op, length), connection.plan(Op::Write, 64));
        connection.post_all([&early, &behind]);
        if let Some(relay) = connection.relay() {
            let psn = if op.is_write() { early.last_psn } else { early.first_psn };
            relay.wait_for("an RNR NAK is sent", |record| {
                record.frame.says(Syndrome::NotReady) && record.frame.psn == psn
            });
        }
        connection.expect_silence(Duration::from_millis(50));
        connection.prepare(&early);
        connection.expect_success([&early, &behind]);
    }

    connection.connect(Settings { rnr_retry: 2, ..connection.defaults() });
    let refused = connection.plan_unprepared(Op::Send, 64);
    connection.post(&refused);
    connection.expect_failure(&refused, Status::RnrRetriesExceeded);
    connection.verify();
}

/// Each bad request gets its own error, flushes the work behind it, and touches no memory.
fn access_errors(connection: &mut Connection) {
    let targets = [
        (Op::Write, 3000, access::WRITE),
        (Op::Read, 3000, access::READ),
        (Op::FetchAdd, 8, access::ATOMIC),
    ];
    for (op, length, right) in targets {
        refuse(connection, op, length, Status::RemoteAccess, |_, work| work.rkey ^= 0x55);
        refuse(connection, op, length, Status::RemoteAccess, |connection, work| {
            work.rkey = connection.responder.register(&work.remote, access::ALL & !right);
        });
        refuse(connection, op, length, Status::RemoteAccess, |connection, work| {
            let all_but_the_last_byte = work.remote.start..work.remote.end - 1;
            work.rkey = connection.responder.register(&all_but_the_last_byte, access::ALL);
        });
    }
    // One byte too long for its receive. Only rfx is held to the standard's answer: rxe reports
    // an operational error instead.
    if connection.role == Role::Responder {
        refuse(connection, Op::Send, 64, Status::RemoteInvalidRequest, |_, work| {
            work.local.end += 1
        });
    }
}

#[track_caller]
fn refuse(
    connection: &mut Connection,
    op: Op,
    length: usize,
    status: Status,
    spoil: impl FnOnce(&mut Connection, &mut Work),
) {
    connection.connect(Settings { retry_cnt: 6, ..connection.defaults() });
    let good = [Op::Write, Op::Read].map(|op| connection.plan(op, 8000));
    connection.perform(&good);

    let (mut bad, behind) = (connection.plan(op, length), connection.plan(Op::Write, 64));
    spoil(connection, &mut bad);
    connection.post_all([&bad, &behind]);
    // A responder need not repeat a fatal NAK.
    expect_unless_unanswered(connection, &bad, status);
    connection.expect_failure(&behind, Status::Flushed);
    if op == Op::Send {
        // What fits the receive may have been placed.
        connection.responder.scramble(&bad.remote);
    }
    connection.verify();
}
