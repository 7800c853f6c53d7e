//! Waiting for a peer on this host that is stopped, or has not had a core.
//!
//! A frame in the local link's ring cannot get lost. While the peer has not read it, sending it again
//! would only add to the load that keeps the peer from running, and use up the retries. The
//! ring goes when the peer's process ends, and the retries then go on as on a wire.

use std::ops::Range;
use std::time::Duration;

use rfx_transport::Time;

/// Each wait is as long as all before it, within these bounds.
const FIRST_WAIT: Duration = Duration::from_millis(4);
const LONGEST_WAIT: Duration = Duration::from_millis(64);

#[derive(Debug, Default)]
pub(super) struct LocalPeer {
    /// How far we had written when an answer became overdue, and when that was. A busy peer may
    /// always have something unread, so what is written later excuses nothing.
    awaited: Option<(u32, Time)>,
}

impl LocalPeer {
    /// An answer is overdue. Returns until when to go on waiting, or `None` to send again.
    pub fn on_overdue(&mut self, now: Time, unread: Range<u32>) -> Option<Time> {
        let ahead = |position: u32| position.wrapping_sub(unread.start);
        let awaited = self.awaited.unwrap_or((unread.end, now));
        self.awaited = (1..=ahead(unread.end)).contains(&ahead(awaited.0)).then_some(awaited);
        let waited = now - self.awaited?.1;
        Some(now + waited.clamp(FIRST_WAIT, LONGEST_WAIT))
    }

    #[inline]
    pub fn on_frame(&mut self) {
        self.awaited = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_reads_nothing_is_waited_for() {
        let (mut peer, mut now) = (LocalPeer::default(), Time(0));
        while now < Time(0) + Duration::from_secs(3600) {
            now = peer.on_overdue(now, Range { start: u32::MAX - 63, end: 64 }).unwrap();
        }
    }

    #[test]
    fn a_peer_that_has_read_our_frames_costs_a_retry_however_many_more_it_has() {
        let mut peer = LocalPeer::default();
        let excused = [0..0, 0..2, 1..3, 2..4].map(|it| peer.on_overdue(Time(0), it).is_some());
        assert_eq!(excused, [false, true, true, false]);
    }
}
