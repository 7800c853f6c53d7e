//! What a device would find on an interface, learnt without attaching, binding or claiming anything.

mod queries;

use std::io;

use rfx_xdp_prog::{Program, SocketMap};
use socket2::{Domain, Socket, Type};

pub use self::queries::{Channels, XdpSupport};
use crate::sys::Queues;
use crate::xdp::Plan;
use crate::{Error, Interface, Slot, sys};

#[derive(Debug)]
pub struct Survey {
    /// The interface that carries the frames: a VLAN's parent, or else this one.
    pub carrier: String,
    /// Whether this process can make a packet socket.
    pub raw_frames: io::Result<()>,
    /// Whether it can load the steering program and make an AF_XDP socket.
    pub af_xdp: io::Result<()>,
    /// A device that spares the host runs its program in generic mode there.
    pub is_veth: bool,
    /// `None` before Linux 6.3.
    pub xdp_support: Option<XdpSupport>,
    /// The id of the attached program, and its name if we may read it.
    pub xdp_program: Option<(u32, Option<String>)>,
    /// How many rfx devices are open, and whether one of them has AF_XDP.
    pub devices: usize,
    pub rfx_has_xdp: bool,
    pub queues: u32,
    pub channels: Option<Channels>,
    /// The offloads that are on, by the kernel's names.
    pub offloads: Vec<String>,
    pub locked: LockedMemory,
}

/// Locked memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct LockedMemory {
    pub limit: Option<usize>,
    /// What AF_XDP takes without a limit, under this one, and at the least.
    pub wanted: usize,
    pub planned: usize,
    pub least: usize,
}

impl Survey {
    /// Whether a device that opens `interface` now, with default settings, gets AF_XDP.
    pub fn offers_xdp(&self, interface: &Interface) -> bool {
        let is_allowed = self.raw_frames.is_ok() && self.af_xdp.is_ok();
        is_allowed && !interface.is_layer_3 && !interface.bonded && self.xdp_program.is_none()
    }
}

impl Interface {
    pub fn survey(&self) -> Result<Survey, Error> {
        let device = self.device()?;
        let queues = Queues::of(&device.name).unwrap_or(Queues::guess(device.max_rx_queues));
        let limit = sys::locked_memory_limit();
        let bytes = |limit| Plan::new(queues, Plan::frame_room(device.mtu), limit).bytes();
        let (devices, rfx_has_xdp) = Slot::census(self.index);
        Ok(Survey {
            carrier: device.name.clone(),
            // With protocol 0 it receives nothing.
            raw_frames: Socket::new(Domain::PACKET, Type::RAW, None).map(drop),
            is_veth: device.veth,
            af_xdp: self.try_af_xdp(),
            xdp_support: queries::xdp_support(device.index),
            xdp_program: device.xdp_program.map(|id| (id, rfx_xdp_prog::program_name(id).ok())),
            devices,
            rfx_has_xdp,
            queues: queues.rx,
            channels: queries::channels(device.index),
            offloads: queries::offloads(device.index),
            locked: LockedMemory {
                limit,
                wanted: bytes(None),
                planned: bytes(limit),
                least: bytes(Some(0)),
            },
        })
    }

    fn try_af_xdp(&self) -> io::Result<()> {
        Program::load(&self.filter(0..=0), &SocketMap::new(1)?)?;
        Socket::new(libc::AF_XDP.into(), Type::RAW, None).map(drop)
    }
}
