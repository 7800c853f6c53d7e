//! The behaviours that an input can reach.

use rfx_transport::{Counter, Event, Kind, Status};
use rfx_wire::{Headers, Nak, Operation, Syndrome};

use super::device::Call;

bitflags::bitflags! {
    /// What an input reached.
    #[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
    pub struct Depth: u64 {
        const SEND_SUCCEEDED = 1 << 0;
        const WRITE_SUCCEEDED = 1 << 1;
        const READ_SUCCEEDED = 1 << 2;
        const ATOMIC_SUCCEEDED = 1 << 3;
        const RECEIVED = 1 << 4;
        const LOCAL_LENGTH_ERROR = 1 << 5;
        const LOCAL_PROTECTION_ERROR = 1 << 6;
        const BAD_RESPONSE = 1 << 7;
        const REMOTE_ERROR = 1 << 8;
        const RETRY_EXCEEDED = 1 << 9;
        const RNR_RETRY_EXCEEDED = 1 << 10;
        const FLUSHED = 1 << 11;
        const OVERRUN = 1 << 12;
        const DRAINED = 1 << 13;
        const RETRANSMITTED = 1 << 14;
        const DUPLICATE = 1 << 15;
        const COMMITTED = 1 << 16;
        const REJECTED = 1 << 17;
        const EXPIRED_SEEN = 1 << 18;
        const EXPIRED_UNSEEN = 1 << 19;
        const ACK = 1 << 20;
        const RESULT = 1 << 21;
        const RNR_NAK = 1 << 22;
        const SEQUENCE_NAK = 1 << 23;
        const FATAL_NAK = 1 << 24;
        const ACK_WHILE_HOLDING = 1 << 25;
        const RESULT_WHILE_HOLDING = 1 << 26;
        const RNR_NAK_WHILE_HOLDING = 1 << 27;
        const SEQUENCE_NAK_WHILE_HOLDING = 1 << 28;
        const FATAL_NAK_WHILE_HOLDING = 1 << 29;
        const COMMITTED_BY_POLLING = 1 << 30;
        const BACKLOG_OVERFLOWED = 1 << 31;
    }
}

impl Depth {
    pub(super) fn of_call(call: &Call) -> Self {
        match call {
            Call::Complete { lost: true, .. } => Self::OVERRUN,
            Call::Complete { completion, .. } => match (completion.status, completion.kind) {
                (Status::Success, Kind::Send) => Self::SEND_SUCCEEDED,
                (Status::Success, Kind::Write) => Self::WRITE_SUCCEEDED,
                (Status::Success, Kind::Read) => Self::READ_SUCCEEDED,
                (Status::Success, Kind::CompareSwap | Kind::FetchAdd) => Self::ATOMIC_SUCCEEDED,
                (Status::Success, _) => Self::RECEIVED,
                (Status::LocalLength, _) => Self::LOCAL_LENGTH_ERROR,
                (Status::LocalProtection, _) => Self::LOCAL_PROTECTION_ERROR,
                (Status::BadResponse, _) => Self::BAD_RESPONSE,
                (Status::RetryExceeded, _) => Self::RETRY_EXCEEDED,
                (Status::RnrRetryExceeded, _) => Self::RNR_RETRY_EXCEEDED,
                (Status::Flushed, _) => Self::FLUSHED,
                _ => Self::REMOTE_ERROR,
            },
            Call::Raise(Event::Drained) => Self::DRAINED,
            Call::Raise(Event::HoldExpired { seen: true, .. }) => Self::EXPIRED_SEEN,
            Call::Raise(Event::HoldExpired { .. }) => Self::EXPIRED_UNSEEN,
            Call::Count(Counter::Retransmit) => Self::RETRANSMITTED,
            Call::Count(Counter::Duplicate) => Self::DUPLICATE,
            Call::Count(Counter::Committed) => Self::COMMITTED,
            Call::Count(Counter::Rejected) => Self::REJECTED,
            _ => Self::empty(),
        }
    }

    pub(super) fn of_response(headers: &Headers, holding: bool) -> Self {
        let ack = headers.bth.opcode.operation() == Some(Operation::Ack);
        let (open, held) = match headers.aeth.filter(|_| ack).map(|aeth| aeth.syndrome) {
            None => (Self::RESULT, Self::RESULT_WHILE_HOLDING),
            Some(Syndrome::Ack { .. }) => (Self::ACK, Self::ACK_WHILE_HOLDING),
            Some(Syndrome::Rnr(_)) => (Self::RNR_NAK, Self::RNR_NAK_WHILE_HOLDING),
            Some(Syndrome::Nak(Nak::Sequence)) => {
                (Self::SEQUENCE_NAK, Self::SEQUENCE_NAK_WHILE_HOLDING)
            }
            Some(_) => (Self::FATAL_NAK, Self::FATAL_NAK_WHILE_HOLDING),
        };
        if holding { held } else { open }
    }
}
