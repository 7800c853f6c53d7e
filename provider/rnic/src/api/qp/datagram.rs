//! What only UD queue pairs have: address handles and multicast.

use std::net::Ipv6Addr;
use std::sync::Arc;

use rfx_wire::{Qpn, source_port};

use crate::network::{AddressVector, NextHop};
use crate::{Address, Error, ProtectionDomain, QpType, QueuePair};

/// The way to a datagram's destination. It follows routes and neighbours as they change.
///
/// ```
/// # use rfx_rnic::*;
/// fn greet(ud: &QueuePair, host: &AddressHandle, qpn: u32, qkey: u32) -> Result<(), Error> {
///     ud.post_batch(|batch| batch.post_datagram(Work::send(b"hello"), host, qpn, qkey))
/// }
/// ```
#[derive(Debug, Clone)]
pub struct AddressHandle {
    av: AddressVector,
    flow_label: u32,
    next_hop: Option<Arc<NextHop>>,
}

impl AddressHandle {
    /// The queue pair number of a datagram for a multicast group.
    pub const MULTICAST_QPN: u32 = 0xff_ffff;

    pub(super) fn towards(&self, source: Qpn, destination: Qpn) -> AddressVector {
        let mut av = AddressVector { remote: destination, ..self.av };
        av.envelope.source_port = source_port(self.flow_label, source, destination);
        if let Some(hop) = &self.next_hop {
            [av.envelope.source_mac, av.envelope.destination_mac] = hop.macs();
        }
        av
    }
}

impl ProtectionDomain {
    /// Finds the way to a host or a multicast group. It blocks for seconds if the next hop does
    /// not answer.
    pub fn address_handle(&self, address: &Address) -> Result<AddressHandle, Error> {
        let av = self.device.nic().network.resolve(address, Qpn::default(), Qpn::default())?;
        self.device.nic().network.note_address_handle(&av);
        Ok(AddressHandle {
            av,
            flow_label: address.flow_label,
            next_hop: self.device.nic().network.follow(&av),
        })
    }
}

/// Multicast.
impl QueuePair {
    /// Has this UD queue pair receive what is sent to `group`. An IPv4 group is mapped.
    pub fn attach(&self, group: Ipv6Addr) -> Result<(), Error> {
        if self.kind != QpType::Ud || !group.to_canonical().is_multicast() {
            return Err(Error::invalid("only a UD queue pair attaches, and to a multicast GID"));
        }
        self.device.nic().refuse_if_inherited()?;
        self.device.engine().groups.attach(
            &self.device.nic().network,
            group.to_canonical(),
            self.qpn,
        )
    }

    /// Undoes [`Self::attach`].
    pub fn detach(&self, group: Ipv6Addr) -> Result<(), Error> {
        match self.device.engine().groups.detach(Some(group.to_canonical()), self.qpn) {
            0 => Err(Error::invalid(format!("the queue pair is not attached to {group}"))),
            _ => Ok(()),
        }
    }

    /// Whether it is attached to any group. Dropping it detaches it.
    pub fn is_attached(&self) -> bool {
        self.device.engine().groups.has_member(self.qpn)
    }
}
