//! How long a frame may be. The program vouches only for its path MTU, so a longer frame is
//! tried as padding first, and given up if it stops arriving.

use std::time::Duration;

use rfx_wire::{Headers, Mtu};

use crate::Time;

/// What an MTU of 1500 leaves for a packet, under IPv6.
const ETHERNET: usize = 1500 - 52;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LAST_PAUSE: Duration = Duration::from_secs(10);

/// Lengths are those of packets, from the BTH on.
#[derive(Debug)]
pub(super) struct Size {
    safe: usize,
    proven: usize,
    /// The length on trial.
    trying: usize,
    /// The next trial comes no sooner.
    next_trial: Time,
    pause: Duration,
}

impl Size {
    pub fn new(mtu: Mtu) -> Self {
        let safe = mtu.bytes() as usize + Headers::MAX_RC_LEN;
        Self { safe, proven: safe, trying: 0, next_trial: Time(0), pause: FIRST_PAUSE }
    }

    /// `links` is what the links at both ends take.
    #[inline]
    pub fn limit(&self, links: usize) -> usize {
        self.proven.min(links).max(self.safe)
    }

    /// The length to try now, if one is due.
    #[inline]
    pub fn trial(&mut self, now: Time, links: usize) -> Option<usize> {
        if links <= self.proven || now < self.next_trial {
            return None;
        }
        // Between two jumbo links there may be an ordinary one.
        let lower = self.trying == links && (self.proven + 1..links).contains(&ETHERNET);
        self.trying = if lower { ETHERNET } else { links };
        self.wait(now);
        Some(self.trying)
    }

    #[inline]
    pub fn on_arrival(&mut self, len: usize) {
        if len == self.trying {
            self.proven = self.proven.max(len);
        }
    }

    /// A frame of `len` bytes keeps getting lost.
    pub fn doubt(&mut self, now: Time, len: usize) {
        if len > self.safe && self.proven > self.safe {
            (self.proven, self.trying) = (self.safe, 0);
            self.wait(now);
        }
    }

    fn wait(&mut self, now: Time) {
        self.next_trial = now + self.pause;
        self.pause = LAST_PAUSE.min(self.pause * 2);
    }
}
