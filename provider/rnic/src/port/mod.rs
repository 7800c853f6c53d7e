//! The device's one port: its addresses and MTU.

mod gids;

use std::net::{IpAddr, Ipv6Addr};

pub(crate) use rfx_link::gid_of;
use rfx_link::{Interface, MAX_FRAME};
use rfx_wire::{Envelope, Headers};

use self::gids::Gids;
use crate::{Error, Mtu};

pub(crate) const ETHERNET_HEADER: usize = 14;
/// How far after its RoCEv2 entry an address has its RoCEv1 entry.
pub(crate) const FIRST_ROCE_V1: u8 = Interface::MAX_GIDS as u8;

/// The framing that a GID stands for.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let is_routable = device.port().gid_type(0) == Some(GidType::RoceV2);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum GidType {
    /// RoCEv2: UDP over IPv4 or IPv6.
    RoceV2,
    /// RoCEv1, which has an Ethertype of its own and crosses no router.
    RoceV1,
}

/// A port, as it was when it was looked at.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let port = device.port();
/// println!("{} has {:?}, and an MTU of {}", port.interface, port.gids, port.active_mtu.bytes());
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The name of the Ethernet interface.
    pub interface: String,
    /// The interface's index.
    pub index: u32,
    /// The interface's MAC address.
    pub mac: [u8; 6],
    /// The EUI-64 that the MAC address gave when the device opened. A VLAN's id replaces its middle.
    pub guid: [u8; 8],
    /// The GID table: 0 is link-local, 1 is the IPv4 address (unspecified if there is none), and
    /// the interface's other addresses follow. IPv4 addresses are mapped, and an entry that is not
    /// in use is unspecified. Entries 32 to 63 repeat the first 32, for RoCEv1.
    ///
    /// An address keeps its index for as long as the device is open and the interface has it.
    pub gids: Vec<Ipv6Addr>,
    /// The largest path MTU that fits the interface's MTU.
    pub active_mtu: Mtu,
    /// Whether the interface is up and has a carrier.
    pub up: bool,
    /// Whether the interface is gone. That is final: one that takes its name needs a new device.
    pub removed: bool,
    /// In Mbit/s, if the driver tells.
    pub speed: Option<u32>,
    /// The longest frame that the link's buffers hold.
    frame_limit: usize,
    /// It has only the addresses that have a GID.
    pub(crate) ethernet: Interface,
    table: Gids,
}

impl Port {
    /// Describes the port that a device on `interface` would have. It needs no privilege.
    ///
    /// `None` is the interface with the default route.
    pub fn find(interface: Option<&str>) -> Result<Self, Error> {
        Self::new(&Interface::find(interface).map_err(Error::link)?, MAX_FRAME)
    }

    /// `max_frame` is the longest frame that the link can carry.
    pub(crate) fn new(interface: &Interface, max_frame: usize) -> Result<Self, Error> {
        let port = Self::describe(interface.clone(), &Gids::NONE, max_frame);
        if frame_len(port.active_mtu) > room(interface, max_frame) {
            let Interface { name, mtu, .. } = interface;
            let why = format!("the MTU of {name:?} is {mtu}, too small for RoCE; raise it to 1500");
            return Err(Error::Invalid(why));
        }
        Ok(port)
    }

    /// The same port once its interface has changed.
    pub(crate) fn after(&self, interface: Interface) -> Self {
        Self { guid: self.guid, ..Self::describe(interface, &self.table, self.frame_limit) }
    }

    /// The same port once its interface is gone.
    pub(crate) fn after_removal(&self) -> Self {
        let gone = Interface { up: false, addresses: Vec::new(), ..self.ethernet.clone() };
        Self { removed: true, ..self.after(gone) }
    }

    pub(crate) fn refuse_if_removed(&self) -> Result<(), Error> {
        if self.removed { Err(self.removal()) } else { Ok(()) }
    }

    /// What the program is told once the interface is gone.
    pub(crate) fn removal(&self) -> Error {
        let message = format!(
            "{:?} was removed, so its device has failed; open the device again once it is back",
            self.interface
        );
        Error::os(libc::ENODEV, message)
    }

