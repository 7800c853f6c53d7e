//! Marks, CNPs, the pacer, and backing off after a loss.

use std::time::Duration;

use rfx_wire::{Packet, Qpn};

use super::prelude::*;

fn limit(end: &mut Endpoint, kbps: u32) {
    let mut settings = *end.qp.congestion_settings();
    settings.rate_limit_kbps = kbps;
    end.qp.set_congestion_settings(settings).unwrap();
}

fn rate(end: &mut Endpoint) -> Option<u32> {
    end.qp.paced_rate_kbps(end.now)
}

#[test]
fn marks_are_answered_at_intervals_and_never_on_a_cnp() {
    let Pair { mut b, .. } = Pair::new();
    let (ack, cnp) = (ack_packet(Syndrome::ACK, 0), Packet::cnp(Qpn::default()));
    let marks = [(0, cnp), (0, ack.packet()), (49, ack.packet()), (50, ack.packet())];
    let answers = marks.map(|(us, packet)| {
        b.qp.on_mark(Time(us * 1000), &mut b.device, packet.headers.bth.opcode)
    });
    assert_eq!(answers, [None, Some(cnp), None, Some(cnp)]);
}

#[test]
fn a_cnp_halves_the_rate_and_leaves_no_timer() {
    let mut p = Pair::new();
    assert_eq!(rate(&mut p.a), None);
    (0..2).for_each(|_| p.a.receive(&Packet::cnp(Qpn::default())));
    assert_eq!((rate(&mut p.a), p.a.qp.deadline()), (Some(12_500_000), None));
    p.wait(ms(250));
    assert_eq!(rate(&mut p.a), None);
}

#[test]
fn a_limit_holds_for_requests_and_for_read_responses() {
    for reads in [false, true] {
        let mut p = Pair::new();
        limit(if reads { &mut p.b } else { &mut p.a }, 1000);
        // 200 frames of 314 bytes take 502 ms, which is far longer than the timeout.
        (if reads { Endpoint::read } else { Endpoint::write })(&mut p.a, 0, 200 * MTU);
        p.wait(ms(495));
        assert_eq!(p.a.sent(), []);
        p.wait(ms(10));
        assert!(p.a.sent() == [Success] && p.agree(0, 200 * MTU));
        assert_eq!(p.a.device.counted(Counter::Retransmit), 0);
    }
}

#[test]
fn a_verdict_passes_a_closed_pacer() {
    let mut p = Pair::holding(CommitMode::Explicit);
    limit(&mut p.b, 1000);
    p.b.write(MTU.into(), 8 * MTU);
    p.a.write(0, 8);
    p.run();
    assert!(p.b.qp.is_held_by_pacer());
    p.commit_one();
    p.run();
    assert_eq!((p.a.sent(), p.b.sent()), (vec![Success], vec![]));
}

/// How many packets `a` sends before it has to wait.
fn window(p: &mut Pair) -> usize {
    p.requests();
    p.a.write(0, 200 * MTU);
    p.burst(true);
    p.requests().len()
}

#[test]
fn a_loss_halves_the_window_and_acks_restore_it() {
    let mut p = Pair::new();
    p.lose_request(0, 1);
    assert_eq!(window(&mut p), 128);
    p.burst(false);
    p.burst(true);
    assert_eq!(p.requests().len(), 64);
    (0..32).for_each(|_| p.a.write(0, 200 * MTU));
    p.run();
    assert_eq!((p.a.sent(), window(&mut p)), (vec![Success; 33], 128));
}

#[test]
fn a_lost_resend_costs_neither_the_timeout_nor_a_retry() {
    let mut p = Pair::with(Params { retry_cnt: 1, ..params() });
    p.lose_request(0, 3);
    p.a.write(0, 3 * MTU);
    p.wait(ms(3) + Duration::from_micros(1));
    assert_eq!(p.request_numbers(), [0, 1, 2, 0, 1, 2, 0, 0, 1, 2]);
    assert_eq!(p.a.sent(), [Success]);
}

#[test]
fn a_hold_is_not_congestion() {
    let mut p = Pair::holding(CommitMode::Explicit);
    p.a.write(0, 8);
    p.wait(ms(500));
    p.a.receive(&ack_packet(Syndrome::Nak(Nak::Sequence), 0).packet());
    p.run();
    p.commit_one();
    p.run();
    assert_eq!((p.a.sent(), window(&mut p), rate(&mut p.a)), (vec![Success], 128, None));
}
