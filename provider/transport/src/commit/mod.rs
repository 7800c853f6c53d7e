//! The commit gate, where the promise is kept: no success before the commit.
//!
//! Every response acknowledges all that came before its PSN, and so completes those messages at
//! the requester. No response can be encoded without an [`Acked`], and only this file makes one.
//! To verify the promise, check that:
//!
//! 1. [`Gate::pass`] is the only way past a packet, and it holds each message that the mode says to.
//! 2. [`Gate::release_oldest`] is the only way out of the hold while the connection lasts, and it
//!    needs the program's verdict.
//! 3. [`Gate::limit`] never passes a held message, and stops for good when the connection ends.
//! 4. An [`Acked`] stays below that limit, and covers a message that is rejected or has a reply only
//!    in a report that lists it, or that says which earlier reports the peer must have had.

mod outcomes;
mod unconfirmed;

use std::collections::VecDeque;
use std::hint::cold_path;

use rfx_wire::{Extension, Marks, Msn, Nak, Outcome, PacketView, Psn};

use self::outcomes::Outcomes;
pub use self::outcomes::VerdictError;
use self::unconfirmed::{Page, Unconfirmed};
use crate::seq::Seq;
use crate::{CommitMode, CommitSettings, Reason, SettingsError, Time};

/// The gate's leave to send a response with this PSN.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Acked(Seq);

impl Acked {
    #[inline]
    pub fn psn(self) -> Psn {
        self.0.psn()
    }
}

/// What the program has said of a message. It takes effect after the verdicts before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Commit,
    /// The message fails, and the connection goes on.
    RejectAlone(Reason),
    /// The message fails, and the connection ends.
    Reject(Reason),
    /// The program let go of the message, which it may have applied. The connection ends.
    Dropped,
}

/// Which commits can cover a held message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Custody {
    /// None: the program has not polled its arrival.
    Unpolled,
    /// One that names it, or that goes through a later number.
    Shared,
    /// Only one that names it, since a part of the program owns its arrival.
    Owned,
}

/// A message that is placed in full, and whose ACK waits.
#[derive(Debug)]
pub(crate) struct Held {
    pub first: Seq,
    /// The held PSN, while this message is the oldest.
    pub last: Seq,
    pub msn_before: Msn,
    pub since: Time,
    pub marks: Marks,
    /// The program was handed its receive completion or its arrival, and may have acted on it.
    pub seen: bool,
    /// When it was placed and seen, if anyone wants to know.
    pub stages: [Option<Time>; 2],
    pub verdict: Option<Verdict>,
    /// What its commit is to tell the sender.
    reply: Option<Box<[u8]>>,
    custody: Custody,
}

/// The end of the connection. What came before it is still answered.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Closed {
    /// The first packet of the message that failed.
    pub from: Seq,
    /// The answer to every packet from there on, and its PSN.
    pub nak: Option<(Nak, Seq)>,
    pub msn: Msn,
}

#[derive(Debug)]
pub(crate) struct Gate {
    settings: CommitSettings,
    /// The next packet to execute, the first of its message, and how many messages came before.
    next: Seq,
    first: Seq,
    msn: Msn,
    /// Oldest first. Their numbers go on from the end of `outcomes`.
    held: VecDeque<Held>,
    outcomes: Outcomes,
    /// No shared message before this number lacks a verdict, so a commit need not look at them.
    shared_from: u64,
    /// The first message whose verdict will end the connection. All after it are void already.
    doomed: u64,
    unconfirmed: Unconfirmed,
    /// Also the limit as it was when the connection ended.
    closed: Option<(Closed, Seq)>,
}

impl Default for Gate {
    fn default() -> Self {
        Self::new(CommitSettings::default(), Outcomes::default())
    }
}

/// What may be acknowledged.
impl Gate {
    /// The first packet that no response may acknowledge.
    #[inline(always)]
    fn limit(&self) -> Seq {
        if let Some((_, limit)) = self.closed {
            cold_path();
            return limit;
        }
        if let Some(held) = self.held.front() {
            cold_path();
            return held.last;
        }
        self.next
    }

    /// Leave for a response at `seq` that acknowledges all before `end`. It does not tell the
    /// outcome of the message that ends at `unlisted`.
    #[inline(always)]
    fn allow(&self, seq: Seq, end: Seq, unlisted: Option<Seq>) -> Option<Acked> {
        (end <= self.limit() && unlisted.is_none_or(|last| end <= last)).then_some(Acked(seq))
    }

    /// For an ACK, a READ response or an atomic's ACK, which acknowledge their own packet too.
    #[inline(always)]
    pub fn allow_ack(&self, seq: Seq) -> Option<Acked> {
        self.allow(seq, seq + 1, self.unconfirmed.oldest())
    }

    #[inline]
    pub fn allow_nak(&self, seq: Seq) -> Option<Acked> {
        self.allow(seq, seq, self.unconfirmed.oldest())
    }

