//! The network around a device, which changes while it runs.
//!
//! The locks here come after a worker's, and none is held while another is taken.

mod address;
mod links;
mod next_hop;
mod pause;
mod prefix;
mod presence;
mod reset;
mod source_port;
mod strangers;
mod unequal_mtu;

use std::hint::cold_path;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::{fmt, io};

use rfx_link::sync::{Mutex, RwLock};
use rfx_link::{Effort, EventFd, Interface, Membership};
use rfx_transport::cm::Presence;
use rfx_wire::FrameView;

pub use self::address::Address;
pub(crate) use self::address::AddressVector;
pub(crate) use self::links::{CountedLink, LinkSet, Source};
pub use self::links::{LinkInUse, LinkKind};
use self::next_hop::NextHops;
pub(crate) use self::next_hop::{Ends, Narrows, NextHop};
use self::pause::Pauses;
pub use self::prefix::Prefix;
use self::presence::PresenceSocket;
use self::strangers::Contacts;
use self::unequal_mtu::UnequalMtus;
use crate::counters::Stat;
use crate::error::Error;
use crate::port::{Port, gid_of};
use crate::sys::contain;

/// What happens to a [`Port`], or on the network behind it.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// device.on_event(|port, event| {
///     if matches!(event, PortEvent::Down) {
///         eprintln!("{} is down", port.interface);
///     }
/// });
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortEvent {
    /// The interface is up and has a carrier again.
    Up,
    /// It went down, lost its carrier, or was removed.
    Down,
    /// The interface is gone, and every queue pair has failed. Only a new device can work again.
    Removed,
    /// [`Port::gids`] has changed.
    GidsChanged,
    /// [`Port::active_mtu`] has changed. Queue pairs keep their path MTU.
    MtuChanged,
    /// One line for people to read, with the cause and the remedy: of a path that is too narrow
    /// for a queue pair's frames, of a peer with another path MTU, of a pause storm, or of the
    /// interface's removal.
    Warning(String),
}

type Handler = Arc<dyn Fn(&Port, PortEvent) + Send + Sync>;

pub(crate) struct Network {
    port: RwLock<Arc<Port>>,
    /// The fingerprints of the port's addresses, then zeros, so that a frame takes no lock.
    own: [AtomicU32; Interface::MAX_GIDS],
    /// By the last byte of a source address: whether it may be our own, or one that is not allowed.
    doubtful: [AtomicBool; 256],
    pub links: LinkSet,
    /// The hosts that the program allows, and those that the operator does. An empty list is all.
    allowed_peers: [Vec<Prefix>; 2],
    pub next_hops: NextHops,
    /// Our own link is down, so no retry could succeed.
    pub has_outage: AtomicBool,
    pub reset: reset::ResetSigns,
    pub pauses: Pauses,
    pub contacts: Contacts,
    /// A device without one works, but its peers cannot tell a stop of it from its end.
    pub presence: Option<PresenceSocket>,
    pub unequal_mtus: UnequalMtus,
    handler: Mutex<Option<Handler>>,
    /// The next hops that the monitor is to look at.
    pub lookups: Mutex<Vec<(Arc<NextHop>, Effort)>>,
    pub monitor_wakeup: EventFd,
    pub closing: AtomicBool,
}

impl Network {
    pub fn new(port: Port, links: LinkSet, allowed_peers: [Vec<Prefix>; 2]) -> io::Result<Self> {
        let network = Self {
            port: RwLock::new(Arc::new(port)),
            own: Default::default(),
            doubtful: [const { AtomicBool::new(false) }; _],
            links,
            allowed_peers,
            next_hops: NextHops::default(),
            has_outage: AtomicBool::new(false),
            reset: Default::default(),
            pauses: Pauses::default(),
            contacts: Contacts::default(),
            presence: None,
            unequal_mtus: UnequalMtus::default(),
            handler: Mutex::default(),
            lookups: Mutex::default(),
            monitor_wakeup: EventFd::new()?,
            closing: AtomicBool::new(false),
        };
        network.set_port(network.port());
        Ok(network)
    }

