//! What only UD queue pairs have: address handles and multicast.

use std::net::Ipv6Addr;
use std::sync::Arc;

use rfx_wire::{Qpn, source_port};

use crate::engine::Path;
use crate::network::NextHop;
use crate::{Address, Error, ProtectionDomain, QpType, QueuePair};

/// The way to a datagram's destination. It follows routes and neighbours as they change.
#[derive(Debug, Clone)]
pub struct AddressHandle {
    path: Path,
    flow_label: u32,
    next_hop: Option<Arc<NextHop>>,
}

impl AddressHandle {
    /// The queue pair number of a datagram for a multicast group.
    pub const MULTICAST_QPN: u32 = 0xff_ffff;

    pub(super) fn path(&self, source: Qpn, destination: Qpn) -> Path {
        let mut path = Path { remote: destination, ..self.path };
        path.envelope.source_port = source_port(self.flow_label, source, destination);
        if let Some(hop) = &self.next_hop {
            [path.envelope.source_mac, path.envelope.destination_mac] = hop.macs();
        }
        path
    }
}

impl ProtectionDomain {
    /// Finds the way to a host or a multicast group. It blocks for seconds if the next hop does
    /// not answer.
    pub fn address_handle(&self, address: &Address) -> Result<AddressHandle, Error> {
        let path = self.device.engine().resolve(address, Qpn::default(), Qpn::default())?;
        self.device.engine().note_address_handle(&path);
        Ok(AddressHandle {
            path,
            flow_label: address.flow_label,
            next_hop: self.device.engine().follow(&path),
        })
    }
}

/// Multicast.
impl QueuePair {
    /// Has this UD queue pair receive what is sent to `group`. An IPv4 group is mapped.
    pub fn attach(&self, group: Ipv6Addr) -> Result<(), Error> {
        if self.qp.kind != QpType::Ud || !group.to_canonical().is_multicast() {
            return Err(Error::invalid("only a UD queue pair attaches, and to a multicast GID"));
        }
        self.device.engine().refuse_if_inherited()?;
        self.device.engine().attach(group.to_canonical(), &self.qp)
    }

    /// Undoes [`Self::attach`].
    pub fn detach(&self, group: Ipv6Addr) -> Result<(), Error> {
        match self.device.engine().groups.detach(Some(group.to_canonical()), &self.qp) {
            0 => Err(Error::invalid(format!("the queue pair is not attached to {group}"))),
            _ => Ok(()),
        }
    }

    /// Whether it is attached to any group. Dropping it detaches it.
    pub fn is_attached(&self) -> bool {
        self.device.engine().groups.has_member(&self.qp)
    }
}
