//! Taking in a batch of frames: checking each, and finding who it is for.

use std::any::Any;
use std::hint::cold_path;
use std::mem::replace;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rfx_link::{Busy, RxQueue};
use rfx_transport::Time;
use rfx_wire::delivery::{OffloadSignal, PathFrame};
use rfx_wire::{
    Echo, Error, Frame, FrameView, Hello, KeepAlive, PacketView, Qpn, Service, delivery,
};

use super::{Caller, Engine};
use crate::control::echo;
use crate::counters::Stat;
use crate::network::{CountedLink, Source};
use crate::nic::MAX_WORKERS;
use crate::sys::{contain, without_cancellation};
use crate::worker::{Callbacks, QpType, Worker, WorkerGuard};

/// The frames that one call takes from one link. It has one worker locked at a time, and keeps that
/// lock from frame to frame.
struct Batch<'a> {
    engine: &'a Engine,
    link: &'a CountedLink,
    /// The clock is read only once there is a frame.
    has_begun: bool,
    now: Time,
    locked: Option<WorkerGuard<'a>>,
    /// A bit for each worker that has been given frames.
    touched: u8,
    /// Frames may have been queued that no worker's answer counts.
    must_flush: bool,
    /// They wait until the link's RX ring is unlocked.
    callbacks: Callbacks,
}

const _: () = assert!(MAX_WORKERS <= u8::BITS as usize);

impl<'a> Batch<'a> {
    #[inline(always)]
    fn new(engine: &'a Engine, link: &'a CountedLink) -> Self {
        let (locked, callbacks) = Default::default();
        let (has_begun, must_flush) = (false, false);
        Self { engine, link, has_begun, now: Time(0), locked, touched: 0, must_flush, callbacks }
    }

    /// Returns how many frames the link's queue had. Those `FROM_AFAR` have an ICRC to check.
    #[inline(always)]
    fn take_in<const FROM_AFAR: bool>(&mut self, rx: &dyn RxQueue) -> Result<usize, Busy> {
        rx.receive(&mut |frame| {
            if !replace(&mut self.has_begun, true) {
                self.now = self.engine.nic().now();
            }
            // A frame that panics must neither stay in its ring nor lose the batch its wake-ups.
            let dispatch = AssertUnwindSafe(
                #[inline(always)]
                || {
                    if let Err(dropped) = self.engine.dispatch::<FROM_AFAR>(frame, self) {
                        cold_path();
                        self.count(dropped, 1);
                    }
                },
            );
            if let Err(panic) = catch_unwind(dispatch) {
                self.recover(panic);
            }
        })
    }

    #[cold]
    #[inline(never)]
    fn recover(&mut self, panic: Box<dyn Any + Send>) {
        self.must_flush = true;
        self.callbacks.record(panic);
        if let Some(worker) = &mut self.locked {
            contain(|| worker.recover_paths(self.now));
        }
    }

    #[inline(always)]
    fn worker(&mut self, index: u8) -> &mut Worker {
        if self.locked.as_ref().is_some_and(|worker| worker.index() != index) {
            self.unlock();
        }
        self.locked.get_or_insert_with(
            #[inline(always)]
            || {
                self.touched |= 1 << index;
                self.engine.workers.lock(index)
            },
        )
    }

    #[inline(never)]
    fn unlock(&mut self) {
        if let Some(worker) = self.locked.take() {
            worker.unlock(&mut self.callbacks);
        }
    }

    #[inline(always)]
    fn owner(&mut self, qpn: Qpn) -> Result<&mut Worker, Stat> {
        Ok(self.worker(self.engine.workers.owner(qpn).ok_or(Stat::UnknownQp)?))
    }

    #[inline]
    fn deliver(&mut self, qpn: Qpn, frame: &FrameView) -> Result<(), Stat> {
        let (now, worker) = (self.now, self.owner(qpn)?);
        worker.receive(worker.find(qpn).ok_or(Stat::UnknownQp)?, now, frame)
    }

    /// `frame` is a path's, and has met congestion.
    #[cold]
    #[inline(never)]
    fn answer_mark(&mut self, frame: &FrameView) {
        let now = self.now;
        // No answer counts the CNP.
        self.must_flush = true;
        if let Ok(on_path) = PathFrame::parse(frame.packet())
            && let Ok(worker) = self.owner(on_path.dest_qp())
        {
            worker.answer_marked_frame(now, frame, &on_path);
        }
    }

    #[inline]
    fn count(&self, stat: Stat, count: usize) {
        match &self.locked {
            Some(worker) => worker.counts().add(stat, count),
            None => self.engine.nic().stats.add(stat, count),
        }
    }

