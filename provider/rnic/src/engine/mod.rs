//! Progress: frames from the links to the queue pairs, and back. Any thread may drive it.

mod agenda;
pub(crate) mod background;
mod groups;
pub(crate) mod lanes;
mod path;
mod watch;

use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rfx_link::{Interface, Membership, Origin, Slot};
use rfx_transport::Time;
use rfx_wire::{Frame, Qpn};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::agenda::Agenda;
#[cfg(all(test, loom))]
pub(crate) use self::agenda::Sleep;
use self::groups::Groups;
pub(crate) use self::lanes::{Lane, Lanes};
pub(crate) use self::path::Path;
use self::watch::Activity;
use crate::cm::Qp1;
use crate::counters::{Stat, Stats};
use crate::limits::MAX_QUEUE_PAIRS;
use crate::memory::Regions;
use crate::port::gid_of;
use crate::qp::Qp;
use crate::sync::RwLock;
use crate::{Config, Counters, Error, Port, sys};

/// What lies beyond the link.
#[derive(Debug)]
pub(crate) enum Network {
    Ethernet(Interface),
    /// One other device.
    Memory,
}

/// Who is making progress.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Program,
    Background,
}

/// Tries until `done`, or for as long as a full link can take to give up on its receiver.
pub(crate) fn persist(mut done: impl FnMut() -> bool) {
    const PATIENCE: Duration = Duration::from_millis(600);
    let start = Instant::now();
    while !done() && start.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
}

/// The queue pairs that a batch touched. They answer once, when it ends.
pub(crate) type Touched = SmallVec<[Arc<Qp>; 16]>;

#[derive(Debug)]
pub(crate) struct Engine {
    pub config: Config,
    pub port: Port,
    network: Network,
    pub lanes: Lanes,
    /// Our share of the interface. It follows the lanes, so that it is the last to be given up.
    pub slot: Arc<Slot>,
    qps: RwLock<FxHashMap<Qpn, Arc<Qp>>>,
    pub groups: Groups,
    pub regions: RwLock<Regions>,
    pub qp1: Qp1,
    pub agenda: Agenda,
    pub activity: Activity,
    pub stats: Stats,
    epoch: Instant,
    origin: Origin,
}

impl Engine {
    pub fn new(
        config: &Config,
        port: Port,
        network: Network,
        lanes: Lanes,
        slot: Arc<Slot>,
    ) -> Result<Self, Error> {
        Ok(Self {
            config: config.clone(),
            port,
            network,
            lanes,
            slot,
            qps: RwLock::default(),
            groups: Groups::default(),
            regions: RwLock::default(),
            qp1: Qp1::default(),
            agenda: Agenda::new().map_err(Error::system("create an eventfd"))?,
            activity: Activity::default(),
            stats: Stats::new(),
            epoch: Instant::now(),
            origin: Origin::here(),
        })
    }

    #[inline]
    pub fn now(&self) -> Time {
        // Loom replays each execution, so it cannot have a clock.
        if cfg!(loom) { Time(0) } else { Time(0) + self.epoch.elapsed() }
    }

