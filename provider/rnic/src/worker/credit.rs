//! Sharing receive rings, so that rfx devices do not overrun each other.
//!
//! A device divides its ring among the peers that it hears from, and tells each its credit. A peer
//! lends that credit to its queue pairs a turn at a time, first come, first served.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rfx_link::Slot;
use rfx_transport::Time;
use rustc_hash::FxHashMap;

use super::transmit::TURN;
use super::{QpEnv, QpGuard, QpRef};
use crate::network::AddressVector;
use crate::nic::Nic;
use crate::sync::{AtomicU32, AtomicU64, Mutex};

/// What a peer is assumed to allow until it has said more.
const FIRST_CREDIT: u32 = 32;
const LEAST_CREDIT: u32 = 2;
/// A peer counts for one or two periods of 2^28 ns after its last frame. By then its connections
/// have gone back to their first, small windows.
const PERIOD_BITS: u32 = 28;

/// What the delivery layer needs to know of the way to a queue pair's peer.
#[derive(Default)]
pub(crate) struct PathInfo {
    /// There is none on this host, where nothing is lost and frames cost little.
    pub grant: Option<CreditGrant>,
    /// The path's longest frame, and how much of that is not the packet. A VLAN tag is in neither.
    pub max_frame: usize,
    pub overhead: usize,
}

#[derive(Debug, Default)]
pub(crate) struct PeerCredits {
    peers: Mutex<Peers>,
    /// What each peer may have on its way to us.
    credit: AtomicU32,
}

#[derive(Debug, Default)]
struct Peers {
    /// A process is known by its address and its slot.
    known: FxHashMap<(IpAddr, u8), Weak<Peer>>,
    period: u64,
    /// How many were heard in the period before, and in this one.
    heard: [u32; 2],
}

#[derive(Debug)]
struct Peer {
    /// The period in which it was last heard.
    heard: AtomicU64,
    ring: Mutex<Ring>,
}

/// Our share of a peer's ring, in frames.
#[derive(Debug)]
struct Ring {
    credit: u32,
    lent: u32,
    /// Each with the place where its next turn is put.
    waiting: VecDeque<(QpRef, Arc<AtomicU32>)>,
}

impl Ring {
    /// Whole turns only: each costs a report, however short it is.
    fn lend(&mut self) -> Option<u32> {
        let turn = (TURN as u32).min(self.credit.div_ceil(2));
        (self.lent + turn <= self.credit).then(|| {
            self.lent += turn;
            turn
        })
    }
}

/// One queue pair's part of that share.
#[derive(Debug)]
pub(crate) struct CreditGrant {
    peer: Arc<Peer>,
    frames: u32,
    /// It is in the queue, or has been called and has not come yet.
    waiting: bool,
    called: Arc<AtomicU32>,
    was_called: bool,
}

impl CreditGrant {
    pub fn new(credits: &PeerCredits, av: &AddressVector) -> Self {
        let key = (av.envelope.ip.destination(), Slot::of(av.remote.get()));
        let known = &mut credits.peers.lock().known;
        if known.len() == known.capacity() {
            known.retain(|_, peer| peer.strong_count() > 0);
        }
        let entry = known.entry(key).or_default();
        let peer = entry.upgrade().unwrap_or_else(|| {
            let ring = Ring { credit: FIRST_CREDIT, lent: 0, waiting: VecDeque::new() };
            Arc::new(Peer { heard: AtomicU64::new(u64::MAX), ring: Mutex::new(ring) })
        });
        *entry = Arc::downgrade(&peer);
        Self { peer, frames: 0, waiting: false, called: Arc::default(), was_called: false }
    }

    /// How many frames the peer may have on their way to us.
    #[inline]
    pub fn credit(&self, credits: &PeerCredits, nic: &Nic, now: Time) -> u16 {
        let period = now.0 >> PERIOD_BITS;
        if self.peer.heard.load(Relaxed) != period {
            self.count_in(credits, nic, period);
        }
        credits.credit.load(Relaxed) as u16
    }

