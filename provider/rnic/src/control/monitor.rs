//! The thread that sleeps until the network changes, and then brings the device up to date.
//!
//! The background thread cannot do it: asking the kernel can take as long as some other program
//! holds its routing lock, and ACKs must not wait for that.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use rfx_link::{Changed, Changes, Effort, Icmp, IcmpMessage, Interface};
use rustc_hash::FxHashMap;

use super::black_hole::{BlackHoleSearch, Step};
use super::{Qp1, removal};
use crate::counters::Stat;
use crate::network::{Ends, Narrows, NextHop, PortEvent};
use crate::nic::Nic;
use crate::sys::{self, Sleeper};
use crate::worker::Workers;

const OUTAGE_LIMIT: Duration = Duration::from_secs(10);
/// After following a change of routes, the thread rests for as long as that took, up to this. A
/// host whose routes never settle then cannot have all of a core.
const LONGEST_REST: Duration = Duration::from_millis(20);
/// How soon the kernel is asked again when it could not be, as for want of a descriptor.
const RETRY: Duration = Duration::from_millis(250);

pub(crate) struct Monitor {
    changes: Changes,
    icmp: Icmp,
}

impl Monitor {
    /// `changes` must be older than `interface`, so that none is missed.
    pub fn new(changes: Changes, interface: &Interface) -> Self {
        Self { changes, icmp: Icmp::open(interface) }
    }

    pub fn run(&self, workers: &Workers, qp1: &Qp1) {
        let nic = &*workers.nic;
        sys::prefer_prompt_wakeups();
        let network = &nic.network;
        let sources = self.icmp.descriptors().chain([self.changes.as_fd()]);
        let mut sleeper = Sleeper::new(&network.monitor_wakeup, sources, [].into_iter());
        let (searches, narrowed) = Default::default();
        let mut tracker = Tracker {
            nic,
            workers,
            qp1,
            icmp: &self.icmp,
            searches,
            narrowed,
            review: false,
            outage_ends: None,
            lesson_ends: None,
            retry: None,
        };
        while !network.closing.load(Relaxed) {
            let turn = || tracker.turn(self.changes.take(&nic.port().ethernet));
            if catch_unwind(AssertUnwindSafe(|| nic.recorder.watch(turn))).is_err() {
                // The turn may have lost the news that would end it.
                tracker.outage_ends = None;
                network.reset.end_inquiry(|| nic.now());
                tracker.end_outage();
            }
            let next = [tracker.outage_ends, tracker.lesson_ends, tracker.retry]
                .into_iter()
                .flatten()
                .min();
            sleeper.sleep(false, next.map(|at| at.saturating_duration_since(Instant::now())));
        }
    }
}

struct Tracker<'a> {
    nic: &'a Nic,
    workers: &'a Workers,
    qp1: &'a Qp1,
    icmp: &'a Icmp,
    searches: FxHashMap<IpAddr, BlackHoleSearch>,
    /// The next hops that a router has complained of.
    narrowed: FxHashMap<Ends, Arc<NextHop>>,
    /// Some queue pair's frames may no longer fit, or need other MACs.
    review: bool,
    outage_ends: Option<Instant>,
    /// No next hop's lesson ends before this.
    lesson_ends: Option<Instant>,
    /// When to look at everything again, because some news could not be followed.
    retry: Option<Instant>,
}

