//! What is known of the way to each host that queue pairs and address handles lead to.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rfx_link::sync::Mutex;
use rfx_link::{Effort, Way};
use rustc_hash::FxHashMap;

use super::Network;
use crate::engine::{Engine, Path};
use crate::port::datagram_len;
use crate::qp::Locked;
use crate::{Mtu, Port};

/// How often timeouts can have one way checked.
const DOUBT_EVERY: Duration = Duration::from_millis(50);
/// How long a path's MTU is believed: as long as Linux does.
const LESSON_LASTS: Duration = Duration::from_secs(600);

/// A source and a destination.
pub(super) type Ends = (IpAddr, IpAddr);

/// What sets a path's MTU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Narrows {
    Interface,
    Route,
    Router(IpAddr),
    /// Longer pings vanish.
    BlackHole,
}

#[derive(Debug)]
pub(crate) struct NextHop {
    pub(super) ends: Ends,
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

    pub(super) fn neighbour(&self) -> Option<IpAddr> {
        self.known.lock().neighbour
    }

    pub(super) fn lesson_ends(&self) -> Option<Instant> {
        self.known.lock().lesson.map(|(.., ends)| ends)
    }

    pub(super) fn mtu(&self, port: &Port) -> (u32, Narrows) {
        let Known { route_mtu, lesson, .. } = *self.known.lock();
        let limits =
            [lesson.map(|(mtu, by, _)| (mtu, by)), route_mtu.map(|mtu| (mtu, Narrows::Route))];
        let narrower =
            |least: (u32, _), other: (u32, _)| if other.0 < least.0 { other } else { least };
        limits.into_iter().flatten().fold((port.ethernet.mtu, Narrows::Interface), narrower)
    }

    /// Takes what the kernel says now. Returns whether that changes the frames.
    pub(super) fn update(&self, port: &Port, way: Option<Way>, now: Instant) -> bool {
        let frames = || (self.macs(), self.mtu(port));
        let before = frames();
        self.macs[0].store(pack(port.mac), Relaxed);
        self.known.lock().lesson.take_if(|(.., ends)| *ends <= now);
        // Without a route or an answer, the old neighbour is the best guess.
        if let Some(Way { neighbour, mac, mtu }) = way {
            let mut known = self.known.lock();
            let rerouted = known.neighbour.replace(neighbour).is_some_and(|old| old != neighbour);
            known.lesson.take_if(|_| rerouted);
            known.route_mtu = mtu;
            mac.inspect(|&mac| self.macs[1].store(pack(mac), Relaxed));
        }
        frames() != before
    }

    /// Returns whether `mtu` is less than was known.
    pub(super) fn narrow(&self, port: &Port, mtu: u32, by: Narrows) -> bool {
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
    pub(super) fn warning(&self, port: &Port, path_mtu: Mtu) -> Option<String> {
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
pub(super) struct NextHops(Mutex<FxHashMap<Ends, Weak<NextHop>>>);

impl NextHops {
    pub fn get(&self, ends: Ends) -> Option<Arc<NextHop>> {
        self.0.lock().get(&ends)?.upgrade()
    }

    pub fn all(&self) -> Vec<Arc<NextHop>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// Also returns whether it is new.
    fn get_or_add(&self, path: &Path) -> (Arc<NextHop>, bool) {
        let envelope = &path.envelope;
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
    pub(super) fn doubt(&self, hop: &Arc<NextHop>) {
        let mut known = hop.known.lock();
        if known.doubted.is_none_or(|at| at.elapsed() > DOUBT_EVERY) {
            known.doubted = Some(Instant::now());
            drop(known);
            self.send_monitor(hop, Effort::Ask);
        }
    }
}

impl Engine {
    /// Has the monitor follow a path that leaves this host.
    pub fn follow(&self, path: &Path) -> Option<Arc<NextHop>> {
        if path.is_loopback || !self.is_on_ethernet() {
            return None;
        }
        let (hop, is_new) = self.network.next_hops.get_or_add(path);
        if is_new {
            self.network.send_monitor(&hop, Effort::Look);
        } else if hop.macs()[1] != path.envelope.destination_mac {
            self.network.doubt(&hop);
        }
        Some(hop)
    }

    /// Gives a queue pair its path, which the monitor then keeps up to date.
    pub fn set_path(&self, locked: &mut Locked, mut path: Path) {
        locked.next_hop = self.follow(&path);
        if let Some(hop) = &locked.next_hop {
            // The path's may be from before a change that the hop has already followed.
            [path.envelope.source_mac, path.envelope.destination_mac] = hop.macs();
            let (mtu, _) = hop.mtu(&self.port());
            self.fit(&mut path, mtu);
            if datagram_len(hop.ends.1, locked.transport.params.mtu) > mtu {
                self.network.send_monitor(hop, Effort::Ask);
            }
        }
        locked.path = Some(path);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use rfx_link::{Interface, MAX_FRAME};

    use super::*;
    use crate::device::engine_pair;
    use crate::engine::rig::Side;
    use crate::{Address, LinkKind};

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

    /// A device that follows its paths, and whose monitor the test plays.
    fn following() -> Side {
        let (mut engine, _) = engine_pair(|link| Box::new(link)).unwrap();
        engine.lanes.in_use.kind = LinkKind::Packet;
        Side::new(engine)
    }

    /// Gives a new queue pair a path that was resolved to `mac`. Returns its hop, and the MAC
    /// that it will send to.
    fn connect_via(side: &mut Side, mac: [u8; 6]) -> (Arc<NextHop>, [u8; 6]) {
        side.add_qp();
        let (engine, qp) = (side.engine(), side.qp(side.qps.len() - 1));
        let peer = Address::new("::ffff:192.0.2.2".parse().unwrap(), 1);
        let locked = &mut *qp.locked.lock();
        engine.set_path(locked, engine.resolve_via(&peer, qp.qpn, qp.qpn, mac).unwrap());
        (locked.next_hop.clone().unwrap(), locked.path.unwrap().envelope.destination_mac)
    }

    #[test]
    fn a_path_that_was_resolved_before_the_mac_changed_gets_the_new_one() {
        let mut side = following();
        let (hop, _) = connect_via(&mut side, OLD_MAC);
        let way = Way { neighbour: hop.ends.1, mac: Some(NEW_MAC), mtu: None };
        assert!(hop.update(&side.engine().port(), Some(way), Instant::now()));
        assert_eq!(connect_via(&mut side, OLD_MAC).1, NEW_MAC);
    }

    #[test]
    fn a_path_with_another_mac_than_its_hop_has_the_kernel_asked() {
        let mut side = following();
        let efforts = [OLD_MAC, OLD_MAC, NEW_MAC].map(|mac| {
            connect_via(&mut side, mac);
            side.engine().network.errands.lock().pop().map(|(_, effort)| effort)
        });
        assert_eq!(efforts, [Some(Effort::Look), None, Some(Effort::Ask)]);
    }
}
