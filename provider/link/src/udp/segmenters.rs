//! Which hosts may be sent many frames as one segmented datagram.
//!
//! A virtual interface passes such a datagram on in one piece. A UDP socket at the other end has it
//! cut up, but a packet socket or generic XDP would lose it. So it goes only to hosts that have the UDP
//! link too, which shows in their source port: all other RoCE comes from 49152 and up.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rfx_wire::UDP_PORT;

/// Two hosts that share an entry take it from each other, which costs only speed.
const ENTRIES: usize = 1024;
/// A host counts in the period in which it was heard, and in the next. It may have restarted on another
/// link since, and RC must still have retries left when that shows.
const PERIOD_MS: u64 = 32;
/// An entry is a hash of the address, whose low bits are replaced by the period.
const PERIOD_BITS: u32 = 32;

#[derive(Debug)]
pub struct Segmenters {
    entries: Box<[AtomicU64]>,
    hasher: RandomState,
    start: Instant,
}

impl Default for Segmenters {
    fn default() -> Self {
        let entries = (0..ENTRIES).map(|_| 0.into()).collect();
        Self { entries, hasher: RandomState::new(), start: Instant::now() }
    }
}

impl Segmenters {
    pub fn hear(&self, source: SocketAddr) {
        let (entry, now) = self.entry(source.ip());
        let known = entry.load(Relaxed);
        if source.port() == UDP_PORT && known != now {
            entry.store(now, Relaxed);
        } else if source.port() != UDP_PORT && known >> PERIOD_BITS == now >> PERIOD_BITS {
            entry.store(0, Relaxed);
        }
    }

    pub fn contains(&self, host: IpAddr) -> bool {
        let (entry, now) = self.entry(host);
        now.wrapping_sub(entry.load(Relaxed)) <= 1
    }

    /// Also returns what the entry holds if `host` has just been heard.
    fn entry(&self, host: IpAddr) -> (&AtomicU64, u64) {
        let hash = self.hasher.hash_one(host);
        let period = (self.start.elapsed().as_millis() as u64 / PERIOD_MS) as u32;
        (
            &self.entries[hash as usize % ENTRIES],
            hash >> PERIOD_BITS << PERIOD_BITS | u64::from(period),
        )
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_host_counts_until_it_uses_another_port_or_falls_silent() {
        let (mut segmenters, host) = (Segmenters::default(), IpAddr::from([192, 0, 2, 2]));
        // Time stands still before the start.
        let start = Instant::now();
        segmenters.start = start + Duration::from_secs(3600);
        assert!(!segmenters.contains(host));
        for (port, expected) in [(UDP_PORT, true), (0xc000, false), (UDP_PORT, true)] {
            segmenters.hear((host, port).into());
            assert_eq!(segmenters.contains(host), expected);
        }
        assert!(!segmenters.contains([192, 0, 2, 3].into()));
        segmenters.start = start - Duration::from_millis(2 * PERIOD_MS);
        assert!(!segmenters.contains(host));
    }
}