impl Tracker<'_> {
    fn turn(&mut self, mut changed: Changed) {
        let (network, start) = (&self.nic.network, Instant::now());
        // With no time allowed for an outage, a stall is none either.
        if self.nic.config.outage_limit != Some(Duration::ZERO) {
            network.reset.begin_inquiry(self.nic.now());
        }
        if self.retry.take_if(|at| *at <= start).is_some() {
            (changed.interface, changed.routes) = (true, true);
        }
        if self.lesson_ends.take_if(|at| *at <= start).is_some() {
            self.end_lessons(start);
        }
        let lookups = std::mem::take(&mut *network.lookups.lock());
        // The kernel can take a second to announce a lost carrier, so a timeout asks too.
        let doubted = lookups.iter().any(|(_, effort)| *effort == Effort::Ask);
        let events = (changed.interface || doubted).then(|| self.follow_interface()).flatten();
        if changed.interface || events.is_some() {
            // The link may have kept frames while it was down, however briefly.
            self.workers.flush_all();
        }

        if events.is_some() || changed.routes {
            network.next_hops.all().iter().for_each(|hop| self.look_at(hop, Effort::Ask));
        } else if !changed.neighbours.is_empty() {
            let is_news = |hop: &&Arc<NextHop>| {
                hop.neighbour().is_some_and(|ip| changed.neighbours.contains(&ip))
            };
            network
                .next_hops
                .all()
                .iter()
                .filter(is_news)
                .for_each(|hop| self.look_at(hop, Effort::Look));
        }
        for (hop, effort) in lookups {
            self.look_at(&hop, effort);
            if effort == Effort::Ask {
                self.review |= hop.mtu(&self.nic.port()).1 != Narrows::Interface;
                self.look_for_black_hole(&hop);
            }
        }
        self.icmp.take().into_iter().for_each(|report| self.hear(report));

        if std::mem::take(&mut self.review) || events.is_some() {
            self.update_queue_pairs();
        }
        let had_stall = network.reset.end_inquiry(|| self.nic.now());
        let is_over =
            self.outage_ends.take_if(|at| self.nic.port().up || *at <= Instant::now()).is_some();
        if is_over || had_stall && self.outage_ends.is_none() {
            self.end_outage();
        }
        events.into_iter().flatten().for_each(|event| network.raise(event));
        if changed.routes {
            thread::sleep(start.elapsed().min(LONGEST_REST));
        }
    }

    fn end_outage(&self) {
        self.nic.network.has_outage.store(false, Relaxed);
        for index in self.workers.indices() {
            self.workers.with(index, |worker| worker.end_outage(self.nic.now()));
        }
        self.workers.flush_all();
    }

    fn retry_later(&mut self) {
        self.retry.get_or_insert_with(|| Instant::now() + RETRY);
    }

    fn end_lessons(&mut self, now: Instant) {
        let hops = self.nic.network.next_hops.all();
        let has_ended = |hop: &&Arc<NextHop>| hop.lesson_ends().is_some_and(|at| at <= now);
        hops.iter().filter(has_ended).for_each(|hop| self.look_at(hop, Effort::Look));
        self.lesson_ends = hops.iter().filter_map(|hop| hop.lesson_ends()).min();
    }

    /// Returns whether `mtu` is news.
    fn narrow(&mut self, hop: &NextHop, mtu: u32, by: Narrows) -> bool {
        let is_news = hop.narrow(&self.nic.port(), mtu, by);
        if is_news {
            self.review = true;
            self.lesson_ends = self.lesson_ends.or(hop.lesson_ends());
        }
        is_news
    }

    /// Returns what the program is to be told, unless nothing has changed.
    fn follow_interface(&mut self) -> Option<Vec<PortEvent>> {
        let (nic, old) = (self.nic, self.nic.port());
        if old.removed {
            return None;
        }
        let found = old.ethernet.now().inspect_err(|_| self.retry_later()).ok()?;
        let new = Arc::new(found.map_or_else(|| old.after_removal(), |found| old.after(found)));
        if new == old {
            return None;
        }
        let mut events = Vec::new();
        if new.gids != old.gids {
            events.push(PortEvent::GidsChanged);
            for error in
                nic.links().all().filter_map(|it| it.link.control().steer(&new.ethernet).err())
            {
                // An interface that was removed has taken the program with it.
                let why =
                    format!("{:?} cannot receive at its new addresses: {error}", new.interface);
                events.extend(new.up.then_some(PortEvent::Warning(why)));
            }
        }
        events.extend((new.active_mtu != old.active_mtu).then_some(PortEvent::MtuChanged));
        if new.up && !old.up {
            events.push(PortEvent::Up);
            self.outage_ends.inspect(|_| nic.network.reset.on_link_back(nic.now()));
        } else if old.up && !new.up {
            events.insert(0, PortEvent::Down);
            nic.network.has_outage.store(true, Relaxed);
            nic.stats.add(Stat::LinkDown, 1);
            let limit = nic.config.outage_limit.unwrap_or(OUTAGE_LIMIT);
            self.outage_ends = Some(Instant::now() + limit.min(Duration::from_secs(1 << 24)));
        }
        nic.network.set_port(new.clone());
        if new.removed {
            removal::fail_device(self.workers, self.qp1);
            self.outage_ends = Some(Instant::now());
            events.push(PortEvent::Removed);
        }
        Some(events)
    }

    fn look_at(&mut self, hop: &NextHop, effort: Effort) {
        let (port, (source, destination)) = (self.nic.port(), hop.ends);
        let way = port.ethernet.first_hop(source, destination, effort);
        // Other errors are the kernel's answer, and it will announce a better one.
        if let Err(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS) =
            way.as_ref().map_err(rfx_link::Error::errno)
        {
            self.retry_later();
        }
        self.review |= hop.update(&port, way.ok(), Instant::now());
    }

    fn look_for_black_hole(&mut self, hop: &NextHop) {
        let (port, peer) = (self.nic.port(), hop.ends.1);
        self.searches.retain(|_, search| !search.is_stale());
        if port.up && !peer.is_multicast() && !self.searches.contains_key(&peer) {
            let (search, round) = BlackHoleSearch::start(peer, hop.mtu(&port).0);
            self.searches.insert(peer, search);
            round.into_iter().for_each(|len| self.icmp.ping(peer, len));
        }
    }

    fn hear(&mut self, message: IcmpMessage) {
        let hops = &self.nic.network.next_hops;
        match message {
            IcmpMessage::TooBig { router, source, destination, mtu } => {
                let hop = hops.get((source, destination));
                let narrowed = hop.filter(|hop| self.narrow(hop, mtu, Narrows::Router(router)));
                self.narrowed.extend(narrowed.map(|hop| (hop.ends, hop)));
            }
            IcmpMessage::Echo { peer, len } => {
                match self.searches.get_mut(&peer).and_then(|search| search.answered(len)) {
                    Some(Step::Ping(round)) => {
                        round.into_iter().for_each(|len| self.icmp.ping(peer, len))
                    }
                    Some(Step::Found(mtu)) => {
                        for hop in hops.all().iter().filter(|hop| hop.ends.1 == peer) {
                            self.narrow(hop, mtu.into(), Narrows::BlackHole);
                        }
                    }
                    None => {}
                }
            }
        }
    }

    fn update_queue_pairs(&mut self) {
        let (nic, port) = (self.nic, self.nic.port());
        let mut warnings = Vec::new();
        self.workers.each_qp(|qp| {
            if let (Some(hop), Some(av)) = (&qp.data.next_hop, &mut qp.data.av) {
                self.narrowed.remove(&hop.ends);
                nic.network.refresh(av, hop, &port);
                warnings.extend(hop.warning(&port, qp.transport.params.mtu));
            }
        });
        for index in self.workers.indices() {
            for route in self.workers.lock(index).routes.readdress() {
                if let Some(hop) = &route.next_hop {
                    nic.network.refresh(&mut route.av, hop, &port);
                }
            }
        }
        // What no queue pair leads to, an address handle does.
        warnings.extend(
            self.narrowed.drain().filter_map(|(_, hop)| hop.warning(&port, port.active_mtu)),
        );
        for warning in warnings {
            nic.stats.add(Stat::NarrowPath, 1);
            nic.network.raise(PortEvent::Warning(warning));
        }
    }
}
