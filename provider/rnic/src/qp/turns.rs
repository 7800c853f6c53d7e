//! When a queue pair sends, and how much at a time.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use rfx_transport::{Pending, Time};
use rfx_wire::ICRC_LEN;

use super::conversation::Conversation;
use super::{Locked, QpType, Session};
use crate::Features;
use crate::engine::{Loan, Path};
use crate::port::{ETHERNET_HEADER, frame_len};

/// The most frames that a queue pair sends in one turn.
pub(crate) const TURN: usize = 32;
/// Long frames make for a shorter turn, so that they are still in the cache when they are sent.
const TURN_BYTES: usize = 80 << 10;
/// How long a program that keeps posting has its small requests gathered.
const GATHER_TIME: Duration = Duration::from_micros(30);

#[derive(Debug, Default)]
pub(crate) struct Turns {
    /// The last turn ended because the link had no room.
    pub link_was_full: bool,
    /// Which of the agenda's lists it is on.
    ready: bool,
    deferred: bool,
    conversation: Conversation,
    /// Since when requests have been waiting for more to be posted.
    gathering: Option<Time>,
}

/// Why a turn ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    /// Nothing is pending.
    Drained,
    /// The transport gave no packet.
    Blocked,
    Spent,
    LinkFull,
}

impl Session<'_> {
    /// Answers a batch of frames.
    #[inline]
    pub fn answer(&mut self) -> usize {
        let pending = self.collect_pending();
        if pending == Pending::Ack {
            self.locked.turns.conversation.on_ack_owed(self.now, self.engine.activity.arms());
        }
        self.send_or_defer(pending)
    }

    /// Takes the turn that the ready list gave.
    pub fn resume(&mut self) -> usize {
        self.locked.turns.ready = false;
        if self.locked.sources.awaits_claim {
            self.step(|qp, now, host| qp.use_receives(now, host));
        }
        self.transmit_patiently()
    }

    /// The wait for a reply is over, though another may have begun.
    pub fn end_deferral(&mut self) -> usize {
        self.locked.turns.deferred = false;
        self.transmit_patiently()
    }

    /// Sends what the program has just posted, or in a stream of small requests leaves it for the
    /// next post or poll.
    #[inline]
    pub fn transmit_posted(&mut self) -> usize {
        let Locked { transport, turns, .. } = &mut *self.locked;
        turns.conversation.on_post();
        if transport.would_gather()
            && self.now - *turns.gathering.get_or_insert(self.now) < GATHER_TIME
            && (turns.ready || self.engine.agenda.thread_stands_by())
        {
            self.come_back();
            return 0;
        }
        self.transmit()
    }

    /// Transmits, and says whether the peer is still owed an answer.
    pub fn transmit_answers(&mut self) -> bool {
        self.transmit();
        self.locked.path.is_some() && self.locked.transport.owes_answer()
    }

    /// Queues one turn of packets on the link, and leaves any more to the agenda.
    #[inline]
    pub fn transmit(&mut self) -> usize {
        if self.collect_pending() == Pending::Nothing { 0 } else { self.take_turn() }
    }

    /// As [`Self::transmit`], but a lone ACK goes on waiting for its reply.
    pub(super) fn transmit_patiently(&mut self) -> usize {
        let pending = self.collect_pending();
        self.send_or_defer(pending)
    }

    /// Takes up any loan that it was called for, and says what there is to send.
    #[inline]
    fn collect_pending(&mut self) -> Pending {
        if let Some(loan) = &mut self.locked.carriage.loan {
            loan.collect();
        }
        self.locked.transport.pending()
    }

    #[inline]
    fn send_or_defer(&mut self, pending: Pending) -> usize {
        match pending {
            Pending::Nothing => 0,
            Pending::Ack if self.engine.owed_acks.may_wait() && self.defer_ack() => 0,
            _ => self.take_turn(),
        }
    }

    #[inline]
    fn defer_ack(&mut self) -> bool {
        let (agenda, turns) = (&self.engine.agenda, &mut self.locked.turns);
        let Some(until) = turns.conversation.patience(self.now) else { return false };
        // A program that sleeps would pay for it with one more wake-up of the thread.
        let defers = turns.conversation.spins || agenda.thread_stands_by();
        if defers && !mem::replace(&mut turns.deferred, true) {
            agenda.defer(self.qp, until);
        }
        defers
    }

    #[inline]
    fn come_back(&mut self) {
        if !mem::replace(&mut self.locked.turns.ready, true) {
            self.engine.agenda.send_later(self.qp);
        }
    }

    fn take_turn(&mut self) -> usize {
        self.locked.turns.conversation.on_transmit();
        self.locked.turns.gathering = None;
        let (sent, end) = match self.locked.path {
            Some(path) => self.transmit_on(&path, TURN),
            None if self.qp.kind == QpType::Ud => self.transmit_datagrams(),
            None => return 0,
        };
        let locked = &mut *self.locked;
        locked.turns.link_was_full = end == End::LinkFull;
        // A turn that was cut short may have left frames that need no loan.
        let will_be_called =
            end == End::Blocked && locked.carriage.loan.as_ref().is_some_and(Loan::is_waiting);
        if end != End::Drained && !will_be_called && locked.transport.pending() != Pending::Nothing
        {
            self.come_back();
        }
        sent
    }

    fn transmit_datagrams(&mut self) -> (usize, End) {
        for sent in 0..TURN {
            let Some(path) = self.locked.datagrams.front().copied() else {
                return (sent, End::Blocked);
            };
            if let (0, end) = self.transmit_on(&path, 1) {
                return (sent, end);
            }
            self.locked.datagrams.pop_front();
        }
        (TURN, End::Spent)
    }

    #[inline]
    fn transmit_on(&mut self, path: &Path, limit: usize) -> (usize, End) {
        let (engine, offset) = (self.engine, path.envelope.packet_offset());
        if engine.network.pauses.hold(path, self.now) {
            return (0, End::LinkFull);
        }
        let lane = engine.lane(path);
        let envelope = path.envelope.ecn_capable(self.locked.transport.is_ecn_capable());
        let mtu = self.locked.transport.params.mtu;
        let mut max_len = frame_len(mtu);
        if !path.is_loopback && self.locked.transport.offered().contains(Features::DELIVERY) {
            let carriage = &mut self.locked.carriage;
            let tag = path.envelope.ip_offset() - ETHERNET_HEADER;
            carriage.loan.get_or_insert_with(|| Loan::new(engine, path));
            (carriage.max_frame, carriage.overhead) =
                (usize::from(path.max_frame) - tag, offset - tag + ICRC_LEN);
            max_len = max_len.max(carriage.max_frame + tag);
        }
        // A loan that was queued for is used up: part of one would not ask for a report.
        let queued = self.locked.carriage.loan.as_mut().is_some_and(Loan::take_was_called);
        let limit = if queued { limit } else { limit.min(TURN_BYTES / max_len) };
        let (mut end, mut panic) = (None, None);
        let sent = self.step(|qp, now, host| {
            let mut build = |frame: &mut [u8]| {
                if end.is_some() {
                    return None;
                }
                let Some(len) = qp.transmit(now, host, &mut frame[offset..]) else {
                    end = Some(End::Blocked);
                    return None;
                };
                // A short frame is usually the last, and this is the cheaper way to find out.
                if len < mtu.bytes() as usize && qp.pending() == Pending::Nothing {
                    end = Some(End::Drained);
                }
                #[cfg(feature = "corruption")]
                host.regions.corrupter.sending(&mut frame[offset..][..len]);
                host.events.trail.note(now, true, &frame[offset..]);
                Some(envelope.seal(frame, len))
            };
            // A panic must not unwind through the link, which has set room aside for the frames.
            lane.link.transmit_to(path.remote.get(), max_len, limit, &mut |frame| {
                let built =
                    panic.is_none().then(|| catch_unwind(AssertUnwindSafe(|| build(frame))));
                built?.map_err(|payload| panic = Some(payload)).ok()?
            })
        });
        engine.stats.add(lane.sent, sent);
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
        (sent, end.unwrap_or(if sent < limit { End::LinkFull } else { End::Spent }))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::thread;
    use std::time::Duration;

    use crate::device::engine_pair;
    use crate::{Access, CommitMode, Device, QpOptions, QpType, Status, Work};

    #[test]
    fn a_long_reply_does_not_wait_for_the_ack_that_it_overtook() {
        let (left, right) = engine_pair(|link| Box::new(link)).unwrap();
        let [a, b] = [left, right].map(|engine| {
            let device = Device::without_thread(engine);
            let (domain, cq) = (device.protection_domain(), device.completion_queue(256).unwrap());
            let qp = domain.queue_pair(&QpOptions::new(&cq, &cq)).unwrap();
            (domain.allocate(1 << 20, Access::all()).unwrap(), cq, qp, device)
        });
        let ((a_memory, a_cq, a_qp, _), (memory, b_cq, b_qp, device)) = (a, b);
        a_qp.connect(&b_qp.endpoint()).unwrap();
        b_qp.connect(&a_qp.endpoint()).unwrap();
        let is_deferred = || b_qp.qp.locked.lock().turns.deferred;
        // A stall of this thread breaks the conversation, which then starts over.
        for _ in 0..10_000 {
            while a_cq.poll_one().unwrap().is_some() {}
            a_qp.post(Work::write(b"?", memory.remote(0))).unwrap();
            while b_cq.poll_one().unwrap().is_some() {}
            if is_deferred() {
                break;
            }
            b_qp.post(Work::write(b"!", a_memory.remote(0))).unwrap();
        }
        assert!(is_deferred() && !device.engine().agenda.has_work());
        b_qp.post(Work::write(memory.slice(..), a_memory.remote(0))).unwrap();
        assert!(device.engine().agenda.has_work());
    }

    #[test]
    fn a_commit_waits_for_room_on_a_full_link() {
        let (left, right) = engine_pair(|link| Box::new(link)).unwrap();
        let [a, b] = [left, right].map(|engine| {
            let device = Device::without_thread(engine);
            let (domain, cq) = (device.protection_domain(), device.completion_queue(4).unwrap());
            let qp = |kind| domain.queue_pair(&QpOptions { kind, ..QpOptions::new(&cq, &cq) });
            let (rc, uc) = (qp(QpType::Rc).unwrap(), qp(QpType::Uc).unwrap());
            (domain.allocate(8 << 20, Access::all()).unwrap(), cq, rc, uc)
        });
        let ((_, a_cq, a_rc, a_uc), (memory, b_cq, b_rc, b_uc)) = (a, b);
        b_rc.set_commit_mode(CommitMode::Explicit).unwrap();
        for (qp, peer) in [(&a_rc, &b_rc), (&b_rc, &a_rc), (&b_uc, &a_uc)] {
            qp.connect(&peer.endpoint()).unwrap();
        }
        a_rc.post(Work::write(b"x", memory.remote(0))).unwrap();
        let arrival = b_cq.poll_arrival().unwrap();
        b_uc.post(Work::send(memory.slice(..))).unwrap();
        (0..100).for_each(|_| assert_eq!(b_cq.poll_one().unwrap(), None));

        // No thread is left to send for `b` once the commit returns.
        let commit = thread::spawn(|| arrival.commit().unwrap());
        thread::sleep(Duration::from_millis(20));
        let mut done = None;
        while !commit.is_finished() {
            done = done.or(a_cq.poll_one().unwrap());
        }
        let done = done.or_else(|| (0..100).find_map(|_| a_cq.poll_one().unwrap()));
        assert_eq!(done.map(|done| done.status), Some(Status::Success));
    }
}
