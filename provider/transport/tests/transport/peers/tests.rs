//! Each model shows what was measured or published of its original, against a scripted responder.

use std::time::Duration;

use rfx_transport::Status::{self, *};
use rfx_transport::{Params, SendOp, Time};
use rfx_wire::{Nak, Operation, RnrTimer, Syndrome};

use super::{Bug, ConnectX, Model, Rxe, Unknowns, Work};
use crate::harness::{Device, MTU, Owned, START, ack_packet, ms, params, remote, sge};

const ACK: Syndrome = Syndrome::ACK;
const RNR: Syndrome = Syndrome::Rnr(RnrTimer::new(12));
const SEQUENCE: Syndrome = Syndrome::Nak(Nak::Sequence);
const REJECT: Syndrome = Syndrome::Nak(Nak::RemoteOperation);

struct Rig {
    model: Box<dyn Model>,
    device: Device,
    now: Time,
    sent: Vec<Owned>,
    posted: u64,
}

fn rxe(retry_cnt: u8) -> Rig {
    Rig::new(Rxe::new(Params { retry_cnt, ..params() }))
}

fn connectx(unknowns: Unknowns) -> Rig {
    Rig::new(ConnectX::new(Params { retry_cnt: 7, ..params() }, unknowns))
}

impl Rig {
    fn new(model: impl Model + 'static) -> Self {
        let mut device = Device::default();
        device.memory = vec![0; 1 << 17];
        Self { model: Box::new(model), device, now: Time(0), sent: Vec::new(), posted: 0 }
    }

    fn post(mut self, op: SendOp, len: u32) -> Self {
        self.model.post(Work { id: self.posted, op, local: sge(0, len) });
        self.posted += 1;
        self.transmit(usize::MAX);
        self
    }

    fn send(self, len: u32) -> Self {
        self.post(SendOp::Send { immediate: None }, len)
    }

    fn write(self, len: u32) -> Self {
        self.post(SendOp::Write { to: remote(0), immediate: None }, len)
    }

    fn read(self, len: u32) -> Self {
        self.post(SendOp::Read { from: remote(0) }, len)
    }

    fn transmit(&mut self, most: usize) {
        let packets = std::iter::from_fn(|| self.model.transmit(self.now, &self.device));
        self.sent.extend(packets.take(most));
    }

    /// Delivers a response, and leaves the model no time to send.
    fn deliver(&mut self, response: &Owned) {
        self.model.receive(self.now, &mut self.device, response);
    }

    fn answer(&mut self, syndrome: Syndrome, number: i32) {
        self.deliver(&ack_packet(syndrome, number));
        self.transmit(usize::MAX);
    }

    fn fire_timer(&mut self) {
        self.now = self.model.deadline().unwrap();
        self.model.advance(self.now, &mut self.device);
    }

    fn wait(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.model.deadline().is_some_and(|deadline| deadline <= end) {
            self.fire_timer();
            self.transmit(usize::MAX);
        }
        self.now = end;
    }

    /// Gives these answers every `interval` ms, for ten seconds or until the model fails.
    fn repeat(&mut self, interval: u64, answers: &[(Syndrome, i32)]) {
        while self.now < Time(0) + ms(10_000) && !self.model.has_failed() {
            answers.iter().for_each(|&(syndrome, number)| self.answer(syndrome, number));
            self.wait(ms(interval));
        }
    }

    /// Stays silent, and returns after how many ms the model fails.
    fn time_to_fail(&mut self) -> u128 {
        while !self.model.has_failed() {
            self.fire_timer();
            self.transmit(usize::MAX);
        }
        (self.now - Time(0)).as_millis()
    }

    fn statuses(&self) -> Vec<Status> {
        self.device.sends.iter().map(|completion| completion.status).collect()
    }

    fn numbers(&self) -> Vec<i32> {
        self.sent.iter().map(Owned::number).collect()
    }

    fn ack_requests(&self) -> Vec<i32> {
        self.sent.iter().filter(|packet| packet.headers.bth.ack_req).map(Owned::number).collect()
    }
}

fn read_response(number: u32) -> Owned {
    Owned::new(Operation::ReadResponseOnly, START + number, &[7; 8])
}

#[test]
fn rxe_asks_for_an_ack_every_66_packets_and_stops_at_128() {
    let rig = rxe(6).send(2 * MTU).send(200 * MTU);
    assert_eq!((rig.sent.len(), rig.ack_requests()), (128, vec![1, 67]));
    assert!(rig.sent.iter().all(|packet| !packet.headers.bth.mig_req));
}

