//! A device's links, and what it tells of them.

use std::fmt;
use std::sync::Arc;

use rfx_link::{Firewall, Link, Links, MemoryLink, Node, UdpLinks};

use super::AddressVector;
use crate::counters::Stat;
use crate::error::Error;

/// A way to carry frames. It prints as `xdp`, `packet`, `udp` or `memory`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkKind {
    /// AF_XDP sockets.
    Xdp,
    /// A packet socket.
    Packet,
    /// The cable of [`Device::pair`](crate::Device::pair).
    Memory,
    /// A UDP socket.
    Udp,
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Xdp => "xdp",
            Self::Packet => "packet",
            Self::Udp => "udp",
            Self::Memory => "memory",
        })
    }
}

/// The link that a device got.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkInUse {
    /// Which it is.
    pub kind: LinkKind,
    /// One line for people to read: how AF_XDP runs, or why it is not used.
    pub reason: String,
    /// Another XDP program has the interface, and may drop frames before they reach this link.
    pub obstructed: bool,
}

/// Where a link's frames come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Wire,
    /// The wire, by way of the host's input rules, which have accepted them.
    Firewall,
    ThisHost,
}

/// A link, and the counters that its frames go to.
#[derive(Debug, Clone)]
pub(crate) struct CountedLink {
    pub link: Link,
    pub source: Source,
    pub received: Stat,
    pub sent: Stat,
}

#[derive(Debug)]
pub(crate) struct LinkSet {
    /// Sends on both `wire` and `local`.
    pub multicast: CountedLink,
    /// The way to other hosts.
    pub wire: CountedLink,
    /// The way to our own address.
    pub local: CountedLink,
    /// The links that frames arrive on. Connection management comes after data, so that a
    /// disconnect is unlikely to overtake the last message.
    receiving: Box<[CountedLink]>,
    /// Holds the frames that need the consent of the host's input rules.
    pub firewall: Option<Arc<Firewall>>,
    pub in_use: LinkInUse,
    pub node: Option<Node>,
}

impl LinkSet {
    pub fn ethernet(links: Links) -> Self {
        let Links { xdp, packet, firewall, accepted, local, reason, obstructed, node, .. } = links;
        let wire =
            |link, received, sent| CountedLink { link, source: Source::Wire, received, sent };
        let kind = if xdp.is_some() { LinkKind::Xdp } else { LinkKind::Packet };
        // Beside AF_XDP, the packet socket takes datagrams and the frames that every process must see.
        let mut remote = Vec::from_iter(xdp.map(|xdp| wire(xdp, Stat::XdpRx, Stat::XdpTx)));
        remote.push(wire(packet, Stat::PacketRx, Stat::PacketTx));
        let accepted = wire(accepted, Stat::FirewallAccepted, remote[0].sent);
        remote.push(CountedLink { source: Source::Firewall, ..accepted });
        let links = Self::new(remote, local, LinkInUse { kind, reason, obstructed });
        Self { firewall: Some(firewall), node, ..links }
    }

    /// `reason` says why it is the UDP link.
    pub fn udp(UdpLinks { udp: link, local, .. }: UdpLinks, reason: String) -> Self {
        let (received, sent) = (Stat::UdpRx, Stat::UdpTx);
        let wire = CountedLink { link, source: Source::Firewall, received, sent };
        Self::new(vec![wire], local, LinkInUse { kind: LinkKind::Udp, reason, obstructed: false })
    }

    pub fn memory(link: Link) -> Result<Self, Error> {
        let local = MemoryLink::looped().map_err(Error::link)?;
        let in_use = LinkInUse {
            kind: LinkKind::Memory,
            reason: "joined in memory".into(),
            obstructed: false,
        };
        let (received, sent) = (Stat::LocalRx, Stat::LocalTx);
        Ok(Self::new(
            vec![CountedLink { link, source: Source::Wire, received, sent }],
            local,
            in_use,
        ))
    }

    /// The first of `remote` is the one that sends.
    fn new(remote: Vec<CountedLink>, link: Link, in_use: LinkInUse) -> Self {
        let wire = remote[0].clone();
        let multicast = CountedLink { link: wire.link.with_copies_to(&link), ..wire };
        let (received, sent) = (Stat::LocalRx, Stat::LocalTx);
        let local = CountedLink { link, source: Source::ThisHost, received, sent };
        let receiving = remote.into_iter().chain([local.clone()]).collect();
        Self { multicast, wire, local, receiving, firewall: None, in_use, node: None }
    }

    /// The links that frames arrive on.
    #[inline]
    pub fn all(&self) -> impl Iterator<Item = &CountedLink> {
        self.receiving.iter()
    }

    /// [All](Self::all) but `wire`.
    #[inline]
    pub fn others(&self) -> impl Iterator<Item = &CountedLink> {
        self.receiving.iter().skip(1)
    }

    #[inline]
    pub fn towards(&self, av: &AddressVector) -> &CountedLink {
        if av.is_loopback {
            &self.local
        } else if av.envelope.ip.destination().is_multicast() {
            &self.multicast
        } else {
            &self.wire
        }
    }
}
