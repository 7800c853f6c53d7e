//! Why a record is made: a name that never changes, and plain words.

use rfx_transport::{Completion, Event, Reason, Status};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cause {
    pub name: &'static str,
    pub words: &'static str,
    /// Why a message was not committed, where that is the failure.
    pub reason: Option<Reason>,
}

impl Cause {
    pub const PANIC: Self = Self::new("panic", "rfx met a bug of its own");
    /// Until it is [`Self::explained`], this stands for a dropped arrival too.
    pub const REJECTED: Self = Self::new("rejected", "the program rejected a message");
    const DIGEST_MISMATCH: Self = Self::new(
        "digest_mismatch",
        "a message's bytes differ from what its sender digested: one of the two hosts \
                corrupts memory, or a program changed the buffer while it was in use",
    );
    const OTHER: Self = Self::new("other", "the queue pair failed");

    const fn new(name: &'static str, words: &'static str) -> Self {
        Self { name, words, reason: None }
    }

    /// With the code of the reason that our own responder has given its peer, or 0.
    pub fn explained(self, code: u32) -> Self {
        let reason = Reason::from_code(code);
        match reason {
            _ if self != Self::REJECTED => Self { reason: self.reason.or(reason), ..self },
            Some(Reason::Dropped) => {
                Self { words: "the program dropped an arrival without a verdict", reason, ..self }
            }
            _ => Self { reason: reason.or(Some(Reason::Rejected(0))), ..self },
        }
    }

    /// A name for its reason, which never changes.
    pub fn reason_name(&self) -> Option<&'static str> {
        Some(match self.reason? {
            Reason::Rejected(_) => "rejected",
            Reason::Dropped => "dropped",
            Reason::Expired => "expired",
            Reason::NotHeld => "not_held",
            Reason::NoReflection => "no_reflection",
            Reason::DigestMismatch => "digest_mismatch",
            _ => "other",
        })
    }

    #[inline]
    pub fn of_completion(completion: &Completion) -> Option<Self> {
        match completion.status {
            Status::Success | Status::Flushed => None,
            status => Some(Self::of_failure(status, completion.reason)),
        }
    }

    #[cold]
    fn of_failure(status: Status, code: u32) -> Self {
        match Reason::from_code(code) {
            reason @ Some(Reason::DigestMismatch) => Self { reason, ..Self::DIGEST_MISMATCH },
            reason => Self { reason, ..Self::of_status(status) },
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
        Self::new(name, words)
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
        Self::new(name, words)
    }
}
