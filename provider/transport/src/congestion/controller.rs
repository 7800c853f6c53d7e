//! What the congestion controllers have in common.

use crate::Time;

/// A sign that the network may be overloaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signal {
    /// A frame or packet was dropped.
    Loss,
    /// A CNP has come for a marked frame.
    Mark,
    /// A loss came without a visible queue. One that was there from the start is part of the
    /// shortest round trip, and shows only if little is sent for a round trip.
    Drain,
}

/// Frames or packets that the peer has acknowledged together.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Acknowledged {
    pub count: u32,
    /// How many were in flight, these among them.
    pub in_flight: u32,
    /// When the newest of them left, and the smoothed round trip in nanoseconds. Go-back-N knows
    /// neither, since any ACK may have been held.
    pub sent: Time,
    pub rtt: u64,
}

/// Turns what happens to a flow's frames into a limit on the flow.
///
/// [`Cubic`](super::Cubic) governs a path, `Reno` a requester that goes back N, and `Dcqcn` any
/// queue pair whose frames are marked.
pub(crate) trait Controller {
    /// A window of frames or packets, or a rate in Mbit/s.
    type Limit;

    fn limit(&self) -> Self::Limit;

    fn on_sent(&mut self, _now: Time, _bytes: usize) {}

    fn on_acknowledged(&mut self, _now: Time, _acknowledged: Acknowledged) {}

    fn on_congestion(&mut self, now: Time, signal: Signal);
}
