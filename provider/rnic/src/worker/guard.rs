//! A queue pair that is being worked on, under its worker's lock.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use rfx_transport::{QueuePair as Transport, State, Status, Time};
use rfx_wire::{Bth, Envelope, Extension, FrameView, Ip, Operation, PacketView, Psn};

use super::{Attributes, Grh, QpEnv, QpState, QpType, Resources, Routes, Task};
use crate::counters::Stat;
use crate::memory::Regions;
use crate::network::AddressVector;
use crate::nic::Nic;
use crate::recorder::{Cause, Connection, Failure, PacketTrace};
use crate::sys::{self, contain, without_cancellation};

/// A timer that runs this late shows that the process has been stopped.
const STOPPED: Duration = Duration::from_secs(1);

pub(crate) struct QpGuard<'a> {
    pub transport: &'a mut Transport,
    pub env: QpEnv<'a>,
    /// `None` while a path is at work on the queue pair. Nothing can be sent then.
    pub(super) routes: Option<&'a mut Routes>,
}

impl<'a> QpGuard<'a> {
    #[inline]
    pub(super) fn new(
        state: &'a mut QpState,
        worker: &'a mut Resources,
        routes: Option<&'a mut Routes>,
        nic: &'a Nic,
        regions: &'a Regions,
        now: Time,
    ) -> Self {
        let QpState { transport, data: qp } = state;
        Self { transport, env: QpEnv { qp, worker, nic, regions, now }, routes }
    }

    #[inline(always)]
    pub fn step<T>(&mut self, step: impl FnOnce(&mut Transport, Time, &mut QpEnv) -> T) -> T {
        step(self.transport, self.env.now, &mut self.env)
    }

    /// Runs `work`, and has a flight record made if that fails the queue pair.
    #[inline(always)]
    pub(super) fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> thread::Result<T> {
        catch_unwind(AssertUnwindSafe(|| {
            let result = work(self);
            if self.env.qp.events.cause.is_some() {
                self.record();
            }
            result
        }))
    }

