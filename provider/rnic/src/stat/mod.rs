//! What `rfx stat` sees of a device.
//!
//! Each device listens on an abstract Unix socket, which needs no file and goes with its process.
//! A viewer sends a [`Request`] as a line of JSON. The device measures for that long, and answers
//! with a [`Snapshot`]. While nobody asks, nothing is measured.

mod flow;
mod group;
mod measure;
mod sample;
mod server;
mod snapshot;
mod viewer;

pub(crate) use self::server::Server;
pub use self::snapshot::{Count, Domain, Flow, Group, Latency, Rate, Request, Snapshot};
pub use self::viewer::{Answer, Answers, ask_all};
pub use crate::counters::TALLY;
pub use crate::sys::peer_of;

/// How the sockets' names begin. The rest is random, so that nobody can take one first.
pub const SOCKETS: &str = "rfx/stat/";
