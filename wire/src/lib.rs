//! RoCEv2 headers, the ICRC, and the datagrams of connection management.
//!
//! A [`Frame`] is an [`Envelope`] (Ethernet, IP and UDP) around one transport [`Packet`].
//! Parsing borrows the payload and never panics. Emitting writes in place, and panics only if
//! the caller's buffer is too short.

#![no_std]
#![forbid(unsafe_code)]

pub mod cm;
mod frame;
mod header;
mod icrc;
mod number;
mod opcode;
mod packet;

pub use frame::{Envelope, Frame, Ip, source_port};
pub use header::{Aeth, AtomicEth, Bth, Deth, Nak, Reth, RnrTimer, Syndrome, feth};
pub use number::{Msn, Mtu, Psn, Qpn};
pub use opcode::{Opcode, Operation, Position, Service};
pub use packet::{Headers, Packet};

/// The UDP destination port of RoCEv2.
pub const UDP_PORT: u16 = 4791;

/// Why a frame was refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("not RoCEv2")]
    NotRoce,
    #[error("shorter than its headers say")]
    Truncated,
    #[error("a header field is invalid")]
    Malformed,
    #[error("the ICRC does not match")]
    Icrc,
}

impl From<smoltcp::wire::Error> for Error {
    fn from(_: smoltcp::wire::Error) -> Self {
        Self::Truncated
    }
}
