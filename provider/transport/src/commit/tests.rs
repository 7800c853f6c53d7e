//! The gate's own check, which no honest responder ever runs into.

use rfx_wire::{Bth, Headers, Mtu, Opcode, Operation, Packet, Qpn, Report, Service};

use super::*;

fn seq(number: u32) -> Seq {
    Seq::start(Psn::default()) + number
}

/// A gate that holds so many polled WRITEs of one packet each, numbered from 1.
fn holding(count: u64) -> Gate {
    let mut gate = Gate::default();
    let settings =
        CommitSettings { mode: CommitMode::Explicit, lone_rejects: true, ..Default::default() };
    gate.configure(settings).unwrap();
    let bth = Bth::new(Opcode::new(Service::Rc, Operation::WriteOnly), Qpn::new(2), Psn::default());
    let headers = Headers::from(Bth { marks: Marks::LONE_REJECT, ..bth });
    for number in 1..=count {
        Packet { headers, payload: &[] }
            .with_view(|packet| gate.pass(Time(0), packet, 1, || Time(0)));
        gate.show(number, true).unwrap();
    }
    gate
}

/// How many packets an ACK, a NAK and a report may each acknowledge.
fn reach(gate: &Gate) -> [usize; 3] {
    let count = |allows: &dyn Fn(u32) -> bool| (0..99).filter(|&number| allows(number)).count();
    [
        count(&|number| gate.allow_ack(seq(number)).is_some()),
        count(&|number| gate.allow_nak(seq(number + 1)).is_some()),
        count(&|number| {
            let page = gate.unconfirmed.page(seq(number + 1), Mtu::B256);
            gate.allow(seq(number), seq(number + 1), page.stops_at).is_some()
        }),
    ]
}

#[test]
fn only_a_verdict_in_its_turn_lets_a_message_be_acknowledged() {
    let mut gate = holding(3);
    gate.decide(2, Verdict::Commit).unwrap();
    gate.release_oldest();
    assert_eq!(reach(&gate), [0; 3]);
    gate.decide(1, Verdict::Commit).unwrap();
    (0..3).for_each(|_| gate.release_oldest());
    assert_eq!(reach(&gate), [2; 3]);
}

#[test]
fn a_packet_that_was_not_executed_is_never_acknowledged() {
    assert_eq!(reach(&Gate::default()), [0; 3]);
}

#[test]
fn closing_acknowledges_nothing_more_wherever_it_claims_to_close() {
    let mut gate = holding(3);
    for _ in 0..2 {
        gate.close(Closed { from: seq(3), nak: None, msn: Msn::default() });
        assert_eq!(reach(&gate), [0; 3]);
    }
}

#[test]
fn a_message_with_a_reply_is_covered_only_by_reports_that_list_it_in_turn() {
    let mut gate = holding(5);
    for number in 1..=5 {
        gate.decide(number, Verdict::Commit).unwrap();
        gate.set_reply(number, &[7; 100]);
        gate.release_oldest();
    }
    assert_eq!(reach(&gate), [0, 0, 2]);
    let page = gate.unconfirmed.page(seq(5), Mtu::B256);
    assert!(gate.allow_report(seq(2), true, page).is_none());
    assert!(gate.allow_report(seq(1), true, page).is_some());
    assert_eq!(reach(&gate), [0, 0, 4]);
    assert_eq!(gate.unconfirmed.page(seq(5), Mtu::B256).from, Some(seq(2)));
    gate.list_again();
    assert_eq!(reach(&gate), [0, 0, 2]);
    gate.confirm(seq(5));
    assert_eq!(reach(&gate), [5; 3]);
}

#[test]
fn a_rejected_message_is_covered_only_by_a_report_that_lists_it() {
    let mut gate = holding(30);
    for number in 1..=30 {
        gate.decide(number, Verdict::Reject(Reason::Rejected(1))).unwrap();
        gate.release_oldest();
    }
    assert_eq!(reach(&gate), [0, 0, Report::MAX_REJECTIONS]);
    gate.confirm(seq(10));
    assert_eq!(reach(&gate), [10, 10, 30]);
}
