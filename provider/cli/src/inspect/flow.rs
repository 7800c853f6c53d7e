//! What one queue pair asks of its peer, and how that is answered.

use std::collections::VecDeque;
use std::ops::Range;

use rfx_wire::{Headers, Nak, Operation, Packet, Psn, Syndrome};

use super::report::{Counts, Event, Outcome};

/// A repeat that comes sooner is an answer to a duplicate, and no keep-alive.
const KEEP_ALIVE: f64 = 0.001;
const MAX_PENDING: usize = 1 << 16;
/// A request this far from the others is that of a queue pair which was reset and used again.
const LEAP: i32 = 1 << 18;
const MAX_GAPS: usize = 32;

/// Takes what a packet has brought to light.
pub type Tell<'a> = &'a mut dyn FnMut(Event);

/// A SEND or WRITE that has yet to be answered.
#[derive(Debug, Clone, Copy)]
struct Pending {
    last: Psn,
    time: f64,
    held: bool,
}

#[derive(Debug, Default)]
pub struct Flow {
    pub counts: Counts,
    /// The first request seen, and the furthest with its length if it is a READ.
    first: Option<Psn>,
    furthest: Option<(Psn, Option<u32>)>,
    previous: Option<Psn>,
    /// PSNs that were skipped, and have not come since.
    gaps: VecDeque<Range<Psn>>,
    /// The length so far of a message that has been seen from its start.
    partial: Option<u64>,
    pending: VecDeque<Pending>,
    /// The furthest PSN that is answered, and when that was last said, unless a duplicate asked.
    answered: Option<(Psn, Option<f64>)>,
    /// A fatal NAK is repeated for every later packet, and a reject in every later report.
    ended: bool,
    rejected: Option<Psn>,
}

impl Flow {
    pub fn weight(&self) -> usize {
        self.pending.capacity() * size_of::<Pending>()
            + self.gaps.capacity() * size_of::<Range<Psn>>()
    }

    /// The PSN after the furthest request. Without the path MTU, a READ counts as `unknown`-sized
    /// packets.
    fn end(&self, unknown: u32) -> Option<Psn> {
        let (psn, read) = self.furthest?;
        let mtu = self.counts.path_mtu.unwrap_or(unknown);
        Some(psn + read.map_or(1, |len| len.div_ceil(mtu).max(1)))
    }

    /// Whether an answer with this PSN could be for this flow.
    pub fn could_be_answered_by(&self, psn: Psn) -> bool {
        let (Some(first), Some(end)) = (self.first, self.end(256)) else { return false };
        psn.since(first) >= -1 && psn.since(end) < 0
    }

    /// A packet that is not the last of its message is as long as the path MTU.
    pub fn learn_mtu(&mut self, operation: Operation, packet: &Packet) {
        if !operation.position().is_last()
            && matches!(packet.payload.len(), 256 | 512 | 1024 | 2048 | 4096)
        {
            self.counts.path_mtu = Some(packet.payload.len() as u32);
        }
    }

    /// A datagram, whose PSN means nothing.
    pub fn datagram(&mut self, operation: Operation, packet: &Packet, tell: Tell) {
        self.count(operation, packet, true, tell);
    }

    pub fn request(
        &mut self,
        time: f64,
        operation: Operation,
        packet: &Packet,
        reliable: bool,
        tell: Tell,
    ) {
        let Headers { bth, reth, .. } = packet.headers;
        let psn = bth.psn;
        let went_back = self.furthest.is_some_and(|(furthest, _)| psn.since(furthest) < -LEAP);
        if went_back || self.end(256).is_some_and(|end| psn.since(end) > LEAP) {
            self.close(time, tell);
            *self = Self { counts: std::mem::take(&mut self.counts), ..Self::default() };
        }
        self.learn_mtu(operation, packet);
        self.first.get_or_insert(psn);
        let previous = self.previous.replace(psn);
        if self.end(4096).is_some_and(|end| psn.since(end) < 0) {
            self.counts.retransmitted += 1;
            if previous.is_some_and(|previous| psn.since(previous) <= 0) {
                tell(Event::Retransmit { psn: psn.get() });
            }
            if let Some((_, said)) =
                self.answered.as_mut().filter(|(up_to, _)| psn.since(*up_to) <= 0)
            {
                *said = None;
            }
            if !self.fill_gap(psn) {
                return;
            }
        } else {
            // A READ whose length was not captured may have taken any number of PSNs.
            let sure = self.furthest.is_some_and(|(_, read)| read != Some(0));
            if let Some(end) = self.end(256).filter(|&end| sure && psn.since(end) > 0) {
                self.counts.skipped += psn.since(end) as u64;
                tell(Event::Gap { psn: end.get(), packets: psn.since(end) as u32 });
                self.gaps.truncate(MAX_GAPS - 1);
                self.gaps.push_front(end..psn);
            }
            let is_read = operation == Operation::ReadRequest;
            self.furthest = Some((psn, is_read.then(|| reth.map_or(0, |reth| reth.len))));
        }
        self.count(operation, packet, previous == Some(psn - 1), tell);
        let awaits_verdict = operation.is_send() || operation.is_write();
        if reliable
            && awaits_verdict
            && operation.position().is_last()
            && self.pending.len() < MAX_PENDING
        {
            let at = self.pending.partition_point(|other| other.last.since(psn) < 0);
            self.pending.insert(at, Pending { last: psn, time, held: false });
        }
    }

