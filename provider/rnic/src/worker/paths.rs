//! Running a worker's paths: their frames in and out, and their timers.

use std::mem::replace;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rfx_transport::{Counter, Path, PathHost, PathId, QueuePair as Transport, Time};
use rfx_wire::delivery::{Chunk, DATA, Header};
use rfx_wire::{Envelope, Frame, ICRC_LEN, Mtu, Qpn};
use slotmap::SlotMap;

use super::routes::Route;
use super::scheduler::Task;
use super::transmit::{TURN, TURN_BYTES, build_frames};
use super::{QpEnv, QpGuard, QpKey, QpState, Resources, Worker};
use crate::counters::Stat;
use crate::id_table::IdTable;
use crate::memory::Regions;
use crate::nic::Nic;
use crate::port::{ETHERNET_HEADER, frame_len};

/// The UDP source ports of RoCEv2 have these bits set.
const SOURCE_PORTS: u16 = 0xc000;

/// The rest of a worker, as a path sees it.
struct PathEnv<'a> {
    qps: &'a mut SlotMap<QpKey, Box<QpState>>,
    by_number: &'a IdTable<QpKey>,
    worker: &'a mut Resources,
    nic: &'a Nic,
    regions: &'a Regions,
    now: Time,
    /// The queue pairs are being given chunks, and will have to answer them.
    is_receiving: bool,
    credit: u16,
    /// Those that have panicked. They fail once the path is done, since that sends packets.
    panicked: Vec<QpKey>,
}

impl PathHost for PathEnv<'_> {
    type Host<'a> = QpEnv<'a>;

    #[inline]
    fn visit<T>(
        &mut self,
        qpn: Qpn,
        work: impl FnOnce(&mut Transport, &mut QpEnv) -> T,
    ) -> Option<T> {
        let Some(&key) = self.by_number.get(qpn.get()).filter(|key| !self.panicked.contains(key))
        else {
            self.worker.counts.add(Stat::UnknownQp, self.is_receiving.into());
            return None;
        };
        let state = self.qps.get_mut(key)?;
        let mut qp = QpGuard::new(state, self.worker, None, self.nic, self.regions, self.now);
        let result = catch_unwind(AssertUnwindSafe(|| {
            if self.is_receiving {
                qp.answer_later();
            } else {
                qp.begin_turn();
            }
            let result = work(qp.transport, &mut qp.env);
            if !self.is_receiving {
                qp.end_turn_on_path();
            }
            result
        }));
        result
            .map_err(|panic| {
                self.panicked.push(key);
                self.worker.callbacks.record(panic);
            })
            .ok()
    }

    #[inline]
    fn credit(&mut self) -> u16 {
        self.credit
    }

    fn count(&mut self, counter: Counter) {
        self.worker.counts.add(counter.into(), 1);
    }
}

impl PathEnv<'_> {
    /// Queues one turn of frames on the link, and leaves any more to the scheduler.
    #[inline]
    fn take_turn(&mut self, id: PathId, path: &mut Path, route: &mut Route) -> usize {
        let (mut sent, mut limit) = (0, TURN);
        loop {
            let (frames, has_more) = self.transmit(path, route, limit);
            sent += frames;
            if !has_more {
                return sent;
            }
            // The program may exit once it has seen a message, so its ACK waits for no later turn.
            if route.link_was_full || !path.has_answers() {
                break;
            }
            limit = 1;
        }
        if !replace(&mut route.is_ready, true) {
            self.worker.scheduler.send_later(Task::Path(id), self.now);
        }
        sent
    }

    /// Queues up to `limit` frames. Returns how many, and whether the path has more.
    #[inline]
    fn transmit(&mut self, path: &mut Path, route: &mut Route, limit: usize) -> (usize, bool) {
        let (nic, now, av) = (self.nic, self.now, &route.av);
        let offset = av.envelope.packet_offset();
        let tag = av.envelope.ip_offset() - ETHERNET_HEADER;
        let max_len = usize::from(av.max_frame).min(path.peer_max_frame() + tag);
        let max_len = max_len.max(frame_len(Mtu::B256));
        let limit =
            if nic.network.pauses.hold(av, now) { 0 } else { limit.min(TURN_BYTES / max_len) };
        self.credit = self.worker.credits.share(nic, now, &mut route.counted);

        let (link, mut has_more) = (&nic.links().wire, true);
        let (queue, peer) = (link.link.tx(self.worker.index), path.peer());
        let mut build = |frame: &mut [u8]| {
            let packet = &mut frame[offset..max_len - ICRC_LEN];
            let len = has_more.then(|| path.transmit(now, self, packet)).flatten();
            has_more = len.is_some() && path.has_frames();
            #[cfg(feature = "corruption")]
            self.regions.corrupter.sending(&mut packet[..len?]);
            let source_port = av.envelope.source_port.wrapping_add(path.reroutes()) | SOURCE_PORTS;
            let envelope = Envelope { source_port, ..av.envelope };
            Some(envelope.ecn_capable(path.is_ecn_capable()).seal(frame, len?))
        };
        let sent =
            if limit > 0 { build_frames(queue, peer, max_len, limit, &mut build) } else { 0 };
        self.worker.counts.add(link.sent, sent);
        route.link_was_full = has_more && sent < limit.max(1);
        (sent, has_more)
    }
}

