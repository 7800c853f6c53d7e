//! The XDP program that steers RoCE to rfx, and its loader.
//!
//! Stable Rust has no BPF target, so the program is assembled at run time, with the device's
//! addresses as constants. Load a [`Program`] for a [`Filter`], attach it, and put one AF_XDP
//! socket for each RX queue into its [`SocketMap`]. What the program passes can be picked up by
//! a packet socket with [`Filter::for_packet_socket`], and what the firewall then accepts of it by
//! a raw socket with [`Filter::for_raw_socket`]. [`PortSharing`] steers among UDP sockets.

#![deny(unsafe_code)]

mod asm;
mod classic;
mod classic_asm;
mod layout;
mod loader;
mod reuseport;
mod steer;
#[allow(unsafe_code)]
mod sys;

use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;

pub use layout::ROCE_PORT;
pub use loader::{Attachment, Mode, PROGRAM_NAME, Program, ProgramSlot, SocketMap, program_name};
pub use reuseport::{PortMember, PortSharing};

/// Which frames belong to a device.
#[derive(Clone, Debug)]
pub struct Filter {
    pub mac: [u8; 6],
    pub addresses: Vec<IpAddr>,
    /// The VLAN id that frames must carry. Zero takes untagged and priority-tagged frames.
    pub vlan: u16,
    /// The destination queue pairs. Other devices on the interface have the rest.
    pub qpns: RangeInclusive<u32>,
}

impl Filter {
    /// The addresses as RoCEv1 carries them.
    fn gids(&self) -> impl Iterator<Item = Ipv6Addr> {
        self.addresses.iter().map(|address| match *address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        })
    }
}
