//! Connection management in the shape of the kernel's rdma_cm: the state behind the program's IDs.

#![allow(missing_docs)]

mod channel;
mod env;
mod farewell;
mod offer;
mod order;
mod ports;
mod qp1;
mod record;

pub use self::channel::{Channel, Event, Key, Notice, Offer};
pub(crate) use self::env::CmEnv;
pub(crate) use self::qp1::Qp1;
pub(crate) use self::record::{Hop, Record, Stage};
pub use self::record::{Info, Options};
use crate::error::Error;

/// The Q_Key of rdma_cm's datagram services and multicast groups.
pub const QKEY: u32 = 0x0123_4567;

pub(crate) fn refusal(errno: i32, message: impl Into<String>) -> Error {
    Error::os(errno, message.into())
}

pub(crate) fn wrong_state() -> Error {
    Error::invalid(rfx_transport::cm::WrongState.to_string())
}
