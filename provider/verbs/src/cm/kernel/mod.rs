//! The kernel's own rdma_cm, for IDs on the kernel's devices.
//!
//! One [`Node`] carries all such IDs of the process, whichever channels the program has them on.
//! Their commands are passed on by [`forward`], and a thread of [`relay`] brings back their events.

pub mod forward;
mod node;
mod relay;

use std::net::SocketAddr;
use std::sync::Arc;

use rfx_rnic::cm::{PortSpace, Service};

pub use self::node::KernelId;
use self::node::Node;
use crate::attach;
use crate::boundary::{Errno, Result, ensure};

/// Opens the node when it is first needed.
#[derive(Default)]
pub struct Kernel(Option<Arc<Node>>);

impl Kernel {
    /// An ID whose events are for `handle`.
    pub fn create_id(&mut self, handle: u32, kind: (PortSpace, Service)) -> Result<KernelId> {
        ensure(attach::has_kernel_devices(), Errno(libc::ENODEV))?;
        match self.0.as_ref().map(|node| node.create_id(handle, kind)) {
            // The kernel refuses a node that was opened before the process changed its user.
            None | Some(Err(Errno(libc::EACCES))) => {}
            Some(outcome) => return outcome,
        }
        let node = Node::open()?;
        relay::start(&node)?;
        self.0.insert(node).create_id(handle, kind)
    }

    /// Whether one of its devices has this address.
    pub fn has(&mut self, mut address: SocketAddr) -> bool {
        address.set_port(0);
        // An ID that is only bound has no events, so any handle will do.
        self.create_id(0, (PortSpace::Tcp, Service::Rc)).and_then(|id| id.bind(address)).is_ok()
    }
}
