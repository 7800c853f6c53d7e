//! Why a request packet is not executed.

use rfx_wire::Nak;

use super::Responder;
use crate::{Event, Reason, Status};

#[derive(Debug, Clone, Copy)]
pub(super) enum Refusal {
    /// Something before it has to finish first.
    Wait,
    /// Its place holds an undecided message, or is in another process that has yet to answer.
    Occupied,
    /// No receive is posted.
    NotReady,
    Fatal(Nak, Event),
    /// As [`INVALID`], for a payload that does not suit its place in the message.
    WrongLength {
        len: u32,
        is_last: bool,
    },
    /// Fatal, and an rfx requester learns why its message was not committed.
    Reject(Reason, Event),
    /// Fatal, and told to the program by the completion of the receive that it was for.
    BadReceive(Nak, Status),
}

impl Refusal {
    pub const OVERRUN: Self = Self::Fatal(Nak::RemoteOperation, Event::Fatal);

    /// The packet's digest is wrong or missing.
    pub fn unsound(event: Event) -> Self {
        match event {
            Event::DigestMismatch => Self::Reject(Reason::DigestMismatch, event),
            _ => Self::Fatal(Nak::RemoteOperation, event),
        }
    }
}

impl Responder {
    /// The code of the [`Reason`] with which it ended the connection, or 0.
    pub fn ending_reason(&self) -> u32 {
        self.reflection.reason
    }
}

pub(super) const INVALID: Refusal = Refusal::Fatal(Nak::InvalidRequest, Event::InvalidRequest);
pub(super) const DENIED: Refusal = Refusal::Fatal(Nak::RemoteAccess, Event::AccessViolation);

/// Returns [`INVALID`], and tells the compiler that this is rare.
#[cold]
pub(super) fn invalid() -> Refusal {
    INVALID
}
