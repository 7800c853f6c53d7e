//! Every operation, when nothing goes wrong.

use rfx_wire::Mtu;
use rfx_wire::Operation::*;

use super::prelude::*;

const LENGTHS: [u32; 7] = [0, 1, MTU - 1, MTU, MTU + 1, 3 * MTU, 300 * MTU + 5];

#[test]
fn sends_arrive_whole() {
    for (len, immediate) in LENGTHS.into_iter().flat_map(|len| [(len, None), (len, Some(7))]) {
        let mut p = Pair::new();
        p.b.expect(1, len);
        p.a.post(SendOp::Send { immediate }, &[sge(0, len)]);
        p.run();
        let got = p.b.poll_receive().unwrap();
        assert_eq!((got.kind, got.status), (Kind::Receive, Success));
        assert_eq!((got.len, got.immediate), (len, immediate));
        assert_eq!(p.a.sent(), [Success]);
        assert!(p.agree(0, len) && !p.agree(len as usize, 4));
    }
}

#[test]
fn writes_land_and_only_an_immediate_takes_a_receive() {
    for (len, immediate) in LENGTHS.into_iter().flat_map(|len| [(len, None), (len, Some(7))]) {
        let mut p = Pair::new();
        p.b.expect(1, 0);
        p.a.post(SendOp::Write { to: remote(9), immediate }, &[sge(9, len)]);
        p.run();
        let got = p.b.poll_receive().map(|got| (got.kind, got.len, got.immediate));
        assert_eq!(got, immediate.map(|_| (Kind::ReceiveWrite, len, immediate)));
        assert_eq!(p.a.sent(), [Success]);
        assert!(p.agree(9, len) && !p.agree(5, 4) && !p.agree(9 + len as usize, 4));
    }
}

#[test]
fn reads_fetch_at_every_mtu() {
    for (len, mtu) in LENGTHS.into_iter().flat_map(|len| Mtu::ALL.map(|mtu| (len, mtu))) {
        let mut p = Pair::with(Params { mtu, ..params() });
        p.a.read(9, len);
        p.run();
        let got = p.a.device.sends[0];
        assert_eq!((got.kind, got.status, got.len), (Kind::Read, Success, len));
        assert!(p.agree(9, len) && p.b.device.writes.is_empty());
        assert_eq!(p.answers().len() as u32, mtu.packets(len));
    }
}

#[test]
fn atomics_return_what_they_found() {
    let mut p = Pair::new();
    p.b.device.memory[..8].copy_from_slice(&u64::MAX.to_ne_bytes());
    let swap = |compare, swap| Atomic::CompareSwap { compare, swap };
    for (i, op) in (0..).zip([Atomic::FetchAdd(6), swap(4, 8), swap(5, 9)]) {
        p.a.post(SendOp::Atomic { at: remote(0), op }, &[sge(8 * i, 8)]);
    }
    p.run();
    let kinds: Vec<_> = p.a.device.sends.iter().map(|completion| completion.kind).collect();
    assert_eq!(kinds, [Kind::FetchAdd, Kind::CompareSwap, Kind::CompareSwap]);
    assert_eq!([0, 8, 16].map(|addr| p.a.device.word(addr)), [u64::MAX, 5, 5]);
    assert_eq!(p.b.device.word(0), 9);
}

#[test]
fn opcodes_psns_and_msns_are_the_architectures() {
    let mut p = Pair::new();
    p.b.expect(1, 600);
    p.a.send(600);
    p.a.read(0, 600);
    p.a.write(0, 300);
    p.run();
    let requests: Vec<_> = p.requests().iter().map(|r| (r.operation(), r.psn().get())).collect();
    let sent = [(SendFirst, 0xff_fffe), (SendMiddle, 0xff_ffff), (SendLast, 0)];
    assert_eq!(requests, [sent, [(ReadRequest, 1), (WriteFirst, 4), (WriteLast, 5)]].concat());
    let brief = |r: &Owned| (r.operation(), r.psn().get(), r.headers.aeth.map(|a| a.msn.get()));
    let read = [(ReadResponseFirst, 1, Some(2)), (ReadResponseMiddle, 2, None)];
    let rest = [(ReadResponseLast, 3, Some(2)), (Operation::Ack, 5, Some(3))];
    assert_eq!(p.responses().iter().map(brief).collect::<Vec<_>>(), [read, rest].concat());
}

#[test]
fn buffers_are_gathered_and_scattered() {
    let mut p = Pair::new();
    let nothing = Sge { addr: 1, len: 0, key: NO_KEY };
    p.b.try_post_receive(0, &[sge(5000, 1), nothing, sge(2000, 600), sge(0, 999)]).unwrap();
    p.a.post(SEND, &[sge(900, 300), sge(0, 3), nothing, sge(100, 400)]);
    p.a.post(SendOp::Read { from: remote(8000) }, &[sge(9000, 257), sge(8000, 300)]);
    p.run();
    let (a, b) = (&p.a.device.memory, &p.b.device.memory);
    let sent = [&a[900..1200], &a[..3], &a[100..500]].concat();
    assert_eq!(sent, [&b[5000..5001], &b[2000..2600], &b[..102]].concat());
    assert_eq!([&a[9000..9257], &a[8000..8300]].concat(), b[8000..8557]);
}

