//! The way to a peer.

use std::net::IpAddr;

use rfx_link::Interface;
use rfx_wire::{Envelope, Ip, Qpn, source_port};

use super::{Engine, Network};
use crate::{Address, Error};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Path {
    pub envelope: Envelope,
    /// The peer's queue pair, which tells the processes of this host apart.
    pub remote: Qpn,
    /// The peer is on this same host: on this device, or on another with the same interface.
    pub is_loopback: bool,
}

impl Path {
    /// Whether a frame came from the peer, and for the address that this path uses.
    #[inline]
    pub fn is_answered_by(&self, envelope: &Envelope) -> bool {
        let (ours, theirs) = (&self.envelope.ip, &envelope.ip);
        theirs.source() == ours.destination() && theirs.destination() == ours.source()
    }
}

impl Engine {
    pub fn interface(&self) -> Option<&Interface> {
        match &self.network {
            Network::Ethernet(interface) => Some(interface),
            Network::Memory => None,
        }
    }

    /// Finds the next hop towards `address`. That can take seconds, so hold no lock.
    pub fn resolve(&self, address: &Address, local: Qpn, remote: Qpn) -> Result<Path, Error> {
        let mut path = self.resolve_via(address, local, remote, self.port.mac)?;
        if let Some(interface) = self.interface().filter(|_| !path.is_loopback) {
            let Envelope { ip, destination_mac, .. } = &mut path.envelope;
            *destination_mac =
                interface.next_hop(ip.source(), ip.destination()).map_err(Error::link)?;
        }
        Ok(path)
    }

    /// The path through a next hop that is known. It never blocks.
    pub fn resolve_via(
        &self,
        address: &Address,
        local: Qpn,
        remote: Qpn,
        destination_mac: [u8; 6],
    ) -> Result<Path, Error> {
        let index = address.source_gid_index;
        let source = self.port.gids.get(usize::from(index)).filter(|gid| !gid.is_unspecified());
        let Some(source) = source.map(|gid| gid.to_canonical()) else {
            let interface = &self.port.interface;
            return Err(Error::invalid(format!(
                "{interface:?} has no address at GID index {index}"
            )));
        };
        let destination = address.gid.to_canonical();
        if destination.is_unspecified() && remote.get() != 0xff_ffff {
            return Err(Error::invalid(format!("{destination} is not a peer's address")));
        }
        let flow_label = address.flow_label & 0xf_ffff;
        let ip = match (source, destination) {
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

        let is_loopback = self.port.gids.contains(&address.gid);
        let envelope = Envelope {
            source_mac: self.port.mac,
            destination_mac,
            vlan: None,
            ip,
            traffic_class: address.traffic_class,
            // Programs written for InfiniBand pass 0 or 1, and the kernel's drivers ignore that too.
            hop_limit: if address.hop_limit > 1 { address.hop_limit } else { 64 },
            source_port: source_port(flow_label, local, remote),
            udp_checksum: 0,
        };
        Ok(Path { envelope, remote, is_loopback })
    }
}
