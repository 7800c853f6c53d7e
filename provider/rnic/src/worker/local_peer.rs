//! Waiting for a peer on this host that has not had a core.
//!
//! The local link loses nothing. While the peer has not read what was sent, sending it again would
//! only add to the load that keeps the peer from running, and use up the retries.

use std::time::Duration;

use rfx_transport::Time;

/// A peer that reads nothing for this long counts as silent, and retries go on as on a wire.
const PATIENCE: Duration = Duration::from_secs(2);
/// Each wait is as long as all before it, within these bounds.
const FIRST_WAIT: Duration = Duration::from_millis(4);
const LONGEST_WAIT: Duration = Duration::from_millis(64);

#[derive(Debug, Default)]
pub(super) struct LocalPeer {
    /// Its oldest unread frame when an answer was last overdue, and since when it has been that.
    stuck: Option<(u32, Time)>,
}

impl LocalPeer {
    /// An answer is overdue. Returns until when to go on waiting, or `None` to send again.
    pub fn on_overdue(&mut self, now: Time, oldest_unread: Option<u32>) -> Option<Time> {
        self.stuck = match self.stuck {
            None => oldest_unread.map(|place| (place, now)),
            // A busy peer may always have something unread, and must not be excused for ever.
            stuck => stuck.filter(|&(place, _)| oldest_unread == Some(place)),
        };
        let waited = Some(now - self.stuck?.1).filter(|&waited| waited < PATIENCE)?;
        Some(now + waited.clamp(FIRST_WAIT, LONGEST_WAIT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_reads_nothing_is_excused_only_for_a_while() {
        let (mut peer, mut now) = (LocalPeer::default(), Time(0));
        while let Some(until) = peer.on_overdue(now, Some(64)) {
            now = until;
        }
        assert!((PATIENCE..PATIENCE + LONGEST_WAIT).contains(&(now - Time(0))));
        assert_eq!(peer.on_overdue(now + LONGEST_WAIT, Some(64)), None);
    }

    #[test]
    fn a_peer_that_reads_and_does_not_answer_costs_retries() {
        let mut peer = LocalPeer::default();
        let places = [None, Some(1), Some(2), Some(3), None];
        let excused = places.map(|place| peer.on_overdue(Time(0), place).is_some());
        assert_eq!(excused, [false, true, false, true, false]);
    }
}
