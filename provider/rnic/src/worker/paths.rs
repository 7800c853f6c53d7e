//! Running a worker's paths: their frames in and out, and their timers.

use std::any::Any;
use std::hint::cold_path;
use std::mem::{forget, replace, take};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rfx_transport::{Counter, Path, PathHost, PathId, QueuePair as Transport, Time};
use rfx_wire::delivery::{Chunk, DATA, Header};
use rfx_wire::{FrameView, Opcode, Packet, Qpn};
use slotmap::SlotMap;

use super::routes::{Due, Framing, NEVER, Panics, Route, Routes};
use super::scheduler::Task;
use super::{QpEnv, QpGuard, QpKey, QpState, Resources, Worker};
use crate::counters::Stat;
use crate::id_table::IdTable;
use crate::memory::Regions;
use crate::network::AddressVector;
use crate::nic::Nic;

type Panic = Box<dyn Any + Send>;

/// The rest of a worker, as a path sees it.
///
/// While it is `RECEIVING`, the queue pairs are being given chunks, and will have to answer them.
struct PathEnv<'a, const RECEIVING: bool> {
    qps: &'a mut SlotMap<QpKey, Box<QpState>>,
    by_number: &'a IdTable<QpKey>,
    worker: &'a mut Resources,
    nic: &'a Nic,
    regions: &'a Regions,
    panics: &'a mut Panics,
    now: Time,
}

impl<const RECEIVING: bool> PathHost for PathEnv<'_, RECEIVING> {
    type Host<'a> = QpEnv<'a>;

    #[inline(always)]
    fn visit<T>(
        &mut self,
        qpn: Qpn,
        work: impl FnOnce(&mut Transport, &mut QpEnv) -> T,
    ) -> Option<T> {
        if RECEIVING { self.serve_apart(qpn, work) } else { self.serve(qpn, work) }
    }

    #[inline]
    fn credit(&mut self) -> u16 {
        self.worker.credits.share()
    }

    fn count(&mut self, counter: Counter) {
        self.worker.counts.add(counter.into(), 1);
    }
}

impl<const RECEIVING: bool> PathEnv<'_, RECEIVING> {
    /// Where `catch_unwind` is inlined into the loop over a frame's chunks, the compiler looks up the
    /// thread's panic count ahead of the loop, whether or not anything panics.
    #[inline(never)]
    fn serve_apart<T>(
        &mut self,
        qpn: Qpn,
        work: impl FnOnce(&mut Transport, &mut QpEnv) -> T,
    ) -> Option<T> {
        self.serve(qpn, work)
    }

    #[inline(always)]
    fn serve<T>(
        &mut self,
        qpn: Qpn,
        work: impl FnOnce(&mut Transport, &mut QpEnv) -> T,
    ) -> Option<T> {
        let Some(&key) = self.by_number.get(qpn.get()).filter(|&&key| !self.has_panicked(key))
        else {
            cold_path();
            self.worker.counts.add(Stat::UnknownQp, RECEIVING.into());
            return None;
        };
        let state = self.qps.get_mut(key)?;
        let mut qp = QpGuard::new(state, self.worker, None, self.nic, self.regions, self.now);
        let result = catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || {
                if RECEIVING {
                    qp.answer_later();
                } else {
                    qp.begin_turn();
                }
                let result = work(qp.transport, &mut qp.env);
                if !RECEIVING {
                    qp.end_turn_on_path();
                }
                result
            },
        ));
        result
            .map_err(|panic| {
                cold_path();
                self.panics.qps.push(key);
                self.worker.callbacks.record(panic);
            })
            .ok()
    }

    #[inline(always)]
    fn has_panicked(&self, key: QpKey) -> bool {
        !self.panics.qps.is_empty() && {
            cold_path();
            self.panics.qps.contains(&key)
        }
    }
}

