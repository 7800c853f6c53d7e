//! Who may talk to us.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use crate::Error;

/// A range of addresses, written as `192.0.2.0/24`, `2001:db8::/32` or a single address.
///
/// ```
/// # use rfx_rnic::*;
/// let rack: Prefix = "192.0.2.0/24".parse().unwrap();
/// assert!(rack.contains([192, 0, 2, 7].into()));
/// let mut config = Config::default();
/// config.allowed_peers.push(rack);
/// ```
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

#[cfg(test)]
mod tests {
    use super::*;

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