    /// Otherwise one other device lies beyond the link, in memory.
    pub fn is_on_ethernet(&self) -> bool {
        self.links.in_use.kind != LinkKind::Memory
    }

    /// Lets rfx peers ask whether this process is stopped, and this one ask about theirs.
    pub fn open_presence_socket(&mut self) {
        if self.is_on_ethernet() {
            self.presence = PresenceSocket::open(&self.port().ethernet).ok();
        }
    }

    pub fn presence_port(&self) -> u16 {
        self.presence.as_ref().map_or(0, |socket| socket.port)
    }

    /// See [`PresenceSocket::ask`].
    pub fn presence_of(&self, process: SocketAddr) -> Presence {
        let socket = self.presence.as_ref().filter(|_| process.port() != 0);
        socket.map_or(Presence::Unknown, |socket| socket.ask(process))
    }

    /// Has the network and the interface pass on the frames for `group`, until the result drops.
    pub fn join(&self, group: IpAddr) -> Result<Membership, Error> {
        if !self.is_on_ethernet() {
            return Ok(Membership::default());
        }
        self.port().ethernet.join(group).map_err(Error::link)
    }

    /// The port as it is now.
    pub fn port(&self) -> Arc<Port> {
        self.port.read().clone()
    }

    pub fn set_port(&self, port: Arc<Port>) {
        let mut addresses = port.addresses();
        for entry in &self.own {
            entry.store(addresses.next().map_or(0, fingerprint), Relaxed);
        }
        drop(addresses);
        for (byte, doubtful) in (0..=u8::MAX).zip(&self.doubtful) {
            let is_own = port.addresses().any(|own| own.octets()[15] == byte);
            doubtful.store(is_own || self.lists_peers(), Relaxed);
        }
        *self.port.write() = port;
    }

    /// Says why a frame is dropped, if its source may not send to us by way of `link`.
    #[inline(always)]
    pub fn screen_source(&self, link: &CountedLink, frame: &FrameView) -> Result<(), Stat> {
        if self.doubtful[usize::from(frame.source_hint())].load(Relaxed) {
            cold_path();
            self.screen_doubtful_source(link, &frame.spill())
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    fn screen_doubtful_source(&self, link: &CountedLink, frame: &FrameView) -> Result<(), Stat> {
        let source = frame.ip().source();
        if !self.allows(source) {
            return Err(Stat::NotAllowed);
        }
        // This host's own frames come only over the local link.
        if link.source != Source::ThisHost && self.is_own(source) {
            return Err(Stat::ForeignSource);
        }
        Ok(())
    }

    /// Whether `address` is one of the port's.
    #[inline]
    fn is_own(&self, address: IpAddr) -> bool {
        let gid = gid_of(address);
        let mut own = self.own.iter().map(|entry| entry.load(Relaxed)).take_while(|&own| own != 0);
        own.any(|own| own == fingerprint(gid)) && self.port.read().gids.contains(&gid)
    }

    pub fn set_handler(&self, handler: Handler) {
        let old = self.handler.lock().replace(handler);
        drop(old);
    }

    pub fn raise(&self, event: PortEvent) {
        let handler = self.handler.lock().clone();
        if let Some(handler) = handler {
            contain(|| handler(&self.port(), event));
        }
    }

    fn ask_monitor(&self, hop: &Arc<NextHop>, effort: Effort) {
        self.lookups.lock().push((hop.clone(), effort));
        self.monitor_wakeup.signal();
    }

    /// Ends the monitor, and the thread of the presence socket.
    pub fn close(&self) {
        self.closing.store(true, Relaxed);
        self.presence.iter().for_each(PresenceSocket::wake);
        self.monitor_wakeup.signal();
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("port", &self.port).finish_non_exhaustive()
    }
}

/// Never zero. It tells the hosts of one network apart.
#[inline]
fn fingerprint(gid: Ipv6Addr) -> u32 {
    (gid.to_bits() as u32).max(1)
}
