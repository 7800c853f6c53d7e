//! Taking in a batch of frames: checking each, and finding who it is for.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rfx_link::Busy;
use rfx_transport::Time;
use rfx_wire::{Frame, Hello, Qpn, Service, delivery};

use super::{Caller, Engine};
use crate::counters::Stat;
use crate::network::{CountedLink, Source};
use crate::nic::MAX_WORKERS;
use crate::sys::without_cancellation;
use crate::worker::{Callbacks, QpType, Worker, WorkerGuard, Workers};

/// The frames that one call takes from one link. It has one worker locked at a time, and keeps that
/// lock from frame to frame.
struct Batch<'a> {
    workers: &'a Workers,
    now: Time,
    locked: Option<WorkerGuard<'a>>,
    /// A bit for each worker that has been given frames.
    touched: u8,
    /// They wait until the link's RX ring is unlocked.
    callbacks: Callbacks,
}

const _: () = assert!(MAX_WORKERS <= u8::BITS as usize);

impl<'a> Batch<'a> {
    #[inline]
    fn worker(&mut self, index: u8) -> &mut Worker {
        if self.locked.as_ref().is_some_and(|worker| worker.index() != index) {
            self.unlock();
        }
        self.locked.get_or_insert_with(|| {
            self.touched |= 1 << index;
            self.workers.lock(index)
        })
    }

    #[inline]
    fn unlock(&mut self) {
        if let Some(worker) = self.locked.take() {
            worker.unlock(&mut self.callbacks);
        }
    }

    #[inline]
    fn deliver(&mut self, qpn: Qpn, frame: &Frame) -> Result<(), Stat> {
        let (now, index) = (self.now, self.workers.owner(qpn).ok_or(Stat::UnknownQp)?);
        let worker = self.worker(index);
        if delivery::is_frame(frame.packet.headers.bth.opcode) {
            return worker.receive_on_path(now, frame);
        }
        worker.receive(worker.find(qpn).ok_or(Stat::UnknownQp)?, now, frame)
    }

    #[inline]
    fn count(&self, stat: Stat, count: usize) {
        match &self.locked {
            Some(worker) => worker.counts().add(stat, count),
            None => self.workers.nic.stats.add(stat, count),
        }
    }

    /// Has each worker answer its frames, starting with the one that is locked. `answered` is told
    /// how many frames that took, before they are flushed.
    #[inline]
    fn finish(mut self, harvest: &mut impl FnMut(&mut Worker), answered: impl FnOnce(usize)) {
        let (mut left, mut sent, now) = (self.touched, 0, self.now);
        while left != 0 {
            let index = self.locked.as_ref().map_or(left.trailing_zeros() as u8, |it| it.index());
            left &= !(1 << index);
            let is_quiet = left == 0 && self.callbacks.is_empty();
            let worker = self.worker(index);
            sent += worker.answer(now);
            // A handler may poll or exit, so it must not run between a harvest and its delivery.
            if is_quiet && !worker.has_callbacks() {
                harvest(worker);
            }
            self.unlock();
        }
        answered(sent);
        self.callbacks.run(self.workers);
        while self.touched != 0 {
            self.workers.flush(self.touched.trailing_zeros() as u8);
            self.touched &= self.touched - 1;
        }
    }
}

impl Engine {
    /// Takes in a batch from `link`. Returns how many frames that was, and when.
    #[inline]
    pub(super) fn receive(
        &self,
        link: &CountedLink,
        caller: Caller,
        harvest: &mut impl FnMut(&mut Worker),
    ) -> Result<Option<(usize, Time)>, Busy> {
        let mut batch = None;
        let count = self.take_in(link, &mut batch)?;
        let Some(batch) = batch else { return Ok(None) };
        batch.count(link.received, count);
        let now = batch.now;
        batch.finish(harvest, |sent| {
            if caller == Caller::Program {
                self.nic().activity.moved(now, count.max(sent));
            }
        });
        Ok(Some((count, now)))
    }

