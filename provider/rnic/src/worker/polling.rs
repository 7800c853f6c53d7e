//! Taking completions and arrivals out of a queue, under the lock of the worker that made them.
//!
//! That lock makes handing a held message over, and its hold's expiry, one choice.

use std::hint::cold_path;

use arrayvec::ArrayVec;
use rfx_transport::{Arrival, Shadow, Status, Time};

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

/// How many held receives are handed over, and their commits acknowledged, together.
const HELD_BATCH: usize = 16;

/// Where one poll puts its completions.
#[doc(hidden)]
#[derive(Debug)]
pub struct Sink<F> {
    /// It runs under a worker's lock, so it must not be the program's code.
    store: F,
    room: usize,
    pub(crate) worst: Outcome,
}

/// What a poll has met.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Success,
    Failure,
    /// The queue has overrun, and no completion from before that is left in it.
    Overrun,
}

impl<F: FnMut(&Cqe)> Sink<F> {
    #[inline(always)]
    pub fn new(room: usize, store: F) -> Self {
        Self { store, room, worst: Outcome::Success }
    }

    /// How many more it takes.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.room
    }

    #[inline(always)]
    fn put(&mut self, cqe: &Cqe) {
        if cqe.wc.status != Status::Success {
            cold_path();
            self.worst = Outcome::Failure;
        }
        self.room -= 1;
        (self.store)(cqe);
    }
}

impl Worker {
    /// Moves the oldest completions of `cq` into `sink`, as long as they are this worker's.
    ///
    /// Returns how many frames that has sent, which the caller flushes.
    #[inline(always)]
    pub fn take_completions(&mut self, cq: &Cq, sink: &mut Sink<impl FnMut(&Cqe)>) -> usize {
        let (answers, index) = (self.answer_for_others(), self.index());
        let next_is_held = cq.change(
            &mut self.resources.cqs,
            #[inline(always)]
            |state| {
                let (next, next_is_held) = loop {
                    match state.completions.front() {
                        None if state.overrun.is_none() => break (None, false),
                        None => {
                            cold_path();
                            sink.worst = Outcome::Overrun;
                            break (state.overrun, false);
                        }
                        Some(cqe) if sink.room == 0 || cqe.qp.worker != index => {
                            break (Some(cqe.qp.worker), false);
                        }
                        Some(cqe) if cqe.held != 0 => {
                            cold_path();
                            break (Some(index), true);
                        }
                        Some(cqe) => sink.put(cqe),
                    }
                    state.completions.discard_front();
                    state.taken += 1;
                };
                cq.publish_next_completion(next);
                next_is_held
            },
        );
        if next_is_held { answers + self.take_held(cq, sink) } else { answers }
    }

    /// As [`Self::take_completions`], for one batch that may have held receives.
    #[inline(never)]
    fn take_held(&mut self, cq: &Cq, sink: &mut Sink<impl FnMut(&Cqe)>) -> usize {
        let (index, mut batch) = (self.index(), ArrayVec::<Cqe, HELD_BATCH>::new());
        cq.change(&mut self.resources.cqs, |state| {
            while batch.len() < sink.room.min(HELD_BATCH)
                && let Some(cqe) = state.completions.front().filter(|cqe| cqe.qp.worker == index)
            {
                batch.push(*cqe);
                state.completions.discard_front();
            }
            state.taken += batch.len() as u64;
            cq.publish_completions(state);
        });
        let sent = self.hand_over(&mut batch);
        batch.iter().for_each(|cqe| sink.put(cqe));
        sent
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
    #[inline(always)]
    fn answer_for_others(&mut self) -> usize {
        if self.resources.scheduler.has_unanswered() { self.answer_now() } else { 0 }
    }

    #[cold]
    #[inline(never)]
    fn answer_now(&mut self) -> usize {
        self.answer(self.nic.now())
    }
}
