//! RoCE headers, the ICRC, and the datagrams of connection management.
//!
//! A [`Frame`] is an [`Envelope`] (Ethernet, IP and UDP) around one transport [`Packet`].
//! Parsing borrows the payload and never panics. Emitting writes in place, and panics only if
//! the caller's buffer is too short.

#![no_std]
#![forbid(unsafe_code)]

pub mod cm;
pub mod delivery;
mod echo;
mod ecn;
mod frame;
mod frame_view;
mod header;
mod hello;
mod icrc;
mod ip;
mod keep_alive;
mod number;
mod opcode;
mod packet;
mod pause;
mod reflection;
pub mod session;
mod socket;
mod template;
mod vendor;
mod view;

pub use echo::{Echo, EchoKind};
pub use frame::{Envelope, Frame, source_port};
pub use frame_view::FrameView;
pub use header::{Aeth, AtomicEth, Bth, Deth, Nak, Reth, RnrTimer, Syndrome, feth};
pub use hello::{Features, Hello, HelloKind};
pub use ip::Ip;
pub use keep_alive::{KeepAlive, KeepAliveKind};
pub use number::{Msn, Mtu, Psn, Qpn};
pub use opcode::{Extension, Opcode, Operation, Position, Service};
pub use packet::{Headers, Packet, PacketWriter};
pub use pause::Pause;
pub use reflection::{Listed, Marks, Outcome, Report, Times};
pub use socket::{Encloser, Restamper};
pub use template::Template;
pub use view::PacketView;

/// The UDP destination port of RoCEv2.
pub const UDP_PORT: u16 = 4791;

/// The length of the ICRC, which ends every frame.
pub const ICRC_LEN: usize = icrc::LEN;

/// Why a frame was refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("not RoCE")]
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
