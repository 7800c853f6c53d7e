//! Links between hosts.

use crate::{Host, wait_until};

/// The name of each host's end of a link.
pub const IFACE: &str = "veth0";

/// The settings of a veth pair.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// The interface MTU: 1500 gives RoCE a path MTU of 1024, and 4200 one of 4096.
    pub mtu: u32,
    /// How many RX and TX queues each end has.
    pub queues: u32,
}

impl Default for Link {
    fn default() -> Self {
        Self { mtu: 1500, queues: 1 }
    }
}

/// Two hosts joined by a veth pair, with addresses that are ready for use.
#[derive(Debug)]
pub struct Pair {
    /// 192.0.2.1 and 2001:db8::1.
    pub a: Host,
    /// 192.0.2.2 and 2001:db8::2.
    pub b: Host,
}

impl Pair {
    /// A pair on the default [`Link`].
    pub fn new() -> Self {
        Self::with(Link::default())
    }

    /// A pair on `link`.
    pub fn with(link: Link) -> Self {
        let (a, b) = (Host::new(1), Host::new(2));
        a.plug_into(&b, IFACE, link);
        b.configure(IFACE);
        a.configure(IFACE);
        a.wait_for_link(IFACE);
        b.wait_for_link(IFACE);
        Self { a, b }
    }
}

impl Default for Pair {
    fn default() -> Self {
        Self::new()
    }
}

impl Host {
    /// Makes a veth pair from [`IFACE`] on this host to `port` on `other`, both ends down.
    pub fn plug_into(&self, other: &Host, port: &str, Link { mtu, queues }: Link) {
        let settings = format!("mtu {mtu} numrxqueues {queues} numtxqueues {queues}");
        let there = other.namespace_path();
        self.ip(&format!(
            "link add {IFACE} {settings} type veth peer name {port} {settings} netns {there}"
        ));
    }

    /// Gives `iface` this host's addresses and default route, and brings it up.
    pub fn configure(&self, iface: &str) {
        let mac = self.mac().map(|byte| format!("{byte:02x}")).join(":");
        self.ip(&format!("link set {iface} address {mac} up"));
        self.ip(&format!("address add {}/24 dev {iface}", self.ipv4()));
        self.ip(&format!("address add {}/64 dev {iface} nodad", self.ipv6()));
        self.ip(&format!("route add default dev {iface}"));
    }

    /// Waits until `iface` has a carrier and a usable link-local address, which GID 0 needs.
    pub fn wait_for_link(&self, iface: &str) {
        let query = format!("-6 address show dev {iface} scope link -tentative");
        wait_until(&format!("{iface} is up"), || self.ip(&query).contains("fe80:"));
    }
}
