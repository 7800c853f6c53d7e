//! Hosts on a Linux bridge that can lose, mark and shape.

use crate::{Host, IFACE, Link, Run};

/// A bridge on a host of its own.
#[derive(Debug)]
pub struct Switch {
    inside: Host,
    ports: Vec<String>,
}

impl Switch {
    /// Plugs in `hosts`, which have no link yet, and makes their addresses ready for use.
    pub fn joining<'a>(hosts: impl IntoIterator<Item = &'a Host> + Copy) -> Self {
        let inside = Host::new(254);
        inside.ip("link add bridge0 up type bridge mcast_snooping 0");
        for host in hosts {
            host.plug_into(&inside, &port(host), Link::default());
            inside.ip(&format!("link set {} master bridge0 up", port(host)));
            // Otherwise TCP would cross the bridge, and be dropped, 64 KiB at a time.
            host.ip(&format!("link set {IFACE} gso_max_segs 1"));
            host.configure(IFACE);
            host.ip(&format!("route replace 192.0.2.0/24 dev {IFACE} congctl cubic"));
        }
        hosts.into_iter().for_each(|host| host.wait_for_link(IFACE));
        Self { inside, ports: hosts.into_iter().map(port).collect() }
    }

    /// Has each IPv4 frame that comes in pass these nftables rules, in place of any earlier ones.
    pub fn filter(&self, rules: &str) {
        let hook = format!("hook ingress devices = {{ {} }} priority 0", self.ports.join(", "));
        let chain = format!("chain ports {{ type filter {hook}; {rules}\n}}");
        let script = format!("flush ruleset; table netdev switch {{ {chain}\n}}");
        self.inside.command("nft").arg(script).run();
    }

    /// Drops this share of IPv4 frames, at random and in each direction.
    pub fn lose(&self, percent: u32) {
        let rule = format!("meta protocol ip numgen random mod 100 < {percent} drop");
        self.filter(if percent == 0 { "" } else { &rule });
    }

    /// Makes the way to `host` a link of this rate, with a buffer that only drops.
    pub fn shape(&self, host: &Host, mbps: u32, buffer_kib: u32) {
        // The bucket holds a millisecond, so that a late timer does not cost the link its rate.
        let (port, burst) = (port(host), mbps * 125);
        let tbf = format!("root tbf rate {mbps}mbit burst {burst} limit {buffer_kib}k");
        let arguments = format!("qdisc replace dev {port} {tbf}");
        self.inside.command("tc").args(arguments.split(' ')).run();
    }
}

fn port(host: &Host) -> String {
    format!("port{}", host.mac()[5])
}
