//! A completion, as the program gets it and as its queue keeps it.

use std::time::Duration;

use rfx_transport::{Kind, Reason, Status, Time};
use rfx_wire::Qpn;

use super::QpRef;
use super::qp::QpData;

/// How a work request ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The number that the request was posted with.
    pub id: u64,
    /// Which work it was.
    pub kind: Kind,
    /// How it ended.
    pub status: Status,
    /// Why a SEND or WRITE was not committed, if the peer is rfx and gave a reason other than 0.
    pub reason: Option<Reason>,
    /// The message's length in bytes. 0 unless it succeeded.
    pub len: u32,
    /// The immediate that a receive got.
    pub immediate: Option<u32>,
    /// The number of the queue pair that it was posted to.
    pub qpn: u32,
    /// The number of the queue pair at the other end.
    pub peer_qpn: u32,
    /// The key of ours that a received SEND invalidated.
    pub invalidated: Option<u32>,
    /// What the first 40 bytes of a datagram's receive hold. They count in `len`.
    pub grh: Option<Grh>,
    /// When it completed, by [`Device::clock`](crate::Device::clock).
    pub timestamp: Duration,
}

/// The network header that comes with a datagram.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grh {
    /// An IPv4 header, in the last 20 bytes.
    Ipv4,
    /// An IPv6 header, or RoCEv1's GRH, which has the same layout.
    Ipv6,
}

/// It is kept small and flat, so that writing and copying it take a few plain moves.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Cqe {
    id: u64,
    at: Time,
    /// The number of the undecided message that this receive holds, or 0.
    pub(super) held: u64,
    pub(super) qp: QpRef,
    qpn: Qpn,
    peer_qpn: Qpn,
    len: u32,
    /// What `extra` says, or else a reason's code.
    word: u32,
    extra: Extra,
    kind: Kind,
    pub status: Status,
    grh: Option<Grh>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Extra {
    Reason,
    Immediate,
    Invalidated,
}

impl Cqe {
    #[inline(always)]
    pub(super) fn new(done: &rfx_transport::Completion, qp: &QpData, at: Time) -> Self {
        let (extra, word) = match (done.immediate, done.invalidated) {
            (Some(immediate), _) => (Extra::Immediate, immediate),
            (_, Some(key)) => (Extra::Invalidated, key),
            _ => (Extra::Reason, done.reason),
        };
        Self {
            id: done.id,
            at,
            held: done.held.unwrap_or(0),
            qp: qp.id,
            qpn: qp.qpn,
            peer_qpn: done.source.unwrap_or(qp.peer_qpn),
            len: done.len,
            word,
            extra,
            kind: done.kind,
            status: done.status,
            grh: done.source.and(qp.grh),
        }
    }

    /// Makes it what a receive becomes when its message is void.
    pub(super) fn flush(&mut self) {
        (self.kind, self.status, self.held) = (Kind::Receive, Status::Flushed, 0);
        (self.len, self.word, self.extra) = (0, 0, Extra::Reason);
    }

    #[inline(always)]
    pub fn completion(&self) -> Completion {
        let word_if = |extra| (self.extra == extra).then_some(self.word);
        Completion {
            id: self.id,
            kind: self.kind,
            status: self.status,
            reason: word_if(Extra::Reason).and_then(Reason::from_code),
            len: self.len,
            immediate: word_if(Extra::Immediate),
            qpn: self.qpn.get(),
            peer_qpn: self.peer_qpn.get(),
            invalidated: word_if(Extra::Invalidated),
            grh: self.grh,
            timestamp: Duration::from_nanos(self.at.0),
        }
    }
}
