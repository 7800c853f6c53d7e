//! The RC, UC, UD and XRC transports and the commit gate, as pure state machines.
//!
//! A [`QueuePair`] is handed packets, the time and a [`Host`]. It hands back packets to send and
//! its next deadline. It has no clock, lock or thread, so the same code runs on a link and in a
//! simulation. After any call, the caller drains [`QueuePair::transmit`] and reads
//! [`QueuePair::deadline`] again.
//!
//! Between rfx devices, the queue pairs that go to one peer share a [`Path`], which their owner
//! keeps in its [`Paths`].

#![forbid(unsafe_code)]

mod chunks;
mod claims;
pub mod cm;
mod commit;
mod congestion;
mod digest;
mod gauge;
mod host;
mod negotiation;
mod params;
mod path;
pub mod progress;
mod queue_pair;
mod reason;
mod relay;
mod requester;
mod responder;
mod ring;
mod seq;
pub mod session;
mod snapshots;
mod stages;
mod time;
mod timer;
mod unequal_mtu;
mod work;

pub use chunks::{Coverage, Selection};
pub use claims::{Claim, Claims};
pub use commit::VerdictError;
pub use congestion::CongestionSettings;
pub use digest::{DigestMode, DigestState};
pub use gauge::{Gauge, Gauges, Progress, Stall};
pub use host::{Access, Atomic, Counter, Event, Fault, Host, Inspector, Overrun};
pub use negotiation::{Agreement, Offer};
pub use params::{Capacity, CommitMode, CommitSettings, Floor, Params, SettingsError, limits};
pub use path::{Path, PathHost, PathId, PathState, Paths};
pub use queue_pair::{Pending, PostError, QueuePair, State};
pub use reason::Reason;
pub use relay::{Question, RelayedAnswer, Ticket};
pub use responder::{GRH_LEN, Shadow};
pub use snapshots::{Snapshot, SnapshotError, Snapshots};
pub use stages::StageTimes;
pub use time::Time;
pub use unequal_mtu::UnequalMtu;
pub use work::{
    Arrival, Binding, Completion, Data, Kind, ReceiveRequest, Remote, Reply, SendFlags, SendOp,
    SendRequest, SgList, Sge, Status, Target,
};
