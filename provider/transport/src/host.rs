//! What a queue pair needs from the device around it.

use std::time::Duration;

use rfx_wire::{Bth, Opcode, Operation, Service};

use crate::commit::Acked;
use crate::negotiation::Negotiation;
use crate::seq::Seq;
use crate::{
    Arrival, Binding, Claim, Completion, DigestMode, Params, Question, ReceiveRequest, Remote, Sge,
    Snapshot, SnapshotError, Ticket, Time, UnequalMtu,
};

bitflags::bitflags! {
    /// What may be done to memory besides reading it locally. The values are those of
    /// `enum ibv_access_flags`.
    #[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives, READs and atomics may put their results here.
        const LOCAL_WRITE = 1;
        /// A peer may WRITE.
        const REMOTE_WRITE = 2;
        /// A peer may READ.
        const REMOTE_READ = 4;
        /// A peer may run atomics.
        const REMOTE_ATOMIC = 8;
        /// Memory windows may be bound to it.
        const BIND = 16;
        /// A peer may FLUSH it to global visibility.
        const REMOTE_FLUSH = 256;
    }
}

/// An operation on eight aligned bytes, in the responder's byte order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
}

impl Atomic {
    /// The value that replaces `original`.
    pub fn apply(self, original: u64) -> u64 {
        match self {
            Self::CompareSwap { compare, swap } if original == compare => swap,
            Self::CompareSwap { .. } => original,
            Self::FetchAdd(add) => original.wrapping_add(add),
        }
    }
}

/// A wrong key, range or access right. No memory was touched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fault;

/// The completion queue is full, and the completion is lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Overrun;

/// Something that happened to a queue pair, and that no completion tells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The first packet arrived while the queue pair was only ready to receive.
    Established,
    /// The sends that had started before the drain have all completed.
    Drained,
    /// The failed queue pair will take no more receives from its shared queue.
    LastReceiveTaken,
    /// The queue pair failed because a completion queue overran.
    Fatal,
    /// The queue pair failed because the peer sent an invalid request.
    InvalidRequest,
    /// The queue pair failed because the peer used a wrong key, range or access right.
    AccessViolation,
    /// The queue pair failed because the peer required a commit that its mode does not give.
    CommitRequired,
    /// The queue pair failed because a message had no verdict within the hold limit.
    #[non_exhaustive]
    HoldExpired {
        /// The program had been handed the message.
        seen: bool,
        /// The program had sends of its own outstanding, and may have been waiting for them.
        sending: bool,
    },
    /// The queue pair failed because bytes changed on their way from memory to memory.
    DigestMismatch,
    /// The queue pair failed because it requires digests, and the peer does not use them.
    DigestMissing,
    /// The queue pair failed because a WRITE to a staged region was larger than its shadow limit,
    /// or than the memory that could be had.
    ShadowExhausted,
    /// The queue pair failed because rfx panicked while it was working on it.
    InternalError,
}

/// Things worth counting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counter {
    Retransmit,
    Timeout,
    Duplicate,
    OutOfSequence,
    NakSent,
    NakReceived,
    RnrSent,
    RnrReceived,
    Committed,
    Rejected,
    Expired,
    /// An unreliable message had no receive, or a wrong key or length.
    Unwanted,
    DigestMismatch,
    /// A staged WRITE reached its region.
    Published,
    /// A READ went unanswered, because the bytes that it began with were no longer kept.
    SnapshotLost,
    /// Of a path: a frame was lost, sent again, asked about, or made no sense.
    FrameLost,
    FrameRepeated,
    Probe,
    Malformed,
    /// A frame came marked "congestion experienced".
    Marked,
    CnpSent,
    CnpReceived,
    /// A packet's P_Key was neither the default nor this connection's tag.
    BadPkey,
}

/// Is shown bytes where they lie.
pub type Inspector<'a> = &'a mut dyn FnMut(&[u8]);

/// Registered memory, completion queues and counters.
///
/// Each memory method checks the key, the range and `access` itself, since a region can be
/// deregistered between any two calls. None is called with an empty range.
pub trait Host {
    fn check(&mut self, key: u32, addr: u64, len: u32, access: Access) -> Result<(), Fault>;

