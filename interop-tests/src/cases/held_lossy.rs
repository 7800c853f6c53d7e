//! The held ACK when chosen frames are lost. Each case checks that they really were.

use std::time::Duration;

use super::connection::Work;
use super::hold::{A_WHILE, Hold, Terms};
use super::verbs::Op;
use super::{Case, held};
use crate::bed::{Fate, Kind, Syndrome};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (label, terms) in [("rnr_retry_7", Terms::RNR_7), ("untold", Terms::UNTOLD)] {
        let mut add = |name: &str, run: fn(&mut Hold)| {
            cases.push(Case::held(&format!("{name}::{label}"), terms, run).with_relay());
        };
        add("packet_lost_behind", |hold| packet_lost_behind(hold, 1));
        add("packet_and_resend_lost_behind", |hold| packet_lost_behind(hold, 2));
        add("last_packet_lost_behind", last_packet_lost_behind);
        add("read_response_lost_before", |hold| response_lost_before(hold, Op::Read, 64, 0));
        add("first_read_response_lost_before", |hold| {
            response_lost_before(hold, Op::Read, 4000, 0)
        });
        add("last_read_response_lost_before", |hold| response_lost_before(hold, Op::Read, 4000, 3));
        add("atomic_response_lost_before", |hold| response_lost_before(hold, Op::FetchAdd, 8, 0));
        add("commit_during_resent_send", |hold| commit_during_retransmission(hold, Op::Send));
        add("commit_during_resent_write", |hold| commit_during_retransmission(hold, Op::Write));
        add("commit_with_ack_lost", commit_with_ack_lost);
        add("reject_with_nak_lost", reject_with_nak_lost);
        add("random_loss", random_loss);
    }
    cases
}

/// The usual sequence NAK for the gap would acknowledge the held message.
fn packet_lost_behind(hold: &mut Hold, times: usize) {
    let (held, arrival) = hold.deliver(Op::Send, 64);
    let behind = [hold.plan(Op::Write, 3000), hold.plan(Op::Send, 64)];
    let lost = behind[0].first_psn + 1;
    hold.wire().drop_next(times, move |frame| frame.is_request(lost));
    hold.post_all(&behind);

    // Without RNR NAKs the responder can ask for one resend; the next has to await the verdict.
    if times == 1 || hold.terms.rnr_retry == Some(7) {
        let [_, last] = behind.each_ref().map(|work| hold.expect_arrival(work));
        hold.expect_held(&held, A_WHILE);
        hold.commit(last);
        hold.expect_success([&held].into_iter().chain(&behind));
    } else {
        expect_drops(hold, times);
        hold.expect_held(&held, A_WHILE);
        hold.commit(arrival);
        hold.expect_sent(&held);
        hold.expect_received(&held);
        commit_as_they_come(hold, &behind);
    }
    expect_drops(hold, times);
}

/// Nothing follows the lost packet, so the responder sees no gap.
fn last_packet_lost_behind(hold: &mut Hold) {
    let (held, arrival) = hold.deliver(Op::Write, 64);
    let behind = hold.plan(Op::Send, 64);
    let lost = behind.last_psn;
    hold.wire().drop_next(1, move |frame| frame.is_request(lost));
    hold.post(&behind);
    expect_drops(hold, 1);

    let early = (hold.terms.rnr_retry == Some(7)).then(|| hold.expect_arrival(&behind));
    hold.expect_held(&held, A_WHILE);
    hold.commit(arrival);
    hold.expect_sent(&held);
    let arrival = early.unwrap_or_else(|| hold.expect_arrival(&behind));
    hold.expect_held(&behind, Duration::ZERO);
    hold.commit(arrival);
    hold.expect_success([&behind]);
}

