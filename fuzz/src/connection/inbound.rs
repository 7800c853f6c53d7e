//! The rules for the responder, judged by what goes in and out of it.

use std::collections::VecDeque;

use rfx_transport::limits::MAX_RD_ATOMIC;
use rfx_transport::{Access, CommitMode, Completion, Params, Sge};
use rfx_wire::{Headers, Nak, Operation, Psn, Syndrome};

use super::device::Touch;
use super::place::{self, Place};

/// A message that must not be acknowledged before its commit.
#[derive(Debug, Default)]
struct Uncommitted {
    last: Place,
    /// Its number, once it is placed.
    seq: Option<u64>,
    seen: bool,
    /// The program was handed its arrival.
    polled: bool,
    /// The program rejected it, or dropped it. Only the first tells that it took no effect.
    refused: bool,
    rejected: bool,
}

/// The memory that a request of the peer's names. For a WRITE, the part not yet written.
#[derive(Debug)]
struct Claim {
    at: Place,
    range: Sge,
    access: Access,
    started: bool,
}

#[derive(Debug, Default)]
pub struct Inbound {
    pub expected: Place,
    /// One past the newest packet that we acknowledged.
    acknowledged: Place,
    uncommitted: VecDeque<Uncommitted>,
    /// The last packet of the newest committed message, until the peer has its answer.
    untold: Option<Place>,
    newest_seq: u64,
    writes: VecDeque<Claim>,
    reads: Vec<Claim>,
    /// What was expected when the queue pair last allowed READs.
    readable_until: Place,
    /// The PSNs of READs and atomics.
    fetches: Vec<std::ops::Range<Place>>,
    receives: VecDeque<(u64, Vec<Sge>)>,
    /// A fatal NAK went out.
    failed: bool,
}

impl Inbound {
    pub fn start(&mut self, psn: Psn) {
        self.expected = psn.get().into();
        self.acknowledged = self.expected;
    }

    /// The next connection. Message numbers go on.
    pub fn renewed(&self) -> Self {
        Self { newest_seq: self.newest_seq, ..Self::default() }
    }

    pub fn holds(&mut self, seq: u64) -> bool {
        self.find(seq).is_some()
    }

    pub fn held(&self) -> Option<Place> {
        self.uncommitted.front().map(|message| message.last)
    }

    pub fn oldest_seq(&self) -> Option<u64> {
        self.uncommitted.front()?.seq
    }

    pub fn post(&mut self, id: u64, buffers: Vec<Sge>) {
        self.receives.push_back((id, buffers));
    }

    pub fn forget_receives(&mut self) {
        self.receives.clear();
    }

    pub fn has_receives(&self) -> bool {
        !self.receives.is_empty()
    }

    /// The responder took this packet as the one that it expected.
    pub fn on_accepted(&mut self, headers: &Headers, span: Place, mode: CommitMode) {
        let at = self.expected;
        self.expected += span;
        let Some(operation) = headers.bth.opcode.operation() else { return };
        let claim = |key, addr, len, access| Claim {
            at,
            range: Sge { key, addr, len },
            access,
            started: false,
        };
        match (headers.reth, headers.atomic) {
            (Some(reth), _) if operation.is_write() => {
                self.writes.push_back(claim(reth.rkey, reth.addr, reth.len, Access::REMOTE_WRITE));
            }
            (Some(reth), _) if operation == Operation::ReadRequest => {
                self.reads.push(claim(reth.rkey, reth.addr, reth.len, Access::REMOTE_READ));
                self.fetches.push(at..self.expected);
            }
            (Some(reth), _) if operation == Operation::AtomicWrite => {
                self.writes.push_back(claim(reth.rkey, reth.addr, 8, Access::REMOTE_WRITE));
                self.fetches.push(at..self.expected);
            }
            (Some(_), _) => self.fetches.push(at..self.expected), // FLUSH
            (_, Some(atomic)) => {
                self.writes.push_back(claim(atomic.rkey, atomic.addr, 8, Access::REMOTE_ATOMIC));
                self.fetches.push(at..self.expected);
            }
            _ => {}
        }

        let consumes_receive = operation.is_send() || headers.immediate.is_some();
        let held = match mode {
            CommitMode::Off => false,
            CommitMode::Polled => consumes_receive,
            _ => consumes_receive || operation.is_write(),
        };
        if held && operation.position().is_last() {
            self.uncommitted.push_back(Uncommitted { last: at, ..Uncommitted::default() });
        }
    }

    /// Follows the responder back, when it drops what it had taken because no receive is posted.
    pub fn follow(&mut self, expected: Psn, access: Access) {
        if access.contains(Access::REMOTE_READ) {
            self.readable_until = self.expected;
        }
        if expected == place::psn(self.expected) {
            return;
        }
        let back_to = place::nearest(self.acknowledged, expected);
        assert!((self.acknowledged..self.expected).contains(&back_to), "the expected PSN jumped");
        self.expected = back_to;
        while let Some(dropped) = self.uncommitted.pop_back_if(|message| message.last >= back_to) {
            assert_eq!(dropped.seq, None, "a placed message is expected again");
        }
        self.writes.retain(|claim| claim.at < back_to);
        self.reads.retain(|claim| claim.at < back_to);
        self.fetches.retain(|psns| psns.start < back_to);
    }