    /// Whether this is a forked child's copy. Dropping anything made from it must do nothing.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    #[inline]
    pub fn refuse_if_inherited(&self) -> Result<(), Error> {
        if self.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    pub fn counters(&self) -> Counters {
        self.stats.snapshot(self.lanes.all().map(|lane| lane.link.dropped()).sum())
    }

    fn frames_sent(&self) -> u64 {
        self.lanes.all().map(|lane| self.stats.get(lane.sent)).sum()
    }

    #[inline]
    pub fn lane(&self, path: &Path) -> &Lane {
        if path.is_loopback {
            &self.lanes.local
        } else if path.envelope.ip.destination().is_multicast() {
            &self.lanes.multicast
        } else {
            &self.lanes.wire
        }
    }

    /// Has the network and the interface pass on the frames for `group`, until the result drops.
    pub fn join(&self, group: IpAddr) -> Result<Membership, Error> {
        match &self.network {
            Network::Ethernet(interface) => interface.join(group).map_err(Error::link),
            Network::Memory => Ok(Membership::default()),
        }
    }

    /// Gives a new queue pair its number: a random one in our slot, so that packets meant for an
    /// earlier process, or an earlier connection, find nothing.
    pub fn add_qp(&self, make: impl FnOnce(Qpn) -> Qp) -> Result<Arc<Qp>, Error> {
        self.refuse_if_inherited()?;
        let mut qps = self.qps.write();
        if qps.len() >= MAX_QUEUE_PAIRS as usize {
            return Err(Error::Exhausted("the device has its limit of 65536 queue pairs"));
        }
        loop {
            let qpn = Qpn::new(self.slot.id(sys::random()));
            // 0 and 1 are for management, and the highest is for multicast.
            if let (2..0xff_ffff, Entry::Vacant(entry)) = (qpn.get(), qps.entry(qpn)) {
                return Ok(entry.insert(Arc::new(make(qpn))).clone());
            }
        }
    }

    pub fn find_qp(&self, qpn: Qpn) -> Option<Arc<Qp>> {
        self.qps.read().get(&qpn).cloned()
    }

    pub fn remove_qp(&self, qpn: Qpn) {
        self.qps.write().remove(&qpn);
    }

    /// Sends what was left for later, then takes in a batch of frames. Returns how many.
    #[inline]
    pub fn progress(&self, caller: Caller) -> usize {
        if let Some(due) = self.agenda.due() {
            let now = self.now();
            if due <= now || caller == Caller::Background {
                self.catch_up(now, caller);
            }
        }
        let (mut touched, mut now, mut frames) = (Touched::new(), None, 0);
        for lane in self.lanes.all() {
            let count = lane.link.receive(&mut |frame| {
                let now = *now.get_or_insert_with(|| self.now());
                if let Err(dropped) = self.deliver(now, lane, frame, &mut touched) {
                    self.stats.add(dropped, 1);
                }
            });
            self.stats.add(lane.received, count);
            frames += count;
        }
        if let Some(now) = now {
            for qp in &touched {
                qp.with(self, now, |session| session.answer(caller));
            }
            self.flush();
        }
        frames
    }

    #[inline]
    fn deliver(
        &self,
        now: Time,
        lane: &Lane,
        frame: &[u8],
        touched: &mut Touched,
    ) -> Result<(), Stat> {
        let frame = Frame::parse(frame).map_err(|error| match error {
            rfx_wire::Error::Icrc => Stat::BadIcrc,
            _ => Stat::Malformed,
        })?;
        let bth = frame.packet.headers.bth;
        if !bth.in_default_partition() {
            return Err(Stat::BadPkey);
        }
        // This host's own frames come only over the local link.
        if !std::ptr::eq(lane, &self.lanes.local)
            && self.port.gids.contains(&gid_of(frame.envelope.ip.source()))
        {
            return Err(Stat::ForeignSource);
        }
        if frame.envelope.ip.destination().is_multicast() {
            return self.deliver_to_group(now, &frame);
        }
        if bth.dest_qp == rfx_wire::cm::QPN {
            return self.receive_cm(&frame);
        }
        if touched.last().is_none_or(|qp| qp.qpn != bth.dest_qp) {
            touched.push(self.qps.read().get(&bth.dest_qp).ok_or(Stat::UnknownQp)?.clone());
        }
        touched[touched.len() - 1].with(self, now, |session| session.receive(&frame))
    }

    /// Gives each queue pair that is waiting to send one turn.
    fn catch_up(&self, now: Time, caller: Caller) {
        for qp in self.agenda.take_ready() {
            let sent = qp.with(self, now, |session| session.resume(caller));
            if caller == Caller::Program {
                self.activity.moved(sent);
            }
        }
        self.flush();
    }

    /// Rings the link's doorbell. This is the system call, so no lock is held over it.
    #[inline]
    pub fn flush(&self) {
        if !self.lanes.wire.link.flush() {
            self.agenda.flush_later();
        }
    }

    pub fn flush_all(&self) {
        let qps: Vec<_> = self.qps.read().values().cloned().collect();
        for qp in qps {
            qp.pay_answers(self);
        }
        persist(|| self.lanes.wire.link.flush());
    }

    pub fn run_timers(&self, now: Time) {
        let mut fired = false;
        while let Some(qp) = self.agenda.pop_due(now) {
            qp.with(self, now, |session| session.on_timeout());
            fired = true;
        }
        // An idle flush would only contend with the program's.
        if fired {
            self.flush();
        }
        self.run_cm_timers(now);
    }
}