    /// For a report that stands in for an ACK or a NAK. It must list `page`, and say where that
    /// starts.
    pub fn allow_report(&mut self, seq: Seq, is_ack: bool, page: Page) -> Option<Acked> {
        let acked = self.allow(seq, seq + u32::from(is_ack), page.stops_at)?;
        self.unconfirmed.turn(page);
        Some(acked)
    }

    /// The newest packet that an ACK should name, and the MSN that goes with it.
    #[inline(always)]
    pub fn frontier(&self) -> (Seq, Msn) {
        if let Some((closed, _)) = &self.closed {
            cold_path();
            return (closed.from.previous(), closed.msn);
        }
        if let Some(held) = self.held.front() {
            cold_path();
            return (held.last.previous(), held.msn_before);
        }
        (self.next.previous(), self.msn)
    }
}

/// What moves the limit.
impl Gate {
    /// The number that the message gets if `packet` ends one that must be held.
    #[inline(always)]
    pub fn number_for(&self, packet: &PacketView) -> Option<u64> {
        let is_held = match self.settings.mode {
            CommitMode::Off => return None,
            // A plain WRITE has no completion that the program could poll.
            CommitMode::Polled => packet.is_send() || packet.has(Extension::Immediate),
            CommitMode::Explicit => packet.is_send() || packet.is_write(),
        };
        (is_held && packet.is_last()).then(|| self.outcomes.next_number())
    }

    /// Packet `next` has been executed, and took so many PSNs. `clock` is for stage times.
    ///
    /// Returns whether that has begun a stretch of holding.
    #[inline(always)]
    pub fn pass(
        &mut self,
        now: Time,
        packet: &PacketView,
        psns: u32,
        clock: impl FnOnce() -> Time,
    ) -> bool {
        let has_begun = self.number_for(packet).is_some() && self.hold(now, packet.marks, clock);
        self.next += psns;
        if packet.is_last() {
            (self.first, self.msn) = (self.next, self.msn.next());
        }
        has_begun
    }

    /// Holds the message that packet `next` ends. Returns whether it is the only one.
    #[cold]
    fn hold(&mut self, now: Time, marks: Marks, clock: impl FnOnce() -> Time) -> bool {
        let is_timed = self.settings.stage_times || marks.contains(Marks::TIMED);
        self.held.push_back(Held {
            first: self.first,
            last: self.next,
            msn_before: self.msn,
            since: now,
            marks,
            seen: false,
            stages: [is_timed.then(clock), None],
            verdict: None,
            reply: None,
            custody: Custody::Unpolled,
        });
        self.outcomes.take_number();
        self.held.len() == 1
    }

    /// Lets the oldest message be acknowledged if it is committed, or reported if it is rejected
    /// alone.
    pub fn release_oldest(&mut self) {
        let Some(held) = self.held.front_mut() else { return };
        match held.verdict {
            Some(Verdict::Commit) => {
                if let Some(reply) = held.reply.take() {
                    self.unconfirmed.push(held.last, Outcome::Replied(reply));
                }
                self.outcomes.commit_oldest();
            }
            Some(Verdict::RejectAlone(reason)) => {
                self.unconfirmed.push(held.last, Outcome::Rejected(reason.code()));
                self.outcomes.reject_oldest();
            }
            _ => return,
        }
        self.held.pop_front();
    }

    /// The peer has completed all before `unacked`, so it has seen those outcomes.
    pub fn confirm(&mut self, unacked: Seq) {
        // A requester cannot be past what we have executed.
        if unacked <= self.next {
            self.unconfirmed.confirm(unacked);
        }
    }

    /// The peer may have missed a report, so the next lists all that is unconfirmed.
    pub fn list_again(&mut self) {
        self.unconfirmed.rewind();
    }

    /// Ends the connection, or ends it earlier than before. Every held message is void.
    pub fn close(&mut self, closed: Closed) {
        self.closed = Some((closed, self.limit()));
        self.held.clear();
    }

    /// Starts a connection, or on UC a message, at `psn`. UC sends no responses.
    pub fn start(&mut self, psn: Psn) {
        debug_assert!(self.is_open());
        (self.first, self.next) = (Seq::start(psn), Seq::start(psn));
    }
}

/// The program's verdicts.
impl Gate {
    /// Notes that the program is being shown message `number`, as an arrival or only by its
    /// receive.
    pub fn show(&mut self, number: u64, as_arrival: bool) -> Result<&mut Held, VerdictError> {
        let index = self.find(number)?;
        if as_arrival {
            self.set_custody(index, Custody::Shared);
        }
        self.held[index].seen = true;
        Ok(&mut self.held[index])
    }

    /// Says whether a commit through a later number has to leave polled arrival `number` alone.
    pub fn set_owned(&mut self, number: u64, owned: bool) {
        if let Ok(index) = self.find_polled(number) {
            self.set_custody(index, if owned { Custody::Owned } else { Custody::Shared });
        }
    }

    fn set_custody(&mut self, index: usize, custody: Custody) {
        self.held[index].custody = custody;
        self.shared_from = self.shared_from.min(self.oldest_number() + index as u64);
    }

