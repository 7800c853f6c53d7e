//! What is known of the way to each host that queue pairs and address handles lead to.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rfx_link::sync::Mutex;
use rfx_link::{Effort, FirstHop};
use rfx_wire::Mtu;
use rustc_hash::FxHashMap;

use super::{AddressVector, Network};
use crate::port::{Port, datagram_len};

/// How often timeouts can have one way checked.
const DOUBT_EVERY: Duration = Duration::from_millis(50);
/// How long a path's MTU is believed: as long as Linux does.
const LESSON_LASTS: Duration = Duration::from_secs(600);

/// A source and a destination.
pub(crate) type Ends = (IpAddr, IpAddr);

/// What sets a path's MTU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Narrows {
    Interface,
    Route,
    Router(IpAddr),
    /// Longer pings vanish.
    BlackHole,
}

#[derive(Debug)]
pub(crate) struct NextHop {
    pub ends: Ends,
    /// Ours and the neighbour's. Each datagram reads them.
    macs: [AtomicU64; 2],
    known: Mutex<Known>,
}

#[derive(Debug, Default)]
struct Known {
    neighbour: Option<IpAddr>,
    route_mtu: Option<u32>,
    /// What the network has taught us, and when that ends.
    lesson: Option<(u32, Narrows, Instant)>,
    doubted: Option<Instant>,
    /// The path MTU, if any, that fitted when the program was last warned.
    told: Option<Option<Mtu>>,
}

impl NextHop {
    /// Ours and the neighbour's.
    #[inline]
    pub fn macs(&self) -> [[u8; 6]; 2] {
        self.macs.each_ref().map(|mac| {
            let [mac @ .., _, _] = mac.load(Relaxed).to_le_bytes();
            mac
        })
    }

    pub fn neighbour(&self) -> Option<IpAddr> {
        self.known.lock().neighbour
    }

    pub fn lesson_ends(&self) -> Option<Instant> {
        self.known.lock().lesson.map(|(.., ends)| ends)
    }

    pub fn mtu(&self, port: &Port) -> (u32, Narrows) {
        let Known { route_mtu, lesson, .. } = *self.known.lock();
        let limits =
            [lesson.map(|(mtu, by, _)| (mtu, by)), route_mtu.map(|mtu| (mtu, Narrows::Route))];
        let narrower =
            |least: (u32, _), other: (u32, _)| if other.0 < least.0 { other } else { least };
        limits.into_iter().flatten().fold((port.ethernet.mtu, Narrows::Interface), narrower)
    }

    /// Takes what the kernel says now. Returns whether that changes the frames.
    pub fn update(&self, port: &Port, way: Option<FirstHop>, now: Instant) -> bool {
        let frames = || (self.macs(), self.mtu(port));
        let before = frames();
        self.macs[0].store(pack(port.mac), Relaxed);
        self.known.lock().lesson.take_if(|(.., ends)| *ends <= now);
        // Without a route or an answer, the old neighbour is the best guess.
        if let Some(FirstHop { neighbour, mac, mtu }) = way {
            let mut known = self.known.lock();
            let rerouted = known.neighbour.replace(neighbour).is_some_and(|old| old != neighbour);
            known.lesson.take_if(|_| rerouted);
            known.route_mtu = mtu;
            mac.inspect(|&mac| self.macs[1].store(pack(mac), Relaxed));
        }
        frames() != before
    }

    /// Returns whether `mtu` is less than was known.
    pub fn narrow(&self, port: &Port, mtu: u32, by: Narrows) -> bool {
        // Not even a forged message makes frames shorter than those of the least path MTU.
        let mtu = mtu.max(datagram_len(self.ends.0, Mtu::B256));
        // The kernel may have put the same news into the route, without its source.
        let (known, known_by) = self.mtu(port);
        let is_news = mtu < known || mtu == known && known_by == Narrows::Route;
        if is_news {
            self.known.lock().lesson = Some((mtu, by, Instant::now() + LESSON_LASTS));
        }
        is_news
    }

    /// Says that frames of `path_mtu` do not fit, unless they do or that has been said.
    pub fn warning(&self, port: &Port, path_mtu: Mtu) -> Option<String> {
        let ((mtu, by), peer) = (self.mtu(port), self.ends.1);
        let needed = datagram_len(peer, path_mtu);
        let fits = Mtu::ALL.into_iter().rfind(|&smaller| datagram_len(peer, smaller) <= mtu);
        if needed <= mtu || self.known.lock().told.replace(fits) == Some(fits) {
            return None;
        }
        let cause = match by {
            Narrows::Interface => format!("the MTU of {:?} is now {mtu}", port.interface),
            Narrows::Route => format!("the route has an MTU of {mtu}"),
            Narrows::Router(router) => format!("router {router} reports an MTU of {mtu}"),
            Narrows::BlackHole => "pings that long vanish, while short ones are answered".into(),
        };
        let instead = fits.map(|fits| format!(", or use a path MTU of {}", fits.bytes()));
        Some(format!(
            "the path to {peer} is too small for a path MTU of {}: that takes {needed} bytes, but \
             {cause}; raise the MTU all along the path{}",
            path_mtu.bytes(),
            instead.unwrap_or_default(),
        ))
    }
}

fn pack([a, b, c, d, e, f]: [u8; 6]) -> u64 {
    u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
}

/// Each lasts as long as something leads to its host.
#[derive(Default)]
pub(crate) struct NextHops(Mutex<FxHashMap<Ends, Weak<NextHop>>>);

impl NextHops {
    pub fn get(&self, ends: Ends) -> Option<Arc<NextHop>> {
        self.0.lock().get(&ends)?.upgrade()
    }