impl PathEnv<'_, false> {
    /// Queues one turn of frames on the link, and leaves any more to the scheduler.
    #[inline(always)]
    fn take_turn(&mut self, id: PathId, path: &mut Path, route: &mut Route) -> usize {
        let (nic, now) = (self.nic, self.now);
        let Route { av, framing, .. } = route;
        let framing = framing.get_or_insert_with(|| Framing::new(av, path));
        self.worker.credits.note_use(nic, now, &mut route.recount_at);
        let is_paused = nic.network.pauses.is_paused(framing.priority, now);
        let mut turn = Turn { env: self, path, av, framing, has_more: true, panic: None };
        // Most turns are one frame, and the link need not find a buffer for a second.
        let sent = if is_paused { 0 } else { turn.transmit(1) };
        route.link_was_full = false;
        if !turn.has_more {
            // It is `None`, which the compiler cannot see.
            forget(turn.panic);
            return sent;
        }
        let sent = turn.go_on(sent, &mut route.link_was_full);
        if turn.has_more && !replace(&mut route.is_ready, true) {
            turn.env.worker.scheduler.send_later(Task::Path(id), now);
        }
        sent
    }
}

/// A path that is sending.
struct Turn<'a, 'env> {
    env: &'a mut PathEnv<'env, false>,
    path: &'a mut Path,
    av: &'a AddressVector,
    framing: &'a mut Framing,
    /// It stays true after a panic.
    has_more: bool,
    /// It waits until the link has taken back the room that it had set aside for the frame.
    panic: Option<Panic>,
}

impl Turn<'_, '_> {
    /// Queues up to `limit` frames, and returns how many.
    #[inline(always)]
    fn transmit(&mut self, limit: usize) -> usize {
        let link = &self.env.nic.links().wire;
        let (queue, peer) = (link.link.tx(self.env.worker.index), self.path.peer());
        let sent =
            queue.transmit(peer.get(), self.framing.max_len, limit, &mut |frame| self.build(frame));
        self.env.worker.counts.add(link.sent, sent);
        sent
    }

    #[inline(never)]
    fn build(&mut self, frame: &mut [u8]) -> Option<usize> {
        if !self.has_more {
            return None;
        }
        let build = AssertUnwindSafe(
            #[inline(always)]
            || {
                let packet = self.framing.packet(frame);
                let Some(len) = self.path.transmit(self.env.now, self.env, packet) else {
                    self.has_more = false;
                    return None;
                };
                #[cfg(feature = "corruption")]
                self.env.regions.corrupter.sending(&mut packet[..len]);
                let len = self.framing.seal(self.av, self.path, frame, len);
                self.has_more = self.path.has_frames();
                Some(len)
            },
        );
        catch_unwind(build).map_err(|panic| self.panic = Some(panic)).ok()?
    }

    /// Sends the rest of a turn that has had `sent` frames, and returns how many that makes.
    #[inline(never)]
    fn go_on(&mut self, mut sent: usize, link_was_full: &mut bool) -> usize {
        let mut allowed = 1;
        loop {
            if let Some(panic) = self.panic.take() {
                resume_unwind(panic);
            }
            *link_was_full = self.has_more && sent < allowed;
            // The program may exit once it has seen a message, so its ACK waits for no later turn.
            let is_spent = sent >= self.framing.turn && !self.path.has_answers();
            if !self.has_more || *link_was_full || is_spent {
                return sent;
            }
            allowed = self.framing.turn.max(sent + 1);
            sent += self.transmit(allowed - sent);
        }
    }
}

fn chunks(opcode: Opcode, body: &[u8]) -> impl Iterator<Item = Chunk<'_>> {
    Chunk::all(if opcode == DATA { body } else { &[] }).flatten()
}

impl Worker {
    /// Runs `work` on a path that still exists. If it panics, call [`Self::recover_paths`].
    #[inline(always)]
    fn with_path<T, const RECEIVING: bool>(
        &mut self,
        id: PathId,
        now: Time,
        work: impl FnOnce(&mut Path, &mut Route, &mut Due, &mut PathEnv<RECEIVING>) -> T,
    ) -> Option<T> {
        let Routes { paths, routes, due, panics, .. } = &mut self.routes;
        let (path, route) = (paths.get_mut(id)?, routes.get_mut(id.index())?.as_mut()?);
        panics.path = Some(id);
        let mut env = PathEnv {
            qps: &mut self.qps,
            by_number: &self.by_number,
            worker: &mut self.resources,
            nic: &self.nic,
            regions: &self.regions,
            panics,
            now,
        };
        let result = work(path, route, due, &mut env);
        self.routes.panics.path = None;
        if !self.routes.panics.qps.is_empty() {
            self.recover_paths(now);
        }
        Some(result)
    }

