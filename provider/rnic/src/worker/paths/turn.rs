//! A path's turn at the link.

use std::any::Any;
use std::hint::cold_path;
use std::mem::{forget, replace};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rfx_transport::{Path, PathId};
use rfx_wire::delivery::OffloadSignal;

use super::env::PathEnv;
use crate::counters::Stat;
use crate::network::{AddressVector, CountedLink};
use crate::worker::routes::{Framing, Route};
use crate::worker::scheduler::Task;

impl PathEnv<'_, false> {
    /// Queues one turn of frames on a link, and leaves any more to the scheduler.
    #[inline(always)]
    pub fn take_turn(&mut self, id: PathId, path: &mut Path, route: &mut Route) -> usize {
        let (nic, now) = (self.nic, self.now);
        self.worker.credits.note_use(nic, now, &mut route.recount_at);
        let Route { av, framing: Some(framing), .. } = route else {
            cold_path();
            return self.choose_link(id, path, route);
        };
        let is_paused = nic.network.pauses.is_paused(framing.priority, now);
        let mut turn = Turn { env: self, path, av, framing, has_more: true, panic: None };
        // Most turns are one frame, and the link need not find a buffer for a second.
        let sent = if is_paused { 0 } else { turn.transmit(&nic.links().wire, 1) };
        route.link_was_full = false;
        if !turn.has_more {
            // There was no panic. The compiler cannot see that, and would add code to drop one.
            forget(turn.panic);
            return sent;
        }
        turn.pass_panic_on();
        self.go_on(id, path, route, sent)
    }

    /// A turn of a route that has no framing: it is new or has changed, or its frames are offloaded.
    #[inline(never)]
    fn choose_link(&mut self, id: PathId, path: &mut Path, route: &mut Route) -> usize {
        let is_offloaded =
            route.offload.goes_on(self.now, path.is_settled(), path.doubts_its_route());
        match self.nic.links().offload.as_ref().filter(|_| is_offloaded) {
            Some(link) => self.take_offloaded_turn(id, path, route, link),
            None => {
                route.framing = Some(Framing::new(&route.av, path, false));
                self.take_turn(id, path, route)
            }
        }
    }

    /// The rest of a turn on the wire that has had `sent` frames. Returns how many that makes.
    #[inline(never)]
    fn go_on(&mut self, id: PathId, path: &mut Path, route: &mut Route, sent: usize) -> usize {
        let links = self.nic.links();
        let Route { av, framing: Some(framing), offload, link_was_full, .. } = route else {
            return sent;
        };
        let bulk = framing.bulk();
        let frames = if offload.is_open() { bulk } else { framing.turn };
        let mut turn = Turn { env: self, path, av, framing, has_more: true, panic: None };
        *link_was_full = sent == 0;
        let sent = turn.go_on(&links.wire, sent..frames, link_was_full);
        let has_more = turn.has_more;
        match links.offload.as_ref().filter(|_| sent >= bulk) {
            Some(link) if has_more && offload.is_open() => {
                route.framing = None;
                offload.on_bulk(self.now);
                let signals = self.signal(path, av, OffloadSignal::Switch);
                sent + signals + self.take_offloaded_turn(id, path, route, link)
            }
            offered => {
                let is_due = offered.is_some() && offload.begin_trial(self.now);
                let trials = if is_due { self.try_offload(path, av) } else { 0 };
                self.come_back_if(has_more, id, route);
                sent + trials
            }
        }
    }

    fn take_offloaded_turn(
        &mut self,
        id: PathId,
        path: &mut Path,
        route: &mut Route,
        link: &CountedLink,
    ) -> usize {
        let framing = &mut Framing::new(&route.av, path, true);
        let (frames, bulk) = (framing.turn, framing.bulk());
        route.link_was_full = self.nic.network.pauses.is_paused(framing.priority, self.now);
        let mut turn =
            Turn { env: self, path, av: &route.av, framing, has_more: true, panic: None };
        let sent = turn.go_on(link, 0..frames, &mut route.link_was_full);
        let has_more = turn.has_more;
        self.worker.counts.add(Stat::Offloaded, sent);
        route.offload.on_sent(sent);
        if sent >= bulk {
            route.offload.on_bulk(self.now);
        }
        self.come_back_if(has_more, id, route);
        sent
    }

    fn come_back_if(&mut self, has_more: bool, id: PathId, route: &mut Route) {
        if has_more && !replace(&mut route.is_ready, true) {
            self.worker.scheduler.send_later(Task::Path(id), self.now);
        }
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
    panic: Option<Box<dyn Any + Send>>,
}

impl Turn<'_, '_> {
    /// Queues up to `limit` frames, and returns how many.
    #[inline(always)]
    fn transmit(&mut self, link: &CountedLink, limit: usize) -> usize {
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
                let has_more = self.path.has_frames();
                let len = self.framing.seal(self.av, self.path, frame, len);
                self.has_more = has_more;
                Some(len)
            },
        );
        catch_unwind(build).map_err(|panic| self.panic = Some(panic)).ok()?
    }

    #[inline(always)]
    fn pass_panic_on(&mut self) {
        if let Some(panic) = self.panic.take() {
            resume_unwind(panic);
        }
    }

    /// Sends a turn's `frames`, counted from its start, and returns where it has stopped.
    fn go_on(
        &mut self,
        link: &CountedLink,
        frames: Range<usize>,
        link_is_full: &mut bool,
    ) -> usize {
        let mut sent = frames.start;
        // The program may exit once it has seen a message, so its ACK waits for no later turn.
        while self.has_more && !*link_is_full && (sent < frames.end || self.path.has_answers()) {
            let allowed = frames.end.max(sent + 1);
            sent += self.transmit(link, allowed - sent);
            self.pass_panic_on();
            *link_is_full = self.has_more && sent < allowed;
        }
        sent
    }
}
