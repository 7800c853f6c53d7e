//! How full a queue pair's bounded stages are, for whoever wants to know what limits it.

use std::ops::AddAssign;

use crate::{State, Time};

/// Payload that has moved.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Progress {
    pub bytes: u64,
    pub messages: u64,
}

impl Progress {
    /// Nothing, if a reset lies between.
    pub fn since(self, earlier: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(earlier.bytes),
            messages: self.messages.saturating_sub(earlier.messages),
        }
    }
}

impl AddAssign for Progress {
    #[inline]
    fn add_assign(&mut self, more: Self) {
        self.bytes += more.bytes;
        self.messages += more.messages;
    }
}

/// A stage that holds a bounded number of things.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gauge {
    pub credits: u64,
    pub used: u64,
    /// Grows by one with each credit that comes back.
    pub passed: u64,
}

/// Why the next request packet has not left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stall {
    /// The transport would send it now.
    None,
    /// There is none, or the program has asked for it to wait.
    NoWork,
    Window,
    /// The room that the peer has offered in its ring is taken.
    Credit,
    /// As many READs and atomics are in flight as may be.
    Reads,
    /// The window is full behind a message that awaits the peer's verdict.
    Hold,
    /// The peer has no receive posted.
    Receiver,
    Pacer,
}

/// A queue pair at one moment. A stage that it does not use is `None`.
#[derive(Debug, Clone, Copy)]
pub struct Gauges {
    pub state: State,
    /// What its own requests have moved, and what the peer's have brought.
    pub sent: Progress,
    pub received: Progress,
    pub stall: Stall,
    /// Its oldest request is known to lack only the peer's verdict.
    pub awaits_verdict: bool,
    pub send_queue: Gauge,
    pub read_window: Option<Gauge>,
    pub network_window: Option<Gauge>,
    pub peer_ring: Option<Gauge>,
    pub commit_window: Option<Gauge>,
    /// When the oldest undecided message was placed.
    pub held_since: Option<Time>,
}
