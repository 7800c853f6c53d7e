//! Go-back-N on a network that drops: a smaller window, and a resend well before the timeout.
//!
//! Each loss costs all that was sent after it, so a full window would spend the link on packets
//! that the responder discards. And a responder NAKs a gap only once, so a resend that is lost
//! too, or a lost tail, would cost a whole timeout.
//!
//! No round trip is measured, since any ACK may have been held. The wait before a resend doubles
//! each time it runs out, and shrinks while ACKs come.

use std::time::Duration;

use super::reno::Reno;
use super::{Acknowledged, Controller, Signal};
use crate::Time;
use crate::limits::SEND_WINDOW;

const LEAST_WAIT: Duration = Duration::from_millis(1);
const LONGEST_WAIT: Duration = Duration::from_millis(64);

#[derive(Debug)]
pub(crate) struct Backoff {
    reno: Reno,
    /// Packets sent since the last that asked for an ACK.
    unasked: u32,
    wait: Duration,
    resend_at: Option<Time>,
    state: RecoveryState,
}

/// What has happened since a packet was last acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum RecoveryState {
    Flowing,
    /// The wait ran out. Only the oldest packet is sent again: the rest may just be late.
    Probing,
    /// The peer holds its ACK, or has let a whole timeout pass. Only the timeout resends.
    Patient,
}

impl Default for Backoff {
    fn default() -> Self {
        let (reno, wait, state) = (Reno::new(SEND_WINDOW), LEAST_WAIT, RecoveryState::Flowing);
        Self { reno, unasked: 0, wait, resend_at: None, state }
    }
}

impl Backoff {
    pub fn window(&self) -> u32 {
        if self.state == RecoveryState::Probing { 1 } else { self.reno.limit() }
    }

    pub fn is_over(&self) -> bool {
        self.reno.limit() >= SEND_WINDOW
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.resend_at
    }

    /// A packet was lost while `in_flight` were unacknowledged.
    pub fn on_loss(&mut self, now: Time, in_flight: u32) {
        self.reno = Reno::new(self.reno.limit().min(in_flight));
        self.reno.on_congestion(now, Signal::Loss);
        (self.unasked, self.resend_at, self.state) = (0, None, RecoveryState::Flowing);
    }

    pub fn on_acknowledged(&mut self, now: Time, count: u32) {
        self.state = RecoveryState::Flowing;
        let before = self.reno.limit();
        self.reno.on_acknowledged(now, Acknowledged { count, ..Acknowledged::default() });
        if self.reno.limit() > before {
            self.wait = LEAST_WAIT.max(self.wait - self.wait / 16);
        }
    }

    /// Whether the packet that brings `in_flight` about should ask for an ACK.
    pub fn wants_ack(&mut self, in_flight: u32) -> bool {
        self.unasked += 1;
        let wanted = in_flight >= self.window() || self.unasked >= self.reno.limit() / 4;
        if wanted {
            self.unasked = 0;
        }
        wanted
    }

    /// Starts the wait anew if an answer is `expected`, and otherwise ends it.
    pub fn expect_answer(&mut self, now: Time, expected: bool) {
        self.resend_at =
            (expected && self.state != RecoveryState::Patient).then(|| now + self.wait);
    }

    pub fn be_patient(&mut self) {
        (self.state, self.resend_at) = (RecoveryState::Patient, None);
    }

    /// Whether the wait has run out.
    pub fn take_due(&mut self, now: Time) -> bool {
        self.resend_at.take_if(|at| *at <= now).is_some()
    }

    pub fn probe(&mut self) {
        (self.state, self.wait) = (RecoveryState::Probing, LONGEST_WAIT.min(self.wait * 2));
    }
}
