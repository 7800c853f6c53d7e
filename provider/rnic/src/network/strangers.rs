//! Which frames from the wire need the consent of the host's firewall.
//!
//! A connected queue pair and a CM exchange each take frames from their one peer alone, so those
//! frames need none. Nor do datagrams from a host that the program turned to first. All else does.

use std::collections::HashSet;
use std::net::IpAddr;

use rfx_link::sync::Mutex;
use rfx_wire::{Frame, Hello, Service};

use crate::counters::Stat;
use crate::engine::{Engine, Path};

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
    pub fn send(&self, path: &Path) {
        let host = path.envelope.ip.destination();
        if path.is_loopback || host.is_multicast() {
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

    fn was_called(&self, host: IpAddr) -> bool {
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

impl Engine {
    /// Decides on a frame from the wire. Returns false if it now waits for the firewall, whose lane
    /// brings it back once that has accepted it.
    #[inline]
    pub fn screen(&self, frame: &Frame, bytes: &[u8]) -> Result<bool, Stat> {
        let bth = &frame.packet.headers.bth;
        // QP1 and UD queue pairs, which alone hear from any host, ignore all other opcodes.
        if bth.opcode.service() != Some(Service::Ud) {
            return Ok(true);
        }
        self.screen_datagram(frame, bytes)
    }

    #[inline(never)]
    fn screen_datagram(&self, frame: &Frame, bytes: &[u8]) -> Result<bool, Stat> {
        let Some(firewall) = &self.lanes.firewall else { return Ok(true) };
        let ip = &frame.envelope.ip;
        let is_expected = if ip.destination().is_multicast() {
            if !self.groups.is_joined(ip.destination()) {
                return Err(Stat::UnknownQp);
            }
            false
        } else if frame.packet.headers.bth.dest_qp == rfx_wire::cm::QPN {
            // Only a connected queue pair takes a hello, and only from its peer.
            Hello::from_packet(&frame.packet).is_some() || self.cm_expects(frame)?
        } else {
            self.network.contacts.was_called(ip.source())
        };
        if is_expected {
            return Ok(true);
        }
        if ip.is_roce_v1() {
            // No input rule sees what is not IP. The operator's list, which this frame has passed,
            // is the only consent that there can be.
            return if self.lists_peers() { Ok(true) } else { Err(Stat::NotAllowed) };
        }
        firewall.hold(bytes);
        Ok(false)
    }

    /// The firewall never sees RoCEv1, nor frames for a GID that the kernel does not have. So there
    /// an address handle is the program's way to ask for a host's datagrams.
    pub fn note_address_handle(&self, path: &Path) {
        let ip = &path.envelope.ip;
        if ip.is_roce_v1() || !self.port().ethernet.addresses.contains(&ip.source()) {
            self.network.contacts.call(ip.destination());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
