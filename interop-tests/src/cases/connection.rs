//! An RC connection between two peers, and what each work request on it must bring about.

use std::time::Duration;

use super::peer::{Completion, DUE, Peer, Span};
use super::verbs::{Op, QP_IN_ERROR, Status};
use crate::bed::{Bed, Ip, Psn, Relay};

/// Which end rfx is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Requester,
    Responder,
}

/// The attributes of both QPs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub mtu: usize,
    pub psn: Psn,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
}

impl Settings {
    /// Gives up on a silent responder after 7 × 268 ms: long enough to ride out a busy machine.
    /// `retry_cnt` stays below 7, which rxe takes to mean for ever.
    const USUAL: Self = Self { mtu: 1024, psn: Psn(0), timeout: 16, retry_cnt: 6, rnr_retry: 7 };

    /// For random loss. rxe has one retry budget for a whole message, however far it advances,
    /// so below 7 it fails long ones even against itself.
    pub(super) const PERSISTENT: Self = Self { timeout: 15, retry_cnt: 7, ..Self::USUAL };
}

/// A work request with buffers of its own. Work must be posted in the order it was planned.
#[derive(Clone, Debug)]
pub(super) struct Work {
    pub id: u64,
    pub op: Op,
    pub local: Span,
    pub remote: Span,
    pub rkey: u64,
    /// The immediate, or what an atomic compares or adds.
    pub operand: u64,
    pub swap: u64,
    pub first_psn: Psn,
    pub last_psn: Psn,
}

#[derive(Debug)]
pub(super) struct Connection<'a> {
    pub requester: Peer,
    pub responder: Peer,
    pub role: Role,
    /// What the cases' settings are variations of.
    pub usual: Settings,
    pub settings: Settings,
    pub responder_qpn: u64,
    relay: Option<&'a Relay>,
    next_psn: Psn,
    next_id: u64,
}

impl<'a> Connection<'a> {
    /// Starts a peer on each machine. [`Self::connect`] comes next.
    pub(super) fn open(bed: &'a Bed, role: Role, ip: Ip) -> Self {
        let (rfx, peer) = (Peer::start(&bed.rfx, ip), Peer::start(&bed.peer, ip));
        let (requester, responder) = match role {
            Role::Requester => (rfx, peer),
            Role::Responder => (peer, rfx),
        };
        let (settings, relay) = (Settings::USUAL, bed.relay.as_ref());
        Self {
            requester,
            responder,
            role,
            usual: settings,
            settings,
            responder_qpn: 0,
            relay,
            next_psn: settings.psn,
            next_id: 1,
        }
    }

    /// The usual settings, starting at a random PSN.
    pub(super) fn defaults(&self) -> Settings {
        Settings { psn: Psn(fastrand::u32(..1 << 24)), ..self.usual }
    }

    /// Connects a fresh pair of QPs.
    pub(super) fn connect(&mut self, settings: Settings) {
        let Settings { mtu, psn: Psn(psn), timeout, retry_cnt, rnr_retry } = settings;
        let attributes = format!("{psn} {mtu} {timeout} {retry_cnt} {rnr_retry}");
        let (requester_qpn, responder_qpn) = (self.requester.renew(), self.responder.renew());
        let (requester_gid, responder_gid) = (self.requester.gid, self.responder.gid);
        self.responder.tell(&format!("connect {requester_gid} {requester_qpn} {attributes}"));
        self.requester.tell(&format!("connect {responder_gid} {responder_qpn} {attributes}"));
        (self.settings, self.next_psn, self.responder_qpn) =
            (settings, settings.psn, responder_qpn);
    }

