//! The requester's side of a stream: what it tells the path, and how it waits for that.

use super::{Failed, Requester, Timer};
use crate::host::Context;
use crate::seq::Seq;
use crate::{Host, Params, Status, Time};

impl Requester {
    #[inline]
    pub fn is_acknowledged(&self, seq: Seq) -> bool {
        seq < self.unacked
    }

    /// The oldest packet that is not acknowledged, if a READ's or an atomic's result may do that.
    /// A responder leaves the ACK of what comes before such a request to its result.
    pub fn awaited_result(&self) -> Option<Seq> {
        let mut sent = self.queue.iter().take_while(|wqe| wqe.first < self.sent);
        sent.any(|wqe| wqe.fetches()).then_some(self.unacked)
    }

    /// The queue pair is waiting for its turn, perhaps with a request.
    #[inline(always)]
    pub fn await_turn(&mut self, now: Time, params: &Params) {
        if self.timer.is_none() && self.cursor < self.queue.len() {
            self.timer = params.ack_timeout().map(|timeout| Timer::Turn(now.after(timeout)));
        }
    }

    /// Whether the wait for an ACK or for a turn has run out.
    pub fn is_overdue(&self, now: Time) -> bool {
        matches!(self.timer, Some(Timer::Ack(at) | Timer::Turn(at)) if at <= now)
    }

    /// Has an overdue wait run out at `until` instead, at no cost.
    pub fn postpone(&mut self, now: Time, until: Time) {
        if let Some(Timer::Ack(at) | Timer::Turn(at)) = &mut self.timer
            && *at <= now
        {
            *at = until;
        }
    }

    pub fn retries_spent(&self) -> u8 {
        self.retries
    }

    pub fn restore_retries(&mut self) {
        self.retries = 0;
    }

    /// Waits for another timeout, unless the path has been stuck for more `timeouts` than there are
    /// retries left. It gives no retry back: a peer that has failed may still take in every resend.
    pub fn wait_for_path(
        &mut self,
        cx: &mut Context<impl Host>,
        timeouts: u8,
    ) -> Result<(), Failed> {
        if self.retries.saturating_add(timeouts) > cx.params.retry_cnt.max(self.retries) {
            return Err(self.fail(cx, Status::RetryExceeded));
        }
        if let (Some(Timer::Ack(at) | Timer::Turn(at)), Some(timeout)) =
            (&mut self.timer, cx.params.ack_timeout())
        {
            *at = cx.now.after(timeout);
        }
        Ok(())
    }
}