    pub fn all(&self) -> Vec<Arc<NextHop>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// Also returns whether it is new.
    fn get_or_add(&self, av: &AddressVector) -> (Arc<NextHop>, bool) {
        let envelope = &av.envelope;
        let ends = (envelope.ip.source(), envelope.ip.destination());
        let mut hops = self.0.lock();
        if let Some(hop) = hops.get(&ends).and_then(Weak::upgrade) {
            return (hop, false);
        }
        if hops.len() == hops.capacity() {
            hops.retain(|_, hop| hop.strong_count() > 0);
        }
        let macs = [envelope.source_mac, envelope.destination_mac].map(|mac| pack(mac).into());
        let hop = Arc::new(NextHop { ends, macs, known: Mutex::default() });
        hops.insert(ends, Arc::downgrade(&hop));
        (hop, true)
    }
}

impl Network {
    /// The neighbour may have changed or gone, so the monitor is to ask again.
    pub fn doubt(&self, hop: &Arc<NextHop>) {
        let mut known = hop.known.lock();
        if known.doubted.is_none_or(|at| at.elapsed() > DOUBT_EVERY) {
            known.doubted = Some(Instant::now());
            drop(known);
            self.ask_monitor(hop, Effort::Ask);
        }
    }

    /// Has the monitor follow an address that leaves this host.
    pub fn follow(&self, av: &AddressVector) -> Option<Arc<NextHop>> {
        if av.is_loopback || !self.is_on_ethernet() {
            return None;
        }
        let (hop, is_new) = self.next_hops.get_or_add(av);
        if is_new {
            self.ask_monitor(&hop, Effort::Look);
        } else if hop.macs()[1] != av.envelope.destination_mac {
            self.doubt(&hop);
        }
        Some(hop)
    }

    /// As [`Self::follow`], for a connection. `av` may be from before a change that the monitor
    /// has already followed, so it is brought up to date.
    pub fn follow_connection(&self, av: &mut AddressVector, path_mtu: Mtu) -> Option<Arc<NextHop>> {
        let hop = self.follow(av)?;
        if datagram_len(hop.ends.1, path_mtu) > self.refresh(av, &hop, &self.port()) {
            self.ask_monitor(&hop, Effort::Ask);
        }
        Some(hop)
    }

    /// Gives `av` the MACs and the MTU that `hop` has now, and returns that MTU.
    pub fn refresh(&self, av: &mut AddressVector, hop: &NextHop, port: &Port) -> u32 {
        [av.envelope.source_mac, av.envelope.destination_mac] = hop.macs();
        let (mtu, _) = hop.mtu(port);
        self.fit(av, mtu);
        mtu
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use rfx_link::{Interface, MAX_FRAME};
    use rfx_wire::Qpn;

    use super::*;
    use crate::network::{Address, LinkKind};
    use crate::rig::network;

    const OLD_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
    const NEW_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0x99];

    fn hop() -> (NextHop, Port) {
        let ends = ([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
        let port = Port::new(&Interface { mtu: 9000, ..Interface::default() }, MAX_FRAME).unwrap();
        (NextHop { ends, macs: Default::default(), known: Mutex::default() }, port)
    }

    #[test]
    fn a_falling_mtu_gives_one_warning_for_each_path_mtu() {
        let (hop, port) = hop();
        let warnings = (0..9000).rev().filter_map(|mtu| {
            hop.narrow(&port, mtu, Narrows::BlackHole);
            hop.warning(&port, Mtu::B4096)
        });
        assert_eq!(warnings.count(), 4);
    }

    #[test]
    fn a_lesson_ends_even_without_a_route() {
        let (hop, port) = hop();
        hop.narrow(&port, 1500, Narrows::BlackHole);
        assert!(!hop.update(&port, None, Instant::now()));
        assert!(hop.update(&port, None, hop.lesson_ends().unwrap()));
        assert_eq!((hop.mtu(&port).0, hop.lesson_ends()), (9000, None));
    }

    /// A network that follows its next hops, and whose monitor the test plays.
    fn following() -> Network {
        let mut network = network([Vec::new(), Vec::new()]);
        network.links.in_use.kind = LinkKind::Packet;
        network
    }

    /// Follows a connection that was resolved to `mac`. Returns its hop, and the MAC that it will
    /// send to.
    fn connect_via(network: &Network, mac: [u8; 6]) -> (Arc<NextHop>, [u8; 6]) {
        let (peer, qpn) = (Address::new("::ffff:192.0.2.2".parse().unwrap(), 1), Qpn::new(2));
        let mut av = network.resolve_via(&peer, qpn, qpn, mac).unwrap();
        (network.follow_connection(&mut av, Mtu::B256).unwrap(), av.envelope.destination_mac)
    }

    #[test]
    fn an_address_that_was_resolved_before_the_mac_changed_gets_the_new_one() {
        let network = following();
        let (hop, _) = connect_via(&network, OLD_MAC);
        let way = FirstHop { neighbour: hop.ends.1, mac: Some(NEW_MAC), mtu: None };
        assert!(hop.update(&network.port(), Some(way), Instant::now()));
        assert_eq!(connect_via(&network, OLD_MAC).1, NEW_MAC);
    }

    #[test]
    fn an_address_with_another_mac_than_its_hop_has_the_kernel_asked() {
        let (network, mut hops) = (following(), Vec::new());
        let efforts = [OLD_MAC, OLD_MAC, NEW_MAC].map(|mac| {
            hops.push(connect_via(&network, mac));
            network.lookups.lock().pop().map(|(_, effort)| effort)
        });
        assert_eq!(efforts, [Some(Effort::Look), None, Some(Effort::Ask)]);
    }
}
