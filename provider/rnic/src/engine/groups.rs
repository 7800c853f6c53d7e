//! Which queue pairs receive each multicast group.

use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;

use rfx_link::Membership;
use rfx_transport::Time;
use rfx_wire::Frame;
use rustc_hash::FxHashMap;

use super::{Engine, Touched};
use crate::Error;
use crate::callbacks::Callbacks;
use crate::counters::Stat;
use crate::limits::{MAX_GROUP_MEMBERS, MAX_GROUPS};
use crate::qp::Qp;
use crate::sync::RwLock;

#[derive(Debug)]
struct Group {
    members: Touched,
    _membership: Membership,
}

#[derive(Debug, Default)]
pub(crate) struct Groups(RwLock<FxHashMap<IpAddr, Group>>);

impl Groups {
    /// Takes `qp` out of one group, or for `None` out of all. Returns how many that was.
    pub fn detach(&self, from: Option<IpAddr>, qp: &Arc<Qp>) -> usize {
        let mut left = 0;
        self.0.write().retain(|address, Group { members, .. }| {
            if from.is_none_or(|from| from == *address) {
                let before = members.len();
                members.retain(|member| !Arc::ptr_eq(member, qp));
                left += before - members.len();
            }
            !members.is_empty()
        });
        left
    }

    pub fn is_joined(&self, group: IpAddr) -> bool {
        self.0.read().contains_key(&group)
    }

    pub fn has_member(&self, qp: &Arc<Qp>) -> bool {
        self.0.read().values().flat_map(|group| &group.members).any(|it| Arc::ptr_eq(it, qp))
    }
}

impl Engine {
    pub fn attach(&self, address: IpAddr, qp: &Arc<Qp>) -> Result<(), Error> {
        let mut groups = self.groups.0.write();
        let full = groups.len() >= MAX_GROUPS as usize;
        let Group { members, .. } = match groups.entry(address) {
            Entry::Occupied(group) => group.into_mut(),
            Entry::Vacant(_) if full => {
                return Err(Error::Exhausted("the device has its limit of multicast groups"));
            }
            Entry::Vacant(place) => {
                place.insert(Group { members: Touched::new(), _membership: self.join(address)? })
            }
        };
        if !members.iter().any(|member| Arc::ptr_eq(member, qp)) {
            if members.len() >= MAX_GROUP_MEMBERS as usize {
                return Err(Error::Exhausted("the multicast group has its limit of queue pairs"));
            }
            members.push(qp.clone());
        }
        Ok(())
    }

    pub(super) fn deliver_to_group(
        &self,
        now: Time,
        frame: &Frame,
        callbacks: &mut Callbacks,
    ) -> Result<(), Stat> {
        let address = frame.envelope.ip.destination();
        let members = self.groups.0.read().get(&address).map(|group| group.members.clone());
        for qp in members.ok_or(Stat::UnknownQp)? {
            qp.receive(self, now, frame, callbacks)?;
        }
        Ok(())
    }
}