    #[inline]
    fn take_in<'a>(
        &'a self,
        link: &CountedLink,
        batch: &mut Option<Batch<'a>>,
    ) -> Result<usize, Busy> {
        link.link.rx().receive(&mut |frame| {
            let batch = batch.get_or_insert_with(|| Batch {
                workers: &self.workers,
                now: self.nic().now(),
                locked: None,
                touched: 0,
                callbacks: Callbacks::default(),
            });
            // A frame that panics must neither stay in its ring nor lose the batch its wake-ups.
            match catch_unwind(AssertUnwindSafe(|| self.dispatch(link, frame, batch))) {
                Ok(Ok(())) => {}
                Ok(Err(dropped)) => batch.count(dropped, 1),
                Err(panic) => batch.callbacks.record(panic),
            }
        })
    }

    #[inline]
    fn dispatch(&self, link: &CountedLink, bytes: &[u8], batch: &mut Batch) -> Result<(), Stat> {
        match Frame::parse_with(bytes, |frame| self.dispatch_frame(link, frame, bytes, batch)) {
            Ok(result) => result,
            Err(rfx_wire::Error::NotRoce) => self.dispatch_pause(bytes, batch),
            Err(rfx_wire::Error::Icrc) => Err(Stat::BadIcrc),
            Err(_) => Err(Stat::Malformed),
        }
    }

    #[cold]
    fn dispatch_pause(&self, bytes: &[u8], batch: &mut Batch) -> Result<(), Stat> {
        let event = self.nic().network.receive_pause(batch.now, bytes, &self.nic().stats)?;
        event.into_iter().for_each(|event| batch.callbacks.raise(event));
        Ok(())
    }

    #[inline(always)]
    fn dispatch_frame(
        &self,
        link: &CountedLink,
        frame: &Frame,
        bytes: &[u8],
        batch: &mut Batch,
    ) -> Result<(), Stat> {
        let network = &self.nic().network;
        let (ip, bth) = (&frame.envelope.ip, &frame.packet.headers.bth);
        if !network.allows(ip.source()) {
            return Err(Stat::NotAllowed);
        }
        // This host's own frames come only over the local link.
        if link.source != Source::ThisHost && network.is_own(ip.source()) {
            return Err(Stat::ForeignSource);
        }
        let is_datagram = bth.opcode.service() == Some(Service::Ud);
        if is_datagram || bth.dest_qp == rfx_wire::cm::QPN || ip.destination().is_multicast() {
            return self.dispatch_datagram(link, frame, bytes, batch);
        }
        batch.deliver(bth.dest_qp, frame)
    }

    /// QP1 and UD queue pairs, which alone hear from any host, ignore all opcodes but UD's.
    #[inline(never)]
    fn dispatch_datagram(
        &self,
        link: &CountedLink,
        frame: &Frame,
        bytes: &[u8],
        batch: &mut Batch,
    ) -> Result<(), Stat> {
        let network = &self.nic().network;
        let (ip, bth) = (&frame.envelope.ip, &frame.packet.headers.bth);
        if bth.opcode.service() != Some(Service::Ud) {
            return Err(Stat::Malformed);
        }
        if !bth.in_default_partition() {
            return Err(Stat::BadPkey);
        }
        let hello = Hello::from_packet(&frame.packet).filter(|_| !ip.destination().is_multicast());
        if bth.dest_qp == rfx_wire::cm::QPN && hello.is_none() {
            // QP1's lock comes before a worker's.
            batch.unlock();
        }
        // As on rxe, no firewall sees this host's own frames. A hello is taken only from a peer.
        let needs_consent = link.source == Source::Wire && hello.is_none();
        if needs_consent && !self.is_expected(frame)? && !network.screen_stranger(frame, bytes)? {
            return Ok(());
        }
        if link.source == Source::Firewall {
            network.contacts.hear(ip.source());
        }

        if ip.destination().is_multicast() {
            let members = self.groups.members(ip.destination()).ok_or(Stat::UnknownQp)?;
            // One that has just been destroyed must not keep the frame from the rest.
            members.into_iter().for_each(|qpn| _ = batch.deliver(qpn, frame));
            Ok(())
        } else if let Some(hello) = hello {
            self.deliver_hello(frame, &hello, batch);
            Ok(())
        } else if bth.dest_qp == rfx_wire::cm::QPN {
            without_cancellation(|| self.qp1.receive(&self.workers, frame, &mut batch.callbacks))
        } else {
            batch.deliver(bth.dest_qp, frame)
        }
    }

    /// Whether the program has asked for a datagram, which then needs no firewall's consent.
    fn is_expected(&self, frame: &Frame) -> Result<bool, Stat> {
        let ip = &frame.envelope.ip;
        if ip.destination().is_multicast() {
            self.groups.members(ip.destination()).map(|_| false).ok_or(Stat::UnknownQp)
        } else if frame.packet.headers.bth.dest_qp == rfx_wire::cm::QPN {
            self.qp1.expects(frame)
        } else {
            Ok(self.nic().network.contacts.was_called(ip.source()))
        }
    }

    /// A hello comes to QP1, but is for one RC queue pair. The peer may be the first to connect, so
    /// one that finds no connection is not counted as dropped.
    #[cold]
    fn deliver_hello(&self, frame: &Frame, hello: &Hello, batch: &mut Batch) {
        let Some(index) = self.workers.owner(hello.addressee()) else { return };
        let now = batch.now;
        let worker = batch.worker(index);
        if let Some(qp) = worker.find(hello.addressee())
            && worker.qp(qp).is_some_and(|state| state.data.kind == QpType::Rc)
        {
            let _ = worker.receive(qp, now, frame);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::Caller;
    use crate::rig::Side;
    use crate::{CongestionSettings, Features, Remote, Work};

    fn in_each_protocol(test: impl Fn(Side, Side)) {
        for extensions in [Features::empty(), Features::default()] {
            let (a, b) = Side::pair(extensions, 1);
            b.engine().nic().let_acks_wait(false);
            test(a, b);
        }
    }

    /// As a thread that has gone on to another worker's frames, and loses its core there.
    fn take_in_without_answering(side: &Side) {
        let engine = side.engine();
        assert!(engine.take_in(&engine.nic().links().wire, &mut None).unwrap() > 0);
    }

    #[test]
    fn no_ack_waits_for_a_reply() {
        in_each_protocol(|a, b| {
            for _ in 0..100 {
                a.write_to(&b);
                b.completed();
                assert_eq!(a.completed(), 1);
                b.write_to(&a);
                a.take_in();
            }
        });
    }

    #[test]
    fn a_receive_is_acknowledged_before_a_poll_hands_it_over() {
        in_each_protocol(|a, b| {
            b.qps[0].post_receive(0, [b.memory.slice(..8)]).unwrap();
            a.qps[0].post(Work::send(b"x")).unwrap();
            take_in_without_answering(&b);
            assert_eq!(a.completed(), 0);
            assert_eq!((b.completed(), a.completed()), (1, 1));
        });
    }

    /// Moves both on until `b` has a completion, which it then polls. It makes no call after that.
    fn run_until_received(a: &Side, b: &Side) {
        while b.cq.shared().next_completion().is_none() {
            a.take_in();
            b.engine().progress(Caller::Background);
        }
        assert!(b.cq.poll_one().unwrap().is_some());
    }

    #[test]
    fn a_receive_that_waited_behind_a_read_is_acknowledged_wherever_the_turn_ends() {
        in_each_protocol(|a, b| {
            for len in (0..256 << 10).step_by(1000) {
                b.qps[0].post_receive(0, [b.memory.slice(..8)]).unwrap();
                a.qps[0].post(Work::read(a.memory.slice(..len), b.memory.remote(0))).unwrap();
                a.qps[0].post(Work::send(b"x")).unwrap();
                run_until_received(&a, &b);
                assert_eq!(a.completed(), 2, "behind {len} bytes");
            }
        });
    }

    #[test]
    fn a_receive_is_acknowledged_although_the_read_after_it_has_to_wait() {
        in_each_protocol(|a, b| {
            let limit = CongestionSettings::MIN_RATE_LIMIT_KBPS;
            b.qps[0].change_congestion_settings(|it| it.rate_limit_kbps = limit).unwrap();
            b.qps[0].post(Work::write(b.memory.slice(..), a.memory.remote(0))).unwrap();
            b.qps[0].post_receive(0, [b.memory.slice(..8)]).unwrap();
            a.qps[0].post(Work::send(b"x")).unwrap();
            a.qps[0].post(Work::read(a.memory.slice(..1024), b.memory.remote(0))).unwrap();
            run_until_received(&a, &b);
            assert_eq!(a.completed(), 1, "the SEND, and not the READ");
        });
    }

    #[test]
    fn a_handler_that_polls_is_given_the_completions_in_order() {
        in_each_protocol(|a, b| {
            let (ids, cq) = (Arc::new(Mutex::new(Vec::new())), b.cq.clone());
            let noted = ids.clone();
            let poll = move || _ = cq.poll(1, |done| noted.lock().unwrap().push(done.id));
            let from_handler = poll.clone();
            b.qps[0].on_event(move |_| from_handler());
            (1..=2).for_each(|id| b.qps[0].post_receive(id, [b.memory.slice(..8)]).unwrap());
            a.qps[0].post(Work::send(b"x")).unwrap();
            let place = b.memory.remote(0);
            a.qps[0].post(Work::write(b"x", Remote { key: !place.key, ..place })).unwrap();
            poll();
            assert_eq!(*ids.lock().unwrap(), [1, 2]);
        });
    }

    #[test]
    fn a_write_is_acknowledged_before_its_bytes_are_handed_over() {
        in_each_protocol(|a, b| {
            a.write_to(&b);
            take_in_without_answering(&b);
            assert_eq!(a.completed(), 0);
            assert_eq!(b.memory.to_vec(..1).unwrap(), b"x");
            assert_eq!(a.completed(), 1);
        });
    }
}
