//! Why a record is made: a name that never changes, and plain words.

use rfx_transport::{Completion, Event, Reason, Status};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cause {
    pub name: &'static str,
    pub words: &'static str,
}

impl Cause {
    pub const PANIC: Self = Self { name: "panic", words: "rfx met a bug of its own" };
    pub const REJECTED: Self =
        Self { name: "rejected", words: "the program rejected a message, or dropped its arrival" };
    const DIGEST_MISMATCH: Self = Self {
        name: "digest_mismatch",
        words: "a message's bytes differ from what its sender digested: one of the two hosts \
                corrupts memory, or a program changed the buffer while it was in use",
    };
    const OTHER: Self = Self { name: "other", words: "the queue pair failed" };

    #[inline]
    pub fn of_completion(completion: &Completion) -> Option<Self> {
        match completion.status {
            Status::Success | Status::Flushed => None,
            _ if completion.reason == Reason::DigestMismatch.code() => Some(Self::DIGEST_MISMATCH),
            status => Some(Self::of_status(status)),
        }
    }

    #[cold]
    pub fn of_status(status: Status) -> Self {
        let (name, words) = match status {
            Status::LocalLength => {
                ("local_length", "a message was longer than the receive that was posted for it")
            }
            Status::LocalProtection => (
                "local_protection",
                "a work request named a buffer that is not registered, or not for this use",
            ),
            Status::LocalOperation => (
                "requirement_unmet",
                "the work requires a commit or a digest, and the peer has not agreed to that",
            ),
            Status::Bind => ("window_bind", "a memory window could not be bound or invalidated"),
            Status::BadResponse => ("bad_response", "the peer's response did not fit the request"),
            Status::RemoteInvalidRequest => (
                "remote_invalid_request",
                "the peer found a request invalid, or failed after its program saw the message",
            ),
            Status::RemoteAccess => {
                ("remote_access", "the peer refused a request's key, range or access right")
            }
            Status::RemoteOperation => (
                "remote_operation",
                "the peer did not commit a message: it was rejected or expired, or the peer failed",
            ),
            Status::RetryExceeded => (
                "retry_exceeded",
                "the peer stopped answering: its queue pair or process is gone or stalled, or the \
                 network loses every packet in one direction",
            ),
            Status::RnrRetryExceeded => {
                ("rnr_retry_exceeded", "the peer had no receive posted, as often as it was asked")
            }
            _ => return Self::OTHER,
        };
        Self { name, words }
    }

    /// `event` is one that tells of a failure.
    pub fn of_event(event: Event) -> Self {
        let (name, words) = match event {
            Event::Fatal => (
                "cq_overrun",
                "a completion queue overran: it is too small, or the program polls too seldom",
            ),
            Event::InternalError => return Self::PANIC,
            Event::DigestMismatch => return Self::DIGEST_MISMATCH,
            Event::DigestMissing => (
                "digest_missing",
                "the queue pair requires digests, and the peer does not use them",
            ),
            Event::CommitRequired => {
                ("commit_required", "the peer requires a commit, and this end's mode gives none")
            }
            Event::ShadowExhausted => (
                "shadow_exhausted",
                "a WRITE to a staged region was larger than the shadow memory that could be had",
            ),
            Event::InvalidRequest => ("invalid_request", "the peer sent an invalid request"),
            Event::AccessViolation => {
                ("access_violation", "the peer used a wrong key, range or access right")
            }
            Event::HoldExpired { seen: true, .. } => (
                "hold_expired",
                "the program saw a message, and gave no verdict within the hold limit",
            ),
            Event::HoldExpired { .. } => {
                ("hold_expired", "the program did not poll for a message within the hold limit")
            }
            _ => return Self::OTHER,
        };
        Self { name, words }
    }
}
