//! The commit gate: the messages that await a verdict, and keeping their sender waiting.

use std::collections::VecDeque;
use std::time::Duration;

use rfx_wire::{Marks, Msn, Nak, RnrTimer, Syndrome};

use crate::host::Context;
use crate::limits::MAX_COMMIT_WINDOW;
use crate::seq::Seq;
use crate::{CommitSettings, Host, Params, Reason, Time};

/// 0.64 ms: asks for a resend.
const RNR_RESEND: RnrTimer = RnrTimer::new(12);
/// 41 ms: parks a peer whose timer runs on despite repeated ACKs.
const RNR_PARK: RnrTimer = RnrTimer::new(24);
/// A lost tail shows no gap, so a resend is asked for after this long, then ever more rarely.
const FIRST_PROBE: Duration = Duration::from_millis(64);
const LAST_PROBE: Duration = Duration::from_secs(2);
/// How many lone rejects are remembered. Arrivals before those count as void.
const MAX_HOLES: usize = 1 << 16;

/// Why a verdict was refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum VerdictError {
    /// No arrival with this number has been polled.
    #[error("no arrival with this number has been polled")]
    Unknown,
    /// An earlier arrival is still undecided.
    #[error("only the oldest undecided arrival can be rejected")]
    OutOfTurn,
    /// A commit already covers it.
    #[error("the arrival is already committed")]
    Committed,
    /// It can no longer be committed, and its sender gets an error.
    #[error("the arrival is void: a hold expired, a message was rejected or the queue pair failed")]
    Void,
}

/// Why commit settings were refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    #[error("the commit mode cannot change while a message is undecided")]
    Undecided,
    #[error("{0}")]
    OutOfRange(&'static str),
}

/// A placed message with no verdict yet.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Held {
    pub first: Seq,
    /// The held PSN, while this message is the oldest.
    pub last: Seq,
    pub msn_before: Msn,
    pub since: Time,
    /// The program was handed its receive completion or its arrival, and may have acted on it.
    pub seen: bool,
    /// The program was handed its arrival, so it may give a verdict.
    pub reported: bool,
    /// It will be rejected in its turn.
    pub abandoned: Option<Reason>,
    pub marks: Marks,
    /// When it was placed and seen, if anyone wants to know.
    pub stages: [Option<Time>; 2],
    /// Its one sequence NAK is spent.
    naked: bool,
}

/// What to repeat so that the peer keeps waiting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeepAlive {
    Ack,
    /// Also the READ response just before the held PSN, if there is one. Every packet restarts
    /// rxe's timer, so it never asks again for a part that it missed.
    ResultAndAck,
}

/// How the peer is taking one unbroken spell of holding.
#[derive(Debug, Default)]
struct Spell {
    keep_alive_at: Time,
    probe_at: Time,
    probe_interval: Duration,
    /// The peer may be in the middle of a retransmission.
    resending: bool,
    /// A duplicate has come since the last ACK was repeated.
    heard_duplicate: bool,
    /// We asked for the next retransmission, so it is no sign of impatience.
    invited: bool,
    /// How often the peer resent the held packet on its own.
    uninvited: u8,
    /// The NAK to send on the held PSN.
    prod: Option<Syndrome>,
}

impl Spell {
    fn back_off(&mut self, now: Time) {
        self.probe_interval = LAST_PROBE.min(self.probe_interval * 2);
        self.probe_at = now + self.probe_interval;
    }
}

#[derive(Debug)]
pub(crate) struct Gate {
    settings: CommitSettings,
    held: VecDeque<Held>,
    /// The committed arrivals of this connection. `held` goes on from its end.
    committed: std::ops::Range<u64>,
    /// Those of the connection before, whose completions another thread may still be holding.
    committed_before: std::ops::Range<u64>,
    /// The arrivals within those two that were rejected alone, in order.
    holes: VecDeque<u64>,
    next_seq: u64,
    spell: Spell,
}

impl Default for Gate {
    fn default() -> Self {
        Self::new(CommitSettings::default(), 1)
    }
}

impl Gate {
    fn new(settings: CommitSettings, next_seq: u64) -> Self {
        let committed = next_seq..next_seq;
        Self {
            settings,
            held: VecDeque::new(),
            committed,
            committed_before: 0..0,
            holes: VecDeque::new(),
            next_seq,
            spell: Spell::default(),
        }
    }

    /// The gate of the next connection. Numbers go on, so a stale verdict finds nothing.
    pub fn renewed(&self) -> Self {
        Self {
            committed_before: self.committed.clone(),
            holes: self.holes.clone(),
            ..Self::new(self.settings, self.next_seq)
        }
    }

    #[inline]
    pub fn settings(&self) -> &CommitSettings {
        &self.settings
    }

    pub fn configure(&mut self, settings: CommitSettings) -> Result<(), SettingsError> {
        let refuse = |why| Err(SettingsError::OutOfRange(why));
        if !(1..=MAX_COMMIT_WINDOW).contains(&settings.window) {
            return refuse("the commit window must be from 1 to 65536 messages");
        }
        if settings.hold_limit.is_zero() {
            return refuse("the hold limit must not be zero");
        }
        if settings.keep_alive.is_some_and(|every| every < CommitSettings::MIN_KEEP_ALIVE) {
            return refuse("the keep-alive interval must be at least 100 microseconds");
        }
        if settings.peer_retry_cnt.max(settings.peer_rnr_retry) > Some(7) {
            return refuse("the peer's retry counts must be from 0 to 7");
        }
        if settings.mode != self.settings.mode && !self.is_open() {
            return Err(SettingsError::Undecided);
        }
        self.settings = settings;
        Ok(())
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.held.is_empty()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.held.len() >= self.settings.window as usize
    }

