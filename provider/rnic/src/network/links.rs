//! A device's links, and what it tells of them.

use std::fmt;
use std::sync::Arc;

use rfx_link::{Firewall, Link, Links, MemoryLink, Node, Offload, UdpLinks};

use super::AddressVector;
use crate::counters::Stat;
use crate::error::Error;

/// A way to carry frames. It prints as `xdp`, `packet`, `udp` or `memory`.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// assert_eq!(device.link().kind, LinkKind::Memory);
/// # Ok::<(), Error>(())
/// ```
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
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// println!("on the {} link: {}", device.link().kind, device.link().reason);
/// # Ok::<(), Error>(())
/// ```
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
    /// The way for bulk to rfx devices on other hosts, and its UDP port, which is 0 if there is none.
    pub offload: Option<CountedLink>,
    pub offload_port: u16,
    /// Flushes `wire`, and then `offload`.
    pub doorbell: Link,
    /// The links that frames arrive on. Connection management comes after data, so that a
    /// disconnect is unlikely to overtake the last message.
    receiving: Box<[CountedLink]>,
    /// Holds the frames that need the consent of the host's input rules.
    pub firewall: Option<Arc<Firewall>>,
    pub in_use: LinkInUse,
    pub node: Option<Node>,
}

impl LinkSet {
    /// `reason` says how AF_XDP runs, or why it does not.
    pub fn ethernet(links: Links, offload: Option<Offload>, reason: String) -> Self {
        let Links { xdp, packet, firewall, accepted, local, node, .. } = links;
        let wire =
            |link, received, sent| CountedLink { link, source: Source::Wire, received, sent };
        let kind = if xdp.is_some() { LinkKind::Xdp } else { LinkKind::Packet };
        // Beside AF_XDP, the packet socket takes datagrams and the frames that every process must see.
        let mut remote = Vec::from_iter(xdp.map(|xdp| wire(xdp, Stat::XdpRx, Stat::XdpTx)));
        remote.push(wire(packet, Stat::PacketRx, Stat::PacketTx));
        let accepted = wire(accepted, Stat::FirewallAccepted, remote[0].sent);
        remote.push(CountedLink { source: Source::Firewall, ..accepted });
        let links = Self::new(remote, offload, local, (kind, reason));
        Self { firewall: Some(firewall), node, ..links }
    }

    /// `reason` says why it is the UDP link.
    pub fn udp(
        UdpLinks { udp: link, local, .. }: UdpLinks,
        offload: Option<Offload>,
        reason: String,
    ) -> Self {
        let (received, sent) = (Stat::UdpRx, Stat::UdpTx);
        let wire = CountedLink { link, source: Source::Firewall, received, sent };
        Self::new(vec![wire], offload, local, (LinkKind::Udp, reason))
    }

    pub fn memory(link: Link, offload: Option<Offload>) -> Result<Self, Error> {
        let local = MemoryLink::looped().map_err(Error::link)?;
        let (received, sent) = (Stat::LocalRx, Stat::LocalTx);
        let wire = CountedLink { link, source: Source::Wire, received, sent };
        Ok(Self::new(vec![wire], offload, local, (LinkKind::Memory, "joined in memory".into())))
    }

    /// The first of `remote` is the one that sends.
    fn new(
        mut remote: Vec<CountedLink>,
        offload: Option<Offload>,
        link: Link,
        (kind, reason): (LinkKind, String),
    ) -> Self {
        let wire = remote[0].clone();
        let multicast = CountedLink { link: wire.link.with_copies_to(&link), ..wire };
        let (received, sent) = (Stat::LocalRx, Stat::LocalTx);
        let local = CountedLink { link, source: Source::ThisHost, received, sent };
        let offload_port = offload.as_ref().map_or(0, |offload| offload.port);
        let (source, received, sent) = (Source::Firewall, Stat::UdpRx, Stat::UdpTx);
        let offload =
            offload.map(|Offload { link, .. }| CountedLink { link, source, received, sent });
        remote.splice(1..1, offload.clone());
        Self {
            doorbell: offload.as_ref().map_or(wire.link.clone(), |it| wire.link.and_then(&it.link)),
            receiving: remote.into_iter().chain([local.clone()]).collect(),
            multicast,
            wire,
            local,
            offload,
            offload_port,
            firewall: None,
            in_use: LinkInUse { kind, reason, obstructed: false },
            node: None,
        }
    }

    /// How many frames can always wait to be taken in, whichever way a path sends them.
    pub fn capacity(&self) -> usize {
        let capacity = |it: &CountedLink| it.link.control().capacity(self.wire.link.max_frame());
        self.offload.iter().map(capacity).fold(capacity(&self.wire), usize::min)
    }

    /// The links that frames arrive on.
    #[inline]
    pub fn all(&self) -> impl DoubleEndedIterator<Item = &CountedLink> {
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
