//! A path's turn at the link.

use std::any::Any;
use std::mem::{forget, replace};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rfx_transport::{Path, PathId};

use super::env::PathEnv;
use crate::network::AddressVector;
use crate::worker::routes::{Framing, Route};
use crate::worker::scheduler::Task;

impl PathEnv<'_, false> {
    /// Queues one turn of frames on the link, and leaves any more to the scheduler.
    #[inline(always)]
    pub fn take_turn(&mut self, id: PathId, path: &mut Path, route: &mut Route) -> usize {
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
            // There was no panic. The compiler cannot see that, and would add code to drop one.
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
    panic: Option<Box<dyn Any + Send>>,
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
                let has_more = self.path.has_frames();
                let len = self.framing.seal(self.av, self.path, frame, len);
                self.has_more = has_more;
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