    pub(super) fn relay(&self) -> Option<&'a Relay> {
        self.relay
    }

    /// Work of `length` bytes, for which the responder has no receive yet.
    pub(super) fn plan_unprepared(&mut self, op: Op, length: usize) -> Work {
        let (local, remote) = (self.requester.allocate(length), self.responder.allocate(length));
        let operand = match op {
            Op::CompareSwap => word(&self.responder.bytes(&remote)),
            Op::FetchAdd => fastrand::u64(..),
            _ if op.has_immediate() => fastrand::u32(1..).into(),
            _ => 0,
        };
        let (id, first_psn) = (self.next_id, self.next_psn);
        self.next_id += 1;
        self.next_psn = first_psn + length.div_ceil(self.settings.mtu).max(1) as u32;
        let (rkey, swap, last_psn) = (self.responder.rkey, fastrand::u64(..), self.next_psn - 1);
        Work { id, op, local, remote, rkey, operand, swap, first_psn, last_psn }
    }

    /// Posts the receive that `work` needs, if any.
    pub(super) fn prepare(&mut self, Work { id, op, remote, .. }: &Work) {
        if op.is_received_as().is_some() {
            let length = if op.is_write() { 0 } else { remote.len() };
            self.responder.tell(&format!("post_recv {id} {} {length}", remote.start));
        }
    }

    /// Work of `length` bytes, ready to be posted.
    pub(super) fn plan(&mut self, op: Op, length: usize) -> Work {
        let work = self.plan_unprepared(op, length);
        self.prepare(&work);
        work
    }

    pub(super) fn post(&mut self, work: &Work) {
        let Work { id, op, local, remote, rkey, operand, swap, .. } = work;
        let (op, address) = (*op as u8, self.responder.address(remote));
        let local = format!("{} {}", local.start, local.len());
        self.requester
            .tell(&format!("post_send {id} {op} {local} {address} {rkey} {operand} {swap}"));
    }

    pub(super) fn post_all<'w>(&mut self, batch: impl IntoIterator<Item = &'w Work>) {
        batch.into_iter().for_each(|work| self.post(work));
    }

    /// Posts a batch at once, and checks that all of it succeeds.
    #[track_caller]
    pub(super) fn perform(&mut self, batch: &[Work]) {
        self.post_all(batch);
        self.expect_success(batch);
    }

    /// Checks both sides' next completions, and then their memory.
    #[track_caller]
    pub(super) fn expect_success<'w>(&mut self, batch: impl IntoIterator<Item = &'w Work>) {
        for work in batch {
            self.expect_sent(work);
            self.expect_received(work);
        }
        self.verify();
    }

    /// Checks that the requester's next completion is the success of `work`.
    #[track_caller]
    pub(super) fn expect_sent(&mut self, work: &Work) {
        let done = self.next_completion(work);
        assert_eq!(
            (done.status, done.opcode),
            (Status::Success, work.op.completes_as()),
            "{work:?}"
        );
        if work.op == Op::Read {
            assert_eq!(done.length, work.local.len(), "{work:?}");
        }
        self.note_effect(work);
    }

    /// Checks the responder's completion for `work`, if it has one.
    #[track_caller]
    pub(super) fn expect_received(&mut self, work: &Work) {
        let Some(opcode) = work.op.is_received_as() else { return };
        let (id, length, immediate) = (work.id, work.local.len(), work.operand as u32);
        let expected = Completion { id, status: Status::Success, opcode, length, immediate };
        assert_eq!(self.responder.poll_recv(DUE), Some(expected), "{work:?}");
    }

    /// Checks that the requester's next completion is that of `work`, with `status`.
    #[track_caller]
    pub(super) fn expect_failure(&mut self, work: &Work, status: Status) {
        assert_eq!(self.next_completion(work).status, status, "{work:?}");
        assert_eq!(self.requester.ask("state"), [QP_IN_ERROR], "the requester's state");
    }

    /// Checks that the requester completes nothing for a `time`.
    #[track_caller]
    pub(super) fn expect_silence(&mut self, time: Duration) {
        assert_eq!(self.requester.poll_send(time), None, "a completion came too soon");
    }

    #[track_caller]
    pub(super) fn next_completion(&mut self, work: &Work) -> Completion {
        let Some(done) = self.requester.poll_send(DUE) else {
            self.fail_if_rxe_stalled(work);
            panic!("{work:?} never completed")
        };
        assert_eq!(done.id, work.id, "{done:?} is out of order");
        done
    }

    /// Notes in the models of memory that the responder has carried out `work`.
    pub(super) fn note_effect(&mut self, work: &Work) {
        let before = self.responder.bytes(&work.remote);
        let after = match work.op {
            Op::Read => before.clone(),
            Op::CompareSwap if word(&before) == work.operand => work.swap.to_ne_bytes().into(),
            Op::CompareSwap => before.clone(),
            Op::FetchAdd => word(&before).wrapping_add(work.operand).to_ne_bytes().into(),
            _ => self.requester.bytes(&work.local),
        };
        self.responder.expect(&work.remote, &after);
        if !Op::MESSAGES.contains(&work.op) {
            self.requester.expect(&work.local, &before);
        }
    }

    /// Checks every byte on both sides.
    #[track_caller]
    pub(super) fn verify(&mut self) {
        self.requester.verify("requester");
        self.responder.verify("responder");
    }
}

fn word(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(bytes.try_into().expect("an atomic is 8 bytes long"))
}