    fn describe(mut interface: Interface, table: &Gids, frame_limit: usize) -> Self {
        let room = room(&interface, frame_limit);
        let active_mtu = Mtu::ALL.into_iter().rfind(|&mtu| frame_len(mtu) <= room);
        let table = table.after(&interface);
        interface.addresses.retain(|&address| table.present.contains(&gid_of(address)));
        // VLANs share their parent's MAC, and librdmacm tells devices apart by their GUIDs.
        let [high, low] = interface.vlan.as_ref().map_or(0xfffe, |vlan| vlan.id).to_be_bytes();
        let [a, b, c, d, e, f] = interface.mac;
        Self {
            interface: interface.name.clone(),
            index: interface.index,
            mac: interface.mac,
            guid: [a ^ 2, b, c, high, low, d, e, f],
            gids: table.present.repeat(2),
            active_mtu: active_mtu.unwrap_or(Mtu::B256),
            up: interface.up,
            removed: false,
            speed: interface.speed,
            frame_limit,
            ethernet: interface,
            table,
        }
    }

    /// The type of the GID at `index`, if there is one.
    pub fn gid_type(&self, index: u8) -> Option<GidType> {
        self.gids.get(usize::from(index)).filter(|gid| !gid.is_unspecified())?;
        Some(if index < FIRST_ROCE_V1 { GidType::RoceV2 } else { GidType::RoceV1 })
    }

    /// Each address once, as its GID.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = Ipv6Addr> {
        self.table.present.into_iter().filter(|gid| !gid.is_unspecified())
    }

    /// The service level that rdma_cm gives a connection with this traffic class.
    pub(crate) fn service_level(&self, traffic_class: u8) -> u8 {
        self.ethernet.vlan.as_ref().map_or(0, |vlan| vlan.priority(traffic_class))
    }

    /// The index of `peer` if it is our own, or else of the first GID of its family and scope.
    pub(crate) fn gid_towards(&self, peer: Ipv6Addr) -> Option<u8> {
        let first = || self.gids.iter().position(|&gid| alike(gid, peer))?.try_into().ok();
        self.index_of(peer.into()).or_else(first)
    }

    /// As [`Self::gid_towards`], but among several it takes the route's. That can wait for the
    /// kernel, so hold no lock.
    pub(crate) fn routed_gid_towards(&self, peer: Ipv6Addr) -> Option<u8> {
        let routed = || {
            self.addresses().filter(|&gid| alike(gid, peer)).nth(1)?;
            let source = self.ethernet.source_towards(peer.into());
            self.index_of(source.filter(|&source| alike(gid_of(source), peer))?)
        };
        self.index_of(peer.into()).or_else(routed).or_else(|| self.gid_towards(peer))
    }

    /// Where in the GID table `address` is, if it is one of the port's own.
    pub(crate) fn index_of(&self, address: IpAddr) -> Option<u8> {
        let gid = Some(gid_of(address)).filter(|gid| !gid.is_unspecified())?;
        self.gids.iter().position(|&own| own == gid)?.try_into().ok()
    }

    /// The GID to tell a peer about: IPv4 if there is one, and link-local as a last resort.
    pub(crate) fn preferred_gid(&self) -> Ipv6Addr {
        let routable = |gid: &&Ipv6Addr| !gid.is_unspecified() && !gid.is_unicast_link_local();
        *self.gids.iter().find(routable).unwrap_or(&self.gids[0])
    }
}

/// Whether `gid` is in use, and has the family and scope of `peer`.
fn alike(gid: Ipv6Addr, peer: Ipv6Addr) -> bool {
    let class = |gid: Ipv6Addr| (gid.to_ipv4_mapped().is_some(), gid.is_unicast_link_local());
    !gid.is_unspecified() && class(gid) == class(peer)
}

/// The longest frame that both the interface and the link take. The MTU does not count a VLAN tag.
fn room(interface: &Interface, frame_limit: usize) -> usize {
    frame_limit.min(interface.mtu as usize + ETHERNET_HEADER + 4)
}

/// The longest frame of a connection with this path MTU.
pub(crate) fn frame_len(mtu: Mtu) -> usize {
    Envelope::MAX_OVERHEAD + Headers::MAX_LEN + mtu.bytes() as usize
}

/// The MTU that every network on the way to `peer` needs for this path MTU.
pub(crate) fn datagram_len(peer: IpAddr, mtu: Mtu) -> u32 {
    let spared = ETHERNET_HEADER + 4 + if peer.is_ipv4() { 20 } else { 0 };
    (frame_len(mtu) - spared) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_active_mtu_leaves_room_for_ipv6_and_every_header() {
        let active = |mtu, max_frame| {
            let port = Port::new(&Interface { mtu, ..Interface::default() }, max_frame);
            port.ok().map(|port| port.active_mtu.bytes())
        };
        assert_eq!(active(1500, MAX_FRAME), Some(1024));
        assert_eq!(active(4187, MAX_FRAME), Some(2048));
        assert_eq!(active(4188, MAX_FRAME), Some(4096));
        assert_eq!(active(9000, 3840), Some(2048));
        assert_eq!(active(347, MAX_FRAME), None);
    }
}
