//! The device's one port: its addresses and MTU.

use std::net::{IpAddr, Ipv6Addr};

use rfx_link::{Interface, MAX_FRAME};
use rfx_wire::{Envelope, Headers};

use crate::{Error, Mtu};

const ETHERNET_HEADER: usize = 14;

/// A port, as it was when it was looked at.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The name of the Ethernet interface.
    pub interface: String,
    /// The interface's index.
    pub index: u32,
    /// The interface's MAC address.
    pub mac: [u8; 6],
    /// The EUI-64 that the MAC address gives.
    pub guid: [u8; 8],
    /// The GID table: 0 is link-local, 1 is the IPv4 address (unspecified if there is none), and
    /// the interface's other addresses follow. IPv4 addresses are mapped.
    pub gids: Vec<Ipv6Addr>,
    /// The largest path MTU that fits the interface's MTU.
    pub active_mtu: Mtu,
    /// Whether the interface is up and has a carrier.
    pub up: bool,
    /// In Mbit/s, if the driver tells.
    pub speed: Option<u32>,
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
        // A VLAN tag does not count towards the interface's MTU.
        let room = max_frame.min(interface.mtu as usize + ETHERNET_HEADER + 4);
        let Some(active_mtu) = Mtu::ALL.into_iter().rfind(|&mtu| frame_len(mtu) <= room) else {
            let Interface { name, mtu, .. } = interface;
            let why = format!("the MTU of {name:?} is {mtu}, too small for RoCE; raise it to 1500");
            return Err(Error::Invalid(why));
        };
        let [a, b, c, d, e, f] = interface.mac;
        Ok(Self {
            interface: interface.name.clone(),
            index: interface.index,
            mac: interface.mac,
            guid: [a ^ 2, b, c, 0xff, 0xfe, d, e, f],
            gids: interface.gids(),
            active_mtu,
            up: interface.up,
            speed: interface.speed,
        })
    }

    /// The index of the GID that best reaches `peer`: the same family and scope.
    pub(crate) fn gid_towards(&self, peer: Ipv6Addr) -> Option<u8> {
        let class = |gid: &Ipv6Addr| (gid.to_ipv4_mapped().is_some(), gid.is_unicast_link_local());
        let own = self.gids.iter().position(|&gid| gid == peer);
        let alike = |gid: &Ipv6Addr| !gid.is_unspecified() && class(gid) == class(&peer);
        own.or_else(|| self.gids.iter().position(alike))?.try_into().ok()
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

pub(crate) fn gid_of(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

/// The longest frame of a connection with this path MTU.
pub(crate) fn frame_len(mtu: Mtu) -> usize {
    Envelope::MAX_OVERHEAD + Headers::MAX_LEN + mtu.bytes() as usize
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
        assert_eq!(active(4183, MAX_FRAME), Some(2048));
        assert_eq!(active(4184, MAX_FRAME), Some(4096));
        assert_eq!(active(9000, 3840), Some(2048));
        assert_eq!(active(343, MAX_FRAME), None);
    }
}
