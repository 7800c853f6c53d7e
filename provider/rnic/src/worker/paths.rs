//! Running a worker's paths: their frames in and out, and their timers.

use std::any::Any;
use std::hint::cold_path;
use std::mem::{replace, take};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rfx_transport::{Counter, Path, PathHost, PathId, QueuePair as Transport, Time};
use rfx_wire::delivery::{Chunk, DATA, Header};
use rfx_wire::{FrameView, Packet, Qpn};
use slotmap::SlotMap;

use super::routes::{Due, Framing, Route, Routes};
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
    panicked: &'a mut Vec<QpKey>,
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
                self.panicked.push(key);
                self.worker.callbacks.record(panic);
            })
            .ok()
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
    #[inline(always)]
    fn has_panicked(&self, key: QpKey) -> bool {
        !self.panicked.is_empty() && {
            cold_path();
            self.panicked.contains(&key)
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
        let sent = if is_paused { 0 } else { turn.transmit(turn.framing.turn) };
        if turn.has_more {
            let (sent, link_was_full) = turn.finish(sent);
            route.link_was_full = link_was_full;
            if turn.has_more && !replace(&mut route.is_ready, true) {
                turn.env.worker.scheduler.send_later(Task::Path(id), now);
            }
            return sent;
        }
        route.link_was_full = false;
        sent
    }
}

/// A path that is sending.
struct Turn<'a, 'env> {
    env: &'a mut PathEnv<'env, false>,
    path: &'a mut Path,
    av: &'a AddressVector,
    framing: &'a mut Framing,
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
        let sent = queue.transmit(peer.get(), self.framing.max_len, limit, &mut |frame| {
            if self.has_more { self.build(frame) } else { None }
        });
        if let Some(panic) = self.panic.take() {
            resume_unwind(panic);
        }
        self.env.worker.counts.add(link.sent, sent);
        sent
    }

    #[inline(never)]
    fn build(&mut self, frame: &mut [u8]) -> Option<usize> {
        self.has_more = false;
        let build = AssertUnwindSafe(
            #[inline(always)]
            || {
                let packet = self.framing.packet(frame);
                let len = self.path.transmit(self.env.now, self.env, packet)?;
                #[cfg(feature = "corruption")]
                self.env.regions.corrupter.sending(&mut packet[..len]);
                self.has_more = self.path.has_frames();
                Some(self.framing.seal(self.av, self.path, frame, len))
            },
        );
        catch_unwind(build).map_err(|panic| self.panic = Some(panic)).ok()?
    }

    /// Goes on after `sent` frames with any answers: the program may exit once it has seen a message,
    /// so its ACK waits for no later turn. Returns the new count, and whether the link is full.
    #[inline(never)]
    fn finish(&mut self, mut sent: usize) -> (usize, bool) {
        let mut is_full = sent < self.framing.turn;
        while self.has_more && !is_full && self.path.has_answers() {
            let frames = self.transmit(1);
            (sent, is_full) = (sent + frames, self.has_more && frames == 0);
        }
        (sent, is_full)
    }
}

impl Worker {
    /// Runs `work` on a path that still exists. A panic of the path's own fails its queue pairs.
    #[inline(always)]
    fn with_path<T, const RECEIVING: bool>(
        &mut self,
        id: PathId,
        now: Time,
        work: impl FnOnce(&mut Path, &mut Route, &mut Due, &mut PathEnv<RECEIVING>) -> T,
    ) -> Option<T> {
        let Routes { paths, routes, due, panicked, .. } = &mut self.routes;
        let (path, route) = (paths.get_mut(id)?, routes.get_mut(id.index())?.as_mut()?);
        let mut env = PathEnv {
            qps: &mut self.qps,
            by_number: &self.by_number,
            worker: &mut self.resources,
            nic: &self.nic,
            regions: &self.regions,
            panicked,
            now,
        };
        match catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || work(path, route, due, &mut env),
        )) {
            Ok(result) => {
                if !self.routes.panicked.is_empty() {
                    self.recover_path(None, now);
                }
                Some(result)
            }
            Err(panic) => {
                self.resources.callbacks.record(panic);
                self.recover_path(Some(id), now);
                None
            }
        }
    }

    /// Fails the queue pairs that have panicked, and all those of a `broken` path, which goes.
    #[cold]
    fn recover_path(&mut self, broken: Option<PathId>, now: Time) {
        let mut panicked = take(&mut self.routes.panicked);
        for (key, qp) in &mut self.qps {
            if broken.is_some() && qp.transport.path() == broken {
                self.routes.remove(&mut qp.transport);
                panicked.extend((!panicked.contains(&key)).then_some(key));
            }
        }
        panicked.into_iter().for_each(|key| _ = self.serve(key, now, |qp| qp.recover()));
    }

    /// Gives a frame to its path, or says why it is dropped. Call [`Self::answer`] after the batch.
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
        let bth = &packet.headers.bth;
        let chunks = if bth.opcode == DATA { body } else { &[] };
        let id = self.routes.paths.find(&header).filter(|_| bth.dest_qp == self.routes.qpn);
        let Some((id, route)) = id.and_then(|id| Some((id, self.routes.get(id)?))) else {
            self.refuse_chunks(now, frame, chunks);
            return Err(Stat::UnknownQp);
        };
        if !frame.answers(&route.av.envelope.ip) {
            return Err(Stat::ForeignSource);
        }
        if !bth.in_default_partition() {
            return Err(Stat::BadPkey);
        }
        if frame.is_marked() {
            self.answer_marked_frame(now, frame, chunks);
        }
        self.with_path::<_, true>(
            id,
            now,
            #[inline(always)]
            |path, route, due, env| {
                path.receive(now, env, bth.opcode, (&header, body));
                if !route.is_due && (path.has_frames() || route.sooner_deadline(path).is_some()) {
                    due.add(id, route);
                }
            },
        );
        Ok(())
    }

    /// The sender of a frame that is for no path may have missed the hellos after a reset.
    #[cold]
    fn refuse_chunks(&mut self, now: Time, frame: &FrameView, chunks: &[u8]) {
        for chunk in Chunk::all(chunks).flatten() {
            self.serve_peer_of(chunk.qpn, now, frame, |qp| {
                qp.transport.renegotiate(now);
                qp.answer_later();
            });
        }
    }

    /// The mark is laid to the queue pair that has most of the frame.
    #[cold]
    fn answer_marked_frame(&mut self, now: Time, frame: &FrameView, chunks: &[u8]) {
        match Chunk::all(chunks).flatten().max_by_key(|chunk| chunk.bytes.len()) {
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
        let turn = self.with_path(
            id,
            now,
            #[inline(always)]
            |path, route, _, env: &mut PathEnv<false>| {
                route.is_due = false;
                let sent = if path.has_frames() { env.take_turn(id, path, route) } else { 0 };
                if let Some(at) = route.sooner_deadline(path) {
                    let set = route.timer.replace(at);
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
        self.with_path::<_, false>(id, now, |path, route, _, env| {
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
