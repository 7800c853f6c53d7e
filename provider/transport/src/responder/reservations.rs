//! Keeping an undecided message's bytes from later messages.
//!
//! A message claims all of its place before its first byte is written. Were it to claim packet by
//! packet, two queue pairs could each hold a part that the other is waiting for.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::Responder;
use super::refusal::Refusal;
use crate::host::Context;
use crate::{Access, Claim, Counter, Event, Host, Sge, Time};

#[derive(Debug)]
struct Reservation {
    number: u64,
    claim: Claim,
    /// The program has polled its arrival and given no verdict, so it may be reading the bytes.
    is_in_use: bool,
}

#[derive(Debug, Default)]
pub(super) struct Reservations {
    /// That of the message which is being placed.
    current: Claim,
    /// When that message counts as stalled, if no packet of it comes meanwhile.
    pub stalls_at: Option<Time>,
    /// Those of held messages, oldest first.
    held: VecDeque<Reservation>,
}

impl Reservations {
    /// Whether no message that is being placed has a claim.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.current.is_empty() && self.stalls_at.is_none()
    }

    /// Has the message that is being placed claim `ranges`, and nothing else.
    #[inline]
    pub fn claim(
        &mut self,
        host: &mut impl Host,
        ranges: impl Iterator<Item = Sge>,
        access: Access,
        is_staged: bool,
    ) -> Result<(), Refusal> {
        let is_granted = host.claim(&mut self.current, ranges, access, is_staged);
        if is_granted { Ok(()) } else { Err(Refusal::Occupied) }
    }

    /// The message that was being placed has ended. It keeps its claim if it has a `number`.
    #[inline(always)]
    pub fn end_message(&mut self, host: &mut impl Host, number: Option<u64>) {
        if !self.current.is_empty() {
            self.end_claim(host, number);
        }
    }

    #[inline(never)]
    fn end_claim(&mut self, host: &mut impl Host, number: Option<u64>) {
        self.stalls_at = None;
        match number {
            Some(number) => {
                let claim = std::mem::take(&mut self.current);
                self.held.push_back(Reservation { number, claim, is_in_use: false });
            }
            None => host.release(&mut self.current),
        }
    }

    #[inline]
    pub fn set_in_use(&mut self, numbers: RangeInclusive<u64>, is_in_use: bool) {
        let start = self.held.partition_point(|it| it.number < *numbers.start());
        let within = self.held.range_mut(start..).take_while(|it| it.number <= *numbers.end());
        within.for_each(|it| it.is_in_use = is_in_use);
    }

    #[inline]
    pub fn release_before(&mut self, host: &mut impl Host, number: u64) {
        while let Some(oldest) = self.held.front_mut().filter(|it| it.number < number) {
            host.release(&mut oldest.claim);
            self.held.pop_front();
        }
    }

    /// For a connection that has ended. A void message that is in use keeps its bytes, or the
    /// program could store another's as its own before it learns that its commit is too late.
    pub fn release_unused(&mut self, host: &mut impl Host) {
        self.end_message(host, None);
        for unused in self.held.iter_mut().filter(|it| !it.is_in_use && !it.claim.is_empty()) {
            host.release(&mut unused.claim);
        }
        self.held.retain(|it| it.is_in_use);
    }

    pub fn release_all(&mut self, host: &mut impl Host) {
        self.end_message(host, None);
        self.release_before(host, u64::MAX);
    }
}

impl Responder {
    /// Starts anew the time that an unfinished message has for its next packet. It is half of the
    /// hold limit, so that those who wait for its place outlast it.
    #[inline(always)]
    pub(super) fn watch_for_stall(&mut self, cx: &Context<impl Host>) {
        if !self.reservations.current.is_empty() && cx.host.shares_claims() {
            self.reservations.stalls_at = Some(cx.now + self.gate.settings().hold_limit / 2);
        }
    }

    /// Takes the place away from a message whose sender has stopped, if another needs it.
    pub(super) fn end_stall(&mut self, cx: &mut Context<impl Host>, sending: bool) {
        if self.reservations.stalls_at.take_if(|at| *at <= cx.now).is_none() {
            return;
        }
        // Behind a held message, the sender's window may be what stops it.
        if !self.gate.is_open() || !cx.host.is_awaited(&self.reservations.current) {
            self.watch_for_stall(cx);
        } else if cx.is_reliable() {
            cx.host.count(Counter::Expired);
            cx.host.raise(Event::HoldExpired { seen: false, sending });
            self.give_up();
        } else {
            self.forget_message(cx.host);
        }
    }
}
