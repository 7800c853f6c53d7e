//! Who may talk to us.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use crate::Error;
use crate::engine::Engine;

/// A range of addresses, written as `192.0.2.0/24`, `2001:db8::/32` or a single address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Prefix(IpNet);

impl Prefix {
    /// Whether `address` lies in the range. An address of the other IP version never does.
    #[inline]
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }
}

impl FromStr for Prefix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text).and_then(unmapped).map(Self).ok_or_else(|| {
            Error::invalid(format!("{text:?} is not an address, or a prefix such as 192.0.2.0/24"))
        })
    }
}

/// `IpNet`'s own parser takes `010.0.0.1` for `10.0.0.1`, which to other programs is `8.0.0.1`.
fn parse(text: &str) -> Option<IpNet> {
    match text.split_once('/') {
        Some((address, len)) => IpNet::new(address.parse().ok()?, len.parse().ok()?).ok(),
        None => text.parse::<IpAddr>().ok().map(IpNet::from),
    }
}

/// A GID such as `::ffff:192.0.2.1` stands for its IPv4 address.
fn unmapped(net: IpNet) -> Option<IpNet> {
    match (net, net.addr().to_canonical()) {
        (IpNet::V6(_), v4 @ IpAddr::V4(_)) => {
            IpNet::new(v4, net.prefix_len().checked_sub(96)?).ok()
        }
        _ => Some(net),
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Engine {
    #[inline]
    pub fn allows(&self, peer: IpAddr) -> bool {
        let allows = |list: &[Prefix]| list.is_empty() || list.iter().any(|it| it.contains(peer));
        allows(&self.config.allowed_peers) && allows(&self.mandate.allowed_peers)
    }

    /// Whether the program or the operator has named the hosts that are allowed.
    pub fn lists_peers(&self) -> bool {
        !(self.config.allowed_peers.is_empty() && self.mandate.allowed_peers.is_empty())
    }

    /// Refuses to address a host whose answers would be dropped.
    pub fn refuse_unless_allowed(&self, peer: IpAddr) -> Result<(), Error> {
        if peer.is_multicast() || self.allows(peer) {
            return Ok(());
        }
        let message = format!("{peer} is not an allowed peer; add it to --allow or RFX_ALLOW");
        Err(Error::System { message, errno: libc::EACCES })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(not(loom))]
    fn the_operators_list_counts_as_the_programs_does() {
        let (mut engine, _) = crate::device::engine_pair(|link| Box::new(link)).unwrap();
        assert!(!engine.lists_peers());
        engine.mandate.allowed_peers = vec!["192.0.2.2".parse().unwrap()];
        assert!(engine.lists_peers() && !engine.allows("192.0.2.3".parse().unwrap()));
    }

    #[test]
    fn a_prefix_holds_exactly_its_range() {
        for (prefix, inside, outside) in [
            ("192.0.2.128/25", "192.0.2.255", "192.0.2.127"),
            ("192.0.2.7/24", "192.0.2.1", "192.0.3.7"),
            ("192.0.2.1", "192.0.2.1", "192.0.2.0"),
            ("0.0.0.0/0", "203.0.113.9", "::ffff:203.0.113.9"),
            ("::/0", "fe80::1", "192.0.2.1"),
            ("2001:db8::/33", "2001:db8:7fff::1", "2001:db8:8000::"),
            ("::ffff:192.0.2.0/120", "192.0.2.9", "192.0.3.9"),
        ] {
            let prefix: Prefix = prefix.parse().unwrap();
            assert!(prefix.contains(inside.parse().unwrap()), "{prefix} and {inside}");
            assert!(!prefix.contains(outside.parse().unwrap()), "{prefix} and {outside}");
            assert_eq!(prefix.to_string().parse().ok(), Some(prefix));
        }
        for bad in [
            "",
            "/8",
            "192.0.2.0/",
            "192.0.2.0/33",
            "::/129",
            "192.0.2/24",
            "010.0.0.0/8",
            "::ffff:0.0.0.0/95",
        ] {
            assert!(bad.parse::<Prefix>().is_err(), "{bad:?}");
        }
    }
}