    /// Returns whether `psn` had not been seen.
    fn fill_gap(&mut self, psn: Psn) -> bool {
        let holds = |gap: &Range<Psn>| psn.since(gap.start) >= 0 && psn.since(gap.end) < 0;
        let Some(gap) = self.gaps.iter().position(holds).and_then(|at| self.gaps.remove(at)) else {
            return false;
        };
        for rest in [gap.start..psn, psn + 1..gap.end] {
            if rest.start != rest.end {
                self.gaps.push_front(rest);
            }
        }
        self.gaps.truncate(MAX_GAPS);
        true
    }

    fn count(&mut self, operation: Operation, packet: &Packet, follows: bool, tell: Tell) {
        let (counts, position) = (&mut self.counts, operation.position());
        let len = match operation {
            Operation::ReadRequest => packet.headers.reth.map(|reth| reth.len.into()),
            _ => Some(packet.payload.len() as u64),
        };
        counts.bytes += len.unwrap_or(0);
        counts.digested += u64::from(packet.headers.bth.opcode.has_digest());
        let before = if position.is_first() { Some(0) } else { self.partial.filter(|_| follows) };
        self.partial = before.zip(len).map(|(before, len)| before + len);
        if position.is_last() {
            let (count, name) = match operation {
                _ if operation.is_send() => (&mut counts.sends, "SEND"),
                _ if operation.is_write() => (&mut counts.writes, "WRITE"),
                Operation::ReadRequest => (&mut counts.reads, "READ"),
                Operation::CompareSwap => (&mut counts.atomics, "COMPARE_SWAP"),
                Operation::FetchAdd => (&mut counts.atomics, "FETCH_ADD"),
                Operation::AtomicWrite => (&mut counts.atomics, "ATOMIC_WRITE"),
                Operation::Flush => (&mut counts.other_requests, "FLUSH"),
                _ => (&mut counts.other_requests, "RESYNC"),
            };
            *count += 1;
            let Headers { bth, immediate, .. } = packet.headers;
            tell(Event::Message {
                operation: name,
                psn: bth.psn.get(),
                bytes: self.partial.take(),
                immediate,
            });
        }
    }

    /// An ACK, a NAK or a result. `reason` is that of a report, or 0.
    pub fn answer(&mut self, time: f64, psn: Psn, syndrome: Syndrome, reason: u32, tell: Tell) {
        let counts = &mut self.counts;
        let (count, code) = match syndrome {
            Syndrome::Ack { .. } => return self.acknowledge(time, psn, tell),
            Syndrome::Rnr(_) => (&mut counts.rnr_naks, "receiver_not_ready"),
            Syndrome::Nak(Nak::Sequence) => (&mut counts.sequence_naks, "sequence_error"),
            Syndrome::Nak(Nak::InvalidRequest) => (&mut counts.fatal_naks, "invalid_request"),
            Syndrome::Nak(Nak::RemoteAccess) => (&mut counts.fatal_naks, "remote_access"),
            Syndrome::Nak(Nak::RemoteOperation) => (&mut counts.fatal_naks, "remote_operation"),
            Syndrome::Reserved(_) => (&mut counts.fatal_naks, "reserved"),
        };
        *count += 1;
        self.settle(time, psn - 1, Outcome::Committed, tell);
        let fatal = !matches!(syndrome, Syndrome::Rnr(_) | Syndrome::Nak(Nak::Sequence));
        if !self.ended {
            tell(Event::Nak {
                psn: psn.get(),
                code,
                reason: Some(reason).filter(|&reason| reason != 0),
            });
        }
        if fatal {
            self.ended = true;
            let rejected = syndrome == Syndrome::Nak(Nak::RemoteOperation);
            self.settle(
                time,
                psn,
                if rejected { Outcome::Rejected } else { Outcome::Failed },
                tell,
            );
        }
    }

    fn acknowledge(&mut self, time: f64, psn: Psn, tell: Tell) {
        match self.answered {
            Some((up_to, _)) if psn.since(up_to) < 0 => return,
            Some((up_to, Some(said))) if up_to == psn && time - said >= KEEP_ALIVE => {
                self.hold(psn + 1)
            }
            _ => self.settle(time, psn, Outcome::Committed, tell),
        }
        self.answered = Some((psn, Some(time)));
    }

    /// The responder keeps the requester waiting at `psn`.
    pub fn hold(&mut self, psn: Psn) {
        if let Some(oldest) = self.pending.front_mut().filter(|oldest| oldest.last == psn) {
            oldest.held = true;
        }
    }

    /// A message has failed alone.
    pub fn reject(&mut self, time: f64, psn: Psn, reason: u32, tell: Tell) {
        if self.rejected.is_none_or(|newest| psn.since(newest) > 0) {
            self.rejected = Some(psn);
            self.counts.rejects += 1;
            self.settle(time, psn - 1, Outcome::Committed, tell);
            tell(Event::Reject { psn: psn.get(), reason });
            self.settle(time, psn, Outcome::Rejected, tell);
        }
    }

    /// Ends the wait of the messages up to `psn`.
    fn settle(&mut self, time: f64, psn: Psn, outcome: Outcome, tell: Tell) {
        while let Some(message) = self.pending.pop_front_if(|message| message.last.since(psn) <= 0)
        {
            if message.held {
                let seconds = time - message.time;
                self.counts.holds += 1;
                self.counts.longest_hold_seconds = self.counts.longest_hold_seconds.max(seconds);
                tell(Event::Hold { psn: message.last.get(), seconds, outcome });
            }
        }
    }

    /// No more will be heard of what is pending.
    pub fn close(&mut self, time: f64, tell: Tell) {
        self.counts.unanswered += self.pending.len() as u64;
        if let Some(oldest) = self.pending.front() {
            self.settle(time, oldest.last, Outcome::Undecided, tell);
        }
    }
}