    /// Has each worker but one answer its frames, starting with the one that is locked. Returns how
    /// many frames that took, and the last worker, if any has been given frames.
    #[cold]
    fn answer_all_but_last(&mut self) -> (usize, Option<WorkerGuard<'a>>) {
        let (mut left, mut sent) = (self.touched, 0);
        while left != 0 {
            let lock = || self.engine.workers.lock(left.trailing_zeros() as u8);
            let mut worker = self.locked.take().unwrap_or_else(lock);
            left &= !(1 << worker.index());
            if left == 0 {
                return (sent, Some(worker));
            }
            sent += worker.answer(self.now);
            worker.unlock(&mut self.callbacks);
        }
        (sent, None)
    }

    /// Has each worker answer its frames, and returns how many frames that took.
    #[inline(always)]
    fn answer(&mut self, harvest: &mut impl FnMut(&mut Worker) -> usize) -> usize {
        let (mut sent, last) = if self.locked.is_some() && self.touched.is_power_of_two() {
            (0, self.locked.take())
        } else {
            self.answer_all_but_last()
        };
        if let Some(mut worker) = last {
            sent += worker.answer(self.now);
            // A handler may poll or exit, so it must not run between a harvest and its delivery.
            if self.callbacks.is_empty() && !worker.has_callbacks() {
                sent += harvest(&mut worker);
            }
            worker.unlock(&mut self.callbacks);
        }
        sent
    }
}

impl Engine {
    /// Takes in a batch from a link's RX queue. Returns how many frames that was, and when.
    #[inline(always)]
    pub(super) fn receive<const FROM_AFAR: bool>(
        &self,
        (link, rx): (&CountedLink, &dyn RxQueue),
        caller: Caller,
        harvest: &mut impl FnMut(&mut Worker) -> usize,
    ) -> Result<Option<(usize, Time)>, Busy> {
        let mut batch = Batch::new(self, link);
        let count = batch.take_in::<FROM_AFAR>(rx)?;
        if !batch.has_begun {
            return Ok(None);
        }
        batch.count(link.received, count);
        let sent = batch.answer(harvest);
        let now = batch.now;
        if caller == Caller::Program {
            self.nic().activity.moved(now, count.max(sent));
        }
        batch.callbacks.run(&self.workers);
        // Where no ACK may wait, another thread may have queued one and not yet made the system call.
        if sent > 0 || batch.must_flush || !self.nic().acks_may_wait() {
            self.flush_workers(batch.touched);
        }
        Ok(Some((count, now)))
    }

    /// `workers` has a bit for each.
    #[inline(never)]
    fn flush_workers(&self, mut workers: u8) {
        while workers != 0 {
            self.workers.flush(workers.trailing_zeros() as u8);
            workers &= workers - 1;
        }
    }

    #[inline(always)]
    fn dispatch<const FROM_AFAR: bool>(&self, bytes: &[u8], batch: &mut Batch) -> Result<(), Stat> {
        let checked =
            if FROM_AFAR { FrameView::check(bytes) } else { FrameView::check_envelope(bytes) };
        let frame = match checked {
            Ok(frame) => frame,
            Err(error) => return self.dispatch_other(error, bytes, batch),
        };
        self.nic().network.screen_source(batch.link, &frame)?;
        if !delivery::is_frame(frame.opcode()) {
            return self.dispatch_packet(&frame.spill(), bytes, batch);
        }
        let Ok(on_path) = PathFrame::parse(frame.packet()) else {
            cold_path();
            return Err(Stat::Malformed);
        };
        if frame.is_marked() {
            batch.answer_mark(&frame.spill());
        }
        let now = batch.now;
        batch.owner(on_path.dest_qp())?.receive_on_path(now, &frame, &on_path)
    }

    /// Takes what is no sound RoCE frame.
    #[cold]
    fn dispatch_other(&self, error: Error, bytes: &[u8], batch: &mut Batch) -> Result<(), Stat> {
        let event = match error {
            Error::NotRoce => {
                self.nic().network.receive_pause(batch.now, bytes, &self.nic().stats)?
            }
            Error::Icrc => return self.dispatch_translated(bytes, batch),
            _ => return Err(Stat::Malformed),
        };
        event.into_iter().for_each(|event| batch.callbacks.raise(event));
        Ok(())
    }

