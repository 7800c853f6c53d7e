//! What a sender learns from an rfx peer beyond its completions.

use crate::{CommitMode, QueuePair, Reply, StageTimes};

/// Reflection. [`CommitSettings`](crate::CommitSettings) has its switches.
impl QueuePair {
    /// The peer's commit mode, and so what success means here. `None` until the peer has told, and
    /// for ever with a stock peer.
    ///
    /// The peer can change its mode, and that news can be late or lost. Only
    /// [`require_commit`](crate::CommitSettings::require_commit) is binding.
    pub fn peer_commit_mode(&self) -> Option<CommitMode> {
        self.inspect(|qp| qp.transport.peer_commit_mode())
    }

    /// How many of our SENDs and WRITEs the peer has reported as placed, and not yet decided.
    /// It reports after every 64 packets, and with each keep-alive.
    pub fn awaiting_verdict(&self) -> usize {
        self.inspect(|qp| qp.transport.awaiting_verdict())
    }

    /// Takes the oldest reply to work that was posted under
    /// [`replies`](crate::CommitSettings::replies). It is here before its work's completion is.
    pub fn take_reply(&self) -> Option<Reply> {
        self.inspect(|qp| qp.transport.take_reply())
    }

    /// Takes the times of the oldest message that has ended under
    /// [`stage_times`](crate::CommitSettings::stage_times). Those of sent messages come first.
    pub fn take_stage_times(&self) -> Option<StageTimes> {
        self.inspect(|qp| qp.transport.take_stage_times())
    }
}
