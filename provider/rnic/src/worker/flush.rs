//! Getting frames to the kernel, and seeing to it that no answer stays behind when a program exits.

use std::time::{Duration, Instant};

use rfx_transport::{QueuePair as Transport, Time};

use super::{QpEnv, QpGuard, QpRef, Worker, Workers};

/// Tries until `done`, or for as long as a full link can take to give up on its receiver.
fn persist(mut done: impl FnMut() -> bool) {
    const PATIENCE: Duration = Duration::from_millis(600);
    let start = Instant::now();
    while !done() && start.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
}

impl Worker {
    /// Whether an answer of `qp` has yet to be queued on the link.
    #[inline]
    fn owes_answer(&self, qp: QpRef) -> bool {
        let Some(state) = self.qps.get(qp.key).filter(|it| it.data.av.is_some()) else {
            return false;
        };
        let path = state.transport.path().and_then(|id| self.routes.paths.get(id));
        state.transport.owes_answer() || path.is_some_and(|path| path.owes_answer())
    }
}

impl Workers {
    /// Rings the doorbell for a worker's frames. This is the system call, so hold no lock.
    ///
    /// Returns false if the kernel has left frames in the ring. They are tried again later.
    #[inline]
    pub fn flush(&self, index: u8) -> bool {
        let is_flushed = self.nic.links().doorbell.tx(index).flush();
        if !is_flushed {
            self.flush_later(index);
        }
        is_flushed
    }

    #[cold]
    fn flush_later(&self, index: u8) {
        let now = self.nic.now();
        self.with(index, |worker| worker.resources.scheduler.await_thread(now));
    }

    /// Flushes whatever has been queued, by any worker or by none.
    pub fn flush_all(&self) -> bool {
        self.indices().filter(|&index| !self.flush(index)).count() == 0
    }

    /// Takes one step for the program, and sends what follows from it as far as the link has room.
    /// Returns `None` if `qp` is gone.
    #[inline]
    pub fn act<T>(
        &self,
        qp: QpRef,
        step: impl FnOnce(&mut Transport, Time, &mut QpEnv) -> T,
    ) -> Option<T> {
        let (result, _) = self.with_qp(qp, |qp| (qp.step(step), qp.transmit()))?;
        self.flush(qp.worker);
        Some(result)
    }

    /// As [`Self::act`], but it waits until the kernel has every answer that the peer is owed.
    #[inline]
    pub fn act_and_answer<T>(
        &self,
        qp: QpRef,
        step: impl FnOnce(&mut Transport, Time, &mut QpEnv) -> T,
    ) -> Option<T> {
        let work = |qp: &mut QpGuard| (qp.step(step), qp.transmit());
        let ((result, _), owing) = self.with_qp_then(qp, work, |worker| worker.owes_answer(qp))?;
        if !self.flush(qp.worker) || owing {
            persist(|| self.try_to_answer(qp));
        }
        Some(result)
    }

    /// Has every queue pair send its last answers, and waits until the kernel has them.
    pub fn answer_all(&self) {
        let mut owing = Vec::new();
        self.each_qp(|qp| {
            qp.transport.part();
            owing.push(qp.data.id);
        });
        persist(|| {
            owing.retain(|&qp| !self.try_to_answer(qp));
            owing.is_empty() && (self.flush_all() || !self.nic.port().up)
        });
    }

    /// Sends the answers that are owed. Returns whether there is nothing left to wait for.
    fn try_to_answer(&self, qp: QpRef) -> bool {
        let send = |qp: &mut QpGuard| (qp.settled(|qp| qp.transmit()), qp.is_remote());
        let now = self.nic.now();
        let (owing, is_remote) = self.with(qp.worker, |worker| {
            let (_, is_remote) = worker.serve(qp.key, now, send).unwrap_or_default();
            worker.send_on_paths(now);
            (worker.owes_answer(qp), is_remote)
        });
        let is_flushed = self.flush(qp.worker);
        // A peer on this host needs no port, and one elsewhere cannot be reached without it.
        if is_remote { !owing && is_flushed || !self.nic.port().up } else { !owing }
    }

    /// Call it after reading what WRITEs have brought, and before handing that to the program.
    ///
    /// Another thread may have placed them and not answered yet. The program could then exit, and
    /// their senders be told that they failed.
    pub fn acknowledge_seen(&self) {
        if self.nic.acks_may_wait() || self.nic.is_inherited() {
            return;
        }
        for index in self.indices() {
            if self.hints(index).has_unanswered() {
                let now = self.nic.now();
                self.with(index, |worker| worker.answer(now));
            }
            self.flush(index);
        }
    }
}
