//! Delivering each message at most once, and settling its outcome, over connections that break.
//!
//! A sender numbers its messages, and after a break sends those again that have no verdict. The
//! receiver's [`Ledger`] knows a number that it has had, and repeats that message's verdict. If it has
//! lost its memory of the sender, its epoch tells so, and nothing is sent again.

mod ledger;
mod outbox;

use std::fmt;
use std::str::FromStr;

pub use self::ledger::{Action, Ledger, Limits, Reader};
pub use self::outbox::Outbox;
use crate::Reason;

/// Names one message among all. It can be stored as 16 bytes, or as text.
///
/// ```
/// # use rfx_transport::session::MessageId;
/// let id = MessageId::from_bytes([7; 16]);
/// assert_eq!(id.to_string().parse(), Ok(id));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct MessageId {
    /// Its sender's random number.
    pub sender: u64,
    /// It grows with each message of that sender.
    pub number: u64,
}

impl MessageId {
    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.sender) << 64 | u128::from(self.number)).to_be_bytes()
    }

    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let whole = u128::from_be_bytes(bytes);
        Self { sender: (whole >> 64) as u64, number: whole as u64 }
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}", self.sender, self.number)
    }
}

impl FromStr for MessageId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (sender, number) = text.split_once('-').unwrap_or((text, ""));
        Ok(Self { sender: u64::from_str_radix(sender, 16)?, number: number.parse()? })
    }
}

/// What has become of a message.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fate {
    /// With the reply, which may be empty.
    Committed(Vec<u8>),
    Rejected(u32),
    /// It has not been delivered, and never will be.
    NotReceived,
    Unknown,
}

/// The reasons of the lone rejects that carry a fate. A reject with no reason is what a connection
/// that ends gives a message that nobody has seen, even the repeat of one that is committed.
const REJECTED_WITH_ZERO: u32 = 0xffff_ff80;
const NOT_RECEIVED: u32 = 0xffff_ff81;
const UNKNOWN: u32 = 0xffff_ff82;

impl Fate {
    /// The reply of the commit that tells of it, or else the reason of the reject.
    pub fn as_verdict(&self) -> Result<&[u8], Reason> {
        match self {
            Self::Committed(reply) => Ok(reply),
            Self::Rejected(0) => Err(Reason::Other(REJECTED_WITH_ZERO)),
            Self::Rejected(code) => Err(Reason::Rejected(*code)),
            Self::NotReceived => Err(Reason::Other(NOT_RECEIVED)),
            Self::Unknown => Err(Reason::Other(UNKNOWN)),
        }
    }

    /// `None` if the reject says nothing of the message, only that the connection has ended.
    pub fn of_reject(reason: Option<Reason>) -> Option<Self> {
        match reason? {
            Reason::Other(REJECTED_WITH_ZERO) => Some(Self::Rejected(0)),
            Reason::Rejected(code) => Some(Self::Rejected(code)),
            Reason::Other(NOT_RECEIVED) => Some(Self::NotReceived),
            Reason::Other(UNKNOWN) => Some(Self::Unknown),
            _ => None,
        }
    }
}
