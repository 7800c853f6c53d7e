//! What a device would find on an interface, learnt without attaching, binding or claiming anything.

mod nic;
mod queries;

use std::io;

use rfx_xdp_prog::{Program, SocketMap};
use socket2::{Domain, Socket, Type};

pub(crate) use self::nic::MERGING;
pub use self::nic::{Forecast, Nic, Obstacle};
pub(crate) use self::queries::Queries;
pub use self::queries::{Channels, XdpSupport};
use crate::sys::Queues;
use crate::xdp::Plan;
use crate::{Error, Interface, Slot, XdpMode, sys};

#[derive(Debug)]
pub struct Survey {
    /// The interface that carries the frames: a VLAN's parent, or else this one.
    pub carrier: String,
    /// Whether this process can make a packet socket.
    pub raw_frames: io::Result<()>,
    /// Whether it can load the steering program and make an AF_XDP socket.
    pub af_xdp: io::Result<()>,
    pub nic: Nic,
    /// Whether the locked-memory limit leaves room for zero-copy, if the NIC has that.
    pub affords_zero_copy: bool,
    /// The id of the attached program, and its name if we may read it.
    pub xdp_program: Option<(u32, Option<String>)>,
    /// How many rfx devices are open, and whether one of them has AF_XDP.
    pub devices: usize,
    pub rfx_has_xdp: bool,
    pub queues: u32,
    /// In copy mode, and in the best mode that the driver has.
    pub locked: LockedMemory,
    pub locked_at_best: LockedMemory,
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
    /// What `--link xdp` gets in this process, if the kernel tells.
    pub fn forecast(&self, mtu: u32) -> Option<Forecast> {
        let forecast = self.nic.forecast(mtu)?;
        let is_too_dear = forecast.mode == XdpMode::ZeroCopy && !self.affords_zero_copy;
        let copying =
            Forecast { mode: XdpMode::NativeCopy, obstacle: Some(Obstacle::LockedMemory) };
        Some(if is_too_dear { copying } else { forecast })
    }

    /// Whether a device that opens `interface` now, with default settings, gets AF_XDP.
    pub fn offers_xdp(&self, interface: &Interface) -> bool {
        self.allows_xdp(interface) && self.nic.harm_of_generic_xdp().is_none()
    }

    /// Whether one that asks for AF_XDP gets it.
    pub fn allows_xdp(&self, interface: &Interface) -> bool {
        let is_allowed = self.raw_frames.is_ok() && self.af_xdp.is_ok();
        is_allowed && !interface.is_layer_3 && !interface.bonded && self.xdp_program.is_none()
    }
}

impl Interface {
    pub fn survey(&self) -> Result<Survey, Error> {
        let device = self.device()?;
        let queues = Queues::of(&device.name).unwrap_or(Queues::guess(device.max_rx_queues));
        let limit = sys::locked_memory_limit();
        let nic = Nic::of(&device);
        let locked = |ring| {
            let bytes =
                |limit| Plan::new(queues, Plan::frame_room(device.mtu), ring, limit).bytes();
            LockedMemory {
                limit,
                wanted: bytes(None),
                planned: bytes(limit),
                least: bytes(Some(0)),
            }
        };
        let (devices, rfx_has_xdp) = Slot::census(self.index);
        Ok(Survey {
            carrier: device.name.clone(),
            // With protocol 0 it receives nothing.
            raw_frames: Socket::new(Domain::PACKET, Type::RAW, None).map(drop),
            af_xdp: self.try_af_xdp(),
            xdp_program: device.xdp_program.map(|id| (id, rfx_xdp_prog::program_name(id).ok())),
            devices,
            rfx_has_xdp,
            queues: queues.rx,
            affords_zero_copy: Plan::new(
                queues,
                Plan::frame_room(device.mtu),
                nic.zero_copy_ring(device.mtu),
                limit,
            )
            .spare_chunks
                > 0,
            locked: locked(None),
            locked_at_best: locked(nic.zero_copy_ring(device.mtu)),
            nic,
        })
    }

    fn try_af_xdp(&self) -> io::Result<()> {
        Program::load(&self.filter(0..=0), &SocketMap::new(1)?)?;
        Socket::new(libc::AF_XDP.into(), Type::RAW, None).map(drop)
    }
}
