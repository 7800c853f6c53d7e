//! A panic at each point where the transport calls its host, in an exchange of every kind of work.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rfx_transport::{Data, DigestMode, SendFlags, SendRequest};
use rfx_wire::Features;

use super::prelude::*;

/// Each message has a place of its own, at this many times its number.
const STRIDE: u64 = 1024;
const LEN: u32 = 600;
const MESSAGES: u64 = 7;
/// The number of the message that the receiving program rejects.
const BAD: u64 = 4;

fn operation(id: u64) -> SendOp {
    let at = remote(id * STRIDE);
    match id {
        0 => SEND,
        1 | BAD => SendOp::Write { to: at, immediate: Some(id as u32) },
        2 => SendOp::Read { from: at },
        3 => SendOp::Atomic { at, op: rfx_transport::Atomic::FetchAdd(0) },
        5 => SendOp::Write { to: at, immediate: None },
        _ => SendOp::Write { to: rfx_transport::Remote { key: NO_KEY, ..at }, immediate: None },
    }
}

fn len(id: u64) -> u32 {
    if id == 3 { 8 } else { LEN }
}

struct Run {
    pair: Pair,
    /// The end whose host panics.
    victim: usize,
    posted: Vec<u64>,
    committed: Vec<u64>,
    rejected: bool,
    panicked: bool,
}

impl Run {
    fn end(&mut self, index: usize) -> &mut Endpoint {
        if index == 0 { &mut self.pair.a } else { &mut self.pair.b }
    }

    /// Does as a device does when a step panics.
    fn guard(&mut self, step: impl FnOnce(&mut Self)) {
        if catch_unwind(AssertUnwindSafe(|| step(self))).is_err() {
            assert!(self.end(self.victim).device.calls_until_panic.get().is_none());
            assert!(!std::mem::replace(&mut self.panicked, true), "the transport itself panicked");
            let end = self.end(self.victim);
            end.qp.recover(&mut end.device);
        }
    }

    fn post(&mut self, id: u64) {
        let data = Data::Registered([sge(id * STRIDE, len(id))].into_iter().collect());
        let request = SendRequest { id, op: operation(id), flags: SendFlags::SIGNALED, data };
        self.pair.a.qp.post_send(&mut self.pair.a.device, request).unwrap();
        self.posted.push(id);
    }

    fn decide(&mut self) {
        let b = &mut self.pair.b;
        if let Some(arrival) = b.poll_arrival() {
            let id = arrival.written.map_or(0, |to| to.addr / STRIDE);
            if id == BAD {
                self.rejected = true;
                let _ = b.reject(arrival.seq);
            } else {
                self.committed.push(id);
                let _ = b.commit(arrival.seq);
            }
        }
    }

    fn exchange(&mut self) {
        (0..MESSAGES).for_each(|id| self.guard(|run| run.post(id)));
        for _ in 0..40 {
            self.guard(|run| run.pair.wait(ms(20)));
            self.guard(Self::decide);
            (0..2).for_each(|end| self.end(end).query_everything());
        }
        self.guard(|run| run.pair.wait(ms(3000)));
    }

    fn check(&mut self, mode: CommitMode) {
        let sends = std::mem::take(&mut self.pair.a.device.sends);
        let ids: Vec<_> = sends.iter().map(|done| done.id).collect();
        assert!(ids.is_sorted_by(|a, b| a < b) && self.posted.iter().all(|id| ids.contains(id)));
        for done in &sends {
            let is_held = mode == CommitMode::Explicit && ![2, 3].contains(&done.id);
            let is_committed = self.committed.contains(&done.id);
            let is_true = match done.status {
                Success => {
                    self.pair.agree((done.id * STRIDE) as usize, len(done.id))
                        && (is_committed || !is_held)
                }
                RemoteOperation => !is_committed,
                _ => true,
            };
            assert!(is_true, "{done:?}");
        }
        if self.panicked {
            let end = self.end(self.victim);
            assert_eq!(end.qp.state(), State::Error);
            assert!(end.device.events.contains(&Event::InternalError));
        }
        if self.pair.b.qp.state() == State::Error {
            assert_eq!(self.pair.b.device.receives.len(), 3, "a receive was lost or doubled");
        }
    }
}

/// Returns whether the victim's host was called often enough to panic.
fn panics_at(call: u32, victim: usize, features: Features, mode: CommitMode, staged: bool) -> bool {
    let mut pair = Pair::offering([Some(features); 2], params());
    for end in [&mut pair.a, &mut pair.b] {
        end.configure(|settings| (settings.lone_rejects, settings.stage_times) = (true, true));
        end.qp.set_digest_mode(DigestMode::On).unwrap();
    }
    pair.b.configure(|settings| settings.mode = mode);
    pair.b.device.claims = Some(Default::default());
    pair.b.device.stage = staged.then(Default::default);
    pair.b.expect(3, LEN);
    pair.run();
    let mut packets = 0;
    pair.lose(move |_| {
        packets += 1;
        packets == 2
    });
    let (posted, committed) = Default::default();
    let mut run = Run { pair, victim, posted, committed, rejected: false, panicked: false };
    run.end(victim).device.calls_until_panic.set(Some(call));
    run.exchange();
    run.end(victim).device.calls_until_panic.set(None);
    run.check(mode);
    assert!(run.panicked || run.rejected == (mode == CommitMode::Explicit));
    run.panicked
}

#[test]
fn a_panic_in_any_call_to_the_host_fails_the_queue_pair_and_falsifies_no_completion() {
    for features in [Features::empty(), Features::REFLECTION | Features::DIGEST, Features::all()] {
        for (mode, staged) in
            [CommitMode::Off, CommitMode::Explicit].map(|m| [(m, false), (m, true)]).concat()
        {
            for victim in 0..2 {
                let calls =
                    (0..).take_while(|&call| panics_at(call, victim, features, mode, staged));
                assert!(calls.count() > 20, "the exchange ended early");
            }
        }
    }
}

#[test]
fn work_that_is_posted_after_a_failure_is_flushed() {
    let mut p = Pair::offering([Some(Features::all()); 2], params());
    p.b.configure(|settings| settings.mode = CommitMode::Explicit);
    p.run();
    (0..2).for_each(|addr| p.a.write(addr, 1));
    p.run();
    let seq = p.b.poll_arrival().unwrap().seq;
    p.b.reject(seq).unwrap();
    p.run();
    p.a.write(2, 1);
    p.a.query_everything();
    assert_eq!(p.a.sent(), [RemoteOperation, Flushed, Flushed]);
}
