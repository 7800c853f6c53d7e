//! Progress: frames from the links to the queue pairs, and back. Any thread may drive it.

mod agenda;
pub(crate) mod background;
mod groups;
mod hello;
pub(crate) mod lanes;
mod owed_acks;
mod path;
#[cfg(all(test, not(loom)))]
pub(crate) mod rig;
mod rings;
mod watch;

use std::cell::Cell;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rfx_link::{Membership, Origin, Slot};
use rfx_transport::Time;
use rfx_wire::{Frame, Hello, Qpn, Service};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::agenda::Agenda;
#[cfg(all(test, loom))]
pub(crate) use self::agenda::Sleep;
use self::groups::Groups;
pub(crate) use self::lanes::{Lane, Lanes};
use self::owed_acks::OwedAcks;
pub(crate) use self::path::Path;
pub(crate) use self::rings::Loan;
use self::rings::Rings;
use self::watch::Activity;
use crate::callbacks::Callbacks;
use crate::cm::Qp1;
use crate::config::Mandate;
use crate::counters::{Stat, Stats};
use crate::limits::MAX_QUEUE_PAIRS;
use crate::memory::Regions;
use crate::network::Network;
use crate::qp::{Qp, Session};
use crate::recorder::Recorder;
use crate::sharded::ReadMostly;
use crate::stat::CommitTimes;
use crate::{Config, Counters, Error, LinkKind, Port, QpType, sys};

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

/// The frames that one call has taken in.
struct Batch {
    now: Time,
    touched: Touched,
    /// They wait until no link's RX ring is locked.
    callbacks: Callbacks,
}

#[derive(Debug)]
pub(crate) struct Engine {
    pub config: Config,
    pub mandate: Mandate,
    pub network: Network,
    pub lanes: Lanes,
    /// Our share of the interface. It follows the lanes, so that it is the last to be given up.
    pub slot: Arc<Slot>,
    qps: ReadMostly<FxHashMap<Qpn, Arc<Qp>>>,
    pub groups: Groups,
    pub regions: ReadMostly<Regions>,
    pub qp1: Qp1,
    pub agenda: Agenda,
    pub owed_acks: OwedAcks,
    rings: Rings,
    pub activity: Activity,
    pub stats: Stats,
    pub commit_times: CommitTimes,
    pub recorder: Arc<Recorder>,
    /// The monotonic clock, when the device was opened.
    epoch: u64,
    origin: Origin,
}

impl Engine {
    pub fn new(config: &Config, port: Port, lanes: Lanes, slot: Arc<Slot>) -> Result<Self, Error> {
        let driver =
            (lanes.in_use.kind != LinkKind::Memory).then(|| port.ethernet.driver()).flatten();
        Ok(Self {
            recorder: Recorder::new(&config.records, &port.interface, lanes.in_use.kind, driver),
            config: config.clone(),
            mandate: Mandate::default(),
            network: Network::new(port).map_err(Error::system("create an eventfd"))?,
            lanes,
            slot,
            qps: ReadMostly::default(),
            groups: Groups::default(),
            regions: ReadMostly::default(),
            qp1: Qp1::default(),
            agenda: Agenda::new().map_err(Error::system("create an eventfd"))?,
            owed_acks: OwedAcks::default(),
            rings: Rings::default(),
            activity: Activity::default(),
            stats: Stats::new(),
            commit_times: CommitTimes::default(),
            epoch: sys::monotonic_nanos(),
            origin: Origin::here(),
        })
    }

    #[inline]
    pub fn now(&self) -> Time {
        // Loom replays each execution, so it cannot have a clock.
        if cfg!(loom) { Time(0) } else { Time(sys::monotonic_nanos() - self.epoch) }
    }

