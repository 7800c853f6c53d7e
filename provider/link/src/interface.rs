//! Finds the interface that a device stands on, and derives its GIDs.

use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::thread;
use std::time::{Duration, Instant};

use rfx_xdp_prog::Filter;

use crate::netlink::{Device, Netlink};
use crate::{Error, Vlan, sys};

/// An interface as it was when it was found.
///
/// Use it from threads in the network namespace where it was found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    /// One that has none is given one here, since the port's GUID and first GID come from it.
    pub mac: [u8; 6],
    /// It carries IP with no Ethernet header, as loopback, tun and WireGuard do.
    pub is_layer_3: bool,
    pub mtu: u32,
    /// It is enabled and has a carrier.
    pub up: bool,
    /// In the kernel's order: IPv4 before IPv6, primary addresses first.
    pub addresses: Vec<IpAddr>,
    /// In Mbit/s, if the driver tells.
    pub speed: Option<u32>,
    pub vlan: Option<Vlan>,
    /// It is a bond or a team, or a VLAN on one.
    pub bonded: bool,
}

impl Interface {
    /// How many addresses a device serves, its link-local one included.
    pub const MAX_GIDS: usize = 32;

    /// Finds the interface called `name` in the calling thread's network namespace.
    ///
    /// Without a name it is the one with the default route or, failing that, the only one that is
    /// up and has an address. If there is none but the loopback interface, it is that.
    pub fn find(name: Option<&str>) -> Result<Self, Error> {
        let failed = Error::system("list the network interfaces");
        let netlink = Netlink::open().map_err(failed)?;
        let devices = netlink.devices().map_err(failed)?;
        let addresses = netlink.addresses().map_err(failed)?;

        let device = match name {
            Some(name) => devices
                .iter()
                .find(|device| device.name == name)
                .ok_or_else(|| no_such_interface(name, &devices))?,
            None => match netlink.default_route().map_err(failed)? {
                Some(route) => devices.iter().find(|device| device.index == route.interface),
                None => only_candidate(&devices, &addresses),
            }
            .ok_or_else(|| Error::NoDefaultRoute { existing: names(&devices) })?,
        };

        let bond = devices.iter().find(|bond| bond.bond && device.controller == Some(bond.index));
        if let Some(bond) = bond {
            return Err(Error::BondMember {
                interface: device.name.clone(),
                bond: bond.name.clone(),
            });
        }
        let carrier = device.vlan.as_ref().map_or(device.index, |vlan| vlan.parent);
        let bonded = devices.iter().any(|device| device.bond && device.index == carrier);
        Ok(Self::describe(device, &addresses, bonded))
    }

    /// The same interface as it is now, or `None` if it is gone.
    pub fn now(&self) -> Result<Option<Self>, Error> {
        let failed = Error::system("look at the network interface");
        let netlink = Netlink::open().map_err(failed)?;
        let Some(device) = netlink.device(self.index).map_err(failed)? else { return Ok(None) };
        Ok(Some(Self::describe(&device, &netlink.addresses().map_err(failed)?, self.bonded)))
    }

    /// Waits for a link that may have been reset, as long as copper can take to negotiate.
    pub fn await_carrier(&self) -> Result<(), Error> {
        const PATIENCE: Duration = Duration::from_secs(10);
        let deadline = Instant::now() + PATIENCE;
        while self.now()?.is_some_and(|it| !it.up) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    fn describe(device: &Device, addresses: &[(u32, IpAddr)], bonded: bool) -> Self {
        let own = addresses.iter().filter(|(index, _)| *index == device.index);
        let addresses: Vec<_> = own.map(|(_, address)| *address).collect();
        Self {
            name: device.name.clone(),
            index: device.index,
            mac: device.mac.unwrap_or_else(|| stand_in_mac(addresses.first())),
            is_layer_3: device.mac.is_none(),
            mtu: device.mtu,
            up: device.enabled && device.carrier,
            addresses,
            speed: sys::speed(&device.name),
            vlan: device.vlan.clone(),
            bonded,
        }
    }

    /// The GID table: the link-local address that the MAC gives, the first IPv4 address (all zeros
    /// if there is none), then the other addresses. IPv4 addresses are mapped.
    pub fn gids(&self) -> Vec<Ipv6Addr> {
        let ipv4 = self.addresses.iter().find(|address| address.is_ipv4());
        let mut gids =
            vec![link_local(self.mac), ipv4.copied().map_or(Ipv6Addr::UNSPECIFIED, gid_of)];
        for other in self.addresses.iter().copied().map(gid_of) {
            if !gids.contains(&other) {
                gids.push(other);
            }
        }
        gids.truncate(Self::MAX_GIDS);
        gids
    }

    /// The addresses that the GIDs stand for. The kernel need not have the link-local one.
    pub(crate) fn gid_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.gids().into_iter().filter(|gid| !gid.is_unspecified()).map(|gid| gid.to_canonical())
    }