    /// Of the frames whose ICRC is wrong, it takes an echo that has come through NAT, to tell of that.
    fn dispatch_translated(&self, bytes: &[u8], batch: &mut Batch) -> Result<(), Stat> {
        let view = &FrameView::check_envelope(bytes).or(Err(Stat::BadIcrc))?;
        let frame = &view.frame().or(Err(Stat::BadIcrc))?;
        Echo::from_packet(&frame.packet)
            .filter(|it| echo::is_translated(frame, it))
            .ok_or(Stat::BadIcrc)?;
        self.nic().network.screen_source(batch.link, view)?;
        self.dispatch_datagram(view, bytes, batch)
    }

    /// Takes a frame that holds one packet, and is on no path.
    #[inline(never)]
    fn dispatch_packet(
        &self,
        view: &FrameView,
        bytes: &[u8],
        batch: &mut Batch,
    ) -> Result<(), Stat> {
        // Its answers may be queued at once, and by others than its worker.
        batch.must_flush = true;
        if let Some(signal) = OffloadSignal::of(view.opcode()) {
            cold_path();
            let (header, now) =
                (PathFrame::parse(view.packet()).or(Err(Stat::Malformed))?, batch.now);
            return batch.owner(header.dest_qp())?.receive_signal(now, signal, (view, &header));
        }
        let packet = PacketView::parse(view.packet()).or(Err(Stat::Malformed))?;
        let is_datagram = packet.service() == Some(Service::Ud);
        if is_datagram || packet.dest_qp() == rfx_wire::cm::QPN || view.is_multicast() {
            return self.dispatch_datagram(view, bytes, batch);
        }
        batch.deliver(packet.dest_qp(), view)
    }

    /// QP1 and UD queue pairs, which alone hear from any host, ignore all opcodes but UD's.
    #[inline(never)]
    fn dispatch_datagram(
        &self,
        view: &FrameView,
        bytes: &[u8],
        batch: &mut Batch,
    ) -> Result<(), Stat> {
        let frame = &view.frame().or(Err(Stat::Malformed))?;
        let (network, link) = (&self.nic().network, batch.link);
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
        if let Some(keep_alive) = KeepAlive::from_packet(&frame.packet) {
            let (arrived, is_admitted) =
                ((&frame.envelope, keep_alive), link.source != Source::Wire);
            return without_cancellation(|| {
                self.qp1.receive_keep_alive(
                    &self.workers,
                    arrived,
                    is_admitted,
                    &mut batch.callbacks,
                )
            });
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
            members.into_iter().for_each(|qpn| _ = batch.deliver(qpn, view));
            Ok(())
        } else if let Some(hello) = hello {
            self.deliver_hello(view, &hello, batch);
            Ok(())
        } else if let Some(echo) = Echo::from_packet(&frame.packet) {
            without_cancellation(|| self.echoes.receive(self.nic(), batch.now, frame, echo))
        } else if bth.dest_qp == rfx_wire::cm::QPN {
            without_cancellation(|| self.qp1.receive(&self.workers, frame, &mut batch.callbacks))
        } else {
            batch.deliver(bth.dest_qp, view)
        }
    }

    /// Whether the program has asked for a datagram, which then needs no firewall's consent.
    fn is_expected(&self, frame: &Frame) -> Result<bool, Stat> {
        let ip = &frame.envelope.ip;
        if ip.destination().is_multicast() {
            self.groups.members(ip.destination()).map(|_| false).ok_or(Stat::UnknownQp)
        } else if let Some(echo) = Echo::from_packet(&frame.packet) {
            Ok(self.echoes.awaits(&echo))
        } else if frame.packet.headers.bth.dest_qp == rfx_wire::cm::QPN {
            self.qp1.expects(frame)
        } else {
            Ok(self.nic().network.contacts.was_called(ip.source()))
        }
    }

    /// A hello comes to QP1, but is for one RC queue pair. The peer may be the first to connect, so
    /// one that finds no connection is not counted as dropped.
    #[cold]
    fn deliver_hello(&self, frame: &FrameView, hello: &Hello, batch: &mut Batch) {
        let Some(index) = self.workers.owner(hello.addressee()) else { return };
        let now = batch.now;
        let worker = batch.worker(index);
        if let Some(qp) = worker.find(hello.addressee())
            && let Some(state) = worker.qp(qp).filter(|state| state.data.kind == QpType::Rc)
        {
            let process = SocketAddr::new(frame.ip().source(), hello.presence_port);
            state.data.stopped_peer.on_hello(hello, process, state.data.av.as_ref());
            let _ = worker.receive(qp, now, frame);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::{Batch, Caller};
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
        let wire = &engine.nic().links().wire;
        assert!(Batch::new(engine, wire).take_in::<true>(wire.link.rx()).unwrap() > 0);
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