    /// The time, on every eighth call of a thread. Reading the clock would double an empty poll.
    #[inline]
    fn now_and_then(&self) -> Option<Time> {
        thread_local!(static CALLS: Cell<u8> = const { Cell::new(0) });
        CALLS.replace(CALLS.get().wrapping_add(1)).is_multiple_of(8).then(|| self.now())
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

    /// The port as it is now.
    pub fn port(&self) -> Arc<Port> {
        self.network.port()
    }

    /// Otherwise one other device lies beyond the link, in memory.
    pub fn is_on_ethernet(&self) -> bool {
        self.lanes.in_use.kind != LinkKind::Memory
    }

    pub fn counters(&self) -> Counters {
        let no_room = self.lanes.all().map(|lane| lane.link.dropped()).sum();
        let refused = self
            .lanes
            .firewall
            .as_ref()
            .and_then(|firewall| firewall.own())
            .map_or(0, |own| own.refused());
        self.stats.snapshot(no_room, refused, self.recorder.lost())
    }

    fn frames_sent(&self) -> u64 {
        self.stats.get(self.lanes.wire.sent) + self.stats.get(self.lanes.local.sent)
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
        if !self.is_on_ethernet() {
            return Ok(Membership::default());
        }
        self.port().ethernet.join(group).map_err(Error::link)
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
                let qp = entry.insert(Arc::new(make(qpn)));
                if qp.kind == QpType::Uc {
                    self.lanes.wire.link.keep_all_room();
                }
                return Ok(qp.clone());
            }
        }
    }

    pub fn find_qp(&self, qpn: Qpn) -> Option<Arc<Qp>> {
        self.qps.read().get(&qpn).cloned()
    }

    pub fn all_qps(&self) -> Vec<Arc<Qp>> {
        self.qps.read().values().cloned().collect()
    }

    pub fn remove_qp(&self, qpn: Qpn) {
        self.qps.write().remove(&qpn);
    }

    /// Sends what was left for later, then takes in a batch of frames. Returns how many.
    #[inline]
    pub fn progress(&self, caller: Caller) -> usize {
        if self.agenda.has_work() {
            self.catch_up(self.now(), caller);
        }
        let (mut batch, mut frames) = (None, 0);
        for lane in self.lanes.all() {
            frames += self.take_in(lane, &mut batch);
        }
        let now = batch.as_mut().map(|batch| self.answer(batch, caller));
        if let Some(at) = self.agenda.near_deadline().filter(|_| caller == Caller::Program)
            && let Some(now) = now.or_else(|| self.now_and_then())
            && at <= now
        {
            self.run_qp_timers(now, false);
        }
        frames
    }

    #[inline]
    fn take_in(&self, lane: &Lane, batch: &mut Option<Batch>) -> usize {
        let count = lane.link.receive(&mut |frame| {
            let batch = batch.get_or_insert_with(|| Batch {
                now: self.now(),
                touched: Touched::new(),
                callbacks: Callbacks::default(),
            });
            if let Err(dropped) = self.deliver(lane, frame, batch) {
                self.stats.add(dropped, 1);
            }
        });
        let count = count.unwrap_or(0);
        self.stats.add(lane.received, count);
        count
    }

    /// Returns the batch's time.
    fn answer(&self, batch: &mut Batch, caller: Caller) -> Time {
        batch.callbacks.run(self);
        if caller == Caller::Program {
            self.activity.received(batch.now);
        }
        self.give_turns(&batch.touched, batch.now, caller, |session| session.answer());
        self.owed_acks.on_answer();
        batch.now
    }

    #[inline]
    fn deliver(&self, lane: &Lane, bytes: &[u8], batch: &mut Batch) -> Result<(), Stat> {
        let Batch { now, touched, callbacks } = batch;
        let now = *now;
        let frame = match Frame::parse(bytes) {
            Ok(frame) => frame,
            Err(rfx_wire::Error::NotRoce) => return self.receive_pause(now, bytes, callbacks),
            Err(rfx_wire::Error::Icrc) => return Err(Stat::BadIcrc),
            Err(_) => return Err(Stat::Malformed),
        };
        let source = frame.envelope.ip.source();
        if !self.allows(source) {
            return Err(Stat::NotAllowed);
        }
        let bth = frame.packet.headers.bth;
        // A connection's packets may have its tag there instead, which the queue pair checks.
        if !bth.in_default_partition() && bth.opcode.service() == Some(Service::Ud) {
            return Err(Stat::BadPkey);
        }
        // This host's own frames come only over the local link. As on rxe, no firewall sees them.
        if !std::ptr::eq(lane, &self.lanes.local) {
            if self.network.is_own(source) {
                return Err(Stat::ForeignSource);
            }
            if self.lanes.is_past_firewall(lane) {
                self.network.contacts.hear(source);
            } else if !self.screen(&frame, bytes)? {
                return Ok(());
            }
        }
        if frame.envelope.ip.destination().is_multicast() {
            return self.deliver_to_group(now, &frame, callbacks);
        }
        if bth.dest_qp == rfx_wire::cm::QPN {
            let Some(hello) = Hello::from_packet(&frame.packet) else {
                return self.receive_cm(&frame, callbacks);
            };
            self.deliver_hello(&frame, &hello, batch);
            return Ok(());
        }
        if touched.last().is_none_or(|qp| qp.qpn != bth.dest_qp) {
            self.owed_acks.on_delivery(bth.dest_qp);
            touched.push(self.qps.read().get(&bth.dest_qp).ok_or(Stat::UnknownQp)?.clone());
        }
        touched[touched.len() - 1].receive(self, now, &frame, callbacks)
    }

    /// Gives each queue pair that is waiting to send one turn.
    fn catch_up(&self, now: Time, caller: Caller) {
        self.give_turns(&self.agenda.take_ready(), now, caller, |session| session.resume());
    }

    #[inline]
    fn give_turns(
        &self,
        qps: &[Arc<Qp>],
        now: Time,
        caller: Caller,
        turn: impl Fn(&mut Session) -> usize,
    ) {
        for qp in qps {
            let sent = qp.serve(self, now, &turn);
            if caller == Caller::Program {
                self.activity.moved(sent);
            }
        }
        self.flush();
    }

    /// Rings the link's doorbell. This is the system call, so no lock is held over it.
    ///
    /// Returns false if the kernel has left frames in the ring. They are tried again later.
    #[inline]
    pub fn flush(&self) -> bool {
        let is_flushed = self.lanes.wire.link.flush();
        if !is_flushed {
            self.agenda.flush_later();
        }
        is_flushed
    }

    pub fn flush_all(&self) {
        let mut owing = self.all_qps();
        owing.iter().for_each(|qp| qp.locked.lock().transport.part());
        persist(|| {
            owing.retain(|qp| !qp.try_to_pay(self));
            owing.is_empty() && (self.lanes.wire.link.flush() || !self.port().up)
        });
        self.recorder.settle();
    }

    /// With `only_far`, the near timers are left to a program that is about to poll.
    pub fn run_timers(&self, now: Time, only_far: bool) {
        self.run_qp_timers(now, only_far);
        self.run_cm_timers(now);
    }

    /// Returns whether any frame was sent. The caller flushes the link.
    pub fn send_deferred_acks(&self, now: Time) -> bool {
        let due = std::iter::from_fn(|| self.agenda.pop_deferred(now));
        due.map(|qp| qp.serve(self, now, |session| session.end_deferral())).sum::<usize>() > 0
    }

    fn run_qp_timers(&self, now: Time, only_far: bool) {
        let mut fired = self.send_deferred_acks(now);
        while let Some(qp) = self.agenda.pop_due(now, only_far) {
            qp.serve(self, now, |session| self.on_timer(session));
            fired = true;
        }
        // An idle flush would only contend with the program's.
        if fired {
            self.flush();
        }
    }
}
