//! How far the requester has come, and what it waits for.

use super::{Requester, Timer};
use crate::{Gauge, Params, Progress, Stall};

impl Requester {
    /// A long message counts as it is acknowledged.
    pub fn progress(&self, params: &Params) -> Progress {
        let packets = self.queue.front().map_or(0, |wqe| self.unacked - wqe.first);
        let bytes = self.done.bytes + packets * u64::from(params.mtu.bytes());
        Progress { bytes, ..self.done }
    }

    pub fn window_gauge(&self) -> Gauge {
        // A READ takes its whole response's PSNs at once.
        let credits = self.window.into();
        Gauge {
            credits,
            used: u64::from(self.in_flight()).min(credits),
            passed: self.unacked.get(),
        }
    }

    pub fn read_gauge(&self, params: &Params) -> Option<Gauge> {
        let (credits, used) = (params.max_rd_atomic.max(1).into(), self.fetches.into());
        (self.fetched + used > 0).then_some(Gauge { credits, used, passed: self.fetched })
    }

    /// Whether the oldest request lacks only its verdict: the peer has said so, or it
    /// `has_reached_a_holder`. A peer says nothing of a hold that ends before its first keep-alive.
    pub fn is_held(&self, has_reached_a_holder: bool) -> bool {
        let is_known = has_reached_a_holder || self.kept_waiting || self.is_placed();
        is_known && self.queue.front().is_some_and(|wqe| wqe.is_message())
    }

    pub fn stall(&self, params: &Params) -> Stall {
        let Some(wqe) = self.queue.get(self.cursor) else { return Stall::NoWork };
        let is_held = self.kept_waiting || self.placed > self.unacked;
        if matches!(self.timer, Some(Timer::Rnr(_))) {
            if is_held { Stall::Hold } else { Stall::Receiver }
        } else if !self.is_in_window() {
            if is_held { Stall::Hold } else { Stall::Window }
        } else if wqe.fetches() && self.fetches >= params.max_rd_atomic.max(1) {
            Stall::Reads
        } else if self.draining || wqe.is_fenced() && self.fetches > 0 || wqe.is_local() {
            Stall::NoWork
        } else {
            Stall::None
        }
    }
}
