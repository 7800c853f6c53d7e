//! A software RDMA NIC whose ACK can wait for the program's commit.
//!
//! Open a [`Device`], register memory in a [`ProtectionDomain`], connect a [`QueuePair`], post
//! [`Work`], and poll a [`CompletionQueue`]. In [`CommitMode::Explicit`], each message that a
//! queue pair receives is an [`Arrival`], and its sender's work completes only when that is
//! committed.
//!
//! ```
//! use rfx_rnic::{Access, CommitMode, Device, QpOptions, Status, Work};
//!
//! // Two devices joined in memory. `Device::open` gives one on a real interface.
//! let (here, there) = Device::pair()?;
//! let (sender_pd, receiver_pd) = (here.protection_domain(), there.protection_domain());
//! let (sender_cq, receiver_cq) = (here.completion_queue(16)?, there.completion_queue(16)?);
//! let sender = sender_pd.queue_pair(&QpOptions::new(&sender_cq, &sender_cq))?;
//! let receiver = receiver_pd.queue_pair(&QpOptions::new(&receiver_cq, &receiver_cq))?;
//! receiver.set_commit_mode(CommitMode::Explicit)?;
//! receiver.connect(&sender.endpoint())?;
//! sender.connect(&receiver.endpoint())?;
//!
//! let inbox = receiver_pd.allocate(64, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
//! sender.post(Work::write(b"hello", inbox.remote(0)))?;
//!
//! let arrival = receiver_cq.next_arrival_blocking();
//! assert_eq!(inbox.to_vec(..5)?, b"hello");
//! assert!(sender_cq.poll_one()?.is_none()); // placed, but not yet accepted
//! arrival.commit()?;
//! assert_eq!(sender_cq.next_blocking()?.status, Status::Success);
//! # Ok::<(), rfx_rnic::Error>(())
//! ```
//!
//! To connect by address, as rdma_cm programs do, see [`Device::listen`] and [`Connection::open`].
//! To move `Vec<u8>`s into requests in place of registering memory, see [`BufferQueue`].
//!
//! Every handle is `Send` and `Sync`, and keeps what it was made from alive. The calling thread
//! does the work; a background thread takes over while the program is elsewhere.

#![deny(unsafe_code)]
#![warn(missing_docs)]

// Each module uses only those above it, which tests/layers.rs checks.
#[allow(unsafe_code)]
mod sys;

mod vocabulary;

mod sync;

mod switchboard;

mod id_table;

mod error;

mod wait;

mod counters;

mod port;

mod network;

mod recorder;

mod config;

mod memory;

mod nic;

mod worker;

mod control;

mod engine;

#[doc(hidden)]
pub mod stat;

mod api;

pub mod message;

#[cfg(all(test, loom))]
mod loom_tests;
#[cfg(doctest)]
mod manual;
#[cfg(test)]
mod rig;

pub use api::{
    AddressHandle, Arrival, BufferQueue, Buffers, Chunks, CompletionQueue, ConnectRequest,
    Connection, Device, Endpoint, Listener, MemoryRegion, MemoryWindow, NotPosted, Notifier,
    ProtectionDomain, QpOptions, QueuePair, ReadGuard, Returned, SendBatch, SharedReceiveQueue,
    Slice, Transfer, Work, XrcDomain,
};
pub use config::{Config, LinkChoice};
pub use counters::Counters;
pub use error::Error;
#[cfg(feature = "corruption")]
pub use memory::Site;
pub use memory::WindowType;
pub use network::{Address, LinkInUse, LinkKind, PortEvent, Prefix};
pub use port::{GidType, Port};
pub use recorder::{Records, record_panic};
pub use rfx_usermem::hook_memory_calls;
#[doc(hidden)]
pub use sys::{spawn_without_signals, without_cancellation};
pub use vocabulary::*;
pub use worker::{Attributes, Completion, Grh, QpType};
#[doc(hidden)]
pub use {
    api::{Pinger, SendQueue, XrcName},
    switchboard::{Line, Switchboard},
    worker::{Cqe, Sink, Wc},
};

/// Connection management in the shape of the kernel's rdma_cm, for the verbs provider. It is not
/// part of this crate's API: see [`Listener`] and [`Connection`], which are built on it.
#[doc(hidden)]
pub mod cm {
    pub use rfx_wire::Service;
    pub use rfx_wire::cm::{PortSpace, reason};

    pub use crate::api::{Id, hang_up};
    pub use crate::control::cm::{Channel, Event, Info, Key, Notice, Offer, Options, QKEY};
}

/// The most of each thing that a device allows. Later releases may raise them.
pub mod limits {
    pub use rfx_transport::limits::{
        MAX_COMMIT_WINDOW, MAX_INIT_RD_ATOMIC, MAX_MESSAGE, MAX_RD_ATOMIC, MAX_REPLY,
        MAX_STAGE_TIMES, SNAPSHOT_BYTES, SNAPSHOT_TIME,
    };

    /// Queue pairs on a device.
    pub const MAX_QUEUE_PAIRS: u32 = 1 << 16;
    /// Requests in a send or receive queue.
    pub const MAX_WORK_REQUESTS: u32 = 1 << 15;
    /// Buffers in a request.
    pub const MAX_SGES: u32 = 32;
    /// Bytes that a send can carry inline.
    pub const MAX_INLINE: u32 = 1024;
    /// Entries in a completion queue.
    pub const MAX_COMPLETIONS: u32 = 1 << 22;
    /// Multicast groups that a device receives.
    pub const MAX_GROUPS: u32 = 256;
    /// Queue pairs attached to one group.
    pub const MAX_GROUP_MEMBERS: u32 = 64;
    /// Transfers that a UC queue pair expects at once.
    pub const MAX_TRANSFERS: u32 = 64;
    /// Memory regions and windows on a device.
    pub const MAX_REGIONS: u32 = 1 << 20;
}
