//! What stands behind one of librdmacm's IDs, which the kernel calls a context.

use std::mem::discriminant;
use std::net::SocketAddr;

use rfx_rnic::cm::{Id, PortSpace, Service};

use super::file::FileId;
use super::kernel::KernelId;
use crate::device::Lease;

pub struct Context {
    /// The program's name for it. A request has none until it is accepted, and so no events.
    pub uid: Option<u64>,
    pub file: FileId,
    pub space: PortSpace,
    pub transport: Service,
    /// How many of its events the program has taken, and so has to acknowledge.
    pub reported: u32,
    /// Made when first needed: librdmacm creates an ID merely to probe, which is not worth opening
    /// a device for. One that is bound to a wildcard has an ID on every device.
    pub live: Vec<(Id, Lease)>,
    /// Its ID on the kernel's devices. Only one that is bound to a wildcard has others beside it.
    pub kernel: Option<KernelId>,
    /// How many of the kernel's requests may wait for the program.
    pub backlog: usize,
    /// For IDs that are yet to be made.
    pub settings: Vec<Setting>,
}

#[derive(Clone, Copy)]
pub enum Setting {
    TrafficClass(u8),
    ReuseAddress(bool),
    V6Only(bool),
    AckTimeout(u8),
}

impl Setting {
    pub fn apply(self, id: &Id) {
        match self {
            Self::TrafficClass(class) => id.set_traffic_class(class),
            Self::ReuseAddress(on) => id.change_options(|options| options.reuse_address = on),
            Self::V6Only(on) => id.change_options(|options| options.v6_only = on),
            Self::AckTimeout(code) => id.change_options(|options| options.ack_timeout = Some(code)),
        }
    }
}

impl Context {
    pub fn new(uid: Option<u64>, file: FileId, space: PortSpace, transport: Service) -> Self {
        Self {
            uid,
            file,
            space,
            transport,
            reported: 0,
            live: Vec::new(),
            kernel: None,
            backlog: 0,
            settings: Vec::new(),
        }
    }

    pub fn set_backlog(&mut self, backlog: u32) {
        /// The longest, and the one for 0, as in Linux.
        const MOST: u32 = 1024;
        self.backlog = if backlog == 0 { MOST } else { backlog.min(MOST) } as usize;
    }

    pub fn ids(&self) -> impl Iterator<Item = &Id> {
        self.live.iter().map(|(id, _)| id)
    }

    /// Its ID, if it has left our devices for the kernel's.
    pub fn only_kernels(&self) -> Option<&KernelId> {
        self.kernel.as_ref().filter(|_| self.live.is_empty())
    }

    /// The address that it is bound to on our devices.
    pub fn local(&self) -> Option<SocketAddr> {
        self.ids().next()?.info().local
    }

    pub fn set(&mut self, setting: Setting) {
        self.settings.retain(|old| discriminant(old) != discriminant(&setting));
        self.settings.push(setting);
        self.ids().for_each(|id| setting.apply(id));
        // The kernel refuses some once an ID is bound, and that ID may never be used.
        let _ = self.kernel.as_ref().map(|id| id.set(setting));
    }
}