    /// Both its receive completion and its arrival may announce a message.
    pub fn on_announced(&mut self, seq: u64, window: u32) {
        if seq == self.newest_seq {
            return;
        }
        assert!(seq > self.newest_seq, "message {seq} was announced out of order");
        self.newest_seq = seq;
        let placed = self.uncommitted.partition_point(|message| message.seq.is_some());
        assert!(placed < window as usize, "message {seq} is outside the commit window");
        self.uncommitted.get_mut(placed).expect("a message was made up").seq = Some(seq);
    }

    pub fn on_completion(&mut self, completion: &Completion) {
        let oldest = self.receives.pop_front().map(|(id, _)| id);
        assert_eq!(Some(completion.id), oldest, "a receive completed twice or out of order");
    }

    pub fn on_handed_over(&mut self, seq: u64, as_arrival: bool) {
        if let Some(message) = self.find(seq) {
            message.seen = true;
            message.polled |= as_arrival;
        }
    }

    /// Whether the program may commit `seq`: it has polled it, or there is nothing left to commit.
    pub fn may_commit(&mut self, seq: u64) -> bool {
        let announced = seq <= self.newest_seq;
        self.find(seq).map_or(announced, |message| message.polled)
    }

    /// Commits as far as `seq`, or up to a refused message. Returns whether it got there.
    pub fn commit(&mut self, seq: u64) -> bool {
        let covered = |message: &Uncommitted| message.seq.is_some_and(|own| own <= seq);
        while let Some(message) = self.uncommitted.pop_front_if(|m| covered(m) && !m.refused) {
            self.untold = Some(message.last);
            assert!(!self.failed, "a message was committed after a fatal NAK");
        }
        !self.uncommitted.front().is_some_and(covered)
    }

    pub fn refuse(&mut self, seq: u64, dropped: bool) {
        let message = self.find(seq).expect("a verdict was taken for no undecided message");
        (message.refused, message.rejected) = (true, !dropped);
    }

    pub fn on_response(&mut self, headers: &Headers) {
        let at = place::nearest(self.acknowledged, headers.bth.psn);
        let end = place::acknowledged_end(headers, at);
        assert!(end <= self.expected, "{headers:?} acknowledges a packet that never came");
        self.acknowledged = self.acknowledged.max(end);
        self.untold.take_if(|last| *last < end);
        let held = self.uncommitted.front();
        if let Some(held) = held {
            assert!(end <= held.last, "{headers:?} acknowledges {held:?}");
        }
        if headers.bth.opcode.operation() != Some(Operation::Ack) {
            return;
        }
        match headers.aeth.expect("an ACK has an AETH").syndrome {
            Syndrome::Ack { .. } => {
                // A peer that keeps to the limit has the results of the older ones.
                let mut awaited = self.fetches.iter().rev().take(MAX_RD_ATOMIC.into());
                let fetch = awaited.find(|psns| psns.contains(&at));
                assert_eq!(fetch, None, "an ACK stands in for the result of a READ or atomic");
            }
            Syndrome::Rnr(_) | Syndrome::Nak(Nak::Sequence) => {}
            Syndrome::Nak(nak) => {
                self.failed = true;
                if self.untold.take().is_some() {
                    assert_eq!(nak, Nak::InvalidRequest, "only this NAK leaves a commit in doubt");
                }
                let applied = held.filter(|held| held.last == at && held.seen && !held.rejected);
                assert!(
                    nak != Nak::RemoteOperation || applied.is_none(),
                    "the peer was told that {applied:?} took no effect"
                );
            }
            Syndrome::Reserved(code) => panic!("syndrome {code:#x} is reserved"),
        }
    }

    /// The responder has nothing more to send.
    pub fn on_idle(&self) {
        assert_eq!(self.untold, None, "a commit's ACK was left behind");
    }

    pub fn is_receive_buffer(&self, touch: &Touch) -> bool {
        self.receives.front().is_some_and(|(_, sges)| sges.iter().any(|sge| touch.is_within(sge)))
    }

    pub fn on_remote_read(&self, touch: &Touch) {
        let mut allowed = self.reads.iter().rev().filter(|claim| claim.at < self.readable_until);
        assert!(allowed.any(|claim| touch.is_within(&claim.range)), "no READ may have {touch:?}");
    }

    /// Each byte that the peer names is written once, in order.
    pub fn on_remote_write(&mut self, touch: &Touch, params: &Params) {
        while self.writes.pop_front_if(|claim| claim.range.len == 0).is_some() {}
        let claim = self.writes.front_mut().filter(|claim| {
            claim.access == touch.access
                && claim.range.addr == touch.range.addr
                && touch.is_within(&claim.range)
        });
        let Some(claim) = claim else { panic!("no request is due to write {touch:?}") };
        assert!(claim.started || params.access.contains(claim.access), "{touch:?} is denied");
        claim.started = true;
        claim.range.addr = claim.range.addr.wrapping_add(touch.range.len.into());
        claim.range.len -= touch.range.len;
    }

    fn find(&mut self, seq: u64) -> Option<&mut Uncommitted> {
        let index = seq.checked_sub(self.oldest_seq()?)?;
        self.uncommitted.get_mut(usize::try_from(index).ok()?).filter(|m| m.seq == Some(seq))
    }
}
