//! A queue pair's gauges.

use rfx_wire::Service;

use super::QueuePair;
use crate::{CommitMode, Gauge, Gauges, Stall};

impl QueuePair {
    pub fn gauges(&self) -> Gauges {
        let (requester, gate) = (&self.requester, &self.responder.gate);
        let sent = requester.progress(&self.params);
        let stall = requester.stall(&self.params);
        let is_reliable = matches!(self.service, Service::Rc | Service::Xrc);
        // The delivery layer has windows of its own, which count frames.
        let frames = self.delivery().map(|it| {
            let (used, passed) = (it.in_flight.into(), it.frames - u64::from(it.in_flight));
            let gauge = |credits| Gauge { credits, used, passed };
            // The requester's window of packets may close before that of frames.
            let window = if stall == Stall::Window { used.max(1) } else { it.window.into() };
            (gauge(window), it.credit.map(u64::from).map(gauge))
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
