//! Telling whether the process at the other end of some connections is still there.
//!
//! It is asked once a second, however many connections it has. Silence alone could also mean that
//! it is stopped, so its host's kernel is then asked about it: see [`Presence`].

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use super::Presence;
use crate::Time;

const INTERVAL: Duration = Duration::from_secs(1);
/// The first few asks that follow an unanswered one come sooner.
const QUICK_INTERVAL: Duration = Duration::from_millis(150);
const QUICK_ASKS: u8 = 4;
/// How many asks may go unanswered: with the kernel's word that the process is gone, and without.
/// Counting them, rather than the time, keeps a stop of our own from looking like the peer's silence.
const ASKS_OF_THE_GONE: u8 = 3;
const ASKS: u8 = QUICK_ASKS + 28;
/// The kernel is asked at the start too, to find out whether a firewall refuses in its stead. The
/// first call starts that inquiry, and the second gets its result.
const TRIALS: u8 = 2;

#[derive(Debug)]
pub(super) struct Watch {
    pub connections: BTreeSet<u32>,
    pub due: Time,
    /// The connection that was last asked about. They take turns.
    asked: u32,
    unanswered: u8,
    /// How often the kernel has been asked although nothing was amiss.
    trials: u8,
    refusals: Refusals,
}

/// A firewall can refuse in the kernel's stead.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Refusals {
    NoneYet,
    Seen,
    /// The peer has spoken since one.
    Untrue,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Finding {
    MayBeThere,
    Stopped,
    Gone,
}

impl Watch {
    pub fn new(now: Time) -> Self {
        let (connections, asked, unanswered, trials) = Default::default();
        let (due, refusals) = (now + QUICK_INTERVAL, Refusals::NoneYet);
        Self { connections, due, asked, unanswered, trials, refusals }
    }

    /// The peer has answered an ask.
    pub fn on_answer(&mut self, now: Time) {
        self.unanswered = 0;
        self.due = now + if self.trials < TRIALS { QUICK_INTERVAL } else { INTERVAL };
        if self.refusals == Refusals::Seen {
            self.refusals = Refusals::Untrue;
        }
    }

    /// The connection whose turn it is to be asked about.
    pub fn next_connection(&mut self) -> Option<u32> {
        let mut later = self.connections.range((Excluded(self.asked), Unbounded));
        self.asked = *later.next().or(self.connections.first())?;
        Some(self.asked)
    }

    /// An ask is about to leave.
    pub fn on_due(&mut self, now: Time, presence: impl FnOnce() -> Presence) -> Finding {
        let is_trial = self.trials < TRIALS;
        self.trials += u8::from(is_trial);
        let presence = if is_trial || self.unanswered > 0 { presence() } else { Presence::Unknown };
        match presence {
            Presence::Stopped => {
                (self.unanswered, self.due) = (1, now + INTERVAL);
                return Finding::Stopped;
            }
            Presence::Absent if self.refusals != Refusals::Untrue => {
                self.refusals = Refusals::Seen;
                if self.unanswered >= ASKS_OF_THE_GONE {
                    return Finding::Gone;
                }
            }
            _ => {}
        }
        if self.unanswered >= ASKS {
            return Finding::Gone;
        }
        self.unanswered += 1;
        self.due = now + if self.unanswered <= QUICK_ASKS { QUICK_INTERVAL } else { INTERVAL };
        Finding::MayBeThere
    }
}