    /// Gives arrival `number` its verdict. The first one stands.
    pub fn decide(&mut self, number: u64, verdict: Verdict) -> Result<(), VerdictError> {
        // The program may know it by its receive alone, and a refused reject would leave it to a commit.
        let may_be_unpolled =
            verdict != Verdict::Commit && self.settings.mode == CommitMode::Explicit;
        let index = if may_be_unpolled { self.find(number) } else { self.find_polled(number) }?;
        let held = &mut self.held[index];
        if held.verdict.is_some() {
            return Err(VerdictError::Committed);
        }
        // Programs on either side may rely on a reject voiding all that follows.
        let both_asked = self.settings.lone_rejects && held.marks.contains(Marks::LONE_REJECT);
        let verdict = match verdict {
            Verdict::Reject(reason) if both_asked => Verdict::RejectAlone(reason),
            verdict => verdict,
        };
        held.verdict = Some(verdict);
        if matches!(verdict, Verdict::Reject(_) | Verdict::Dropped) {
            self.doomed = number;
        }
        Ok(())
    }

    /// Has the commit that message `number` has just been given carry `reply`.
    pub fn set_reply(&mut self, number: u64, reply: &[u8]) {
        if let Ok(index) = self.index(number) {
            self.held[index].reply = Some(reply.into());
        }
    }

    /// Commits each message before `number` that has no verdict and no owner. In polled mode that
    /// is all of them, `number` included, since receives complete in order.
    pub fn commit_up_to(&mut self, number: u64) {
        let is_polled_mode = self.settings.mode == CommitMode::Polled;
        let oldest = self.oldest_number();
        let start = if is_polled_mode { oldest } else { self.shared_from.max(oldest) };
        for earlier in start..number + u64::from(is_polled_mode) {
            let Some(held) = self.held.get_mut((earlier - oldest) as usize) else { break };
            if is_polled_mode || held.custody == Custody::Shared {
                held.verdict.get_or_insert(Verdict::Commit);
            }
        }
        self.shared_from = self.shared_from.max(number);
    }

    /// Whether the program has polled arrival `number`, and it is still held.
    pub fn has_polled(&self, number: u64) -> bool {
        self.index(number).is_ok_and(|index| self.held[index].custody != Custody::Unpolled)
    }

    /// Fails unless message `number` is committed, or still can be.
    pub fn stands(&self, number: u64) -> Result<(), VerdictError> {
        match self.find(number) {
            Ok(_) | Err(VerdictError::Committed) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Whether a commit of message `number` has taken effect.
    pub fn is_committed(&self, number: u64) -> bool {
        self.index(number) == Err(VerdictError::Committed)
    }

    fn index(&self, number: u64) -> Result<usize, VerdictError> {
        self.outcomes.index(number, self.held.len())
    }

    /// The place in `held` of a message that can still succeed, or why it has none.
    fn find(&self, number: u64) -> Result<usize, VerdictError> {
        let index = self.index(number)?;
        let is_rejected = matches!(self.held[index].verdict, Some(Verdict::RejectAlone(_)));
        if is_rejected || number >= self.doomed { Err(VerdictError::Void) } else { Ok(index) }
    }

    fn find_polled(&self, number: u64) -> Result<usize, VerdictError> {
        let index = self.find(number)?;
        self.has_polled(number).then_some(index).ok_or(VerdictError::Unknown)
    }
}

/// Its settings and its state.
impl Gate {
    fn new(settings: CommitSettings, outcomes: Outcomes) -> Self {
        let start = Seq::start(Psn::default());
        Self {
            settings,
            next: start,
            first: start,
            msn: Msn::default(),
            held: VecDeque::new(),
            outcomes,
            shared_from: 0,
            doomed: u64::MAX,
            unconfirmed: Unconfirmed::default(),
            closed: None,
        }
    }

    /// The gate of the next connection.
    pub fn renewed(&self) -> Self {
        Self::new(self.settings, self.outcomes.renewed())
    }

    #[inline]
    pub fn settings(&self) -> &CommitSettings {
        &self.settings
    }

    pub fn configure(&mut self, settings: CommitSettings) -> Result<(), SettingsError> {
        settings.check().map_err(SettingsError::OutOfRange)?;
        if settings.mode != self.settings.mode && !self.is_open() {
            return Err(SettingsError::Undecided);
        }
        self.settings = settings;
        Ok(())
    }

    #[inline]
    pub fn next(&self) -> Seq {
        self.next
    }

    #[inline]
    pub fn msn(&self) -> Msn {
        self.msn
    }

    /// Whether nothing is held.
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

    /// The number of the oldest held message, or of the next to be held.
    pub fn oldest_number(&self) -> u64 {
        self.outcomes.oldest_number()
    }

    #[inline]
    pub fn unconfirmed(&self) -> &Unconfirmed {
        &self.unconfirmed
    }

    #[inline]
    pub fn closed(&self) -> Option<Closed> {
        self.closed.map(|(closed, _)| closed)
    }
}

#[cfg(test)]
mod tests;