    /// Runs `work`, and then tells the worker what the queue pair is waiting for.
    #[inline(always)]
    pub(super) fn settled<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let result = work(self);
        self.settle();
        result
    }

    #[inline(always)]
    fn settle(&mut self) {
        self.set_timer();
        if self.env.qp.awaits_claim {
            self.settle_claim();
        }
    }

    /// As [`Self::settled`], for a caller that goes on to [`Worker::end_call`](super::Worker::end_call).
    ///
    /// A turn on the path sets the timer anyway, so a stream's is set only if no turn follows.
    #[inline(always)]
    pub(super) fn call<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let result = work(self);
        if self.transport.is_streaming() && !self.env.qp.awaits_claim {
            self.env.worker.owes_timer = Some(self.env.qp.id.key);
        } else {
            self.settle();
        }
        result
    }

    /// Fails the queue pair after a panic. If that panics too, it is cut off from the device.
    #[cold]
    pub(super) fn recover(&mut self) {
        let fail = |qp: &mut Self| {
            qp.step(|qp, _, env| qp.recover(env));
            qp.transmit();
        };
        if self.attempt(|qp| qp.settled(fail)).is_err() {
            let _ = self.attempt(|qp| qp.settled(|qp| qp.step(|qp, _, env| qp.hang_up(env))));
            contain(|| self.disconnect());
        }
        // The caller has lost its count of the frames that were sent, and may not flush them.
        self.env.worker.scheduler.await_thread(self.env.now);
    }

    /// Moves it onto or off a path, if its connection has changed.
    #[inline]
    pub(super) fn follow_path(&mut self) {
        if let Some(routes) = &mut self.routes {
            routes.update(self.transport, self.env.qp);
        }
    }

    /// Whether its peer is on another host.
    pub(super) fn is_remote(&self) -> bool {
        self.env.qp.av.is_some_and(|av| !av.is_loopback)
    }

    /// Takes a frame, or says why it is dropped.
    #[inline]
    pub(super) fn receive(&mut self, frame: &FrameView) -> Result<(), Stat> {
        let bytes = frame.packet();
        #[cfg(feature = "corruption")]
        let bytes = &*self.env.regions.corrupter.received(bytes);
        let packet = &PacketView::parse(bytes).or(Err(Stat::Malformed))?;
        self.answer_later();
        if self.env.qp.kind == QpType::Ud {
            self.env.qp.events.trace.note(self.env.now, false, bytes);
            self.receive_datagram(&frame.envelope(), packet);
            return Ok(());
        }
        let av = self.env.qp.av.as_mut().ok_or(Stat::UnknownQp)?;
        if !frame.answers(&av.envelope.ip) {
            return Err(Stat::ForeignSource);
        }
        av.hear(self.env.nic.links().in_use.kind, frame);
        self.env.qp.events.trace.note(self.env.now, false, bytes);
        self.env.qp.local_peer.on_frame();
        if frame.is_marked() {
            self.answer_mark(packet.opcode());
        }
        self.step(|qp, now, env| qp.receive(now, env, packet));
        // A frame of the path that a hello has opened may come in the same batch.
        self.follow_path();
        // Requests behind a READ wait for its response, so that is not left to the batch's end.
        if packet.has(Extension::Atomic) || packet.operation() == Some(Operation::ReadRequest) {
            self.transmit();
        }
        Ok(())
    }

    #[inline(never)]
    fn receive_datagram(&mut self, envelope: &Envelope, packet: &PacketView) {
        let headers_len = Bth::LEN + if packet.has(Extension::Immediate) { 12 } else { 8 };
        let grh = envelope.grh(headers_len + packet.payload.len().next_multiple_of(4));
        self.env.qp.grh = Some(if let Ip::V4 { .. } = envelope.ip { Grh::Ipv4 } else { Grh::Ipv6 });
        self.step(|qp, now, env| qp.receive_datagram(now, env, packet, &grh));
    }

    /// Answers its timer. A peer's silence makes the monitor check the way to it.
    pub(super) fn on_timer(&mut self) -> usize {
        let QpEnv { qp, worker, nic, now, .. } = &mut self.env;
        if qp.timer != Time::NEVER && qp.timer + STOPPED < *now {
            self.transport.on_resumed(*now);
        }
        let may_be_resetting =
            || nic.network.reset.is_stalled(*now) && self.transport.answer_is_overdue(*now);
        // While our own link is down no retry can succeed, so the timer waits for its return.
        if qp.next_hop.is_some() && (nic.network.has_outage.load(Relaxed) || may_be_resetting()) {
            worker.scheduler.parked.push(qp.id.key);
            return 0;
        }
        if let Some(until) = nic.network.reset.settling(*now)
            && qp.next_hop.is_some()
            && self.transport.answer_is_overdue(*now)
        {
            self.transport.postpone_retries(*now, until);
        }
        qp.av.iter_mut().for_each(|av| av.on_timer(nic.links().in_use.kind));
        let timeouts = worker.counts.get(Stat::Timeout);
        let sent = self.on_timeout();
        let QpEnv { qp, worker, nic, .. } = &self.env;
        if let Some(hop) =
            qp.next_hop.as_ref().filter(|_| worker.counts.get(Stat::Timeout) != timeouts)
        {
            nic.network.doubt(hop);
        }
        sent
    }

    pub(super) fn on_timeout(&mut self) -> usize {
        // A timer that is still ahead was set after the one that is calling, and stays.
        if self.env.qp.timer <= self.env.now {
            self.env.qp.take_timer();
        }
        self.follow_path();
        self.wait_for_stopped_peer();
        if let Some(routes) = &mut self.routes {
            routes.paths.on_timeout(self.env.now, self.transport, &mut self.env);
            // It may have set its path's timer for a probe.
            self.transport.path().into_iter().for_each(|id| routes.mark_due(id));
        }
        self.transmit_patiently()
    }

    fn wait_for_stopped_peer(&mut self) {
        let QpEnv { qp, worker, nic, now, .. } = &mut self.env;
        let Some(av) = qp.av.filter(|_| self.transport.answer_is_overdue(*now)) else { return };
        if !av.is_loopback {
            qp.stopped_peer.on_overdue(*now, self.transport, &av, &nic.network);
        } else if let Some(unread) = nic.links().local.link.tx(worker.index).unread(av.remote.get())
            && let Some(until) = qp.local_peer.on_overdue(*now, unread)
        {
            self.transport.postpone_retries(*now, until);
        }
    }

    /// Gives it its peer's address, which the monitor then keeps up to date.
    pub fn set_address(&mut self, mut av: AddressVector) {
        let QpEnv { qp, nic, .. } = &mut self.env;
        qp.next_hop = nic.network.follow_connection(&mut av, self.transport.params.mtu);
        qp.av = Some(av);
        self.transport.set_path_end(self.routes.as_ref().and_then(|routes| routes.end(&av)));
    }

    /// Lets go of a connection that has been hung up on.
    pub fn disconnect(&mut self) {
        let Self { transport, env: QpEnv { qp, worker, now, .. }, routes } = self;
        routes.iter_mut().for_each(|routes| routes.remove(transport));
        (qp.av, qp.next_hop, qp.local_peer) = Default::default();
        qp.datagrams.clear();
        qp.receive_cq.change(&mut worker.cqs, |cq| {
            cq.arrivals.remove(&qp.arrivals);
            qp.receive_cq.publish_arrivals(cq);
            // Once the connection is gone, nobody could say whether a held receive stands.
            cq.completions.edit(&qp.receives, |cqe| {
                let seq = std::mem::take(&mut cqe.held);
                if seq != 0 && !transport.is_committed(seq) {
                    cqe.flush();
                }
            });
        });
        worker.scheduler.move_timer(Task::Qp(qp.id.key), *now, qp.take_timer(), None);
    }

    /// Forgets all that belonged to the last connection, its completions included.
    pub fn forget(&mut self) {
        self.disconnect();
        let QpEnv { qp, worker, .. } = &mut self.env;
        qp.send_cq.discard(&mut worker.cqs, &qp.sends);
        qp.receive_cq.discard(&mut worker.cqs, &qp.receives);
        qp.attributes = Attributes::default();
        (qp.events.failure, qp.events.recorded) = (None, false);
        qp.events.trace = PacketTrace::default();
        qp.first_psn = Psn::new(sys::random());
        if let Some(retries) = qp.set_retries.take() {
            let mut settings = self.transport.commit_settings();
            (settings.peer_retry_cnt, settings.peer_rnr_retry) = retries;
            // They were accepted before.
            let _ = self.step(|qp, now, env| qp.set_commit_settings(now, env, settings));
        }
    }

    /// Has a flight record made, unless what went wrong is part of a working connection's life.
    #[cold]
    fn record(&mut self) {
        let QpEnv { qp, worker, nic, now, .. } = &mut self.env;
        let Some(cause) = qp.events.cause.take() else { return };
        if cause.name == Cause::of_status(Status::RetryExceeded).name {
            worker.callbacks.wake(qp.events.on_giving_up.take());
        }
        if self.transport.state() != State::Error
            || std::mem::replace(&mut qp.events.recorded, true)
        {
            return;
        }
        let connection = Connection {
            service: format!("{:?}", qp.kind).to_lowercase(),
            address: qp.av.map(|av| av.envelope.ip.source()),
            qpn: qp.qpn.get(),
            peer: qp.av.map(|av| av.envelope.ip.destination()),
            peer_qpn: qp.av.map(|av| av.remote.get()),
        };
        without_cancellation(|| {
            nic.recorder.submit(Failure {
                connection: Some(connection),
                packets: qp.events.trace.headers(*now),
                counters: Some(nic.counters()),
                ..Failure::now(cause.explained(self.transport.ending_reason()))
            });
        });
    }

    /// A queue pair with no message left to place must not keep others waiting behind it.
    #[cold]
    fn settle_claim(&mut self) {
        let QpEnv { qp, worker, now, .. } = &mut self.env;
        if let Some(srq) = qp.srq.as_ref().filter(|_| !self.transport.has_backlog()) {
            qp.awaits_claim = false;
            srq.claims.stop_waiting(qp.id, |called| worker.resume(called, *now));
        }
    }

    #[inline(always)]
    pub(super) fn set_timer(&mut self) {
        if let Some(deadline) = self.transport.deadline()
            && deadline < self.env.qp.timer
        {
            self.move_timer(deadline);
        }
    }

    #[cold]
    #[inline(never)]
    fn move_timer(&mut self, to: Time) {
        let QpEnv { qp, worker, now, .. } = &mut self.env;
        worker.scheduler.move_timer(Task::Qp(qp.id.key), *now, qp.take_timer(), Some(to));
        qp.timer = to;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::time::Duration;

    use crate::rig::Side;
    use crate::{CommitMode, Features};

    #[test]
    fn a_call_that_leads_to_no_turn_on_the_path_still_sets_the_timer() {
        let (a, b) = Side::pair(Features::default(), 1);
        b.qps[0].set_commit_mode(CommitMode::Explicit).unwrap();
        a.write_to(&b);
        b.take_in();
        let timer = || {
            let timer = b.engine().workers.inspect(b.qp(0), |qp| {
                assert!(qp.transport.is_streaming());
                qp.data.timer
            });
            timer.unwrap()
        };
        let before = timer();
        b.qps[0].change_commit_settings(|it| it.hold_limit = Duration::from_millis(1)).unwrap();
        assert!(timer() < before);
    }
}