    /// As [`Self::with_path`], for `work` that may send. It sees to a panic itself.
    #[inline(always)]
    fn serve_path<T>(
        &mut self,
        id: PathId,
        now: Time,
        work: impl FnOnce(&mut Path, &mut Route, &mut Due, &mut PathEnv<false>) -> T,
    ) -> Option<T> {
        catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || self.with_path(id, now, work),
        ))
        .unwrap_or_else(|panic| {
            self.resources.callbacks.record(panic);
            self.recover_paths(now);
            None
        })
    }

    /// Fails the queue pairs that have panicked under a path. A path that has panicked itself goes,
    /// and all its queue pairs fail.
    #[cold]
    pub fn recover_paths(&mut self, now: Time) {
        let Panics { qps: mut panicked, path: broken } = take(&mut self.routes.panics);
        for (key, qp) in &mut self.qps {
            if broken.is_some() && qp.transport.path() == broken {
                self.routes.remove(&mut qp.transport);
                panicked.extend((!panicked.contains(&key)).then_some(key));
            }
        }
        panicked.into_iter().for_each(|key| _ = self.serve(key, now, |qp| qp.recover()));
    }

    /// Gives a frame to its path, or says why it is dropped. Call [`Self::answer`] after the batch,
    /// and [`Self::recover_paths`] at once if this panics.
    #[inline(always)]
    pub fn receive_on_path(
        &mut self,
        now: Time,
        frame: &FrameView,
        packet: &Packet,
    ) -> Result<(), Stat> {
        #[cfg(feature = "corruption")]
        let payload = &*self.regions.corrupter.received(packet);
        #[cfg(feature = "corruption")]
        let packet = &Packet { payload, ..*packet };
        let (header, body) = Header::parse(packet).map_err(|_| Stat::from(Counter::Malformed))?;
        let bth = packet.headers.bth;
        let id = self.routes.paths.find(&header).filter(|_| bth.dest_qp == self.routes.qpn);
        let Some(id) = id else {
            self.refuse_chunks(now, &frame.spill(), bth.opcode, body);
            return Err(Stat::UnknownQp);
        };
        if frame.is_marked() && bth.in_default_partition() {
            self.answer_marked_frame(now, id, &frame.spill(), bth.opcode, body);
        }
        let taken = self.with_path::<_, true>(
            id,
            now,
            #[inline(always)]
            |path, route, due, env| {
                if !frame.answers(&route.av.envelope.ip) {
                    cold_path();
                    return Err(Stat::ForeignSource);
                }
                if !bth.in_default_partition() {
                    cold_path();
                    return Err(Stat::BadPkey);
                }
                path.receive(now, env, bth.opcode, (&header, body));
                if !route.is_due && (path.has_frames() || route.sooner_deadline(path).is_some()) {
                    due.add(id, route);
                }
                Ok(())
            },
        );
        taken.unwrap_or(Err(Stat::UnknownQp))
    }

    /// The sender of a frame that is for no path may have missed the hellos after a reset.
    #[cold]
    fn refuse_chunks(&mut self, now: Time, frame: &FrameView, opcode: Opcode, body: &[u8]) {
        for chunk in chunks(opcode, body) {
            self.serve_peer_of(chunk.qpn, now, frame, |qp| {
                qp.transport.renegotiate(now);
                qp.answer_later();
            });
        }
    }

    /// The mark is laid to the queue pair that has most of the frame.
    #[cold]
    fn answer_marked_frame(
        &mut self,
        now: Time,
        id: PathId,
        frame: &FrameView,
        opcode: Opcode,
        body: &[u8],
    ) {
        if !self.routes.get(id).is_some_and(|route| frame.answers(&route.av.envelope.ip)) {
            return;
        }
        match chunks(opcode, body).max_by_key(|chunk| chunk.bytes.len()) {
            Some(chunk) => self.serve_peer_of(chunk.qpn, now, frame, |qp| {
                _ = frame.parse_with(|frame| qp.answer_mark(frame))
            }),
            None => self.counts().add(Counter::Marked.into(), 1),
        }
    }

    /// Runs `work` on queue pair `qpn`, if `frame` came from its peer's host.
    fn serve_peer_of(
        &mut self,
        qpn: Qpn,
        now: Time,
        frame: &FrameView,
        work: impl FnOnce(&mut QpGuard),
    ) {
        let Some(qp) = self.find(qpn) else { return };
        self.serve(qp.key, now, |qp| {
            if qp.env.qp.av.is_some_and(|av| frame.answers(&av.envelope.ip)) {
                work(qp);
            }
        });
    }

    /// Gives a turn to each path that has been given something, and returns how many frames that
    /// has sent. Every call that may have had a queue pair transmit ends with this.
    #[inline(always)]
    pub(super) fn send_on_paths(&mut self, now: Time) -> usize {
        let mut sent = 0;
        while let Some(id) = self.routes.due.pop() {
            sent += self.send_on_path(id, now);
        }
        sent
    }

    #[inline(never)]
    fn send_on_path(&mut self, id: PathId, now: Time) -> usize {
        let turn = self.serve_path(
            id,
            now,
            #[inline(always)]
            |path, route, _, env| {
                route.is_due = false;
                let sent = if path.has_frames() { env.take_turn(id, path, route) } else { 0 };
                if let Some(at) = route.sooner_deadline(path) {
                    let set = Some(replace(&mut route.timer, at)).filter(|&set| set != NEVER);
                    env.worker.scheduler.move_timer(Task::Path(id), now, set, Some(at));
                }
                sent
            },
        );
        turn.unwrap_or(0)
    }

    /// The ready list has come to a path.
    pub(super) fn resume_path(&mut self, id: PathId) {
        if let Some(Some(route)) = self.routes.routes.get_mut(id.index()) {
            route.is_ready = false;
            self.routes.due.add(id, route);
        }
    }

    pub(super) fn on_path_timer(&mut self, id: PathId, now: Time) {
        self.serve_path(id, now, |path, route, _, env| {
            // A timer that is still ahead was set after the one that is calling, and stays.
            if route.timer <= now {
                route.timer = NEVER;
            }
            path.on_timeout(now, env);
        });
        self.routes.mark_due(id);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use rfx_wire::{Frame, Ip};

    use crate::memory::Corrupter;
    use crate::rig::Side;
    use crate::{Attributes, Features, Site, State, Work};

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
    fn a_panic_while_a_frame_is_built_fails_the_paths_queue_pairs() {
        let (a, b) = Side::pair(Features::default(), 2);
        let corrupter = Corrupter::new(Site::Sending, Box::new(|_| panic!("on purpose")));
        a.engine().workers.change_regions(|regions| regions.corrupter = corrupter);
        a.qps[0].post(Work::write(b"x", b.memory.remote(0))).unwrap();
        assert!(a.qps.iter().all(|qp| qp.state() == State::Error));
    }

    #[test]
    fn a_panic_while_a_frame_is_taken_in_fails_the_paths_queue_pairs() {
        let (a, _b) = Side::pair(Features::default(), 2);
        let now = a.engine().nic().now();
        a.engine().workers.with(a.qp(0).worker, |worker| {
            let id = worker.routes.paths.ids().next().unwrap();
            let receive =
                || worker.with_path::<(), true>(id, now, |_, _, _, _| panic!("on purpose"));
            assert!(catch_unwind(AssertUnwindSafe(receive)).is_err());
            worker.recover_paths(now);
        });
        assert!(a.qps.iter().all(|qp| qp.state() == State::Error));
    }

    #[test]
    fn frames_follow_a_change_of_their_route() {
        let (a, b) = Side::pair(Features::default(), 1);
        for mac in [[2; 6], [4; 6]] {
            for route in a.engine().workers.lock(a.qp(0).worker).routes.iter_mut() {
                route.av.envelope.destination_mac = mac;
            }
            a.write_to(&b);
            let mut macs = Vec::new();
            let note = &mut |frame: &[u8]| {
                macs.push(Frame::parse(frame).unwrap().envelope.destination_mac)
            };
            b.engine().nic().links().wire.link.rx().receive(note).unwrap();
            assert_eq!(macs, [mac]);
        }
    }

    #[test]
    fn a_frame_from_another_host_is_dropped_before_its_path_sees_it() {
        let (a, b) = Side::pair(Features::default(), 1);
        for route in a.engine().workers.lock(a.qp(0).worker).routes.iter_mut() {
            match &mut route.av.envelope.ip {
                Ip::V4 { source, .. } => *source = [198, 51, 100, 7].into(),
                ip => panic!("{ip:?}"),
            }
        }
        a.write_to(&b);
        b.take_in();
        assert_eq!(b.engine().nic().counters().get("dropped_foreign_source"), Some(1));
        assert_eq!(b.memory.to_vec(..1).unwrap(), [0]);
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
