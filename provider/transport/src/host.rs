//! What a queue pair needs from the device around it.

use rfx_wire::{Bth, Opcode, Operation, Service};

use crate::seq::Seq;
use crate::{Arrival, Binding, Completion, Params, ReceiveRequest, Time};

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
    /// The queue pair failed because a message had no verdict within the hold limit.
    #[non_exhaustive]
    HoldExpired {
        /// The program had been handed the message.
        seen: bool,
        /// The program had sends of its own outstanding, and may have been waiting for them.
        sending: bool,
    },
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
}

/// Registered memory, completion queues and counters.
///
/// Each memory method checks the key, the range and `access` itself, since a region can be
/// deregistered between any two calls. None is called with an empty range.
pub trait Host {
    fn check(&mut self, key: u32, addr: u64, len: u32, access: Access) -> Result<(), Fault>;

    fn read(&mut self, key: u32, addr: u64, into: &mut [u8], access: Access) -> Result<(), Fault>;

    /// The last byte must become visible last.
    fn write(&mut self, key: u32, addr: u64, bytes: &[u8], access: Access) -> Result<(), Fault>;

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

    /// Whether the queue pair's receives come from a shared queue.
    fn shares_receives(&self) -> bool {
        false
    }

    /// The oldest receive of the shared queue.
    fn take_receive(&mut self) -> Option<ReceiveRequest> {
        None
    }

    /// Makes the XRC queue with this number the shared queue, and its memory the memory.
    fn select(&mut self, _srq: u32) -> Result<(), Fault> {
        Err(Fault)
    }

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
    pub host: &'a mut H,
}

impl<H> Context<'_, H> {
    /// Whether packets are acknowledged.
    #[inline]
    pub fn is_reliable(&self) -> bool {
        matches!(self.service, Service::Rc | Service::Xrc)
    }

    /// The BTH of a packet for the peer.
    #[inline]
    pub fn bth(&self, operation: Operation, seq: Seq) -> Bth {
        Bth::new(Opcode::new(self.service, operation), self.params.dest_qp, seq.psn())
    }
}