/// A plain ACK to keep the requester waiting would complete its READ without the data.
fn response_lost_before(hold: &mut Hold, op: Op, length: usize, packet: u32) {
    let (before, held) = (hold.plan(op, length), hold.plan(Op::Write, 64));
    let lost = before.first_psn + packet;
    hold.wire().drop_next(1, move |frame| {
        matches!(frame.kind, Kind::ReadResponse | Kind::AtomicAck) && frame.psn == lost
    });
    // The two requests arrive together, so that the loss comes to light during the hold.
    hold.wire().rule(|_| Fate::Delay);
    hold.post_all([&before, &held]);
    hold.wire().wait_for("the WRITE is sent", |record| record.frame.is_request(held.last_psn));
    hold.wire().release();

    let arrival = hold.expect_arrival(&held);
    hold.expect_success([&before]);
    hold.expect_held(&held, A_WHILE);
    hold.commit(arrival);
    hold.expect_success([&held]);
    expect_drops(hold, 1);
}

/// The commit's ACK reaches a requester that is in the middle of sending the message again.
fn commit_during_retransmission(hold: &mut Hold, op: Op) {
    const PACKETS: usize = 100;
    let length = PACKETS * hold.settings.mtu;
    let (long, next) = (hold.plan(op, length), hold.plan(Op::Send, 64));
    let last = long.last_psn;
    // Hearing nothing, the requester starts over. A few packets on, the relay stalls it.
    let (mut requests, mut committed) = (0, false);
    hold.wire().rule(move |frame| {
        committed |= frame.acknowledges(last);
        requests += usize::from(!frame.is_response());
        match frame.is_response() {
            true if !committed => Fate::Drop,
            false if requests > PACKETS + 4 => Fate::Delay,
            _ => Fate::Pass,
        }
    });
    hold.post(&long);
    let arrival = hold.expect_arrival(&long);
    hold.wire().wait_for("the message is sent again", |record| record.fate == Fate::Delay);
    hold.commit(arrival);
    hold.wire().wait_for("the commit is sent", |record| record.frame.acknowledges(last));
    hold.wire().release();
    hold.expect_success([&long]);

    hold.post(&next);
    commit_as_they_come(hold, &[next]);
}

fn commit_with_ack_lost(hold: &mut Hold) {
    let (work, arrival) = hold.deliver(Op::Send, 3000);
    let psn = work.last_psn;
    hold.wire().drop_next(2, move |frame| frame.acknowledges(psn));
    hold.commit(arrival);
    hold.expect_success([&work]);
    hold.expect_no_arrival();
    expect_drops(hold, 2);
}

/// Any answer to the message behind, other than the same NAK, would turn the reject into success.
fn reject_with_nak_lost(hold: &mut Hold) {
    hold.wire().drop_next(2, |frame| frame.says(Syndrome::Fatal));
    held::reject(hold);
    expect_drops(hold, 2);
}

fn random_loss(hold: &mut Hold) {
    hold.wire().lose_at_random(usize::MAX);
    let enough = (0..100).any(|_| {
        let ops = Op::MESSAGES.repeat(4).into_iter();
        let batch: Vec<_> = ops.map(|op| hold.plan(op, fastrand::usize(..4000))).collect();
        hold.post_all(&batch);
        commit_as_they_come(hold, &batch);
        hold.wire().losses().iter().all(|&lost| lost >= 4)
    });
    assert!(enough, "the relay lost only {:?} frames", hold.wire().losses());
}

/// Commits each message of a posted batch once it has arrived, unacknowledged.
#[track_caller]
fn commit_as_they_come(hold: &mut Hold, batch: &[Work]) {
    for work in batch {
        let arrival = hold.expect_arrival(work);
        hold.expect_held(work, Duration::ZERO);
        hold.commit(arrival);
        hold.expect_sent(work);
        hold.expect_received(work);
    }
    hold.expect_no_arrival();
    hold.verify();
}

#[track_caller]
fn expect_drops(hold: &Hold, count: usize) {
    let what = format!("{count} frames are dropped");
    crate::wait_until(&what, || hold.wire().losses().iter().sum::<usize>() == count);
}