    fn read(&mut self, key: u32, addr: u64, into: &mut [u8], access: Access) -> Result<(), Fault>;

    /// The last byte must become visible last.
    fn write(&mut self, key: u32, addr: u64, bytes: &[u8], access: Access) -> Result<(), Fault>;

    /// As [`Self::write`], into a posted receive. A shared queue's lie in that queue's domain.
    #[inline(always)]
    fn write_receive(&mut self, key: u32, addr: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.write(key, addr, bytes, Access::LOCAL_WRITE)
    }

    /// Reads back what [`Self::write_receive`] has placed.
    fn read_receive(&mut self, key: u32, addr: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.read(key, addr, into, Access::empty())
    }

    /// Needs [`Access::REMOTE_ATOMIC`]. Returns the original value.
    fn atomic(&mut self, key: u32, addr: u64, op: Atomic) -> Result<u64, Fault>;

    /// Stores a word whole. Needs [`Access::REMOTE_WRITE`].
    fn store(&mut self, key: u32, addr: u64, word: [u8; 8]) -> Result<(), Fault> {
        self.write(key, addr, &word, Access::REMOTE_WRITE)
    }

    /// As [`Self::check`], for whatever range the key has.
    fn check_key(&mut self, _key: u32, _access: Access) -> Result<(), Fault> {
        Err(Fault)
    }

    fn complete(&mut self, completion: Completion) -> Result<(), Overrun>;

    /// A queue pair never has more arrivals waiting than its commit window.
    fn arrive(&mut self, arrival: Arrival);

    fn raise(&mut self, event: Event);

    fn count(&mut self, _counter: Counter) {}

    /// It is told of each such packet, and on UC there is no end to them.
    fn met_unequal_mtu(&mut self, _unequal: UnequalMtu) {}

    /// A message is committed, this long after it was placed.
    fn committed_after(&mut self, _waited: Duration) {}

    /// The time, read afresh. Only stage times use it.
    fn clock(&self) -> Time {
        Time(0)
    }

    /// Whether UC WRITEs with this key are to be reported, packet by packet, to [`Self::placed`].
    fn tracks(&mut self, _key: u32) -> bool {
        false
    }

    fn placed(&mut self, _at: Remote, _len: u32) {}

    /// A path has taken in, or is handing on, this packet. One that is sent may lack its payload.
    fn carried(&mut self, _sent: bool, _packet: &[u8]) {}

    /// Whether the queue pair's receives come from a shared queue.
    fn shares_receives(&self) -> bool {
        false
    }

    /// The oldest receive of the shared queue.
    fn take_receive(&mut self) -> Option<ReceiveRequest> {
        None
    }

    /// As [`Self::take_receive`], but one of fewer than `len` bytes is best left in the queue.
    fn take_receive_for(&mut self, _len: u32) -> Option<ReceiveRequest> {
        self.take_receive()
    }

    /// Exchanges `claim` for one on `ranges`, so that no other message is placed there. A host
    /// keeps one set of [`Claims`](crate::Claims) for the queue pair, or for its shared queue.
    ///
    /// It returns false if another message has part of the place. If that is another queue pair's,
    /// the host calls [`QueuePair::use_receives`](crate::QueuePair::use_receives) once it is free.
    fn claim(
        &mut self,
        _claim: &mut Claim,
        _ranges: impl Iterator<Item = Sge>,
        _access: Access,
        _is_staged: bool,
    ) -> bool {
        true
    }

    #[inline]
    fn release(&mut self, claim: &mut Claim) {
        self.claim(claim, std::iter::empty(), Access::empty(), false);
    }

    /// Whether another queue pair is waiting for part of `claim`.
    fn is_awaited(&self, _claim: &Claim) -> bool {
        false
    }

    /// Whether any queue pair of the shared queue has ever made a claim. From then on all do.
    fn shares_claims(&self) -> bool {
        false
    }

    /// Makes the XRC queue with this number the shared queue, and its memory the memory.
    fn select(&mut self, _srq: u32) -> Result<(), Fault> {
        Err(Fault)
    }

    /// Whether the XRC queue with this number would be in another process.
    fn is_elsewhere(&self, _srq: u32) -> bool {
        false
    }