    pub fn undecided(&self) -> usize {
        self.held.len()
    }

    #[inline]
    pub fn oldest(&self) -> Option<&Held> {
        self.held.front()
    }

    pub fn newest(&self) -> Option<&Held> {
        self.held.back()
    }

    pub fn oldest_seq(&self) -> u64 {
        self.committed.end
    }

    /// The number that the next held message gets.
    pub fn next_seq(&self) -> u64 {
        self.next_seq
    }

    pub fn hold(
        &mut self,
        cx: &Context<impl Host>,
        first: Seq,
        last: Seq,
        msn_before: Msn,
        marks: Marks,
    ) {
        if self.is_open() {
            self.spell = Spell {
                keep_alive_at: cx.now + self.settings.keep_alive_interval(cx.params),
                ..Spell::default()
            };
            self.restart_probes(cx.now);
        }
        self.next_seq += 1;
        let is_timed = self.settings.stage_times || marks.contains(Marks::TIMED);
        self.held.push_back(Held {
            first,
            last,
            msn_before,
            since: cx.now,
            seen: false,
            reported: false,
            abandoned: None,
            marks,
            stages: [is_timed.then(|| cx.host.clock()), None],
            naked: false,
        });
    }

    /// The undecided message with this number, or why there is none.
    pub fn find(&mut self, seq: u64) -> Result<&mut Held, VerdictError> {
        if self.committed.contains(&seq) || self.committed_before.contains(&seq) {
            let rejected = self.holes.binary_search(&seq).is_ok();
            return Err(if rejected { VerdictError::Void } else { VerdictError::Committed });
        }
        if !(1..self.next_seq).contains(&seq) {
            return Err(VerdictError::Unknown);
        }
        let index = seq.checked_sub(self.committed.end).and_then(|i| usize::try_from(i).ok());
        index.and_then(|index| self.held.get_mut(index)).ok_or(VerdictError::Void)
    }

    /// Commits the oldest message, and says whether its ACK should be sent twice.
    pub fn commit_oldest(&mut self, now: Time) -> bool {
        self.held.pop_front();
        self.committed.end += 1;
        self.spell.prod = None;
        self.restart_probes(now);
        self.spell.resending
    }

    /// Rejects the oldest message, and no other.
    pub fn reject_oldest(&mut self, now: Time) {
        if self.holes.len() >= MAX_HOLES
            && let Some(forgotten) = self.holes.pop_front()
        {
            self.committed.start = self.committed.start.max(forgotten + 1);
            self.committed_before.start = self.committed_before.start.max(forgotten + 1);
        }
        self.holes.push_back(self.oldest_seq());
        self.commit_oldest(now);
    }

    /// No undecided message can be committed any more.
    pub fn void(&mut self) {
        self.held.clear();
        self.spell.prod = None;
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.expiry().map(|expiry| expiry.min(self.spell.keep_alive_at))
    }

    #[inline]
    pub fn expiry(&self) -> Option<Time> {
        self.oldest().map(|held| held.since + self.settings.hold_limit)
    }

    /// Says whether it is time to repeat the last ACK, and if so decides on a NAK as well.
    ///
    /// `gap` says that a packet behind the held message is missing. The NAK waits for this tick
    /// because a prompt verdict lets ordinary recovery fetch that packet for less.
    /// A peer that `reflects` needs no NAK: it probes, and what it lost can wait for the verdict.
    pub fn keep_alive(
        &mut self,
        now: Time,
        params: &Params,
        gap: bool,
        reflects: bool,
    ) -> Option<KeepAlive> {
        let Self { settings, held, spell, .. } = self;
        let oldest = held.front_mut().filter(|_| spell.keep_alive_at <= now)?;
        spell.keep_alive_at = now + settings.keep_alive_interval(params);
        // After this long, the peer may have timed out without our hearing of it yet.
        spell.resending = true;

        // A NAK would send a slow peer back to the start, every time, before it reaches the gap.
        if std::mem::take(&mut spell.heard_duplicate) || reflects {
            return Some(KeepAlive::Ack);
        }
        if settings.peer_outlasts_rnr() {
            if gap || spell.probe_at <= now {
                spell.back_off(now);
                spell.prod = Some(Syndrome::Rnr(RNR_RESEND));
            }
        } else if gap && !oldest.naked && settings.peer_retries(params) > 0 {
            oldest.naked = true;
            spell.prod = Some(Syndrome::Nak(Nak::Sequence));
        } else if spell.probe_at <= now {
            spell.back_off(now);
            return Some(KeepAlive::ResultAndAck);
        }
        Some(KeepAlive::Ack)
    }

    pub fn on_duplicate(&mut self, seq: Seq) {
        let spell = &mut self.spell;
        (spell.resending, spell.heard_duplicate) = (true, true);
        if self.held.front().is_none_or(|held| held.last != seq) {
            return;
        }
        if !std::mem::take(&mut spell.invited) {
            spell.uninvited = spell.uninvited.saturating_add(1);
        }
        // One resend can be a lost ACK. More mean that the peer's retries are running out.
        if spell.uninvited >= 2 && self.settings.peer_outlasts_rnr() {
            spell.prod = Some(Syndrome::Rnr(RNR_PARK));
        }
    }

    #[inline]
    pub fn has_prod(&self) -> bool {
        self.spell.prod.is_some()
    }

    /// The NAK that is due on the held PSN.
    pub fn take_prod(&mut self) -> Option<Syndrome> {
        self.spell.prod.take().inspect(|_| self.spell.invited = true)
    }

    fn restart_probes(&mut self, now: Time) {
        self.spell.probe_interval = FIRST_PROBE;
        self.spell.probe_at = now + FIRST_PROBE;
    }
}