impl Worker {
    /// Runs `work` on a path that still exists. A panic of the path's own fails its queue pairs.
    #[inline]
    fn with_path<T>(
        &mut self,
        id: PathId,
        now: Time,
        work: impl FnOnce(&mut Path, &mut Route, &mut PathEnv) -> T,
    ) -> Option<T> {
        let (path, route) = self.routes.both(id)?;
        let mut env = PathEnv {
            qps: &mut self.qps,
            by_number: &self.by_number,
            worker: &mut self.resources,
            nic: &self.nic,
            regions: &self.regions,
            now,
            is_receiving: false,
            credit: 0,
            panicked: Vec::new(),
        };
        let result = catch_unwind(AssertUnwindSafe(|| work(path, route, &mut env)));
        let panicked = env.panicked;
        if result.is_err() || !panicked.is_empty() {
            self.recover_path(result.is_err().then_some(id), panicked, now);
        }
        result.map_err(|panic| self.resources.callbacks.record(panic)).ok()
    }

    /// Fails the queue pairs that have `panicked`, and all those of a `broken` path, which goes.
    #[cold]
    fn recover_path(&mut self, broken: Option<PathId>, mut panicked: Vec<QpKey>, now: Time) {
        for (key, qp) in &mut self.qps {
            if broken.is_some() && qp.transport.path() == broken {
                self.routes.remove(&mut qp.transport);
                panicked.extend((!panicked.contains(&key)).then_some(key));
            }
        }
        panicked.into_iter().for_each(|key| _ = self.serve(key, now, |qp| qp.recover()));
    }

    /// Gives a frame to its path, or says why it is dropped. Call [`Self::answer`] after the batch.
    #[inline]
    pub fn receive_on_path(&mut self, now: Time, frame: &Frame) -> Result<(), Stat> {
        let packet = &frame.packet;
        #[cfg(feature = "corruption")]
        let payload = &*self.regions.corrupter.received(packet);
        #[cfg(feature = "corruption")]
        let packet = &rfx_wire::Packet { payload, ..*packet };
        let (header, body) = Header::parse(packet).map_err(|_| Stat::from(Counter::Malformed))?;
        let bth = &packet.headers.bth;
        let chunks = if bth.opcode == DATA { body } else { &[] };
        let id = self.routes.paths.find(&header).filter(|_| bth.dest_qp == self.routes.qpn);
        let Some((id, route)) = id.and_then(|id| Some((id, self.routes.get(id)?))) else {
            self.refuse_chunks(now, frame, chunks);
            return Err(Stat::UnknownQp);
        };
        if !route.av.is_answered_by(&frame.envelope) {
            return Err(Stat::ForeignSource);
        }
        if !bth.in_default_partition() {
            return Err(Stat::BadPkey);
        }
        if frame.envelope.is_marked() {
            self.answer_marked_frame(now, frame, chunks);
        }
        self.routes.mark_due(id);
        self.with_path(id, now, |path, _, env| {
            env.is_receiving = true;
            path.receive(now, env, bth.opcode, (&header, body));
        });
        Ok(())
    }

    /// The sender of a frame that is for no path may have missed the hellos after a reset.
    #[cold]
    fn refuse_chunks(&mut self, now: Time, frame: &Frame, chunks: &[u8]) {
        for chunk in Chunk::all(chunks).flatten() {
            self.serve_peer_of(chunk.qpn, now, frame, |qp| {
                qp.transport.renegotiate(now);
                qp.answer_later();
            });
        }
    }

    /// The mark is laid to the queue pair that has most of the frame.
    #[cold]
    fn answer_marked_frame(&mut self, now: Time, frame: &Frame, chunks: &[u8]) {
        match Chunk::all(chunks).flatten().max_by_key(|chunk| chunk.bytes.len()) {
            Some(chunk) => self.serve_peer_of(chunk.qpn, now, frame, |qp| qp.answer_mark(frame)),
            None => self.counts().add(Counter::Marked.into(), 1),
        }
    }

