//! Keeping a requester waiting while its message is held.

use std::time::Duration;

use rfx_wire::{Nak, RnrTimer, Syndrome};

use crate::{CommitSettings, Params, Time};

/// 0.64 ms: asks for a resend.
const RNR_RESEND: RnrTimer = RnrTimer::new(12);
/// 41 ms: parks a peer whose timer runs on despite repeated ACKs.
const RNR_PARK: RnrTimer = RnrTimer::new(24);
/// A lost tail shows no gap, so a resend is asked for after this long, then ever more rarely.
const FIRST_PROBE: Duration = Duration::from_millis(64);
const LAST_PROBE: Duration = Duration::from_secs(2);

/// What to repeat so that the peer keeps waiting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum KeepAlive {
    Ack,
    /// Also the READ response just before the held PSN, if there is one. Every packet restarts
    /// rxe's timer, so it never asks again for a part that it missed.
    ResultAndAck,
}

/// How the peer is taking one unbroken stretch of holding.
#[derive(Debug, Default)]
pub(super) struct HoldState {
    pub keep_alive_at: Time,
    /// When this process last went on after a stop. No hold's limit starts before that.
    pub resumed_at: Time,
    probe_at: Time,
    probe_interval: Duration,
    /// The peer may be in the middle of a retransmission.
    pub resending: bool,
    /// A duplicate has come since the last ACK was repeated.
    heard_duplicate: bool,
    /// We asked for the next retransmission, so it is no sign of impatience.
    invited: bool,
    /// How often the peer resent the held packet on its own.
    uninvited: u8,
    /// The oldest held message has had its one sequence NAK.
    naked: bool,
    /// The NAK to send on the held PSN.
    pub pending_nak: Option<Syndrome>,
}

impl HoldState {
    #[inline(never)]
    pub fn new(now: Time, settings: &CommitSettings, params: &Params) -> Self {
        let keep_alive_at = now + settings.keep_alive_interval(params);
        let mut state = Self { keep_alive_at, ..Self::default() };
        state.on_verdict(now);
        state
    }

    /// The held PSN has moved on to the next message.
    #[inline]
    pub fn on_verdict(&mut self, now: Time) {
        (self.pending_nak, self.naked) = (None, false);
        (self.probe_interval, self.probe_at) = (FIRST_PROBE, now + FIRST_PROBE);
    }

    /// Says whether it is time to repeat the last ACK, and if so decides on a NAK as well.
    ///
    /// `gap` says that a packet behind the held message is missing. The NAK waits for this tick
    /// because a prompt verdict lets ordinary recovery fetch that packet for less.
    /// A peer that `reflects` needs no NAK: it probes, and what it lost can wait for the verdict.
    pub fn keep_alive(
        &mut self,
        now: Time,
        (settings, params): (&CommitSettings, &Params),
        gap: bool,
        reflects: bool,
    ) -> Option<KeepAlive> {
        if now < self.keep_alive_at {
            return None;
        }
        self.keep_alive_at = now + settings.keep_alive_interval(params);
        // After this long, the peer may have timed out without our hearing of it yet.
        self.resending = true;

        // A NAK would send a slow peer back to the start, every time, before it reaches the gap.
        if std::mem::take(&mut self.heard_duplicate) || reflects {
            return Some(KeepAlive::Ack);
        }
        if settings.peer_outlasts_rnr() {
            if gap || self.probe_at <= now {
                self.back_off(now);
                self.pending_nak = Some(Syndrome::Rnr(RNR_RESEND));
            }
        } else if gap && !self.naked && settings.peer_retries(params) > 0 {
            self.naked = true;
            self.pending_nak = Some(Syndrome::Nak(Nak::Sequence));
        } else if self.probe_at <= now {
            self.back_off(now);
            return Some(KeepAlive::ResultAndAck);
        }
        Some(KeepAlive::Ack)
    }

    /// `is_held` says that the duplicate has the held PSN.
    pub fn on_duplicate(&mut self, settings: &CommitSettings, is_held: bool) {
        (self.resending, self.heard_duplicate) = (true, true);
        if !is_held {
            return;
        }
        if !std::mem::take(&mut self.invited) {
            self.uninvited = self.uninvited.saturating_add(1);
        }
        // One resend can be a lost ACK. More mean that the peer's retries are running out.
        if self.uninvited >= 2 && settings.peer_outlasts_rnr() {
            self.pending_nak = Some(Syndrome::Rnr(RNR_PARK));
        }
    }

    /// The NAK that is due on the held PSN.
    pub fn take_nak(&mut self) -> Option<Syndrome> {
        self.pending_nak.take().inspect(|_| self.invited = true)
    }

    fn back_off(&mut self, now: Time) {
        self.probe_interval = LAST_PROBE.min(self.probe_interval * 2);
        self.probe_at = now + self.probe_interval;
    }
}
