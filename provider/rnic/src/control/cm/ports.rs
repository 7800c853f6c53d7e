//! Which ports are bound. One process of a host has a port for all of its addresses.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use rfx_link::{Claim, Slot};
use rfx_wire::cm::PortSpace;

use super::{Key, refusal};
use crate::{Error, sys};

/// Linux's default range.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
/// How long after binding a port a program may still be on its way to listening.
const GRACE: Duration = Duration::from_secs(1);

pub(crate) type PortName = (PortSpace, u16);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Binding {
    pub key: Key,
    pub address: IpAddr,
    pub v6_only: bool,
    pub reuse: bool,
    pub listening: bool,
}

impl Binding {
    fn covers(&self, address: IpAddr) -> bool {
        match self.address {
            own if !own.is_unspecified() => own == address,
            IpAddr::V4(_) => address.is_ipv4(),
            IpAddr::V6(_) => address.is_ipv6() || !self.v6_only,
        }
    }

    fn excludes(&self, other: &Self) -> bool {
        let shares = |binding: &Self| binding.reuse && !binding.listening;
        let overlaps = self.covers(other.address) || other.covers(self.address);
        self.key != other.key && overlaps && !(shares(self) && shares(other))
    }
}

#[derive(Debug)]
struct Port {
    _claim: Claim,
    /// Once it has had a listener.
    published: Option<Claim>,
    claimed_at: Instant,
    bindings: Vec<Binding>,
    /// Handshakes under way. Were the port given up, another process would refuse their retries.
    pins: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Ports {
    bound: BTreeMap<PortName, Port>,
    /// The last ephemeral port. Taking them in turn keeps the kernel's list of claims short.
    last: Option<u16>,
}

impl Ports {
    /// Binds a port, or for 0 any that is free, and returns its number. It also updates a binding.
    pub fn bind(&mut self, slot: &Slot, name: PortName, binding: Binding) -> Result<u16, Error> {
        let (space, port) = name;
        if port != 0 {
            let bound = self.try_bind(slot, name, binding)?;
            let in_use = || refusal(libc::EADDRINUSE, format!("port {port} is in use"));
            return bound.then_some(port).ok_or_else(in_use);
        }
        let after_last = self.last.map(|last| usize::from(last - EPHEMERAL.start()) + 1);
        let skip = after_last.unwrap_or_else(|| sys::random() as usize % EPHEMERAL.len());
        for port in EPHEMERAL.cycle().skip(skip).take(EPHEMERAL.len()) {
            if !self.holds((space, port)) && self.try_bind(slot, (space, port), binding)? {
                self.last = Some(port);
                return Ok(port);
            }
        }
        Err(refusal(libc::EADDRNOTAVAIL, "every ephemeral port is in use"))
    }

    fn try_bind(&mut self, slot: &Slot, name: PortName, new: Binding) -> Result<bool, Error> {
        let port = match self.bound.entry(name) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let claim = slot.claim_number(number_of(name));
                let Some(claim) = claim.map_err(Error::system("claim a port"))? else {
                    return Ok(false);
                };
                let claimed_at = Instant::now();
                entry.insert(Port {
                    _claim: claim,
                    published: None,
                    claimed_at,
                    bindings: Vec::new(),
                    pins: 0,
                })
            }
        };
        if port.bindings.iter().any(|old| old.excludes(&new)) {
            return Ok(false);
        }
        if new.listening && port.published.is_none() {
            port.published = slot.publish_number(number_of(name)).ok().flatten();
        }
        port.bindings.retain(|old| old.key != new.key);
        port.bindings.push(new);
        Ok(true)
    }

    pub fn unbind(&mut self, name: PortName, key: Key) {
        self.change(name, |port| port.bindings.retain(|binding| binding.key != key));
    }

    pub fn pin(&mut self, name: PortName) {
        self.change(name, |port| port.pins += 1);
    }

    pub fn unpin(&mut self, name: PortName) {
        self.change(name, |port| port.pins -= 1);
    }

    fn change(&mut self, name: PortName, change: impl FnOnce(&mut Port)) {
        let Some(port) = self.bound.get_mut(&name) else { return };
        change(port);
        if port.bindings.is_empty() && port.pins == 0 {
            self.bound.remove(&name);
        }
    }

    pub fn holds(&self, name: PortName) -> bool {
        self.bound.contains_key(&name)
    }

    /// Whether the port has only just been bound. qperf tells its peer the port before it listens.
    pub fn may_listen_soon(&self, name: PortName) -> bool {
        self.bound.get(&name).is_some_and(|port| {
            port.claimed_at.elapsed() < GRACE && port.bindings.iter().any(|bound| !bound.listening)
        })
    }

    pub fn listener(&self, name: PortName, address: IpAddr) -> Option<Key> {
        let mut bindings = self.bound.get(&name)?.bindings.iter();
        bindings.find(|binding| binding.listening && binding.covers(address)).map(|found| found.key)
    }
}

/// A service ID has its port space and its port in its low half.
pub(super) fn number_of((space, port): PortName) -> u32 {
    space.service(port) as u32
}
