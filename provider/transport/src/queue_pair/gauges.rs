//! A queue pair's gauges.

use rfx_wire::Service;

use super::QueuePair;
use crate::{CommitMode, Gauge, Gauges, PathState, Progress, Stall};

impl QueuePair {
    /// For one that may be on a path, see [`Paths::gauges`](crate::Paths::gauges).
    pub fn gauges(&self) -> Gauges {
        self.gauges_on(None, false)
    }

    /// What its own requests have moved, and what the peer's have brought, over all its connections.
    pub fn traffic(&self) -> [Progress; 2] {
        let [mut sent, mut received] = self.earlier_traffic;
        sent += self.requester.progress(&self.params);
        received += self.responder.taken;
        [sent, received]
    }

    /// Whether the peer has said that it holds its ACKs.
    pub fn peer_holds(&self) -> bool {
        self.peer_commit_mode().is_some_and(|mode| mode != CommitMode::Off)
    }

    /// The reason with which this end's responder ended the connection, as a code, or 0.
    pub fn ending_reason(&self) -> u32 {
        self.responder.ending_reason()
    }

    /// `all_arrived` says that the path has delivered every request that it was given.
    pub(crate) fn gauges_on(&self, path: Option<PathState>, all_arrived: bool) -> Gauges {
        let (requester, gate) = (&self.requester, &self.responder.gate);
        let sent = requester.progress(&self.params);
        let stall = requester.stall(&self.params);
        let is_reliable = matches!(self.service, Service::Rc | Service::Xrc);
        // A path has windows of its own, which count the frames of all its queue pairs.
        let frames = path.map(|it| {
            let (used, passed) = (u64::from(it.in_flight), it.frames - u64::from(it.in_flight));
            // The requester's window of packets, or the path's pacer, may close before that of frames.
            let is_closed = stall == Stall::Window || it.is_paced;
            let window = if is_closed { used.max(1) } else { it.window.into() };
            let ring =
                |credit: u16| Gauge { credits: credit.into(), used: it.unread.into(), passed };
            (Gauge { credits: window, used, passed }, it.credit.map(ring))
        });
        let stall = match (stall, frames) {
            (Stall::None, _) if self.is_held_by_pacer() => Stall::Pacer,
            (Stall::None, Some((_, Some(ring)))) if ring.used >= ring.credits => Stall::Credit,
            (Stall::None, Some((window, _))) if window.used >= window.credits => Stall::Window,
            (stall, _) => stall,
        };
        Gauges {
            state: self.state,
            sent,
            received: self.responder.taken,
            stall,
            awaits_verdict: requester.is_held(all_arrived && self.peer_holds()),
            send_queue: Gauge {
                credits: self.capacity.sends.into(),
                used: requester.outstanding() as u64,
                passed: sent.messages,
            },
            read_window: requester.read_gauge(&self.params),
            network_window: frames
                .map(|(window, _)| window)
                .or_else(|| is_reliable.then(|| requester.window_gauge())),
            peer_ring: frames.and_then(|(_, ring)| ring),
            commit_window: (gate.settings().mode != CommitMode::Off).then(|| Gauge {
                credits: gate.settings().window.into(),
                used: gate.undecided() as u64,
                passed: gate.oldest_number(),
            }),
            held_since: gate.oldest().map(|held| held.since),
        }
    }
}
