//! The rules for the requester, judged by what goes in and out of it.

use std::collections::VecDeque;

use rfx_transport::{Completion, Data, SendFlags, SendOp, SendRequest, Sge, Status};
use rfx_wire::{Headers, Mtu, Operation, Packet, Position, Psn, Syndrome};

use super::device::Touch;
use super::place::{self, Place};

#[derive(Debug)]
struct Posted {
    request: SendRequest,
    len: u32,
    first: Place,
    end: Place,
    /// For a READ or atomic, the first packet whose result has not come.
    awaited: Place,
}

impl Posted {
    fn fetches(&self) -> bool {
        matches!(self.request.op, SendOp::Read { .. } | SendOp::Atomic { .. })
    }

    fn is_signaled(&self) -> bool {
        self.request.flags.contains(SendFlags::SIGNALED)
    }

    fn holds(&self, touch: &Touch) -> bool {
        let sges: &[Sge] = match &self.request.data {
            Data::Registered(list) => list.entries(),
            Data::Inline(_) | Data::Chunks(_) => &[],
        };
        sges.iter().any(|sge| touch.is_within(sge))
    }

    /// The operation and payload length of the result that it awaits.
    fn result(&self, mtu: Mtu) -> (Operation, u32) {
        if matches!(self.request.op, SendOp::Atomic { .. }) {
            return (Operation::AtomicAck, 0);
        }
        let position = Position::new(self.awaited == self.first, self.awaited + 1 == self.end);
        let done = (self.awaited - self.first) as u32 * mtu.bytes();
        (Operation::read_response(position), mtu.bytes().min(self.len - done))
    }
}

#[derive(Debug, Default)]
pub struct Outbound {
    /// What has no completion yet. Unsignalled work stays until a later completion covers it.
    posted: VecDeque<Posted>,
    /// One past the newest packet that was posted, sent, and acknowledged.
    end: Place,
    pub sent: Place,
    acknowledged: Place,
    failed: bool,
}

impl Outbound {
    pub fn start(&mut self, psn: Psn) {
        self.end = psn.get().into();
        (self.sent, self.acknowledged) = (self.end, self.end);
    }

    pub fn post(&mut self, request: SendRequest, len: u32, mtu: Mtu) {
        let first = self.end;
        self.end += Place::from(mtu.packets(len));
        self.posted.push_back(Posted { request, len, first, end: self.end, awaited: first });
    }

    /// Whether some work is sure to need a completion still.
    pub fn owes_completion(&self) -> bool {
        self.posted.iter().any(|work| work.is_signaled() || !self.is_answered(work))
    }

    /// The oldest packet with no answer.
    pub fn due(&self) -> Place {
        match self.posted.iter().find(|work| !self.is_answered(work)) {
            Some(work) if work.fetches() => work.awaited,
            Some(work) => work.first.max(self.acknowledged),
            None => self.sent,
        }
    }

    /// What a well-behaved responder sends next: an operation, its place and its payload length.
    pub fn next_answer(&self, mtu: Mtu) -> Option<(Operation, Place, u32)> {
        let work = self.posted.iter().find(|work| !self.is_answered(work))?;
        if self.due() >= self.sent {
            None
        } else if work.fetches() {
            let (operation, len) = work.result(mtu);
            Some((operation, work.awaited, len))
        } else {
            Some((Operation::Ack, work.end.min(self.sent) - 1, 0))
        }
    }

    pub fn on_request(&mut self, headers: &Headers, mtu: Mtu) {
        let at = place::last_before(self.sent + 1, headers.bth.psn);
        let end = at + place::span(headers, mtu);
        let work = self.posted.get(self.posted.partition_point(|work| work.end <= at));
        let posted = work.is_some_and(|work| work.first <= at && end <= work.end);
        assert!(posted, "{headers:?} belongs to no outstanding request");
        self.sent = self.sent.max(end);
    }

    /// Credits a response with all that it can be taken to say.
    pub fn on_response(&mut self, operation: Operation, packet: &Packet, mtu: Mtu) {
        let syndrome = packet.headers.aeth.map_or(Syndrome::ACK, |aeth| aeth.syndrome);
        if matches!(syndrome, Syndrome::Reserved(_)) {
            return;
        }
        let at = place::last_before(self.sent, packet.headers.bth.psn);
        // A result says nothing of its own packet unless that is the READ or atomic.
        let end = match operation {
            Operation::Ack => place::acknowledged_end(&packet.headers, at),
            _ => at,
        };
        self.acknowledged = self.acknowledged.max(end);

        let index = self.posted.partition_point(|work| work.end <= at);
        let awaiting = self.posted.get_mut(index).filter(|w| w.fetches() && w.awaited == at);
        if let (Some(work), Syndrome::Ack { .. }) = (awaiting, syndrome) {
            let fits = match work.result(mtu) {
                (Operation::AtomicAck, _) => operation == Operation::AtomicAck,
                (_, len) => operation.is_read_response() && packet.payload.len() == len as usize,
            };
            work.awaited += Place::from(fits);
        }
    }

    pub fn on_completion(&mut self, completion: &Completion) {
        let work = loop {
            let work = self.posted.pop_front().filter(|work| work.request.id <= completion.id);
            let Some(work) = work else { panic!("{completion:?} came twice or out of order") };
            if work.request.id == completion.id {
                break work;
            }
            let silent_success = !work.is_signaled() && !self.failed && self.is_answered(&work);
            assert!(silent_success, "{completion:?} skipped {work:?}");
        };
        assert!(!self.failed || completion.status == Status::Flushed, "{completion:?} is late");
        if completion.status == Status::Success {
            assert!(self.is_answered(&work), "no response covers {work:?}");
            assert!(work.is_signaled(), "{work:?} asked for no completion");
        } else {
            self.failed = true;
        }
    }

    /// Whether it reads a source buffer, or writes where a result belongs.
    pub fn allows(&self, touch: &Touch) -> bool {
        self.posted.iter().any(|work| work.fetches() == touch.writes && work.holds(touch))
    }

    fn is_answered(&self, work: &Posted) -> bool {
        work.end <= if work.fetches() { work.awaited } else { self.acknowledged }
    }
}