    #[cold]
    fn count_in(&self, credits: &PeerCredits, nic: &Nic, period: u64) {
        let peers = &mut *credits.peers.lock();
        if period > peers.period {
            peers.heard = [if period == peers.period + 1 { peers.heard[1] } else { 0 }, 0];
            peers.period = period;
        }
        // Threads read the clock at different times, so `period` may be over.
        if self.peer.heard.swap(peers.period, Relaxed) != peers.period {
            peers.heard[1] += 1;
        }
        // The rest is for reports, for peers that have only just started, and for stock ones.
        let link = &nic.links().wire.link;
        let shared =
            (link.control().capacity(link.max_frame()) * 3 / 4).min(u16::MAX.into()) as u32;
        let each = shared / peers.heard[0].max(peers.heard[1]).max(1);
        credits.credit.store(each.max(LEAST_CREDIT), Relaxed);
    }

    /// Whether it has asked for room, and will be given a turn when there is some.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.waiting
    }

    /// Takes up the turn that it was called for, if it was.
    #[inline]
    pub fn collect(&mut self) {
        if self.waiting {
            let turn = self.called.swap(0, Relaxed);
            (self.frames, self.waiting) = (self.frames + turn, turn == 0);
            self.was_called = turn > 0;
        }
    }

    /// Whether it has taken up a turn since this was last asked.
    #[inline]
    pub fn take_was_called(&mut self) -> bool {
        std::mem::take(&mut self.was_called)
    }

    /// Whether `qp`, which has `in_flight` frames, may send another. If not, it joins the queue.
    #[inline]
    pub fn covers(&mut self, qp: QpRef, in_flight: u32) -> bool {
        if in_flight >= self.frames && !self.waiting {
            let ring = &mut *self.peer.ring.lock();
            // Answers and repeats go without asking.
            ring.lent += in_flight - self.frames;
            let turn = if ring.waiting.is_empty() { ring.lend() } else { None };
            self.frames = in_flight + turn.unwrap_or(0);
            if turn.is_none() {
                ring.waiting.push_back((qp, self.called.clone()));
                self.waiting = true;
            }
        }
        in_flight < self.frames
    }

    /// Gives back all but `in_flight` frames, and passes on what the peer has just said of its ring.
    #[inline]
    pub fn settle(&mut self, (in_flight, news): (u32, Option<u16>), mut call: impl FnMut(QpRef)) {
        if in_flight >= self.frames && news.is_none() {
            return;
        }
        let mut ring = self.peer.ring.lock();
        ring.lent -= self.frames.saturating_sub(in_flight);
        self.frames = self.frames.min(in_flight);
        ring.credit = news.map_or(ring.credit, u32::from);
        while !ring.waiting.is_empty()
            && let Some(turn) = ring.lend()
            && let Some((qp, called)) = ring.waiting.pop_front()
        {
            called.store(turn, Relaxed);
            call(qp);
        }
    }

    /// Gives back everything.
    pub fn end(mut self, call: impl FnMut(QpRef)) {
        if self.waiting {
            self.peer.ring.lock().waiting.retain(|(_, called)| !Arc::ptr_eq(called, &self.called));
            self.collect();
        }
        self.settle((0, None), call);
    }
}