#[test]
fn inline_data_needs_no_memory_even_to_be_resent() {
    let mut p = Pair::new();
    let bytes = p.a.device.memory[..300].into();
    p.a.device.deregistered = true;
    p.b.expect(1, 300);
    p.lose_request(1, 1);
    p.a.try_post(SEND, SendFlags::SIGNALED, Data::Inline(bytes)).unwrap();
    p.wait(ms(100));
    assert_eq!(p.a.sent(), [Success]);
    assert!(p.agree(0, 300));
}

#[test]
fn unsignalled_work_reports_only_failure() {
    let mut p = Pair::new();
    p.b.expect(1, 8);
    p.a.try_post(SEND, SendFlags::empty(), registered(&[sge(0, 8)])).unwrap();
    p.run();
    assert_eq!((p.a.sent(), p.b.received()), (vec![], vec![Success]));
    let bad = SendOp::Write { to: Remote { addr: 0, key: NO_KEY }, immediate: None };
    p.a.try_post(bad, SendFlags::empty(), registered(&[sge(0, 8)])).unwrap();
    p.a.try_post(SEND, SendFlags::empty(), registered(&[])).unwrap();
    p.run();
    assert_eq!(p.a.sent(), [RemoteAccess, Flushed]);
}

#[test]
fn the_solicited_bit_reaches_the_receive() {
    let mut p = Pair::new();
    p.b.expect(2, 600);
    for flags in [SendFlags::SOLICITED, SendFlags::empty()] {
        p.a.try_post(SEND, flags, registered(&[sge(0, 600)])).unwrap();
    }
    p.run();
    assert_eq!([0, 1].map(|i| p.b.device.receives[i].solicited), [true, false]);
}

#[test]
fn a_fence_waits_for_the_read_before_it() {
    let mut p = Pair::new();
    p.a.read(0, 600);
    let copy = SendOp::Write { to: remote(1000), immediate: None };
    p.a.try_post(copy, SendFlags::FENCE, registered(&[sge(0, 600)])).unwrap();
    p.burst(true);
    assert_eq!(p.operations(), [ReadRequest]);
    p.run();
    assert_eq!(p.b.device.memory[..600], p.b.device.memory[1000..1600]);
}

#[test]
fn a_read_sees_earlier_writes_and_no_later_ones() {
    let mut p = Pair::new();
    p.a.write(0, 600);
    p.a.post(SendOp::Read { from: remote(0) }, &[sge(1000, 600)]);
    p.a.post(SendOp::Write { to: remote(0), immediate: None }, &[sge(2000, 600)]);
    p.run();
    assert_eq!(p.a.sent(), [Success; 3]);
    assert_eq!(p.a.device.memory[..600], p.a.device.memory[1000..1600]);
}

#[test]
fn no_more_reads_and_atomics_are_in_flight_than_agreed() {
    let mut p = Pair::new();
    for _ in 0..3 {
        p.a.read(0, 8);
        p.a.fetch_add(8, 1);
    }
    p.burst(true);
    assert_eq!(p.request_numbers(), [0, 1, 2, 3]);
    p.run();
    assert_eq!(p.a.sent(), [Success; 6]);
}

#[test]
fn one_ack_covers_a_burst() {
    let mut p = Pair::new();
    (0..50).for_each(|_| p.a.write(0, 8));
    p.burst(true);
    assert_eq!(p.b.qp.pending(), Pending::Ack);
    p.run();
    assert_eq!((p.answers(), p.a.sent()), (vec![Answer::Ack(49)], vec![Success; 50]));
    assert_eq!((p.a.qp.deadline(), p.b.qp.deadline()), (None, None));
}

#[test]
fn the_send_window_bounds_a_burst() {
    let mut p = Pair::new();
    p.a.write(0, 300 * MTU);
    p.burst(true);
    assert_eq!(p.requests().len() as u32, limits::SEND_WINDOW);
}

#[test]
fn a_long_message_is_acknowledged_unasked() {
    let mut p = Pair::new();
    p.b.expect(1, 200 * MTU);
    let packet = |i| Owned::new(if i == 0 { SendFirst } else { SendMiddle }, START + i, &[0; 256]);
    let answers: Vec<_> = (0..130).flat_map(|i| p.ask(&packet(i))).collect();
    assert_eq!(answers, [63, 127].map(Answer::Ack));
}

/// Moves the longest message there is, and checks that every packet landed in its place.
fn move_two_gib(mtu: Mtu, op: SendOp) {
    let all = Sge { addr: 0, len: limits::MAX_MESSAGE, key: VAST };
    let mut p = Pair::with(Params { mtu, ..params() });
    p.log = None;
    p.b.try_post_receive(0, &[all]).unwrap();
    p.a.write(0, 8);
    p.a.post(op, &[all]);
    p.a.write(8, 8);
    p.run();
    assert_eq!(p.a.device.sends[1].len, 1 << 31);
    assert_eq!(p.a.sent(), [Success; 3]);
    assert_eq!(p.a.device.vast_written + p.b.device.vast_written, 1 << 31);
    assert!(p.agree(0, 16));
}

#[test]
fn two_gib_are_sent_and_written() {
    move_two_gib(Mtu::B4096, SEND);
    move_two_gib(Mtu::B4096, SendOp::Write { to: Remote { addr: 0, key: VAST }, immediate: None });
}

#[test]
fn a_read_spans_half_of_all_psns() {
    move_two_gib(Mtu::B256, SendOp::Read { from: Remote { addr: 0, key: VAST } });
}
