//! Ethernet frames in and out, and their next hops.

#![deny(unsafe_code)]

mod capture;
mod changes;
pub mod descriptors;
mod driver;
mod error;
mod eventfd;
mod file_limit;
mod firewall;
#[allow(unsafe_code)]
mod fork;
mod icmp;
mod interface;
mod link;
mod links;
mod local;
#[allow(unsafe_code)]
mod mapping;
mod memory;
mod multicast;
mod netlink;
mod next_hop;
#[allow(unsafe_code)]
mod numa;
mod packet;
mod port;
#[allow(unsafe_code)]
mod shared;
mod slot;
mod survey;
pub mod sync;
#[allow(unsafe_code)]
mod sys;
mod udp;
mod vlan;
mod xdp;

pub use capture::Capture;
pub use changes::{Changed, Changes};
pub use driver::Driver;
pub use error::Error;
pub use eventfd::EventFd;
pub use file_limit::check_file_limit;
pub use firewall::Firewall;
pub use fork::{Origin, PerProcess, Private, between_forks};
pub use icmp::{Icmp, IcmpMessage};
pub use interface::{Interface, gid_of};
pub use link::{Backlog, Build, Busy, Control, Deliver, Link, MAX_TX_QUEUES, RxQueue, TxQueue};
pub use links::{Links, XdpUse};
pub use local::{Admission, Refusal};
pub use memory::MemoryLink;
pub use multicast::Membership;
pub use next_hop::{Effort, FirstHop};
pub use numa::Node;
pub use packet::PacketLink;
pub use slot::{Claim, Slot};
pub use survey::{Channels, Forecast, LockedMemory, Nic, Obstacle, Survey, XdpSupport};
pub use sys::{kernel_is_at_least, without_cancellation};
pub use udp::{Offload, UdpLinks};
pub use vlan::Vlan;
pub use xdp::{XdpLink, XdpMode};

/// The longest frame of any path MTU: 4096 bytes of payload behind every header.
pub const MAX_FRAME: usize = 4224;
/// The longest frame of any link: an MTU of 9216, behind an Ethernet header with a VLAN tag.
pub const MAX_JUMBO_FRAME: usize = 9216 + ETHERNET_HEADER + VLAN_TAG;
/// The kernel's limits for a UDP datagram that it is to cut up: its payload, and how many it makes of that.
pub const MAX_DATAGRAM: usize = u16::MAX as usize - rfx_wire::Envelope::MAX_OVERHEAD;
pub const MAX_SEGMENTS: usize = 64;

const MANAGEMENT_QP: u32 = 1;
const MULTICAST_QP: u32 = 0xff_ffff;
const ETHERNET_HEADER: usize = 14;
const VLAN_TAG: usize = 4;

/// The longest untagged frame within `mtu` that still fits `room` bytes once it has a tag.
fn longest_frame(mtu: u32, room: usize) -> usize {
    (mtu as usize + ETHERNET_HEADER).min(room - VLAN_TAG)
}