impl QpGuard<'_> {
    #[inline]
    pub(super) fn settle_credit(&mut self) {
        let QpEnv { qp, worker, now, .. } = &mut self.env;
        if let Some(grant) = &mut qp.path.grant {
            grant.settle(self.transport.take_claim(), |called| worker.resume(called, *now));
        }
    }

    pub(super) fn end_credit(&mut self) {
        let QpEnv { qp, worker, now, .. } = &mut self.env;
        if let Some(grant) = qp.path.grant.take() {
            grant.end(|called| worker.resume(called, *now));
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::engine::Caller;
    use crate::rig::Side;
    use crate::{Features, Work};

    /// Room for two whole turns.
    const CREDIT: u32 = 2 * TURN as u32;

    /// A grant in the name of a queue pair, which the test keeps itself.
    fn grant(side: &Side, index: usize) -> CreditGrant {
        let mut worker = side.engine().workers.lock(side.qp(index).worker);
        let av = worker.qp(side.qp(index)).unwrap().data.av.unwrap();
        CreditGrant::new(&worker.resources.credits, &av)
    }

    /// One that has all of the credit, for the first queue pair.
    fn holder(side: &Side) -> CreditGrant {
        let mut holder = grant(side, 0);
        holder.settle((0, Some(CREDIT as u16)), drop);
        assert!((0..CREDIT).all(|in_flight| holder.covers(side.qp(0), in_flight)));
        holder.settle((CREDIT, None), drop);
        holder
    }

    fn waiter(side: &Side, index: usize) -> CreditGrant {
        let mut waiter = grant(side, index);
        assert!(!waiter.covers(side.qp(index), 0) && waiter.is_waiting());
        waiter
    }

    /// The indices of the queue pairs that `work` calls.
    fn called(side: &Side, work: impl FnOnce(&mut dyn FnMut(QpRef))) -> Vec<usize> {
        let mut called = Vec::new();
        work(&mut |qp| called.extend(side.qps.iter().position(|it| it.qp == qp)));
        called
    }

    #[test]
    fn those_that_wait_are_called_in_order_as_whole_turns_are_given_back() {
        let (a, _b) = Side::pair(Features::default(), 3);
        let (mut holder, waiters) = (holder(&a), [waiter(&a, 2), waiter(&a, 1)]);
        let calls = [TURN as u32 + 1, TURN as u32, 0]
            .map(|in_flight| called(&a, |call| holder.settle((in_flight, None), call)));
        assert_eq!(calls, [vec![], vec![2], vec![1]]);
        for mut waiter in waiters {
            waiter.collect();
            assert_eq!((waiter.frames, waiter.is_waiting()), (TURN as u32, false));
        }
    }

    #[test]
    fn those_that_wait_are_called_when_the_holder_ends() {
        let (a, _b) = Side::pair(Features::default(), 3);
        let (holder, _waiters) = (holder(&a), [waiter(&a, 1), waiter(&a, 2)]);
        assert_eq!(called(&a, |call| holder.end(call)), [1, 2]);
    }

    #[test]
    fn one_that_ends_before_or_after_its_call_leaves_nothing_lent() {
        let (a, _b) = Side::pair(Features::default(), 3);
        let (holder, before, after) = (holder(&a), waiter(&a, 1), waiter(&a, 2));
        let peer = holder.peer.clone();
        before.end(drop);
        assert_eq!(called(&a, |call| holder.end(call)), [2]);
        after.end(drop);
        assert_eq!(peer.ring.lock().lent, 0);
    }

    #[test]
    fn long_frames_shorten_a_turn_unless_it_was_queued_for() {
        let first_turn = |queued: bool| {
            let (a, b) = Side::pair(Features::default(), 2);
            let (engine, holder) = (a.engine(), holder(&a));
            let post = || a.qps[1].post(Work::write(a.memory.slice(..), b.memory.remote(0)));
            let sent = || engine.nic().stats.get(engine.nic().links().wire.sent) as usize;
            let before = sent();
            if queued {
                post().unwrap();
                assert_eq!(sent(), before);
                holder.end(|qp| {
                    engine.workers.with(qp.worker, |it| it.resources.resume(qp, Time(0)))
                });
                engine.progress(Caller::Background);
            } else {
                holder.end(drop);
                post().unwrap();
            }
            sent() - before
        };
        assert!((1..TURN).contains(&first_turn(false)));
        assert_eq!(first_turn(true), TURN);
    }
}
