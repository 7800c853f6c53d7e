//! Running a worker's paths: their frames in and out, and their timers.

mod env;
mod signals;
mod turn;

use std::hint::cold_path;
use std::mem::{replace, take};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rfx_transport::{Counter, Path, PathId, Time};
use rfx_wire::delivery::{Chunk, DATA, PathFrame};
use rfx_wire::{FrameView, Opcode, Qpn};

use self::env::PathEnv;
use super::routes::{Due, Panics, Route, Routes};
use super::scheduler::Task;
use super::{QpGuard, Worker};
use crate::counters::Stat;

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
        let (Some(path), Some(Some(route))) = (paths.get_mut(id), routes.get_mut(id.index()))
        else {
            cold_path();
            return None;
        };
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
        on_path: &PathFrame,
    ) -> Result<(), Stat> {
        #[cfg(feature = "corruption")]
        let damaged = self.regions.corrupter.received(frame.packet());
        #[cfg(feature = "corruption")]
        let on_path = &PathFrame::parse(&damaged).unwrap_or(*on_path);
        let Some(id) = self.find_path(on_path) else {
            self.refuse_chunks(now, &frame.spill(), on_path.opcode(), on_path.body);
            return Err(Stat::UnknownQp);
        };
        let taken = self.with_path::<_, true>(
            id,
            now,
            #[inline(always)]
            |path, route, due, env| {
                if !frame.answers(&route.av.envelope.ip) {
                    cold_path();
                    return Err(Stat::ForeignSource);
                }
                if !on_path.in_default_partition() {
                    cold_path();
                    return Err(Stat::BadPkey);
                }
                path.receive(now, env, on_path);
                if !route.is_due && (path.has_frames() || route.sooner_deadline(path).is_some()) {
                    due.add(id, route);
                }
                Ok(())
            },
        );
        taken.unwrap_or(Err(Stat::UnknownQp))
    }

    #[inline(always)]
    fn find_path(&mut self, frame: &PathFrame) -> Option<PathId> {
        self.routes.paths.find(frame).filter(|_| frame.dest_qp() == self.routes.qpn)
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
    pub fn answer_marked_frame(&mut self, now: Time, frame: &FrameView, on_path: &PathFrame) {
        let route = self.find_path(on_path).and_then(|id| self.routes.get(id));
        if !route.is_some_and(|route| frame.answers(&route.av.envelope.ip))
            || !on_path.in_default_partition()
        {
            return;
        }
        match chunks(on_path.opcode(), on_path.body).max_by_key(|chunk| chunk.bytes.len()) {
            Some(chunk) => {
                self.serve_peer_of(chunk.qpn, now, frame, |qp| qp.answer_mark(frame.opcode()))
            }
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
                    let set = Some(replace(&mut route.timer, at)).filter(|&set| set != Time::NEVER);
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
                route.timer = Time::NEVER;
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
            for route in a.engine().workers.lock(a.qp(0).worker).routes.readdress() {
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
        for route in a.engine().workers.lock(a.qp(0).worker).routes.readdress() {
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
