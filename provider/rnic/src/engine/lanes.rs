//! A device's links, and what it tells of them.

use std::fmt;
use std::sync::Arc;

use rfx_link::{Firewall, Link, Links, MemoryLink, Node, Private, Tee};

use crate::Error;
use crate::counters::Stat;

/// A way to carry frames. It prints as `xdp`, `packet` or `memory`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkKind {
    /// AF_XDP sockets.
    Xdp,
    /// A packet socket.
    Packet,
    /// The cable of [`Device::pair`](crate::Device::pair).
    Memory,
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Xdp => "xdp",
            Self::Packet => "packet",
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

/// A link, and the counters that its frames go to.
#[derive(Debug)]
pub(crate) struct Lane {
    pub link: Arc<dyn Link>,
    pub received: Stat,
    pub sent: Stat,
}

impl Lane {
    fn local(link: Arc<dyn Link>) -> Self {
        Self { link, received: Stat::LocalRx, sent: Stat::LocalTx }
    }
}

#[derive(Debug)]
pub(crate) struct Lanes {
    /// Sends on both `wire` and `local`, and receives nothing.
    pub multicast: Lane,
    /// The way to other hosts.
    pub wire: Lane,
    /// Beside AF_XDP, the packet socket for datagrams and the frames that every process must see.
    shared: Option<Lane>,
    /// Holds the frames that need the consent of the host's input rules.
    pub firewall: Option<Arc<Private<Firewall>>>,
    /// Brings those frames back once they have it.
    accepted: Option<Lane>,
    /// The way to our own address.
    pub local: Lane,
    pub in_use: LinkInUse,
    pub node: Option<Node>,
}

impl Lanes {
    pub fn ethernet(links: Links) -> Self {
        let Links { xdp, packet, firewall, local, reason, obstructed, node, .. } = links;
        let packet = Lane { link: packet, received: Stat::PacketRx, sent: Stat::PacketTx };
        let (kind, wire, shared) = match xdp {
            Some(link) => {
                let xdp = Lane { link, received: Stat::XdpRx, sent: Stat::XdpTx };
                (LinkKind::Xdp, xdp, Some(packet))
            }
            None => (LinkKind::Packet, packet, None),
        };
        let accepted = Lane { link: firewall.clone(), received: Stat::FirewallAccepted, ..wire };
        let lanes = Self::new(wire, shared, local, LinkInUse { kind, reason, obstructed });
        Self { firewall: Some(firewall), accepted: Some(accepted), node, ..lanes }
    }

    pub fn memory(cable: Arc<dyn Link>) -> Result<Self, Error> {
        let local = Arc::new(MemoryLink::looped().map_err(Error::link)?);
        let in_use = LinkInUse {
            kind: LinkKind::Memory,
            reason: "joined in memory".into(),
            obstructed: false,
        };
        Ok(Self::new(Lane::local(cable), None, local, in_use))
    }

    fn new(wire: Lane, shared: Option<Lane>, local: Arc<dyn Link>, in_use: LinkInUse) -> Self {
        let both = Arc::new(Tee { wire: wire.link.clone(), local: local.clone() });
        let multicast = Lane { link: both, ..wire };
        let local = Lane::local(local);
        Self { multicast, wire, shared, firewall: None, accepted: None, local, in_use, node: None }
    }

    /// The lanes that frames arrive on. Connection management comes after data, so that a
    /// disconnect is unlikely to overtake the last message.
    #[inline]
    pub fn all(&self) -> impl Iterator<Item = &Lane> {
        let (shared, accepted) = (self.shared.as_ref(), self.accepted.as_ref());
        [Some(&self.wire), shared, accepted, Some(&self.local)].into_iter().flatten()
    }

    /// Whether the firewall has accepted the frames of `lane`.
    #[inline]
    pub fn is_past_firewall(&self, lane: &Lane) -> bool {
        self.accepted.as_ref().is_some_and(|accepted| std::ptr::eq(lane, accepted))
    }
}