    /// Puts a question to that process. Once the ticket has the answer, the host calls
    /// [`QueuePair::use_receives`](crate::QueuePair::use_receives).
    fn ask_elsewhere(&mut self, _srq: u32, _question: &Question) -> Ticket {
        Ticket::new(Err(Fault).into())
    }

    /// Whether a WRITE to this place must go through [`Self::publish`].
    fn is_staged(&mut self, _key: u32, _addr: u64) -> bool {
        false
    }

    /// Copies a peer's WRITE in, so that a reader sees all of it or none. Before anything else can
    /// change the range, `inspect` is shown what it now holds, in multiples of 4096 bytes.
    fn publish(
        &mut self,
        _key: u32,
        _addr: u64,
        _bytes: &[u8],
        _inspect: Option<Inspector>,
    ) -> Result<(), Fault> {
        Err(Fault)
    }

    /// Holds a range still for a peer's READ, if it is staged.
    fn snapshot(&mut self, _key: u32, _addr: u64, _len: u32) -> Option<Snapshot> {
        None
    }

    /// Needs [`Access::REMOTE_READ`].
    fn read_snapshot(
        &mut self,
        _snapshot: &Snapshot,
        _key: u32,
        _addr: u64,
        _into: &mut [u8],
    ) -> Result<(), SnapshotError> {
        Err(SnapshotError::Lost)
    }

    /// An empty buffer, perhaps a recycled one that has room for `len` bytes.
    fn spare_buffer(&mut self, _len: usize) -> Vec<u8> {
        Vec::new()
    }

    fn recycle(&mut self, _buffer: Vec<u8>) {}

    fn bind(&mut self, _binding: &Binding) -> Result<(), Fault> {
        Err(Fault)
    }

    /// Takes away what `key` gives access to.
    fn invalidate(&mut self, _key: u32) -> Result<(), Fault> {
        Err(Fault)
    }
}

/// What both halves of a queue pair need for one step.
pub(crate) struct Context<'a, H> {
    pub now: Time,
    pub service: Service,
    pub params: &'a Params,
    pub negotiation: &'a Negotiation,
    pub digest: DigestMode,
    pub host: &'a mut H,
    /// The half that takes this step had no rare condition, and has met none since.
    pub is_usual: bool,
}

impl<'a, H> Context<'a, H> {
    #[inline(always)]
    pub fn usual(
        now: Time,
        params: &'a Params,
        negotiation: &'a Negotiation,
        host: &'a mut H,
    ) -> Self {
        let (service, digest) = (Service::Rc, DigestMode::Off);
        Self { now, service, params, negotiation, digest, host, is_usual: true }
    }

    /// `condition`, which never holds for a usual half. The test is then compiled out.
    #[inline(always)]
    pub fn rarely(&self, condition: bool) -> bool {
        debug_assert!(!(self.is_usual && condition));
        !self.is_usual && condition
    }

    /// As [`Self::rarely`], for something that a usual half never has.
    #[inline(always)]
    pub fn rare<T>(&self, thing: Option<T>) -> Option<T> {
        thing.filter(|_| self.rarely(true))
    }

    /// For a call that may bring about a rare condition.
    #[inline(always)]
    pub fn spill(&mut self) -> Context<'_, H> {
        self.is_usual = false;
        self.lend()
    }

    /// For a call that is not inlined, and brings about no rare condition. Were it given `self`, that
    /// would have to be built in memory for every packet.
    #[inline(always)]
    pub fn lend(&mut self) -> Context<'_, H> {
        Context { host: self.host, is_usual: false, ..*self }
    }

    /// Whether packets are acknowledged.
    #[inline]
    pub fn is_reliable(&self) -> bool {
        matches!(self.service, Service::Rc | Service::Xrc)
    }

    #[inline]
    pub fn request_bth(&self, operation: Operation, seq: Seq) -> Bth {
        Bth::new(Opcode::new(self.service, operation), self.params.dest_qp, seq.psn())
    }

    #[inline]
    pub fn response_bth(&self, operation: Operation, acked: Acked) -> Bth {
        Bth::new(Opcode::new(self.service, operation), self.params.dest_qp, acked.psn())
    }
}