#[test]
fn rxe_retries_for_ever_at_7() {
    let mut rig = rxe(7).send(8);
    rig.wait(ms(10_000));
    assert_eq!((rig.statuses(), rig.sent.len()), (vec![], 150));
}

#[test]
fn rxe_fails_after_half_a_second_at_6() {
    let mut rig = rxe(6).send(8);
    assert_eq!((rig.time_to_fail(), rig.statuses()), (469, vec![RetryExceeded]));
}

#[test]
fn rxe_lets_a_repeated_ack_reset_its_timer_but_not_its_count() {
    let mut rig = rxe(1).send(8);
    rig.repeat(20, &[(ACK, -1)]);
    assert_eq!((rig.statuses(), rig.sent.len()), (vec![], 1));
    let mut rig = rxe(6).send(8);
    rig.repeat(100, &[(ACK, -1)]);
    assert_eq!(rig.statuses(), [RetryExceeded]);
}

#[test]
fn rxe_resends_all_for_each_rnr_nak_and_still_times_out() {
    let mut rig = rxe(6).write(8).write(8);
    rig.repeat(20, &[(RNR, 0)]);
    assert_eq!(rig.statuses(), [RetryExceeded, Flushed]);
    let mut rig = rxe(0).write(8).write(8);
    rig.repeat(20, &[(ACK, -1), (RNR, 0)]);
    assert_eq!((rig.statuses(), rig.numbers()), (vec![], [0, 1].repeat(501)));
}

#[test]
fn rxe_fails_on_the_fourth_rnr_nak_at_3() {
    let mut rig = Rig::new(Rxe::new(Params { rnr_retry: 3, ..params() })).send(8);
    rig.repeat(5, &[(RNR, 0)]);
    assert_eq!((rig.statuses(), rig.sent.len()), (vec![RnrRetryExceeded], 4));
}

#[test]
fn rxe_moves_its_window_and_resends_only_what_is_not_acknowledged() {
    let mut rig = rxe(6).send(200 * MTU);
    rig.answer(ACK, 127);
    rig.answer(ACK, 198);
    rig.wait(ms(70));
    assert_eq!((rig.statuses(), &rig.numbers()[198..]), (vec![], &[198, 199, 199][..]));
}

#[test]
fn rxe_takes_any_later_response_for_success() {
    let mut atomic = Owned::new(Operation::AtomicAck, START + 1, &[]);
    atomic.headers.atomic_ack = Some(0);
    let naks = [SEQUENCE, RNR, REJECT].map(|syndrome| ack_packet(syndrome, 1));
    for response in naks.into_iter().chain([read_response(1), atomic]) {
        let mut rig = rxe(6).send(8).read(8);
        rig.deliver(&response);
        assert_eq!(rig.statuses()[0], Success);
    }
}

#[test]
fn rxe_heeds_one_sequence_nak_until_an_ack_advances() {
    let mut rig = rxe(6).send(8).send(8);
    (0..3).for_each(|_| rig.answer(SEQUENCE, 0));
    rig.answer(ACK, 0);
    rig.answer(SEQUENCE, 1);
    assert_eq!(rig.numbers(), [0, 1, 0, 1, 1]);
    let mut rig = rxe(0).send(8);
    rig.answer(SEQUENCE, 0);
    assert_eq!(rig.statuses(), [RetryExceeded]);
}

#[test]
fn rxe_completes_a_read_on_an_ack_and_without_its_data() {
    let mut rig = rxe(6).read(8);
    rig.answer(ACK, 0);
    assert_eq!((rig.statuses(), rig.device.word(0)), (vec![Success], 0));
    let mut rig = rxe(6).read(8).send(8);
    (0..3).for_each(|_| rig.deliver(&read_response(0)));
    assert_eq!((rig.statuses(), &rig.device.memory[..8]), (vec![Success], &[7; 8][..]));
}

#[test]
fn rxe_completes_a_rejected_message_if_only_the_next_ones_answer_comes() {
    let mut rig = rxe(6).send(8).send(8);
    rig.answer(REJECT, 1);
    assert_eq!(rig.statuses(), [Success, RemoteOperation]);
}

#[test]
fn rxe_never_finishes_a_long_message_behind_a_held_one() {
    let mut rig = rxe(6).send(64).send(128 << 10);
    rig.repeat(20, &[(ACK, -1)]);
    assert_eq!((rig.statuses(), rig.sent.len()), (vec![], 128));
}

#[test]
fn rxe_fails_only_the_rejected_message_unless_it_is_acknowledged() {
    let mut rig = rxe(6).send(8).send(8).send(8).send(8);
    rig.answer(ACK, 0);
    rig.answer(REJECT, 0);
    rig.answer(REJECT, 2);
    assert_eq!(rig.statuses(), [Success, Success, RemoteOperation, Flushed]);
}

