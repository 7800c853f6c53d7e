//! The model of rxe misses its wake-up in the middle of a message, and rfx responds.

use super::prelude::*;
use crate::peers::{Model, Rxe, Work};

const PACKETS: u32 = 141;
const LEN: u32 = PACKETS * MTU;

/// The model takes the place of `a`'s queue pair.
struct Rig {
    rxe: Rxe,
    pair: Pair,
    requests: u32,
}

impl Rig {
    fn new(mode: CommitMode) -> Self {
        Self { rxe: Rxe::new(params()), pair: Pair::holding(mode), requests: 0 }
    }

    fn post(&mut self, op: SendOp, len: u32) {
        self.rxe.post(Work { id: 0, op, local: sge(0, len) });
    }

    /// rfx takes each burst whole before it answers, as it does a batch of frames.
    fn run(&mut self) {
        let Pair { a, b, .. } = &mut self.pair;
        loop {
            while let Some(request) = self.rxe.transmit(b.now, &a.device) {
                b.receive(&request.packet());
                self.requests += 1;
            }
            while let Some(response) = b.transmit(&mut [0; 512]).map(Owned::from) {
                self.rxe.receive(b.now, &mut a.device, &response);
            }
            if !self.rxe.can_transmit() {
                return;
            }
        }
    }

    fn fire_rxe_timer(&mut self) {
        let now = self.rxe.deadline().expect("rxe's timer is not running");
        self.pair.b.advance(now);
        self.rxe.advance(now, &mut self.pair.a.device);
        self.run();
    }
}

#[test]
fn one_timeout_ends_a_stall_at_any_packet_of_a_message() {
    for op in [SEND, SendOp::Write { to: remote(0), immediate: None }] {
        for stall_after in 1..PACKETS {
            println!("{op:?} stalls after {stall_after} packets");
            let mut rig = Rig::new(CommitMode::Off);
            // The ACK for this one is due even if the long message has not earned any yet.
            rig.post(op, 8);
            rig.post(op, LEN);
            rig.rxe.miss_wake_up_after(1 + stall_after);
            rig.run();
            assert_eq!((rig.pair.a.sent(), rig.requests), (vec![Success], 1 + stall_after));
            rig.fire_rxe_timer();
            assert!(rig.pair.a.sent() == [Success] && rig.pair.agree(0, LEN));
        }
    }
}

#[test]
fn the_ack_of_a_commit_leaves_a_stalled_rxe_its_timer() {
    for mode in [CommitMode::Polled, CommitMode::Explicit] {
        let mut rig = Rig::new(mode);
        rig.post(SEND, 8);
        rig.post(SEND, LEN);
        rig.rxe.miss_wake_up_after(85);
        rig.run();
        assert_eq!(rig.pair.a.sent(), []);
        rig.pair.commit_one();
        rig.run();
        assert_eq!(rig.pair.a.sent(), [Success]);

        rig.fire_rxe_timer();
        assert!(rig.pair.a.sent().is_empty() && rig.pair.agree(0, LEN));
        rig.pair.commit_one();
        rig.run();
        assert_eq!(rig.pair.a.sent(), [Success]);
    }
}

#[test]
fn an_rxe_that_does_not_stall_neither_waits_nor_resends() {
    let mut rig = Rig::new(CommitMode::Off);
    rig.post(SEND, 500 * MTU);
    rig.run();
    assert_eq!((rig.pair.a.sent(), rig.requests), (vec![Success], 500));
}

/// Packet `number` of a SEND that goes on.
fn unfinished(number: u32, mig_req: bool, ack_req: bool) -> Owned {
    let operation = if number == 0 { Operation::SendFirst } else { Operation::SendMiddle };
    let mut packet = Owned::new(operation, START + number, &[0; MTU as usize]);
    (packet.headers.bth.mig_req, packet.headers.bth.ack_req) = (mig_req, ack_req);
    packet
}

/// The answers to 132 packets that come one by one, and ask for an ACK at this `interval`.
fn answers(p: &mut Pair, mig_req: bool, interval: u32) -> Vec<Answer> {
    (0..132).flat_map(|n| p.ask(&unfinished(n, mig_req, (n + 1) % interval == 0))).collect()
}

#[test]
fn a_requester_that_sets_mig_req_has_its_newest_packet_acknowledged() {
    let mut p = Pair::holding(CommitMode::Off);
    assert_eq!(answers(&mut p, true, 66), [63, 65, 127, 131].map(Ack));
}

#[test]
fn a_request_for_an_ack_is_met_in_full_unless_it_is_spaced_as_rxe_spaces_them() {
    for interval in [1, 2, 33, 64, 65, 67, 128] {
        let answers = answers(&mut Pair::holding(CommitMode::Off), false, interval);
        for asked in (interval - 1..132).step_by(interval as usize) {
            assert!(answers.contains(&Ack(asked as i32)), "every {interval}: {answers:?}");
        }
    }
}

#[test]
fn a_packet_that_was_left_out_is_acknowledged_when_it_asks_again() {
    let mut p = Pair::holding(CommitMode::Off);
    assert_eq!(answers(&mut p, false, 66), [62, 64, 126, 130].map(Ack));
    assert_eq!(p.ask(&unfinished(131, false, true)), [Ack(131)]);
}
