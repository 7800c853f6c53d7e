//! When a queue pair sends, and how much at a time.

use std::hint::cold_path;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use rfx_link::TxQueue;
use rfx_transport::{Pending, Time};
use rfx_wire::{Bth, Envelope, Frame, Mtu, Opcode, Qpn, Template};

use super::delayed_ack::DelayedAck;
use super::{QpEnv, QpGuard, QpType, Task};
use crate::network::AddressVector;
use crate::port::frame_len;

/// The most frames that a queue pair or a path sends in one turn, but for ACKs that are next.
pub(super) const TURN: usize = 32;
/// Long frames make for a shorter turn, so that they are still in the cache when they are sent.
pub(super) const TURN_BYTES: usize = 80 << 10;
/// How long a program that keeps posting has its small requests gathered.
const GATHER_TIME: Duration = Duration::from_micros(30);

#[derive(Debug, Default)]
pub(crate) struct Turns {
    /// The last turn ended because the link had no room.
    pub link_was_full: bool,
    /// Which of the scheduler's lists it is on.
    unanswered: bool,
    ready: bool,
    pub delays_ack: bool,
    delayed_ack: DelayedAck,
    /// Since when requests have been waiting for more to be posted.
    gathering: Option<Time>,
}

impl Turns {
    #[inline]
    fn on_transmit(&mut self) {
        self.delayed_ack.on_transmit();
        self.gathering = None;
    }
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

/// As [`TxQueue::transmit`], but a panic waits until the link has taken back the room that it had
/// set aside for the frame.
#[inline(always)]
pub(super) fn build_frames(
    queue: &dyn TxQueue,
    to: Qpn,
    max_len: usize,
    limit: usize,
    build: &mut impl FnMut(&mut [u8]) -> Option<usize>,
) -> usize {
    let mut panic = None;
    let sent = queue.transmit(to.get(), max_len, limit, &mut |frame| {
        let built = catch_unwind(AssertUnwindSafe(|| build(frame)));
        built.map_err(|payload| panic = Some(payload)).ok()?
    });
    panic.map_or(sent, |payload| resume_unwind(payload))
}

impl QpGuard<'_> {
    #[inline]
    pub(super) fn answer_later(&mut self) {
        if !mem::replace(&mut self.env.qp.turns.unanswered, true) {
            self.env.worker.scheduler.answer_later(self.env.qp.id.key);
        }
    }

    /// Answers a batch of frames.
    #[inline(always)]
    pub(super) fn answer(&mut self) -> usize {
        self.env.qp.turns.unanswered = false;
        let pending = self.pending();
        if pending == Pending::Ack {
            self.env.qp.turns.delayed_ack.on_ack_owed(self.env.now, self.env.nic.activity.arms());
        }
        self.send_or_defer(pending)
    }

    /// Takes the turn that the ready list gave.
    pub(super) fn resume(&mut self) -> usize {
        self.env.qp.turns.ready = false;
        if self.env.qp.awaits_claim {
            self.step(|qp, now, env| qp.use_receives(now, env));
        }
        self.transmit_patiently()
    }

    /// The wait for a reply is over, though another may have begun.
    pub(super) fn end_ack_delay(&mut self) -> usize {
        self.env.qp.turns.delays_ack = false;
        self.transmit_patiently()
    }

    /// Sends what the program has just posted, or in a stream of small requests leaves it for the
    /// next post or poll.
    #[inline(always)]
    pub fn transmit_posted(&mut self) {
        let turns = &mut self.env.qp.turns;
        turns.delayed_ack.on_post();
        if self.transport.would_gather()
            && self.env.now - *turns.gathering.get_or_insert(self.env.now) < GATHER_TIME
            && (turns.ready || self.env.nic.thread.stands_by())
        {
            self.come_back();
        } else {
            self.env.nic.activity.moved(self.env.now, self.transmit());
        }
    }

    /// Queues one turn of packets on the link, and leaves any more to the scheduler. Those of a
    /// stream it leaves to [its path](super::Worker::send_on_paths).
    #[inline(always)]
    pub fn transmit(&mut self) -> usize {
        self.follow_path();
        if !self.transport.sends_bare() {
            self.schedule_on_path();
            return 0;
        }
        cold_path();
        self.transmit_bare()
    }

    #[inline(never)]
    fn transmit_bare(&mut self) -> usize {
        if self.transport.pending() == Pending::Nothing { 0 } else { self.take_turn() }
    }

