//! Taking completions and arrivals out of a queue, under the lock of the worker that made them.
//!
//! That lock makes handing a held message over, and its hold's expiry, one choice.

use arrayvec::ArrayVec;
use rfx_transport::{Arrival, Overrun, Shadow, Time};

use super::{Cq, Cqe, QpRef, Worker};
use crate::memory::User;

/// An arrival that the program is being shown.
#[derive(Debug)]
pub(crate) struct Polled {
    pub qp: QpRef,
    pub user: User,
    pub context: u64,
    pub message: Arrival,
    pub shadow: Option<Shadow>,
}

impl Worker {
    /// Moves the oldest completions of `cq` into `batch`, up to `max` of them and as long as they
    /// are this worker's. Those from before an overrun come first.
    ///
    /// Returns how many frames that has sent, which the caller flushes.
    #[inline(always)]
    pub fn take_completions<const N: usize>(
        &mut self,
        cq: &Cq,
        max: usize,
        batch: &mut ArrayVec<Cqe, N>,
    ) -> Result<usize, Overrun> {
        let answers = self.answer_for_others();
        let (index, start, mut any_held) = (self.index(), batch.len(), false);
        cq.change(&mut self.resources.cqs, |state| {
            if state.overrun.is_some() && state.completions.len() == 0 {
                return Err(Overrun);
            }
            while batch.len() < max.min(N)
                && let Some(cqe) = state.completions.front().filter(|cqe| cqe.qp.worker == index)
            {
                any_held |= cqe.held != 0;
                batch.push(*cqe);
                state.completions.discard_front();
            }
            state.taken += (batch.len() - start) as u64;
            cq.publish_completions(state);
            Ok(())
        })?;
        Ok(answers + if any_held { self.hand_over(&mut batch[start..]) } else { 0 })
    }

    /// Asks each held receive's queue pair whether it still stands.
    #[inline(never)]
    fn hand_over(&mut self, batch: &mut [Cqe]) -> usize {
        let (now, mut sent) = (self.nic.now(), 0);
        for run in batch.chunk_by_mut(|a, b| a.qp == b.qp) {
            sent += self.give_turn(run[0].qp.key, now, |qp| {
                for cqe in run.iter_mut().filter(|cqe| cqe.held != 0) {
                    if qp.step(|qp, now, env| qp.hand_over_receive(now, env, cqe.held)) {
                        cqe.held = 0;
                    }
                }
                qp.transmit()
            });
            for cqe in run.iter_mut().filter(|cqe| cqe.held != 0) {
                // A panic may have come between the commit and the note of it.
                match self.qp(cqe.qp).is_some_and(|qp| qp.transport.is_committed(cqe.held)) {
                    true => cqe.held = 0,
                    false => cqe.flush(),
                }
            }
        }
        sent + self.send_on_paths(now)
    }

    /// Takes the oldest arrival of `cq` if it is this worker's, and returns it if it still stands.
    /// While it `is_owned`, no commit of a later one covers it.
    pub fn take_arrival(&mut self, cq: &Cq, is_owned: bool) -> Option<Polled> {
        let index = self.index();
        let (id, message) = cq.change(&mut self.resources.cqs, |state| {
            let oldest = *state.arrivals.front().filter(|(qp, _)| qp.worker == index)?;
            state.arrivals.discard_front();
            cq.publish_arrivals(state);
            Some(oldest)
        })?;
        // Only a poll in polled mode decides anything, so the time is of no account here.
        self.serve(id.key, Time::default(), |qp| {
            let stands = qp.step(|qp, now, env| qp.hand_over_arrival(now, env, message.seq));
            if is_owned {
                qp.transport.set_owned(message.seq, true);
            }
            let (user, context) = (qp.env.qp.user(), qp.env.qp.context);
            let shadow = qp.transport.shadow(message.seq);
            stands.then_some(Polled { qp: id, user, context, message, shadow })
        })?
    }

    /// Another thread may be in the middle of a batch of frames, with this worker unlocked.
    #[inline]
    fn answer_for_others(&mut self) -> usize {
        if self.resources.scheduler.has_unanswered() { self.answer(self.nic.now()) } else { 0 }
    }
}