    /// Matches the frames for `qpns` at this interface's GIDs.
    pub(crate) fn filter(&self, qpns: RangeInclusive<u32>) -> Filter {
        let vlan = self.vlan.as_ref().map_or(0, |vlan| vlan.id);
        Filter { mac: self.mac, addresses: self.gid_addresses().collect(), vlan, qpns }
    }

    /// What the kernel says now of the device that carries the frames, which must be enabled. For a
    /// VLAN that is its parent.
    pub(crate) fn device(&self) -> Result<Device, Error> {
        let own = self.enabled_device(self.index)?;
        self.vlan.as_ref().map_or(Ok(own), |vlan| self.enabled_device(vlan.parent))
    }

    fn enabled_device(&self, index: u32) -> Result<Device, Error> {
        let failed = Error::system("list the network interfaces");
        let netlink = Netlink::open().map_err(failed)?;
        match netlink.device(index).map_err(failed)? {
            Some(device) if device.enabled => Ok(device),
            Some(device) => Err(Error::Down { interface: device.name }),
            None => Err(no_such_interface(&self.name, &netlink.devices().map_err(failed)?)),
        }
    }
}

fn only_candidate<'a>(devices: &'a [Device], addresses: &[(u32, IpAddr)]) -> Option<&'a Device> {
    let usable = devices
        .iter()
        .filter(|device| device.enabled)
        .filter(|device| addresses.iter().any(|(index, _)| *index == device.index));
    let (loopback, others): (Vec<_>, Vec<_>) = usable.partition(|device| device.loopback);
    match others[..] {
        [] => loopback.first().copied(),
        [only] => Some(only),
        _ => None,
    }
}

/// A locally administered MAC that ends as `address` does, so that two hosts seldom have the same.
fn stand_in_mac(address: Option<&IpAddr>) -> [u8; 6] {
    let [.., a, b, c, d, e] = address.map_or([0; 16], |&address| gid_of(address).octets());
    [2, a, b, c, d, e]
}

/// The GID that stands for `address`: IPv4 is mapped.
#[inline]
pub fn gid_of(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

fn no_such_interface(name: &str, devices: &[Device]) -> Error {
    Error::NoSuchInterface { name: name.to_owned(), existing: names(devices) }
}

fn names(devices: &[Device]) -> Vec<String> {
    devices.iter().map(|device| device.name.clone()).collect()
}

/// `fe80::` with the modified EUI-64 of `mac` (RFC 4291, appendix A).
fn link_local([a, b, c, d, e, f]: [u8; 6]) -> Ipv6Addr {
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into()
}

/// The MAC that a link-local address was derived from, if it was.
pub(crate) fn embedded_mac(address: Ipv6Addr) -> Option<[u8; 6]> {
    let [.., a, b, c, _, _, d, e, f] = address.octets();
    Some([a ^ 2, b, c, d, e, f]).filter(|&mac| link_local(mac) == address)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: [u8; 6] = [0x52, 0x54, 0x00, 0x12, 0x34, 0x56];
    const LINK_LOCAL: &str = "fe80::5054:ff:fe12:3456";

    fn gids(addresses: &[&str]) -> Vec<String> {
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        let interface = Interface { mac: MAC, addresses, ..Interface::default() };
        interface.gids().iter().map(Ipv6Addr::to_string).collect()
    }

    #[test]
    fn gids_are_link_local_then_ipv4_then_the_rest() {
        assert_eq!(
            gids(&["fd00::1", "10.0.0.1", LINK_LOCAL, "10.0.0.2"]),
            [LINK_LOCAL, "::ffff:10.0.0.1", "fd00::1", "::ffff:10.0.0.2"]
        );
    }

    #[test]
    fn gid_1_is_empty_without_ipv4() {
        assert_eq!(gids(&["fd00::1"]), [LINK_LOCAL, "::", "fd00::1"]);
    }

    #[test]
    fn only_derived_addresses_embed_a_mac() {
        assert_eq!(embedded_mac(LINK_LOCAL.parse().unwrap()), Some(MAC));
        assert_eq!(embedded_mac("fe80::1".parse().unwrap()), None);
        assert_eq!(embedded_mac("fd00::5054:ff:fe12:3456".parse().unwrap()), None);
    }
}