    /// As [`Self::transmit`], but a lone ACK goes on waiting for its reply.
    pub(super) fn transmit_patiently(&mut self) -> usize {
        let pending = self.pending();
        self.send_or_defer(pending)
    }

    #[inline]
    fn pending(&mut self) -> Pending {
        self.follow_path();
        self.transport.pending()
    }

    /// The end of a READ's response lets the requests behind it be executed. A program that sees their
    /// bytes must then wait for this turn, which has their ACK.
    #[inline]
    pub(super) fn begin_turn(&mut self) {
        if self.transport.has_backlog() {
            self.env.worker.scheduler.expect_answers();
        }
    }

    /// Its path has given it a turn. If that has ended its stream, the rest has to wait for a turn
    /// of its own.
    #[inline(always)]
    pub(super) fn end_turn_on_path(&mut self) {
        self.set_timer();
        if self.env.worker.owes_timer == Some(self.env.qp.id.key) {
            self.env.worker.owes_timer = None;
        }
        if !self.transport.is_streaming() || self.env.qp.awaits_claim {
            self.come_back();
        }
    }

    #[inline(always)]
    fn send_or_defer(&mut self, pending: Pending) -> usize {
        match pending {
            Pending::Nothing => 0,
            Pending::Ack if self.env.nic.acks_may_wait() && self.delay_ack() => 0,
            _ => self.take_turn(),
        }
    }

    #[inline(always)]
    fn delay_ack(&mut self) -> bool {
        let (scheduler, turns) = (&mut self.env.worker.scheduler, &mut self.env.qp.turns);
        let Some(until) = turns.delayed_ack.patience(self.env.now) else { return false };
        // A program that sleeps would pay for it with one more wake-up of the thread.
        let delays = turns.delayed_ack.spins || self.env.nic.thread.stands_by();
        if delays && !mem::replace(&mut turns.delays_ack, true) {
            scheduler.delay_ack(self.env.qp.id.key, until);
        }
        delays
    }

    #[inline]
    fn come_back(&mut self) {
        if !mem::replace(&mut self.env.qp.turns.ready, true) {
            self.env.worker.scheduler.send_later(Task::Qp(self.env.qp.id.key), self.env.now);
        }
    }

    fn take_turn(&mut self) -> usize {
        self.env.qp.turns.on_transmit();
        let sent = if self.transport.sends_bare() { self.take_bare_turn() } else { 0 };
        if self.transport.is_streaming() {
            self.schedule_on_path();
        }
        sent
    }

    #[inline(always)]
    fn schedule_on_path(&mut self) {
        if self.routes.as_mut().is_some_and(|routes| routes.schedule(self.env.now, self.transport))
        {
            self.env.qp.turns.on_transmit();
        }
    }

    fn take_bare_turn(&mut self) -> usize {
        let (sent, end) = match self.env.qp.av {
            Some(av) => self.transmit_turn(&av),
            None if self.env.qp.kind == QpType::Ud => self.transmit_datagrams(),
            None => return 0,
        };
        self.env.qp.turns.link_was_full = end == End::LinkFull;
        // Sending may have failed it, and it then has an answer to repeat.
        let is_pending = end != End::Drained && self.pending() != Pending::Nothing;
        if is_pending && self.transport.sends_bare() {
            self.come_back();
        }
        sent
    }

    #[inline]
    fn transmit_turn(&mut self, av: &AddressVector) -> (usize, End) {
        self.begin_turn();
        let (mut sent, mut limit) = (0, TURN);
        loop {
            let (frames, end) = self.transmit_to(av, limit);
            sent += frames;
            // The program may exit once it has seen a message, so its ACK waits for no later turn.
            if end != End::Spent || !self.transport.answer_is_next() {
                return (sent, end);
            }
            limit = 1;
        }
    }

    fn transmit_datagrams(&mut self) -> (usize, End) {
        for sent in 0..TURN {
            let Some(av) = self.env.qp.datagrams.front().copied() else {
                return (sent, End::Blocked);
            };
            if let (0, end) = self.transmit_to(&av, 1) {
                return (sent, end);
            }
            self.env.qp.datagrams.pop_front();
        }
        (TURN, End::Spent)
    }

