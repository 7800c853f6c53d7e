//! Which queue pairs receive each multicast group.

use std::collections::hash_map::Entry;
use std::net::IpAddr;

use rfx_link::Membership;
use rfx_wire::Qpn;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::error::Error;
use crate::limits::{MAX_GROUP_MEMBERS, MAX_GROUPS};
use crate::network::Network;
use crate::sync::RwLock;

type Members = SmallVec<[Qpn; 16]>;

#[derive(Debug)]
struct Group {
    members: Members,
    _membership: Membership,
}

#[derive(Debug, Default)]
pub(crate) struct Groups(RwLock<FxHashMap<IpAddr, Group>>);

impl Groups {
    /// Takes `qp` out of one group, or for `None` out of all. Returns how many that was.
    pub fn detach(&self, from: Option<IpAddr>, qp: Qpn) -> usize {
        let mut left = 0;
        self.0.write().retain(|address, Group { members, .. }| {
            if from.is_none_or(|from| from == *address) {
                let before = members.len();
                members.retain(|member| *member != qp);
                left += before - members.len();
            }
            !members.is_empty()
        });
        left
    }

    pub fn members(&self, group: IpAddr) -> Option<Members> {
        self.0.read().get(&group).map(|group| group.members.clone())
    }

    pub fn has_member(&self, qp: Qpn) -> bool {
        self.0.read().values().any(|group| group.members.contains(&qp))
    }

    pub fn attach(&self, network: &Network, address: IpAddr, qp: Qpn) -> Result<(), Error> {
        let mut groups = self.0.write();
        let full = groups.len() >= MAX_GROUPS as usize;
        let Group { members, .. } = match groups.entry(address) {
            Entry::Occupied(group) => group.into_mut(),
            Entry::Vacant(_) if full => {
                return Err(Error::Exhausted("the device has its limit of multicast groups"));
            }
            Entry::Vacant(place) => {
                place.insert(Group { members: Members::new(), _membership: network.join(address)? })
            }
        };
        if !members.contains(&qp) {
            if members.len() >= MAX_GROUP_MEMBERS as usize {
                return Err(Error::Exhausted("the multicast group has its limit of queue pairs"));
            }
            members.push(qp);
        }
        Ok(())
    }
}
