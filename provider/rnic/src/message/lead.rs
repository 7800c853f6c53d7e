//! Which of the waiting tasks polls the device, and for how long before it sleeps.
//!
//! Only one does, and wakes the others as their turn comes. A sleep costs two threads a wake-up, which
//! takes longer than a quick verdict, so the leader first keeps polling, if that has lately paid.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use crate::CompletionQueue;
use crate::sync::Mutex;

const SPIN: Duration = Duration::from_micros(100);
/// After so many spins in vain, only one wait in [`TRY_EVERY`] spins.
const MISSES: u32 = 4;
const TRY_EVERY: u32 = 32;

/// What the tasks wait on.
pub(super) trait Source {
    /// Moves things on, wakes the tasks that can go on, and returns whether anything has happened.
    fn pump(&self) -> bool;

    /// Has `waker` woken when there is something to pump.
    fn arm(&self, waker: &Waker);
}

#[derive(Debug, Default)]
pub(super) struct Lead {
    leader: Option<u64>,
    /// Since when the leader has found nothing.
    empty_since: Option<Instant>,
    is_asleep: bool,
    misses: u32,
    /// The leader has been polled since the last tick.
    has_polled: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Follow,
    Spin,
    Sleep,
}

impl Lead {
    /// What task `ticket` is to do, now that it has to wait.
    pub fn role(&mut self, ticket: u64) -> Role {
        if *self.leader.get_or_insert(ticket) != ticket {
            return Role::Follow;
        }
        self.has_polled = true;
        if !self.is_asleep {
            let now = Instant::now();
            let pays = self.misses < MISSES || self.misses.is_multiple_of(TRY_EVERY);
            if pays && now < *self.empty_since.get_or_insert(now) + SPIN {
                return Role::Spin;
            }
            (self.is_asleep, self.misses) = (true, self.misses.wrapping_add(1));
        }
        Role::Sleep
    }

    /// Whether a leader is about to pump.
    pub fn is_spinning(&self) -> bool {
        self.leader.is_some() && !self.is_asleep
    }

    /// A pump has found something.
    pub fn on_news(&mut self) {
        if self.empty_since.take().is_some() && !self.is_asleep {
            self.misses = 0;
        }
        self.is_asleep = false;
    }

    /// Deposes a leader whose future is kept but no longer polled. Returns whether there is none now.
    pub fn on_tick(&mut self) -> bool {
        let is_active = std::mem::take(&mut self.has_polled) || self.is_asleep;
        self.leader.is_none_or(|leader| !is_active && self.leave(leader))
    }

    pub fn is_vacant(&self) -> bool {
        self.leader.is_none()
    }

    /// Task `ticket` waits no longer. Returns whether another must be woken to lead.
    pub fn leave(&mut self, ticket: u64) -> bool {
        if self.leader.take_if(|leader| *leader == ticket).is_some() {
            (self.empty_since, self.is_asleep) = (None, false);
        }
        self.leader.is_none()
    }
}

/// Wakes the leader that slept last. Queues are armed with this, so that earlier ones leave nothing there.
#[derive(Debug, Default)]
pub(super) struct Alarm(Mutex<Option<Waker>>);

impl Alarm {
    pub fn set<'a>(
        self: &Arc<Self>,
        leader: &Waker,
        queues: impl IntoIterator<Item = &'a CompletionQueue>,
    ) {
        let (leader, own) = (leader.clone(), Waker::from(self.clone()));
        let _last = self.0.lock().replace(leader);
        queues.into_iter().for_each(|cq| cq.arm(false, &own));
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let leader = self.0.lock().take();
        leader.into_iter().for_each(Waker::wake);
    }
}

impl Role {
    /// Returns whether the task should look again at once. Otherwise `waker` will be woken.
    pub fn play(self, source: &impl Source, waker: &Waker) -> bool {
        match self {
            Self::Follow => false,
            _ if source.pump() => true,
            Self::Spin => {
                waker.wake_by_ref();
                false
            }
            Self::Sleep => {
                source.arm(waker);
                source.pump()
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn spins(lead: &mut Lead) -> bool {
        let first = lead.role(1);
        assert_eq!(lead.role(2), Role::Follow);
        while lead.role(1) == Role::Spin {}
        lead.on_news();
        assert!(!lead.leave(2) && lead.leave(1));
        first == Role::Spin
    }

    #[test]
    fn a_leader_that_spins_in_vain_seldom_tries_again() {
        let mut lead = Lead::default();
        assert_eq!((0..100).filter(|_| spins(&mut lead)).count(), 4 + 3);
    }
}
