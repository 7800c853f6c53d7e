//! A worker's paths, and which queue pairs are on them.

use std::hint::cold_path;
use std::ops::{Index, IndexMut};

use rfx_wire::delivery::PathFrame;
use rustc_hash::FxHashMap;

use super::received::STALE;
use super::{Demand, Ends, Member, Path, Timer};
use crate::negotiation::AskPacer;
use crate::queue_pair::PathProgress;
use crate::{Gauges, Host, QueuePair, Time};

/// A path's place in its table. Once the path is freed, another may get it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathId(u32);

impl PathId {
    /// It is less than the most paths that the table has ever had at once.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// After any call on a queue pair that has a path's end, its owner calls [`Self::update`], drains
/// [`QueuePair::transmit`], calls [`Self::schedule`], and drains [`Path::transmit`].
#[derive(Debug, Default)]
pub struct Paths {
    slots: Vec<Option<Box<Path>>>,
    free: Vec<PathId>,
    /// By the ids of our end and of the peer's.
    by_ends: FxHashMap<(u32, u32), PathId>,
    /// Frames come in runs from one peer.
    last_found: Option<((u32, u32), PathId)>,
    /// A new path numbers its frames from here, beyond those of every path that has been freed. So
    /// a peer that still has an earlier path between the same ends sees no more than a gap.
    first_number: u64,
    serial: u32,
    asks: AskPacer,
}

impl Paths {
    #[inline]
    pub fn get(&self, id: PathId) -> Option<&Path> {
        self.slots.get(id.index())?.as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, id: PathId) -> Option<&mut Path> {
        self.slots.get_mut(id.index())?.as_deref_mut()
    }

    pub fn ids(&self) -> impl Iterator<Item = PathId> {
        self.slots.iter().flatten().map(|path| path.id)
    }

    /// The path that a frame is for. If there is none, its sender may have missed the hellos after a
    /// reset, so have the queue pairs of its chunks [renegotiate](QueuePair::renegotiate).
    #[inline(always)]
    pub fn find(&mut self, frame: &PathFrame) -> Option<PathId> {
        let ends = (frame.to(), frame.from());
        match self.last_found {
            Some((last, id)) if last == ends => Some(id),
            _ => {
                cold_path();
                Some(self.last_found.insert((ends, *self.by_ends.get(&ends)?)).1)
            }
        }
    }

    /// Moves `qp` onto or off a path, if its connection has changed.
    #[inline]
    pub fn update(&mut self, qp: &mut QueuePair) {
        if qp.has_path_news() {
            self.follow(qp);
        }
    }

    #[cold]
    fn follow(&mut self, qp: &mut QueuePair) {
        if qp.take_path_news() {
            self.remove(qp);
        }
        if let Some(ends) = qp.wanted_ends().filter(|_| qp.path().is_none()) {
            let id = self.find_or_add(ends);
            self.serial = self.serial.wrapping_add(1);
            qp.join(id, Member::new(qp.qpn(), self.serial));
            self[id].members += 1;
            self[id].mtu.admit(qp.params.mtu);
        }
        if let Some(id) = qp.path() {
            let path = &mut self[id];
            // There may be no later chance for the report that is waiting.
            if qp.follow_path(path.buffer.delivered()) && path.timers.is_set(Timer::Report) {
                path.report_due = true;
            }
        }
    }

    fn find_or_add(&mut self, ends: Ends) -> PathId {
        *self.by_ends.entry((ends.ours.id, ends.peers.id)).or_insert_with(|| {
            let id = self.free.pop().unwrap_or_else(|| {
                self.slots.push(None);
                PathId(self.slots.len() as u32 - 1)
            });
            self.slots[id.index()] = Some(Box::new(Path::new(id, ends, self.first_number)));
            id
        })
    }

    /// Takes `qp` off its path, as must be done before it is dropped. A path goes with its last.
    pub fn remove(&mut self, qp: &mut QueuePair) {
        let Some(stream) = qp.leave() else { return };
        let path = &mut self[stream.path];
        path.members -= 1;
        path.reassembly.kept -= stream.kept;
        if stream.queued != Default::default() {
            path.scheduler.forget(stream.member, path.members);
        }
        if let Some(path) = self.slots[stream.path.index()].take_if(|path| path.members == 0) {
            self.first_number = self.first_number.max(path.number + 2 * STALE);
            self.by_ends.remove(&(path.ends.ours.id, path.ends.peers.id));
            self.free.push(path.id);
            self.last_found = None;
        }
    }

    /// Queues `qp` on its path if it has anything to send there, and then returns the path.
    #[inline(always)]
    pub fn schedule(&mut self, now: Time, qp: &mut QueuePair) -> Option<PathId> {
        let wants = Some(qp.await_turn(now)).filter(|&wants| wants != Demand::default())?;
        let stream = qp.stream_mut()?;
        let path = self.get_mut(stream.path)?;
        if wants.data && !stream.queued.data {
            path.revive(now);
        }
        path.scheduler.enqueue(stream.member, wants, &mut stream.queued);
        Some(stream.path)
    }

    /// Stands in for [`QueuePair::on_timeout`], which knows neither how far the path has come nor
    /// how many other queue pairs are sending hellos. Read the path's deadline again afterwards.
    pub fn on_timeout(&mut self, now: Time, qp: &mut QueuePair, host: &mut impl Host) {
        qp.pace_asks(now, &mut self.asks);
        if let Some(path) = qp.path().and_then(|id| self.get_mut(id)) {
            let delivered = path.buffer.delivered();
            // Frames whose bytes were all passed over can still keep the window closed.
            let is_waiting = delivered < path.buffer.unsent.place || path.sent.in_flight() > 0;
            let progress = PathProgress {
                delivered,
                stuck_since: is_waiting.then_some(path.liveness.stuck_since),
                peer_rounds: path.peer_rounds,
                peer_sent: path.peer_sent,
            };
            if qp.wait_for_path(now, host, progress) {
                path.prompt(now);
            }
        }
        qp.on_timeout(now, host);
    }

    /// As [`QueuePair::gauges`], with the windows of the path that it sends on.
    pub fn gauges(&self, qp: &QueuePair) -> Gauges {
        let path = qp.path().filter(|_| qp.is_streaming()).and_then(|id| self.get(id));
        let all_arrived = path.is_some_and(|path| qp.requests_end_by(path.buffer.delivered()));
        qp.gauges_on(path.map(Path::state), all_arrived)
    }
}

impl Index<PathId> for Paths {
    type Output = Path;

    #[inline]
    fn index(&self, id: PathId) -> &Path {
        self.get(id).expect("a path lasts as long as its queue pairs")
    }
}

impl IndexMut<PathId> for Paths {
    #[inline]
    fn index_mut(&mut self, id: PathId) -> &mut Path {
        self.get_mut(id).expect("a path lasts as long as its queue pairs")
    }
}
