//! Pairs held frames with the firewall's verdicts. Either of a pair can be read first.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::fingerprint::Fingerprint;

/// How long a frame waits for its verdict. The kernel takes microseconds, unless a rule queues the
/// datagram for a program. A refusal is silent, so only this wait reveals it.
const VERDICT_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_FRAMES: usize = 1024;
/// More than the packet link's ring has frames, since verdicts can be ahead by that many.
const MAX_EARLY: usize = 4096;

#[derive(Default)]
pub struct Ledger {
    /// Frames without a verdict, oldest first.
    held: VecDeque<Held>,
    accepted: VecDeque<Vec<u8>>,
    /// How many verdicts have found no frame, in a newer and an older generation. Some never will,
    /// because their frames needed no verdict.
    early: [HashMap<Fingerprint, u32>; 2],
    newer_since: Option<Instant>,
    refused: u64,
}

struct Held {
    fingerprint: Fingerprint,
    since: Instant,
    frame: Vec<u8>,
}

impl Ledger {
    pub fn hold(&mut self, fingerprint: Fingerprint, frame: &[u8], now: Instant) {
        if self.held.len() + self.accepted.len() >= MAX_FRAMES {
            // Drop the oldest frame, which is the likeliest to have been refused.
            self.refused += 1;
            if self.held.pop_front().is_none() {
                return;
            }
        }
        self.age_verdicts(now);
        let mut early = self.early.iter_mut().rev().filter_map(|early| early.get_mut(&fingerprint));
        match early.find(|count| **count > 0) {
            Some(count) => {
                *count -= 1;
                self.accepted.push_back(frame.into());
            }
            None => self.held.push_back(Held { fingerprint, since: now, frame: frame.into() }),
        }
    }

    /// The firewall has accepted a datagram. That lets one frame in.
    pub fn accept(&mut self, fingerprint: Fingerprint, now: Instant) {
        // From the newest on, since refused frames gather at the front.
        match self.held.iter().rposition(|held| held.fingerprint == fingerprint) {
            Some(index) => self.accepted.extend(self.held.remove(index).map(|held| held.frame)),
            None => {
                self.age_verdicts(now);
                self.newer_since.get_or_insert(now);
                let count = self.early[0].entry(fingerprint).or_default();
                *count = count.saturating_add(1);
            }
        }
    }

    pub fn take_accepted(&mut self) -> Option<Vec<u8>> {
        self.accepted.pop_front()
    }

    /// Gives up on the frames that have waited too long.
    pub fn expire(&mut self, now: Instant) {
        let expired =
            self.held.iter().take_while(|held| now - held.since > VERDICT_TIMEOUT).count();
        self.held.drain(..expired);
        self.refused += expired as u64;
    }

    pub fn refused(&self) -> u64 {
        self.refused
    }

    /// Forgets old verdicts, so that none outlasts a change of the rules by long.
    fn age_verdicts(&mut self, now: Instant) {
        let Some(age) = self.newer_since.map(|since| now - since) else { return };
        // The maps are reused: seeding a new one can call `getrandom`, a cancellation point.
        if age > 2 * VERDICT_TIMEOUT {
            self.early.iter_mut().for_each(HashMap::clear);
            self.newer_since = None;
        } else if age > VERDICT_TIMEOUT || self.early[0].len() >= MAX_EARLY {
            self.early.swap(0, 1);
            self.early[0].clear();
            self.newer_since = Some(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepted(ledger: &mut Ledger) -> Vec<u8> {
        std::iter::from_fn(|| ledger.take_accepted()).flatten().collect()
    }

    #[test]
    fn each_verdict_lets_one_frame_in_whichever_comes_first() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        ledger.accept(Fingerprint(1), now);
        for number in [1, 1, 2, 3, 3] {
            ledger.hold(Fingerprint(number.into()), &[number], now);
        }
        ledger.accept(Fingerprint(3), now);
        assert_eq!(accepted(&mut ledger), [1, 3]);
        ledger.expire(now + VERDICT_TIMEOUT);
        assert_eq!(ledger.refused(), 0);
        ledger.expire(now + 2 * VERDICT_TIMEOUT);
        assert_eq!(ledger.refused(), 3);
    }

    #[test]
    fn an_old_verdict_lets_nothing_in() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        ledger.accept(Fingerprint(1), now);
        ledger.hold(Fingerprint(1), &[1], now + 3 * VERDICT_TIMEOUT);
        assert!(accepted(&mut ledger).is_empty());
    }

    #[test]
    fn a_flood_takes_bounded_memory_and_shuts_nobody_out() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        for number in 1..20_000 {
            ledger.hold(Fingerprint(2 * number), &[0], now);
            ledger.accept(Fingerprint(2 * number + 1), now);
        }
        assert_eq!(ledger.held.len(), MAX_FRAMES);
        assert!(ledger.early.iter().all(|early| early.len() <= MAX_EARLY));
        ledger.hold(Fingerprint(0), &[7], now);
        ledger.accept(Fingerprint(0), now);
        assert_eq!(accepted(&mut ledger), [7]);
    }
}
