//! Progress: frames from the links to the workers, and back. Any thread may drive it.

pub(crate) mod background;
mod pollers;
mod receive;

use std::hint::cold_path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rfx_link::{Busy, RxQueue};
use rfx_transport::Time;

use crate::control::{Echoes, Groups, Qp1};
use crate::network::{CountedLink, LinkKind, Source};
use crate::nic::Nic;
use crate::worker::{Worker, Workers};

/// A poll sees to another worker's work once that has waited this long. Until then it is left to
/// that worker's own thread, so that the two do not meet at its lock.
const OVERDUE: Duration = Duration::from_micros(20);

/// Who is making progress.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Program,
    Background,
}

/// The recent polls of one completion queue. These are hints, so a lost update does no harm.
#[derive(Debug, Default)]
pub(crate) struct Polls {
    count: AtomicU8,
    found_work: AtomicBool,
}

impl Polls {
    /// Counts one, and returns true for every eighth.
    #[inline]
    fn count(&self) -> bool {
        let count = self.count.load(Relaxed);
        self.count.store(count.wrapping_add(1), Relaxed);
        count.is_multiple_of(8)
    }

    #[inline]
    pub fn found_work(&self) {
        self.found_work.store(true, Relaxed);
    }

    fn take_found_work(&self) -> bool {
        let found = self.found_work.load(Relaxed);
        self.found_work.store(false, Relaxed);
        found
    }
}

#[derive(Debug)]
pub(crate) struct Engine {
    pub qp1: Qp1,
    pub echoes: Echoes,
    pub groups: Groups,
    pub workers: Workers,
}

impl Engine {
    pub fn new(nic: Nic) -> Self {
        Self {
            qp1: Qp1::default(),
            echoes: Echoes::default(),
            groups: Groups::default(),
            workers: Workers::new(Arc::new(nic)),
        }
    }

    #[inline]
    pub fn nic(&self) -> &Nic {
        &self.workers.nic
    }

    /// Sends what was left for later, then takes in a batch of frames. Returns how many.
    pub fn progress(&self, caller: Caller) -> usize {
        self.workers.indices().for_each(|index| self.give_turns(index, caller));
        self.nic().links().all().map(|link| self.receive_from(link, caller)).sum()
    }

    /// Takes in a batch from any link, and returns how many frames that was.
    fn receive_from(&self, link: &CountedLink, caller: Caller) -> usize {
        let (queue, harvest) = ((link, link.link.rx()), &mut |_: &mut Worker| 0);
        let batch = match link.source {
            Source::ThisHost => self.receive::<false>(queue, caller, harvest),
            _ => self.receive::<true>(queue, caller, harvest),
        };
        batch.ok().flatten().map_or(0, |(frames, _)| frames)
    }

    /// Makes progress for a poll that has found its queue empty. `own` is the queue's worker.
    ///
    /// `harvest` may be shown a worker that has taken frames, which spares the poll a second lock.
    /// It returns how many frames it has sent.
    #[inline(always)]
    pub fn poll(
        &self,
        polls: &Polls,
        own: Option<u8>,
        harvest: &mut impl FnMut(&mut Worker) -> usize,
    ) {
        let nic = self.nic();
        match own {
            Some(index) => self.give_turns(index, Caller::Program),
            None => self.workers.indices().for_each(|it| self.give_turns(it, Caller::Program)),
        }
        let wire = &nic.links().wire;
        let rx = wire.link.rx();
        let has_frames = rx.has_frames() && self.poll_link::<true>((wire, rx), polls, own, harvest);
        nic.activity.polled();
        // After frames from the wire the program gets its completions first, seven times in eight.
        if has_frames && !nic.activity.count_wire_batch() {
            return;
        }
        for link in nic.links().others().filter(|it| it.link.rx().has_frames()) {
            self.poll_other_link(link, polls, own, harvest);
        }
        if has_frames || polls.count() {
            self.look_around(polls, own);
        }
    }

    /// Returns whether it has taken frames in.
    #[inline(always)]
    fn poll_link<const FROM_AFAR: bool>(
        &self,
        link: (&CountedLink, &dyn RxQueue),
        polls: &Polls,
        own: Option<u8>,
        harvest: &mut impl FnMut(&mut Worker) -> usize,
    ) -> bool {
        match self.receive::<FROM_AFAR>(link, Caller::Program, harvest) {
            Ok(Some((_, now))) => {
                polls.found_work();
                own.inspect(|&index| _ = self.run_if_due(index, now, Duration::ZERO));
                return true;
            }
            Ok(None) => {}
            // The thread that has the ring may have lost its core.
            Err(Busy) => thread::yield_now(),
        }
        cold_path();
        false
    }

