//! The RC, UC, UD and XRC transports and the commit gate, as pure state machines.
//!
//! A [`QueuePair`] is handed packets, the time and a [`Host`]. It hands back packets to send and
//! its next deadline. It has no clock, lock or thread, so the same code runs on a link and in a
//! simulation. After any call, the caller drains [`QueuePair::transmit`] and reads
//! [`QueuePair::deadline`] again.

#![forbid(unsafe_code)]

pub mod cm;
mod host;
mod params;
mod queue_pair;
mod requester;
mod responder;
mod seq;
mod time;
mod work;

pub use host::{Access, Atomic, Counter, Event, Fault, Host, Overrun};
pub use params::{Capacity, CommitMode, CommitSettings, Params, limits};
pub use queue_pair::{Pending, PostError, QueuePair, State};
pub use responder::{GRH_LEN, SettingsError, VerdictError};
pub use time::Time;
pub use work::{
    Arrival, Binding, Completion, Data, Kind, ReceiveRequest, Remote, SendFlags, SendOp,
    SendRequest, SgList, Sge, Status, Target,
};