    /// Runs `work` on queue pair `qpn`, if `frame` came from its peer's host.
    fn serve_peer_of(
        &mut self,
        qpn: Qpn,
        now: Time,
        frame: &Frame,
        work: impl FnOnce(&mut QpGuard),
    ) {
        let Some(qp) = self.find(qpn) else { return };
        self.serve(qp.key, now, |qp| {
            if qp.env.qp.av.is_some_and(|av| av.is_answered_by(&frame.envelope)) {
                work(qp);
            }
        });
    }

    /// Gives a turn to each path that has been given something, and returns how many frames that
    /// has sent. Every call that may have had a queue pair transmit ends with this.
    #[inline]
    pub(super) fn send_on_paths(&mut self, now: Time) -> usize {
        let mut sent = 0;
        while let Some(id) = self.routes.due.pop() {
            let turn = self.with_path(id, now, |path, route, env| {
                route.is_due = false;
                let sent = if path.has_frames() { env.take_turn(id, path, route) } else { 0 };
                let is_sooner = |&at: &Time| route.timer.is_none_or(|set| at < set);
                if let Some(at) = path.deadline().filter(is_sooner) {
                    let set = route.timer.replace(at);
                    env.worker.scheduler.move_timer(Task::Path(id), now, set, Some(at));
                }
                sent
            });
            sent += turn.unwrap_or(0);
        }
        sent
    }

    /// The ready list has come to a path.
    pub(super) fn resume_path(&mut self, id: PathId) {
        if let Some((_, route)) = self.routes.both(id) {
            route.is_ready = false;
            self.routes.mark_due(id);
        }
    }

    pub(super) fn on_path_timer(&mut self, id: PathId, now: Time) {
        self.with_path(id, now, |path, route, env| {
            // A timer that is still ahead was set after the one that is calling, and stays.
            route.timer.take_if(|at| *at <= now);
            path.on_timeout(now, env);
        });
        self.routes.mark_due(id);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use crate::rig::Side;
    use crate::{Attributes, Features, State};

    /// How many queue pairs each of the worker's paths has.
    fn paths(side: &Side) -> Vec<usize> {
        let worker = side.engine().workers.lock(side.qp(0).worker);
        let paths = &worker.routes.paths;
        paths.ids().map(|id| paths[id].state().queue_pairs).collect()
    }

    fn frames(side: &Side) -> u64 {
        side.engine().nic().counters().get("local_tx_frames").unwrap()
    }

    #[test]
    fn queue_pairs_share_a_path_and_its_frames() {
        let (a, b) = Side::pair(Features::default(), 10);
        assert_eq!((paths(&a), paths(&b)), (vec![10], vec![10]));
        a.write_to(&b);
        let before = frames(&b);
        b.take_in();
        assert_eq!((frames(&b) - before, a.completed()), (1, 10));
    }

    #[test]
    fn a_path_goes_with_its_last_queue_pair_and_comes_back_while_the_peer_has_kept_its_own() {
        let (mut a, mut b) = Side::pair(Features::default(), 2);
        a.write_to(&b);
        assert_eq!((b.completed(), a.completed()), (0, 2));
        a.qps.truncate(1);
        assert_eq!(paths(&a), [1]);
        a.qps[0]
            .modify(&Attributes { state: Some(State::Reset), ..Attributes::default() })
            .unwrap();
        assert_eq!((paths(&a), paths(&b)), (vec![], vec![2]));

        let (near, far) = (&a.qps[0], b.add_qp());
        near.connect(&far.endpoint()).unwrap();
        far.connect(&near.endpoint()).unwrap();
        while a.take_in() + b.take_in() > 0 {}
        assert_eq!((paths(&a), paths(&b)), (vec![1], vec![3]));
        a.write_to(&b);
        assert_eq!((b.completed(), a.completed()), (0, 1));
    }

    #[test]
    fn queue_pairs_whose_marks_differ_get_different_ends() {
        let (a, _b) = Side::pair(Features::default(), 1);
        let mut worker = a.engine().workers.lock(a.qp(0).worker);
        let av = worker.qp(a.qp(0)).unwrap().data.av.unwrap();
        let mut others = [av; 3];
        others[0].envelope.source_port ^= 1;
        others[1].envelope.traffic_class = 0x68;
        others[2].envelope.vlan = Some(3 << 13);
        let shared = others.map(|other| worker.routes.end(&other) == worker.routes.end(&av));
        assert_eq!(shared, [true, false, false]);
    }
}
