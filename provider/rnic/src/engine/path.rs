//! The way to a peer.

use std::net::IpAddr;

use rfx_link::Effort;
use rfx_wire::{Envelope, Ip, Qpn, source_port};

use super::Engine;
use crate::port::{ETHERNET_HEADER, FIRST_ROCE_V1};
use crate::{Address, Error, GidType};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Path {
    pub envelope: Envelope,
    /// The peer's queue pair, which tells the processes of this host apart.
    pub remote: Qpn,
    /// The peer is on this same host: on this device, or on another with the same interface.
    pub is_loopback: bool,
    /// The longest frame that is thought to reach the peer, with its Ethernet header and any tag.
    /// It follows the interface, the route and what ICMP tells, so it may be less than the path
    /// MTU needs.
    pub max_frame: u16,
}

impl Path {
    /// The priority that a switch pauses it by: the tag's, or else the class of its DSCP.
    #[inline]
    pub fn priority(&self) -> u8 {
        self.envelope.vlan.map_or(self.envelope.traffic_class >> 5, |tag| (tag >> 13) as u8)
    }

    /// Whether a frame came from the peer, and for the address that this path uses.
    #[inline]
    pub fn is_answered_by(&self, envelope: &Envelope) -> bool {
        let (ours, theirs) = (&self.envelope.ip, &envelope.ip);
        theirs.source() == ours.destination() && theirs.destination() == ours.source()
    }
}

impl Engine {
    /// Finds the next hop towards `address`. That can take seconds, so hold no lock.
    pub fn resolve(&self, address: &Address, local: Qpn, remote: Qpn) -> Result<Path, Error> {
        let port = self.port();
        let mut path = self.resolve_via(address, local, remote, port.mac)?;
        if self.is_on_ethernet() && !path.is_loopback {
            let Envelope { ip, destination_mac, .. } = &mut path.envelope;
            let peer = ip.destination();
            let way = port.ethernet.way(ip.source(), peer, Effort::Wait).map_err(Error::link)?;
            if ip.is_roce_v1() && way.neighbour != peer {
                let (index, router) = (address.source_gid_index, way.neighbour);
                let message = format!(
                    "GID index {index} is RoCEv1, which cannot cross router {router} to {peer}; \
                     use index {}",
                    index - FIRST_ROCE_V1
                );
                return Err(Error::System { message, errno: libc::ENETUNREACH });
            }
            *destination_mac = way.mac.unwrap_or(port.mac);
        }
        Ok(path)
    }

    /// Sets the longest frame of a path that has this MTU.
    pub fn fit(&self, path: &mut Path, mtu: u32) {
        let link_mtu = self.lane(path).link.max_frame() - ETHERNET_HEADER;
        let mtu = if path.is_loopback { link_mtu } else { link_mtu.min(mtu as usize) };
        path.max_frame = (path.envelope.ip_offset() + mtu) as u16;
    }

    /// The path through a next hop that is known. It never blocks.
    pub fn resolve_via(
        &self,
        address: &Address,
        local: Qpn,
        remote: Qpn,
        destination_mac: [u8; 6],
    ) -> Result<Path, Error> {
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
        let mut path = Path { envelope, remote, is_loopback, max_frame: 0 };
        self.fit(&mut path, port.ethernet.mtu);
        Ok(path)
    }
}
