//! Every fatal NAK and failed completion.

use rfx_wire::Operation::*;
use rfx_wire::{Opcode, Reth};

use super::prelude::*;

/// Posts `op` between two good WRITEs, and checks that it ends the connection and touches nothing.
fn assert_refused(mut p: Pair, op: SendOp, len: u32, status: Status, event: Event) {
    let before = (p.a.device.memory.clone(), p.b.device.memory.clone());
    p.b.expect(1, 8);
    p.a.post(SEND, &[]);
    p.a.post(op, &[sge(0, len)]);
    p.a.write(0, 8);
    p.run();
    assert_eq!(p.a.sent(), [Success, status, Flushed], "{op:?}");
    assert_eq!(p.b.device.events, [event]);
    assert_eq!([p.a.qp.state(), p.b.qp.state()], [State::Error; 2]);
    assert!(before == (p.a.device.memory, p.b.device.memory), "{op:?} touched memory");
}

fn write(to: Remote) -> SendOp {
    SendOp::Write { to, immediate: None }
}

fn add(at: Remote) -> SendOp {
    SendOp::Atomic { at, op: Atomic::FetchAdd(1) }
}

#[test]
fn a_wrong_key_range_or_right_touches_no_memory() {
    let refused =
        |op, len| assert_refused(Pair::new(), op, len, RemoteAccess, Event::AccessViolation);
    let no_key = Remote { addr: 0, key: NO_KEY };
    for place in [no_key, remote(MEMORY as u64 - 599), remote(u64::MAX - 7)] {
        refused(write(place), 600);
        refused(SendOp::Read { from: place }, 600);
    }
    let read_only = Remote { addr: 0, key: READ_ONLY };
    refused(write(read_only), 8);
    for place in [no_key, read_only, remote(MEMORY as u64)] {
        refused(add(place), 8);
    }
}

#[test]
fn what_the_queue_pair_does_not_allow_is_invalid() {
    let refused = |params, op| {
        assert_refused(Pair::with(params), op, 8, RemoteInvalidRequest, Event::InvalidRequest);
    };
    let without = |right| Params { access: Access::all() - right, ..params() };
    refused(without(Access::REMOTE_WRITE), write(remote(0)));
    refused(without(Access::REMOTE_READ), SendOp::Read { from: remote(0) });
    refused(without(Access::REMOTE_ATOMIC), add(remote(0)));
    refused(Params { max_dest_rd_atomic: 0, ..params() }, add(remote(0)));
    refused(params(), add(remote(4)));
}

#[test]
fn an_empty_message_needs_no_key() {
    let mut p = Pair::new();
    let nowhere = Remote { addr: u64::MAX, key: NO_KEY };
    p.a.post(write(nowhere), &[]);
    p.a.post(SendOp::Read { from: nowhere }, &[]);
    p.run();
    assert_eq!(p.a.sent(), [Success; 2]);
}

#[test]
fn a_malformed_message_is_invalid() {
    // Each packet's operation, payload length, and the length in its RETH.
    let cases: [&[(Operation, usize, Option<u32>)]; 12] = [
        &[(SendMiddle, 256, None)],
        &[(SendFirst, 252, None)],
        &[(SendOnly, 260, None)],
        &[(SendFirst, 256, None), (SendLast, 0, None)],
        &[(SendFirst, 256, None), (SendOnly, 8, None)],
        &[(SendFirst, 256, None), (WriteLast, 8, None)],
        &[(SendFirst, 256, None), (ReadRequest, 0, Some(8))],
        &[(WriteOnly, 8, Some(4))],
        &[(WriteFirst, 256, Some(600)), (WriteLast, 8, None)],
        &[(ReadRequest, 8, Some(8))],
        &[(ReadRequest, 0, Some(u32::MAX))],
        &[(AtomicWrite, 4, Some(4))],
    ];
    for case in cases {
        let mut p = Pair::new();
        p.b.expect(1, 1000);
        let mut answers = Vec::new();
        for (i, &(operation, len, whole)) in (0..).zip(case) {
            let mut request = Owned::new(operation, START + i, &vec![0; len]);
            request.headers.reth = whole.map(|len| Reth { addr: 0, rkey: KEY, len });
            answers.extend(p.ask(&request));
        }
        assert_eq!(answers, [Answer::Nak(Nak::InvalidRequest, case.len() as i32 - 1)], "{case:?}");
        assert_eq!((p.b.received(), p.b.device.writes.len()), (vec![Flushed], case.len() - 1));
    }
}