    #[inline(never)]
    fn poll_other_link(
        &self,
        link: &CountedLink,
        polls: &Polls,
        own: Option<u8>,
        harvest: &mut impl FnMut(&mut Worker) -> usize,
    ) {
        if link.source == Source::ThisHost {
            self.poll_link::<false>((link, link.link.rx()), polls, own, harvest);
        } else {
            self.catch_up_with_wire();
            self.poll_link::<true>((link, link.link.rx()), polls, own, harvest);
        }
    }

    /// A peek can overlook a quiet queue of the NIC. This makes it unlikely that a disconnect or
    /// offloaded frames, which come by other links, overtake the frames there.
    #[cold]
    fn catch_up_with_wire(&self) {
        if self.nic().links().in_use.kind == LinkKind::Xdp {
            self.receive_from(&self.nic().links().wire, Caller::Program);
        }
    }

    /// Gives each queue pair that is waiting to send one turn.
    #[inline]
    fn give_turns(&self, index: u8, caller: Caller) {
        if self.workers.hints(index).has_turns() {
            self.take_turns(index, caller);
        }
    }

    #[inline(never)]
    fn take_turns(&self, index: u8, caller: Caller) {
        let now = self.nic().now();
        let sent = self.workers.with(index, |worker| worker.take_turns(now));
        if caller == Caller::Program {
            self.nic().activity.moved(now, sent);
        }
        self.workers.flush(index);
    }

    /// Does what would double the cost of an empty poll, if each did it.
    #[inline(never)]
    fn look_around(&self, polls: &Polls, own: Option<u8>) {
        // A thread that spins on an empty queue keeps the core from one whose queue is not.
        if pollers::outnumber_cores() && !polls.take_found_work() {
            thread::yield_now();
        }
        let mut now = None;
        for index in self.workers.indices().filter(|&it| self.workers.hints(it).due_at().is_some())
        {
            let grace = if own.is_none_or(|own| own == index) { Duration::ZERO } else { OVERDUE };
            if self.run_if_due(index, *now.get_or_insert_with(|| self.nic().now()), grace)
                && !grace.is_zero()
            {
                self.give_turns(index, Caller::Program);
            }
        }
    }

    /// Runs a worker's timers if any of its work has been due for `grace`, and says if it has.
    #[inline]
    fn run_if_due(&self, index: u8, now: Time, grace: Duration) -> bool {
        let since = Time(now.0.saturating_sub(grace.as_nanos() as u64));
        let is_due = self.workers.hints(index).is_due_by(since);
        if is_due {
            self.run_worker_timers(index, now, false);
        }
        is_due
    }

    /// With `only_far`, the near timers are left to a program that is about to poll.
    pub fn run_timers(&self, now: Time, only_far: bool) {
        self.workers.indices().for_each(|index| self.run_worker_timers(index, now, only_far));
        self.qp1.run_timers(&self.workers, now);
    }

    #[inline(never)]
    fn run_worker_timers(&self, index: u8, now: Time, only_far: bool) {
        // An idle flush would only contend with the program's.
        if self.workers.with(index, |worker| worker.run_timers(now, only_far)) > 0 {
            self.workers.flush(index);
        }
    }

    /// Sends every ACK that is owed, and waits for the flight records that are being written.
    pub fn flush(&self) {
        self.workers.answer_all();
        self.workers.count_traffic();
        self.nic().links().wire.link.control().drain();
        self.nic().recorder.settle();
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Features;
    use crate::rig::Side;

    fn send_junk(link: &CountedLink) {
        assert_eq!(link.link.tx(0).transmit(0, 64, 1, &mut |_| Some(64)), 1);
        link.link.tx(0).flush();
    }

    #[test]
    fn a_busy_wire_keeps_another_link_waiting_for_eight_polls_however_many_queues_there_are() {
        let (a, b) = Side::pair(Features::empty(), 0);
        let queues = Vec::from_iter((0..50).map(|_| b.cq.device().completion_queue(1).unwrap()));
        let local = &b.engine().nic().links().local;
        let (mut waited, mut longest) = (0, 0);
        for queue in queues.iter().cycle().take(1000) {
            if !local.link.rx().has_frames() {
                send_junk(local);
                waited = 0;
            }
            send_junk(&a.engine().nic().links().wire);
            assert_eq!(queue.poll_one().unwrap(), None);
            waited += 1;
            longest = longest.max(waited);
        }
        assert!(longest <= 8, "{longest} polls");
    }
}
