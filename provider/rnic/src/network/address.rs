//! A peer's address, and the headers that take a frame there.

use std::net::{IpAddr, Ipv6Addr};

use rfx_link::Effort;
use rfx_wire::{Envelope, Ip, Qpn, source_port};

use super::source_port::SourcePort;
use super::{LinkKind, Network};
use crate::error::Error;
use crate::port::{ETHERNET_HEADER, FIRST_ROCE_V1, GidType, Port};

/// Where a peer is, and how packets are marked on the way.
///
/// ```
/// # use rfx_rnic::*;
/// let peer = std::net::Ipv4Addr::new(192, 0, 2, 2).to_ipv6_mapped();
/// let mut address = Address::new(peer, 1);
/// address.traffic_class = 26 << 2; // DSCP 26
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Address {
    /// The peer's GID. An IPv4 address is mapped.
    pub gid: Ipv6Addr,
    /// Which of [`Port::gids`](crate::Port::gids) to send from.
    pub source_gid_index: u8,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// The IPv6 flow label, which also chooses the UDP source port.
    pub flow_label: u32,
    /// 0 and 1 mean 64.
    pub hop_limit: u8,
    /// Its low three bits are the priority in the VLAN tag. Outside a VLAN, any but 0 adds a tag.
    pub service_level: u8,
}

impl Address {
    /// An address with no special marking.
    pub fn new(gid: Ipv6Addr, source_gid_index: u8) -> Self {
        Self {
            gid,
            source_gid_index,
            traffic_class: 0,
            flow_label: 0,
            hop_limit: 0,
            service_level: 0,
        }
    }
}

/// An [`Address`] that has been resolved.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AddressVector {
    pub envelope: Envelope,
    /// The peer's queue pair, which tells the processes of this host apart.
    pub remote: Qpn,
    /// The peer is on this same host: on this device, or on another with the same interface.
    pub is_loopback: bool,
    /// The longest frame that is thought to reach the peer, with its Ethernet header and any tag.
    /// It follows the interface, the route and what ICMP tells, so it may be less than the path
    /// MTU needs.
    pub max_frame: u16,
    pub port: SourcePort,
}

impl AddressVector {
    /// The priority that a switch pauses it by: the tag's, or else the class of its DSCP.
    #[inline]
    pub fn priority(&self) -> u8 {
        self.envelope.vlan.map_or(self.envelope.traffic_class >> 5, |tag| (tag >> 13) as u8)
    }
}

impl Network {
    /// Finds the next hop towards `address`. That can take seconds, so hold no lock.
    pub fn resolve(
        &self,
        address: &Address,
        local: Qpn,
        remote: Qpn,
    ) -> Result<AddressVector, Error> {
        let port = self.port();
        let mut av = self.resolve_via(address, local, remote, port.mac)?;
        if self.is_on_ethernet() && !av.is_loopback {
            let Envelope { ip, destination_mac, .. } = &mut av.envelope;
            let peer = ip.destination();
            let way =
                port.ethernet.first_hop(ip.source(), peer, Effort::Wait).map_err(Error::link)?;
            if ip.is_roce_v1() && way.neighbour != peer {
                let (index, router) = (address.source_gid_index, way.neighbour);
                let message = format!(
                    "GID index {index} is RoCEv1, which cannot cross router {router} to {peer}; \
                     use index {}",
                    index - FIRST_ROCE_V1
                );
                return Err(Error::os(libc::ENETUNREACH, message));
            }
            *destination_mac = way.mac.unwrap_or(port.mac);
        }
        Ok(av)
    }

    /// Sets the longest frame of a path that has this MTU.
    pub fn fit(&self, av: &mut AddressVector, mtu: u32) {
        let link_mtu = self.links.towards(av).link.max_frame() - ETHERNET_HEADER;
        let mtu = if av.is_loopback { link_mtu } else { link_mtu.min(mtu as usize) };
        av.max_frame = (av.envelope.ip_offset() + mtu) as u16;
    }

    /// The path through a next hop that is known. It never blocks.
    pub fn resolve_via(
        &self,
        address: &Address,
        local: Qpn,
        remote: Qpn,
        destination_mac: [u8; 6],
    ) -> Result<AddressVector, Error> {
        let (port, index) = (self.port(), address.source_gid_index);
        let Some(kind) = port.gid_type(index) else {
            let interface = &port.interface;
            return Err(Error::invalid(format!(
                "{interface:?} has no address at GID index {index}"
            )));
        };
        let source_gid = port.gids[usize::from(index)];
        let source = source_gid.to_canonical();
        let destination = address.gid.to_canonical();
        if destination.is_unspecified() && remote.get() != 0xff_ffff {
            return Err(Error::invalid(format!("{destination} is not a peer's address")));
        }
        let flow_label = address.flow_label & 0xf_ffff;
        let ip = match (source, destination) {
            _ if kind == GidType::RoceV1 && source.is_ipv4() == destination.is_ipv4() => {
                Ip::Grh { source: source_gid, destination: address.gid, flow_label }
            }
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                Ip::V4 { source, destination, id: 0, dont_fragment: true }
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                Ip::V6 { source, destination, flow_label }
            }
            _ => {
                return Err(Error::invalid(format!(
                    "GID index {index} is {source}, which cannot reach {destination}; \
                     choose a GID of the same IP version on both sides"
                )));
            }
        };

        self.refuse_unless_allowed(destination)?;

        // Outside a VLAN, a priority takes a tag with id 0.
        let vlan = port.ethernet.vlan.as_ref().map_or(0, |vlan| vlan.id);
        let tag = u16::from(address.service_level & 7) << 13 | vlan;
        let is_loopback = port.gids.contains(&address.gid);
        if self.links.in_use.kind == LinkKind::Udp && !is_loopback {
            refuse_unless_kernel_sends(&port, index, &ip)?;
        }
        let envelope = Envelope {
            source_mac: port.mac,
            destination_mac,
            vlan: (tag != 0).then_some(tag),
            ip,
            traffic_class: address.traffic_class,
            // Programs written for InfiniBand pass 0 or 1, and the kernel's drivers ignore that too.
            hop_limit: if address.hop_limit > 1 { address.hop_limit } else { 64 },
            source_port: source_port(flow_label, local, remote),
            udp_checksum: 0,
        };
        let own = SourcePort::new(envelope.source_port);
        let mut av = AddressVector { envelope, remote, is_loopback, max_frame: 0, port: own };
        self.fit(&mut av, port.ethernet.mtu);
        Ok(av)
    }
}

/// A UDP socket sends only IP, and only from the kernel's addresses.
fn refuse_unless_kernel_sends(port: &Port, index: u8, ip: &Ip) -> Result<(), Error> {
    let why = if ip.is_roce_v1() {
        format!(
            "RoCEv1, which the UDP link cannot send; use `--link packet`, or index {}",
            index - FIRST_ROCE_V1
        )
    } else if !port.ethernet.addresses.contains(&ip.source()) {
        format!(
            "{}, from which the UDP link cannot send, since {:?} does not have that address; use \
             another index, such as 1",
            ip.source(),
            port.interface
        )
    } else {
        return Ok(());
    };
    Err(Error::os(libc::EADDRNOTAVAIL, format!("GID index {index} is {why}")))
}