#[test]
fn a_reserved_opcode_is_invalid_and_another_services_is_dropped() {
    let mut p = Pair::new();
    let mut request = Owned::new(SendOnly, START, &[]);
    for (opcode, answer) in [(0x24, None), (0x81, None), (0x1f, Some(Nak::InvalidRequest))] {
        request.headers.bth.opcode = Opcode(opcode);
        assert_eq!(p.ask(&request).pop(), answer.map(|nak| Answer::Nak(nak, 0)));
    }
}

#[test]
fn a_send_that_is_too_long_stays_inside_its_receive() {
    let mut p = Pair::new();
    p.b.expect(2, 300);
    p.a.send(301);
    p.run();
    assert_eq!(
        (p.a.sent(), p.b.received()),
        (vec![RemoteInvalidRequest], vec![LocalLength, Flushed])
    );
    assert!(p.b.device.writes.iter().all(|range| range.end <= 300));
}

#[test]
fn a_receive_in_read_only_memory_is_the_responders_fault() {
    let mut p = Pair::new();
    p.b.try_post_receive(0, &[Sge { key: READ_ONLY, ..sge(0, 8) }]).unwrap();
    p.a.send(8);
    p.run();
    assert_eq!((p.a.sent(), p.b.received()), (vec![RemoteOperation], vec![LocalProtection]));
    assert_eq!(p.b.device.writes, []);
}

#[test]
fn a_bad_local_buffer_fails_in_its_turn_and_sends_nothing() {
    let mut p = Pair::new();
    p.a.write(0, 8);
    p.a.post(write(remote(0)), &[sge(0, 600), Sge { key: NO_KEY, ..sge(0, 8) }]);
    p.a.write(0, 8);
    p.run();
    assert_eq!(p.a.sent(), [Success, LocalProtection, Flushed]);
    assert_eq!(p.request_numbers(), [0]);
}

#[test]
fn a_bad_buffer_for_a_result_fails_when_that_arrives() {
    let missing = Remote { key: NO_KEY, ..remote(0) };
    for (from, status) in [(remote(0), LocalProtection), (missing, RemoteAccess)] {
        for op in [SendOp::Read { from }, add(from)] {
            let mut p = Pair::new();
            p.a.write(0, 8);
            p.a.post(op, &[Sge { key: READ_ONLY, ..sge(0, 8) }]);
            p.a.write(0, 8);
            p.run();
            assert_eq!(p.a.sent(), [Success, status, Flushed]);
        }
    }
}

#[test]
fn memory_that_goes_away_under_a_read_fails_it() {
    for (at_responder, status) in [(true, RemoteAccess), (false, LocalProtection)] {
        let mut p = Pair::new();
        p.a.read(0, 600);
        p.burst(true);
        (p.b.device.deregistered, p.a.device.deregistered) = (at_responder, !at_responder);
        p.run();
        assert_eq!(p.a.sent(), [status]);
    }
}

#[test]
fn a_response_that_does_not_fit_is_bad() {
    let read = SendOp::Read { from: remote(0) };
    let cases = [
        (read, ReadResponseOnly, 4),
        (read, ReadResponseOnly, 12),
        (read, ReadResponseFirst, 8),
        (add(remote(0)), ReadResponseOnly, 8),
        (SEND, ReadResponseOnly, 8),
    ];
    for (op, operation, len) in cases {
        let mut p = Pair::new();
        p.lose(|_| true);
        p.a.post(op, &[sge(0, 8)]);
        p.run();
        p.a.receive(&Owned::new(operation, START, &vec![0; len]).packet());
        assert_eq!((p.a.sent(), p.a.device.writes), (vec![BadResponse], vec![]));
    }
}

#[test]
fn a_lost_fatal_nak_is_repeated() {
    let mut p = Pair::new();
    p.lose_answer(Answer::Nak(Nak::RemoteAccess, 0), 2);
    p.a.post(write(Remote { addr: 0, key: NO_KEY }), &[sge(0, 8)]);
    p.wait(ms(200));
    assert_eq!(p.a.sent(), [RemoteAccess]);
}

#[test]
fn a_receive_that_cannot_be_reported_is_not_acknowledged() {
    let mut p = Pair::new();
    p.b.expect(1, 8);
    p.b.device.queues_are_full = true;
    p.a.send(8);
    p.run();
    assert_eq!((p.a.sent(), p.b.device.events), (vec![RemoteOperation], vec![Event::Fatal]));
}

#[test]
fn a_send_that_cannot_be_reported_is_fatal() {
    let mut p = Pair::new();
    p.a.device.queues_are_full = true;
    p.a.write(0, 8);
    p.run();
    assert_eq!((p.a.qp.state(), p.a.device.events), (State::Error, vec![Event::Fatal]));
}
