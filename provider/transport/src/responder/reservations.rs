//! Keeping an undecided message's bytes from later messages.
//!
//! A message claims all of its place before its first byte is written. Were it to claim packet by
//! packet, two queue pairs could each hold a part that the other is waiting for.

use std::collections::VecDeque;

use super::execute::Refusal;
use crate::{Access, Claim, Host, Sge};

#[derive(Debug, Default)]
pub(super) struct Reservations {
    /// That of the message which is being placed.
    current: Claim,
    /// Those of held messages, with their numbers, oldest first.
    held: VecDeque<(u64, Claim)>,
}

impl Reservations {
    /// Has the message that is being placed claim `ranges`, and nothing else.
    #[inline]
    pub fn claim(
        &mut self,
        host: &mut impl Host,
        ranges: impl Iterator<Item = Sge>,
        access: Access,
    ) -> Result<(), Refusal> {
        if host.claim(&mut self.current, ranges, access) { Ok(()) } else { Err(Refusal::Occupied) }
    }

    /// The message that was being placed has ended. It keeps its claim if it has a `number`.
    #[inline]
    pub fn end_message(&mut self, host: &mut impl Host, number: Option<u64>) {
        match number {
            _ if self.current.is_empty() => {}
            Some(number) => self.held.push_back((number, std::mem::take(&mut self.current))),
            None => release(host, &mut self.current),
        }
    }

    #[inline]
    pub fn release_before(&mut self, host: &mut impl Host, number: u64) {
        while let Some((_, claim)) = self.held.front_mut().filter(|(held, _)| *held < number) {
            release(host, claim);
            self.held.pop_front();
        }
    }

    pub fn release_all(&mut self, host: &mut impl Host) {
        self.end_message(host, None);
        self.release_before(host, u64::MAX);
    }
}

#[inline]
fn release(host: &mut impl Host, claim: &mut Claim) {
    host.claim(claim, std::iter::empty(), Access::empty());
}
