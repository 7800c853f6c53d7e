//! Committed messages: send bytes, and learn whether the receiving program has accepted them.
//!
//! ```
//! use rfx_rnic::Device;
//! use rfx_rnic::message::{Outcome, Receiver, Sender};
//! use std::time::Duration;
//!
//! let (here, there) = Device::pair()?;
//! let receiver = Receiver::bind(&there, ([192, 0, 2, 2], 7471))?;
//! std::thread::spawn(move || {
//!     while let Ok(message) = receiver.recv_blocking() {
//!         let _ = if message.is_empty() { message.reject(1) } else { message.commit_with(b"ok") };
//!     }
//! });
//!
//! let (sender, timeout) = (Sender::new(&here, ([192, 0, 2, 2], 7471))?, Duration::from_secs(60));
//! assert_eq!(sender.send_blocking("hello", timeout)?, Outcome::Committed(b"ok".into()));
//! assert_eq!(sender.send_blocking("", timeout)?, Outcome::Rejected(1));
//! # Ok::<(), rfx_rnic::Error>(())
//! ```
//!
//! Each call that waits is a future, which is `Send` and needs no particular runtime, and has a
//! twin that blocks.

mod lead;
mod receiver;
mod sender;
mod service;

use std::time::{Duration, Instant};

pub use rfx_transport::session::MessageId;

pub use self::receiver::{Message, Receiver, ReceiverOptions};
pub use self::sender::{Pending, Sender};

/// What the sender of a message learns.
///
/// ```
/// # use rfx_rnic::message::Outcome;
/// fn describe(outcome: Outcome) -> String {
///     match outcome {
///         Outcome::Committed(reply) => format!("stored, with {} bytes in reply", reply.len()),
///         Outcome::Rejected(reason) => format!("refused with reason {reason}"),
///         Outcome::Unknown(id) => format!("ask about {id} later"),
///     }
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use = "the message may have been rejected"]
pub enum Outcome {
    /// The receiving program has committed it, with this reply, which may be empty.
    Committed(Vec<u8>),
    /// The receiving program has rejected it, with this code of its own.
    Rejected(u32),
    /// It may or may not have been committed: the deadline has passed, the receiving process has
    /// restarted, or its program has dropped the message. [`Sender::ask`] can find out later.
    Unknown(MessageId),
}

/// What the receiving program says of a message.
///
/// ```
/// # use rfx_rnic::message::{Message, Verdict};
/// fn judge(message: &Message, position: u64) -> Verdict {
///     if message.is_empty() { Verdict::Reject(1) } else { Verdict::Commit(position.to_le_bytes().into()) }
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    /// With a reply of up to [`MAX_REPLY`](crate::limits::MAX_REPLY) bytes, which may be empty.
    Commit(Vec<u8>),
    /// With a code of the program's own, up to [`Reason::MAX_PROGRAM_CODE`](crate::Reason::MAX_PROGRAM_CODE).
    Reject(u32),
}

/// When a sender stops waiting: at an [`Instant`], after a [`Duration`], or never.
///
/// ```
/// # use rfx_rnic::message::Deadline;
/// assert_eq!(Deadline::from(std::time::Duration::MAX), Deadline::NEVER);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// Waits for as long as it takes.
    pub const NEVER: Self = Self(None);

    fn has_passed(self, now: Instant) -> bool {
        self.0.is_some_and(|at| at <= now)
    }
}

impl From<Instant> for Deadline {
    fn from(at: Instant) -> Self {
        Self(Some(at))
    }
}

impl From<Duration> for Deadline {
    fn from(after: Duration) -> Self {
        Self(Instant::now().checked_add(after))
    }
}

/// Runs a future of this module on the calling thread.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    crate::wait::block_on(None, future).expect("it has no timeout")
}
