//! Why a message was not committed.

use std::fmt;

/// Why a message was not committed. Only an rfx responder can tell.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The receiving program rejected it, with this code of its own.
    Rejected(u32),
    /// The receiving program dropped its arrival.
    Dropped,
    /// It had no verdict within the hold limit.
    Expired,
    /// It required a commit, and the responder's mode would have acknowledged it without one.
    NotHeld,
    /// It required a commit, and the peer has not agreed to reflection.
    NoReflection,
    /// Its bytes changed between the sender's memory and the receiver's.
    DigestMismatch,
    /// A reason of the device's own that this release does not know.
    Other(u32),
}

impl Reason {
    /// The highest code that a program may give. Those above are the device's.
    pub const MAX_PROGRAM_CODE: u32 = 0xffff_feff;

    /// The device's, in the order of their codes.
    const OWN: [Self; 5] =
        [Self::Dropped, Self::Expired, Self::NotHeld, Self::NoReflection, Self::DigestMismatch];

    /// The number that stands for it on the wire and in `ibv_wc.vendor_err`.
    pub fn code(self) -> u32 {
        match self {
            Self::Rejected(code) | Self::Other(code) => code,
            own => {
                Self::MAX_PROGRAM_CODE
                    + 1
                    + Self::OWN.iter().take_while(|&&r| r != own).count() as u32
            }
        }
    }

    /// 0 stands for no reason.
    #[inline]
    pub fn from_code(code: u32) -> Option<Self> {
        match code.checked_sub(Self::MAX_PROGRAM_CODE + 1) {
            None => (code != 0).then_some(Self::Rejected(code)),
            Some(index) => Some(*Self::OWN.get(index as usize).unwrap_or(&Self::Other(code))),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rejected(code) => {
                return write!(f, "the receiver rejected it with reason {code}");
            }
            Self::Other(code) => return write!(f, "the receiving device gave reason {code:#x}"),
            Self::Dropped => "the receiver dropped it without a verdict",
            Self::Expired => "it had no verdict within the hold limit",
            Self::NotHeld => "it requires a commit, and the receiver's mode gives none",
            Self::NoReflection => "it requires a commit, and the peer has not agreed to reflection",
            Self::DigestMismatch => "its bytes changed on the way",
        })
    }
}
