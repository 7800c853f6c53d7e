//! Which hosts are allowed, and which frames from the wire need the consent of the host's firewall.
//!
//! A connected queue pair and a CM exchange each take frames from their one peer alone, so those
//! frames need none. Nor do datagrams from a host that the program turned to first. All else does.

use std::collections::HashSet;
use std::net::IpAddr;

use rfx_link::sync::Mutex;
use rfx_link::{Admission, Refusal};
use rfx_wire::{Frame, Qpn};

use super::{AddressVector, Network, Prefix};
use crate::counters::Stat;
use crate::error::Error;

/// A set remembers at least this many hosts, and at most twice as many.
const HOSTS: usize = 16_384;

/// Who began, between the program and each host.
#[derive(Default)]
pub(crate) struct Contacts(Mutex<Openers>);

/// Two sets, so that a flood of callers cannot push out the hosts that the program called.
#[derive(Default)]
struct Openers {
    called: RecentHosts,
    callers: RecentHosts,
}

impl Contacts {
    /// The program connects to `host`.
    pub fn call(&self, host: IpAddr) {
        self.0.lock().called.insert(host);
    }

    /// The program sends a datagram. An answer does not free its receiver from the firewall.
    pub fn send(&self, av: &AddressVector) {
        let host = av.envelope.ip.destination();
        if av.is_loopback || host.is_multicast() {
            return;
        }
        let Openers { called, callers } = &mut *self.0.lock();
        if !called.refresh(host) && !callers.refresh(host) {
            called.insert(host);
        }
    }

    /// The firewall has let in a frame from `host`.
    pub fn hear(&self, host: IpAddr) {
        self.0.lock().callers.insert(host);
    }

    pub fn was_called(&self, host: IpAddr) -> bool {
        self.0.lock().called.refresh(host)
    }
}

/// A set that forgets the hosts which have gone unused for longest. The newer half comes first.
#[derive(Default)]
struct RecentHosts([HashSet<IpAddr>; 2]);

impl RecentHosts {
    fn insert(&mut self, host: IpAddr) {
        let [newer, older] = &mut self.0;
        if newer.insert(host) && newer.len() >= HOSTS {
            *older = std::mem::take(newer);
        }
    }

    /// Returns whether it has `host`.
    fn refresh(&mut self, host: IpAddr) -> bool {
        if self.0[0].contains(&host) {
            return true;
        }
        let found = self.0[1].contains(&host);
        if found {
            self.insert(host);
        }
        found
    }
}

impl Network {
    #[inline]
    pub fn allows(&self, peer: IpAddr) -> bool {
        let allows = |list: &[Prefix]| list.is_empty() || list.iter().any(|it| it.contains(peer));
        self.allowed_peers.iter().all(|list| allows(list))
    }

    /// Refuses to address a host whose answers would be dropped.
    pub fn refuse_unless_allowed(&self, peer: IpAddr) -> Result<(), Error> {
        if peer.is_multicast() || self.allows(peer) {
            return Ok(());
        }
        let message = format!("{peer} is not an allowed peer; add it to --allow or RFX_ALLOW");
        Err(Error::os(libc::EACCES, message))
    }

    /// One line, if `qpn` on this host is another user's, whose device takes no frames of ours or the reverse.
    pub fn other_users_device(&self, qpn: Qpn) -> Option<String> {
        self.links.local.link.control().stranger(qpn.get()).map(|user| self.cannot_talk_to(user))
    }

    /// Lets a connection's frames pass while the result is kept, if its peer on this host is another user.
    pub fn admit(&self, ours: Qpn, theirs: Qpn) -> Result<Option<Admission>, Error> {
        let admission = self.links.local.link.control().admit(ours.get(), theirs.get());
        admission.map_err(|refusal| {
            let message = match refusal {
                Refusal::Stranger { user } => self.cannot_talk_to(user),
                Refusal::Stale { user, qpn } => format!(
                    "queue pair {qpn:#x} still has an earlier connection to {:#x}, which is now \
                     user {user}'s; reset or destroy it first",
                    theirs.get()
                ),
            };
            Error::os(libc::EACCES, message)
        })
    }

    fn cannot_talk_to(&self, user: u32) -> String {
        format!(
            "user {user} has an rfx device on {:?}, which this process cannot talk to; run both \
             programs as one user, or give both CAP_NET_RAW",
            self.port().interface
        )
    }

    /// Decides on a frame that the program has not asked for. Returns false if it now waits for
    /// the firewall, whose link brings it back once that has accepted it.
    pub fn screen_stranger(&self, frame: &Frame, bytes: &[u8]) -> Result<bool, Stat> {
        let Some(firewall) = &self.links.firewall else { return Ok(true) };
        if frame.envelope.ip.is_roce_v1() {
            // No input rule sees what is not IP. A list of peers, which this frame has passed, is
            // the only consent that there can be.
            return if self.lists_peers() { Ok(true) } else { Err(Stat::NotAllowed) };
        }
        firewall.hold(bytes);
        Ok(false)
    }

    pub(super) fn lists_peers(&self) -> bool {
        self.allowed_peers.iter().any(|list| !list.is_empty())
    }

    /// The firewall never sees RoCEv1, nor frames for a GID that the kernel does not have. So there
    /// an address handle is the program's way to ask for a host's datagrams.
    pub fn note_address_handle(&self, av: &AddressVector) {
        let ip = &av.envelope.ip;
        if ip.is_roce_v1() || !self.port().ethernet.addresses.contains(&ip.source()) {
            self.contacts.call(ip.destination());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(not(loom))]
    fn the_operators_list_counts_as_the_programs_does() {
        let list = || vec!["192.0.2.2".parse().unwrap()];
        assert!(!crate::rig::network([Vec::new(), Vec::new()]).lists_peers());
        for network in [[list(), Vec::new()], [Vec::new(), list()]].map(crate::rig::network) {
            assert!(network.lists_peers() && !network.allows("192.0.2.3".parse().unwrap()));
        }
    }

    #[test]
    fn a_set_stays_bounded_and_keeps_the_hosts_in_use() {
        let host = |number: usize| IpAddr::from((number as u32).to_be_bytes());
        let mut hosts = RecentHosts::default();
        hosts.insert(host(0));
        for number in 1..5 * HOSTS {
            hosts.insert(host(number));
            assert!(number % 1000 != 0 || hosts.refresh(host(0)));
        }
        assert!(hosts.0.iter().all(|half| half.len() <= HOSTS) && !hosts.refresh(host(1)));
    }
}