/// An rxe that gets `acks` ACKs for a ten-packet SEND while it resends it. With `rnr`, another
/// retry is on its way.
fn acked_while_resending(acks: usize, rnr: bool) -> Rig {
    let mut rig = rxe(6).send(10 * MTU);
    rig.fire_timer();
    rig.transmit(3);
    if rnr {
        rig.deliver(&ack_packet(RNR, 9));
    }
    (0..acks).for_each(|_| rig.deliver(&ack_packet(ACK, 9)));
    rig.transmit(usize::MAX);
    rig.wait(ms(1000));
    rig
}

#[test]
fn rxe_hangs_on_one_ack_during_a_resend() {
    let mut rig = acked_while_resending(1, false);
    assert_eq!((rig.statuses(), rig.model.bug()), (vec![], Some(Bug::Hung)));
    rig.answer(ACK, 9);
    assert_eq!(rig.statuses(), [Success]);
}

#[test]
fn rxe_renumbers_on_one_ack_before_another_retry() {
    let rig = acked_while_resending(1, true);
    let ghost = &rig.sent[20];
    assert_eq!((ghost.operation(), ghost.number()), (Operation::SendOnly, 10));
    assert_eq!((ghost.payload.len(), rig.model.bug()), (0, Some(Bug::Renumbered)));
    let rig = acked_while_resending(2, true);
    assert_eq!((rig.statuses(), rig.model.bug()), (vec![Success], None));
}

#[test]
fn rxe_that_missed_its_wake_up_goes_on_only_if_a_packet_is_unacknowledged() {
    for (acknowledged, sent) in [(84, 85), (83, 142)] {
        let mut model = Rxe::new(params());
        model.miss_wake_up_after(85);
        let mut rig = Rig::new(model).send(141 * MTU);
        rig.answer(ACK, acknowledged);
        rig.wait(ms(100));
        assert_eq!((rig.statuses(), rig.sent.len()), (vec![], sent));
    }
}

#[test]
fn rxe_with_a_short_timeout_fails_between_repeated_acks() {
    let mut rig = Rig::new(Rxe::new(Params { timeout: 10, ..params() })).send(8);
    rig.repeat(15, &[(ACK, -1)]);
    assert_eq!(rig.statuses(), [RetryExceeded]);
    assert!(rig.now <= Time(0) + ms(60));
}

#[test]
fn connectx_asks_for_no_ack_in_the_middle() {
    let rig = connectx(Unknowns::default()).send(200 * MTU).send(3 * MTU).read(8);
    assert_eq!(rig.ack_requests(), [199, 200, 202, 203]);
    assert!(rig.sent.iter().all(|packet| packet.headers.bth.mig_req));
}

#[test]
fn connectx_goes_on_without_credits() {
    let mut rig = connectx(Unknowns::default()).send(8);
    rig.answer(Syndrome::Ack { credits: 0 }, 0);
    let mut rig = rig.send(8).send(8);
    assert_eq!(rig.numbers(), [0, 1]);
    rig.answer(Syndrome::Ack { credits: 0 }, 1);
    assert_eq!(rig.numbers(), [0, 1, 2]);
}

#[test]
fn connectx_resends_early_then_slowly_and_gives_up_at_7() {
    let mut rig = connectx(Unknowns::default()).send(8);
    rig.wait(ms(20));
    assert_eq!(rig.sent.len(), 2);
    assert_eq!((rig.time_to_fail(), rig.statuses()), (3659, vec![RetryExceeded]));
    assert_eq!(ConnectX::patience(7), ms(3659));
}

#[test]
fn connectx_may_or_may_not_heed_a_repeated_ack() {
    for (repeated_ack_resets_timer, statuses) in [(true, vec![]), (false, vec![RetryExceeded])] {
        let unknowns = Unknowns { repeated_ack_resets_timer, ..Unknowns::default() };
        let mut rig = connectx(unknowns).send(8);
        rig.repeat(16, &[(ACK, -1)]);
        assert_eq!(rig.statuses(), statuses);
    }
}

#[test]
fn connectx_may_or_may_not_accept_an_rnr_nak_for_a_write() {
    for (accepts_rnr_for_write, statuses) in [(true, vec![]), (false, vec![BadResponse])] {
        let mut rig = connectx(Unknowns { accepts_rnr_for_write, ..Unknowns::default() }).write(8);
        rig.repeat(10, &[(RNR, 0)]);
        assert_eq!(rig.statuses(), statuses);
    }
}