    #[inline]
    fn transmit_to(&mut self, av: &AddressVector, limit: usize) -> (usize, End) {
        let Self { transport: qp, env, .. } = self;
        let (nic, now, offset) = (env.nic, env.now, av.envelope.packet_offset());
        if nic.network.pauses.hold(av, now) {
            return (0, End::LinkFull);
        }
        let link = nic.links().towards(av);
        let queue = link.link.tx(env.worker.index);
        let (envelope, mtu) = (av.envelope.ecn_capable(qp.is_ecn_capable()), qp.params.mtu);
        let max_len = frame_len(mtu);
        let limit = limit.min(TURN_BYTES / max_len);
        let (template, mut end) = (Template::new(&envelope), None);
        let mut build = |frame: &mut [u8]| {
            if end.is_some() {
                return None;
            }
            let Some(len) = qp.transmit(now, env, &mut frame[offset..]) else {
                end = Some(End::Blocked);
                return None;
            };
            // A short frame is usually the last, and this is the cheaper way to find out.
            if len < mtu.bytes() as usize && qp.pending() == Pending::Nothing {
                end = Some(End::Drained);
            }
            #[cfg(feature = "corruption")]
            env.regions.corrupter.sending(&mut frame[offset..][..len]);
            env.qp.events.trace.note(now, true, &frame[offset..]);
            if av.port.invites_segments {
                Bth::invite_segments(&mut frame[offset..]);
            }
            Some(if av.is_loopback {
                template.enclose(frame, len)
            } else {
                template.seal(frame, len)
            })
        };
        let sent = build_frames(queue, av.remote, max_len, limit, &mut build);
        env.worker.counts.add(link.sent, sent);
        (sent, end.unwrap_or(if sent < limit { End::LinkFull } else { End::Spent }))
    }

    /// Sends the CNP that a marked frame calls for. One that finds the link full is dropped.
    #[cold]
    pub(super) fn answer_mark(&mut self, opcode: Opcode) {
        let cnp = self.step(|qp, now, env| qp.on_mark(now, env, opcode));
        let QpEnv { qp, worker, nic, .. } = &self.env;
        let (Some(packet), Some(av)) = (cnp, &qp.av) else { return };
        let traffic_class = (self.transport.congestion_settings().cnp_dscp as u8) << 2;
        let envelope = Envelope { traffic_class, ..av.envelope }.ecn_capable(true);
        let link = nic.links().towards(av);
        let sent = link.link.tx(worker.index).transmit(
            av.remote.get(),
            frame_len(Mtu::B256),
            1,
            &mut |frame| Some(Frame { envelope, packet }.emit(frame)),
        );
        worker.counts.add(link.sent, sent);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::thread;
    use std::time::Duration;

    use crate::api::engine_pair;
    use crate::{Access, CommitMode, Device, QpOptions, QpType, Status, Work};

    #[test]
    fn a_long_reply_does_not_wait_for_the_ack_that_it_overtook() {
        let (left, right) = engine_pair(|_| {}).unwrap();
        let [a, b] = [left, right].map(|engine| {
            let device = Device::without_thread(engine);
            let (domain, cq) = (device.protection_domain(), device.completion_queue(256).unwrap());
            let qp = domain.queue_pair(&QpOptions::new(&cq, &cq)).unwrap();
            (domain.allocate(1 << 20, Access::all()).unwrap(), cq, qp, device)
        });
        let ((a_memory, a_cq, a_qp, _), (memory, b_cq, b_qp, device)) = (a, b);
        a_qp.connect(&b_qp.endpoint()).unwrap();
        b_qp.connect(&a_qp.endpoint()).unwrap();
        let workers = device.workers();
        let is_deferred = || workers.inspect(b_qp.qp, |qp| qp.data.turns.delays_ack).unwrap();
        // A stall of this thread breaks the streak, which then starts over.
        for _ in 0..10_000 {
            while a_cq.poll_one().unwrap().is_some() {}
            a_qp.post(Work::write(b"?", memory.remote(0))).unwrap();
            while b_cq.poll_one().unwrap().is_some() {}
            if is_deferred() {
                break;
            }
            b_qp.post(Work::write(b"!", a_memory.remote(0))).unwrap();
        }
        assert!(is_deferred() && !workers.hints(b_qp.qp.worker).has_turns());
        b_qp.post(Work::write(memory.slice(..), a_memory.remote(0))).unwrap();
        assert!(workers.hints(b_qp.qp.worker).has_turns());
    }

    #[test]
    fn a_commit_waits_for_room_on_a_full_link() {
        let (left, right) = engine_pair(|_| {}).unwrap();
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
