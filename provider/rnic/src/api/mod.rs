//! The program's handles. Each names something that a worker owns, and keeps the device open.

mod arrival;
mod cm;
mod cq;
mod device;
mod fault_injector;
mod links;
mod memory;
mod ping;
mod qp;
mod srq;
mod work;
mod xrc;

pub use self::arrival::Arrival;
pub use self::cm::{ConnectRequest, Connection, Id, Listener, hang_up};
pub use self::cq::{CompletionQueue, Notifier};
pub use self::device::Device;
#[cfg(test)]
pub(crate) use self::device::{engine_pair, engine_pair_with, memory_port};
pub use self::memory::{MemoryRegion, MemoryWindow, ProtectionDomain, ReadGuard};
pub use self::ping::Pinger;
pub use self::qp::{
    AddressHandle, BufferQueue, Chunks, Endpoint, NotPosted, QpOptions, QueuePair, Returned,
    SendBatch, SendQueue, Transfer,
};
pub use self::srq::SharedReceiveQueue;
pub use self::work::{Buffers, Slice, Work};
pub use self::xrc::{XrcDomain, XrcName};
