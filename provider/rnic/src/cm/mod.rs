//! Connection management in the shape of the kernel's rdma_cm, for the verbs provider. It is not
//! part of this crate's API: see [`Listener`](crate::Listener) and
//! [`Connection`](crate::Connection), which are built on it.

#![allow(missing_docs)]

mod channel;
pub(crate) mod connection;
mod desk;
mod handshake;
mod id;
pub(crate) mod listener;
mod ports;
mod qp1;
mod record;

pub use rfx_wire::Service;
pub use rfx_wire::cm::{PortSpace, reason};

pub use self::channel::{Channel, Event, Key, Notice, Offer};
pub use self::handshake::abandon_all;
pub use self::id::Id;
pub(crate) use self::qp1::Qp1;
pub use self::record::{Info, Options};
use crate::Error;

/// The Q_Key of rdma_cm's datagram services and multicast groups.
pub const QKEY: u32 = 0x0123_4567;

fn refusal(errno: i32, message: impl Into<String>) -> Error {
    Error::System { message: message.into(), errno }
}

fn wrong_state() -> Error {
    Error::invalid(rfx_transport::cm::WrongState.to_string())
}
