//! Finds a black hole: a path that loses long frames, and only those, without a word.
//!
//! Each round pings with long packets and then a short one, whose answer starts the next round. So
//! a search needs no timer, and a peer that ignores pings ends it.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use rfx_wire::Mtu;

use crate::port::datagram_len;

/// So many that chance does not lose the long ping of every round and none of the short ones.
const ROUNDS: u8 = 12;
const SHORT: u16 = 64;
const ETHERNET_MTU: u32 = 1500;
/// A search that has heard nothing for this long has lost its short ping.
const PATIENCE: Duration = Duration::from_millis(250);

pub(super) struct BlackHoleSearch {
    /// The lengths to try, longest first, and [`SHORT`].
    lengths: Vec<u16>,
    longest_answered: u16,
    rounds: u8,
    heard: Instant,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Ping(Vec<u16>),
    /// No ping longer than this comes back.
    Found(u16),
}

impl BlackHoleSearch {
    /// Tests a path that should have `mtu`. Also returns the first round.
    pub fn start(peer: IpAddr, mtu: u32) -> (Self, Vec<u16>) {
        let usual = Mtu::ALL.map(|path_mtu| datagram_len(peer, path_mtu));
        let lengths = usual.into_iter().chain([ETHERNET_MTU]).filter(|&len| len < mtu).chain([mtu]);
        let mut lengths: Vec<_> =
            lengths.filter_map(|len| len.try_into().ok()).chain([SHORT]).collect();
        lengths.sort_by(|a, b| b.cmp(a));
        let first_round = vec![lengths[0], SHORT];
        (Self { lengths, longest_answered: 0, rounds: 1, heard: Instant::now() }, first_round)
    }

    pub fn is_stale(&self) -> bool {
        self.heard.elapsed() > PATIENCE
    }

    /// Takes the answer to a ping of `len`.
    pub fn answered(&mut self, len: u16) -> Option<Step> {
        self.longest_answered = self.longest_answered.max(len);
        if len != SHORT || self.longest_answered >= self.lengths[0] || self.rounds > ROUNDS {
            return None;
        }
        (self.rounds, self.heard) = (self.rounds + 1, Instant::now());
        if self.rounds > ROUNDS {
            return Some(Step::Found(self.longest_answered));
        }
        let open = |&len: &u16| len > self.longest_answered || len == SHORT;
        Some(Step::Ping(self.lengths.iter().copied().filter(open).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search(mut passes: impl FnMut(u16) -> bool) -> Option<u16> {
        let (mut search, mut round) = BlackHoleSearch::start([192, 0, 2, 1].into(), 9000);
        loop {
            match round.iter().filter(|&&len| passes(len)).find_map(|&len| search.answered(len))? {
                Step::Ping(next) => round = next,
                Step::Found(mtu) => return Some(mtu),
            }
        }
    }

    #[test]
    fn only_a_path_that_always_loses_long_pings_is_a_black_hole() {
        assert_eq!(search(|len| len <= 1600), Some(1500));
        assert_eq!(search(|_| true), None);
        assert_eq!(search(|_| false), None);
        let mut unlucky = 1..ROUNDS;
        assert_eq!(search(|len| len < 9000 || unlucky.next().is_none()), None);
    }
}
