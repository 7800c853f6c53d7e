//! The requester's timer while a path has its requests, or they wait for their turn on it.
//!
//! The path is the one that probes and resends. So the requester only counts how long that makes
//! no progress, and fails after as many timeouts as it would have tried for by itself.

use super::QueuePair;
use crate::path::Demand;
use crate::seq::Seq;
use crate::{Counter, Host, Time};

/// A queue pair that was waiting at the peer has had a turn after this many of the peer's rounds.
const ROUNDS: u64 = 2;

/// How far a path has come.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PathProgress {
    /// All before this place in its send buffer has arrived.
    pub delivered: u64,
    /// Since when that place has not moved, if anything beyond it has left.
    pub stuck_since: Option<Time>,
    /// How many rounds of turns the peer has given, and when its data last came.
    pub peer_rounds: u64,
    pub peer_sent: Time,
}

#[derive(Debug, Default)]
pub(super) struct Transit {
    /// Where the last request ends in the path's send buffer.
    pub requests_end: u64,
    /// When the path got stuck, and how many timeouts have passed since.
    stuck_since: Option<Time>,
    timeouts: u8,
    /// The last timeout found requests in transit, so they may only just have arrived.
    was_in_transit: bool,
    /// The packet whose result is awaited, and the peer's rounds when it was first overdue.
    awaited: Option<(Seq, u64)>,
}

impl QueuePair {
    /// Returns what it has for its path. A request that never got a turn must still time out.
    #[inline(always)]
    pub(crate) fn await_turn(&mut self, now: Time) -> Demand {
        let demand = self.demand();
        if demand.data {
            self.requester.as_usual().await_turn(now, &self.params);
        }
        demand
    }

    /// Whether all the requests that it has given to its path lie before the place `delivered`.
    pub(crate) fn requests_end_by(&self, delivered: u64) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.transit.requests_end <= delivered)
    }

    /// Whether a request or a hello has only its last few tries left.
    pub fn is_running_out_of_retries(&self) -> bool {
        let on_path = self.stream.as_ref().map_or(0, |stream| stream.transit.timeouts);
        let spent = self.requester.retries_spent().saturating_add(on_path);
        self.params.retry_cnt.saturating_sub(spent) <= 3 || self.negotiation.is_running_out()
    }

    /// Gives back the retries that were spent on a peer which could not answer.
    pub fn restore_retries(&mut self) {
        self.requester.restore_retries();
        self.stream.iter_mut().for_each(|stream| stream.transit.timeouts = 0);
    }

    /// Takes the requester's timeout, if that is due and the delay is the path's. Returns whether
    /// the path is stuck.
    pub(crate) fn wait_for_path(
        &mut self,
        now: Time,
        host: &mut impl Host,
        path: PathProgress,
    ) -> bool {
        let is_queued = self.has_unsent_request();
        let is_due = self.streaming && self.requester.is_overdue(now);
        let (Some(stream), Some(timeout)) =
            (self.stream.as_mut().filter(|_| is_due), self.params.ack_timeout())
        else {
            return false;
        };
        let transit = &mut stream.transit;
        let in_transit = is_queued || path.delivered < transit.requests_end;
        let was_in_transit = std::mem::replace(&mut transit.was_in_transit, in_transit);
        if !in_transit {
            // The result of a READ may be waiting for its turn among the peer's queue pairs.
            let awaited =
                self.requester.awaited_result().filter(|_| now.since(path.peer_sent) < timeout);
            let is_queued_at_peer = awaited.is_some_and(|seq| {
                transit.awaited.take_if(|awaited| awaited.0 != seq);
                path.peer_rounds < transit.awaited.get_or_insert((seq, path.peer_rounds)).1 + ROUNDS
            });
            if was_in_transit || is_queued_at_peer {
                self.request(now, host, |requester, cx| requester.wait_for_path(cx, 0));
            }
            return false;
        }

        let stuck_since = path.stuck_since.filter(|&since| now.since(since) >= timeout);
        if std::mem::replace(&mut transit.stuck_since, stuck_since) != stuck_since {
            transit.timeouts = 0;
        }
        transit.timeouts = transit.timeouts.saturating_add(stuck_since.is_some().into());
        let timeouts = transit.timeouts;
        if stuck_since.is_some() {
            host.count(Counter::Timeout);
        }
        self.request(now, host, |requester, cx| requester.wait_for_path(cx, timeouts));
        stuck_since.is_some()
    }
}
