//! Test beds: rfx on one machine, a peer on another, and where possible a relay between them.

mod frame;
mod guest;
mod machine;
mod relay;

use std::sync::Arc;

pub(crate) use frame::{Frame, Kind, Psn, Syndrome};
pub use guest::Guest;
pub use machine::{Ip, Machine};
pub(crate) use relay::{Fate, Relay};

use crate::{Host, IFACE, Link, Run};

/// Large enough for every path MTU.
const LINK: Link = Link { mtu: 4200, queues: 1 };

/// Where the [cases](crate::cases) run.
#[derive(Debug)]
pub struct Bed {
    /// The machine whose device is under test.
    pub rfx: Machine,
    /// The machine that it talks to.
    pub peer: Machine,
    pub(crate) relay: Option<Relay>,
}

impl Bed {
    /// Two machines on a network that the tests can neither watch nor disturb.
    pub fn without_relay(rfx: Machine, peer: Machine) -> Self {
        Self { rfx, peer, relay: None }
    }

    /// Whether both machines have an address of version `ip`.
    pub fn has(&self, ip: Ip) -> bool {
        self.rfx.address(ip).is_some() && self.peer.address(ip).is_some()
    }

    /// rfx against an rfx that has these `extensions`. Most cases watch and disturb standard
    /// packets, and need `off`.
    pub fn rfx_pair(extensions: &'static str) -> Self {
        Self::rfx_on_links(["xdp"; 2], extensions)
    }

    /// As [`Self::rfx_pair`], with the first on the UDP link, and the second on `peer_link`.
    pub fn udp_pair(peer_link: &'static str, extensions: &'static str) -> Self {
        Self::rfx_on_links(["udp", peer_link], extensions)
    }

    fn rfx_on_links([ours, peers]: [&'static str; 2], extensions: &'static str) -> Self {
        let middle = middle_host();
        let [near, far] = [(1, "near"), (2, "far")].map(|(n, port)| edge_host(n, &middle, port));
        let relay = Some(Relay::between(&middle, ["near", "far"]));
        Self { rfx: rfx_on(near, ours, "on"), peer: rfx_on(far, peers, extensions), relay }
    }

    /// Has the programs that start from now on, on the neighbour of `guest`, take `link`.
    pub fn switch_link(&mut self, guest: &Guest, link: &'static str) {
        self.rfx = rfx_on(guest.shared_neighbour(), link, "on");
    }

    /// rfx against rxe, in a guest that runs the Linux `series`. The guest must outlive the bed.
    pub fn rxe_guest(series: &str) -> (Self, Guest) {
        let middle = middle_host();
        let near = edge_host(1, &middle, "near");
        for tap in ["far", Guest::SPARE_TAP] {
            middle.ip(&format!("tuntap add {tap} mode tap"));
        }
        middle.ip(&format!("link set far mtu {} txqueuelen 10000 up", LINK.mtu));
        let relay = Relay::between(&middle, ["near", "far"]);
        let spare = [(Guest::SPARE_TAP, "virtio-net-pci".to_owned())];
        let guest = Guest::boot(series, (Arc::new(middle), "far"), &spare, Arc::clone(&near));
        (Self { rfx: rfx_on(near, "xdp", "on"), peer: guest.machine(), relay: Some(relay) }, guest)
    }
}

/// The host whose ports the relay joins. Without addresses, it says nothing itself.
fn middle_host() -> Host {
    let host = Host::new(3);
    host.sysctl("net/ipv6/conf/default/disable_ipv6", "1");
    host
}

fn edge_host(number: u8, middle: &Host, port: &str) -> Arc<Host> {
    let host = Host::new(number);
    host.plug_into(middle, port, LINK);
    middle.ip(&format!("link set {port} up"));
    // The relay copies bytes, so checksums must be filled in and segments cut before it.
    host.command("ethtool").args(["--offload", IFACE, "tx", "off"]).run();
    host.configure(IFACE);
    host.wait_for_link(IFACE);
    Arc::new(host)
}

/// The UDP link runs as nobody.
fn rfx_on(host: Arc<Host>, link: &'static str, extensions: &'static str) -> Machine {
    Machine::rfx(host.addresses().into(), move |program| {
        let flags = ["--link", link, "--extensions", extensions];
        if link == "udp" { host.rfx_as_nobody(&flags, program) } else { host.rfx(&flags, program) }
    })
}
