//! Connecting by address: rdma_cm's IDs, and the listeners and connections that are built on them.

mod connection;
#[allow(missing_docs)]
mod handshake;
#[allow(missing_docs)]
mod id;
mod listener;

use rfx_wire::Service;
use rfx_wire::cm::{PortSpace, reason};

pub use self::connection::Connection;
pub use self::handshake::hang_up;
pub use self::id::Id;
pub use self::listener::{ConnectRequest, Listener};
use crate::control::cm::{
    Channel, CmEnv, Event, Hop, Info, Key, Notice, Offer, Options, Record, Stage, refusal,
    wrong_state,
};
