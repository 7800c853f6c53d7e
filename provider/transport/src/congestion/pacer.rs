//! A token bucket, kept as the time until which the frames sent so far are paid for.

use crate::Time;

/// The usual depth of the bucket, which makes up for a timer that is late.
const DEPTH_NS: f64 = 1e6;
const DEPTH_BYTES: f64 = 128.0 * 1024.0;
/// A wait lasts until this much can be sent, so that fast flows do not wake for each frame.
const QUANTUM_NS: u64 = 50_000;

#[derive(Debug, Default)]
pub(super) struct Pacer {
    /// `None` is a full bucket.
    paid_until: Option<i64>,
    /// Nothing paced is sent before then.
    closed_until: Option<Time>,
}

impl Pacer {
    #[inline]
    pub fn closed_until(&self) -> Option<Time> {
        self.closed_until
    }

    pub fn advance(&mut self, now: Time) {
        self.closed_until.take_if(|until| *until <= now);
    }

    /// Pays for a frame at `mbps`. `burst` is the bucket's depth in bytes, or 0 for the usual.
    pub fn charge(&mut self, now: Time, len: usize, mbps: f64, burst: u32) {
        let ns_per_byte = 8000.0 / mbps;
        let depth = match burst {
            0 => DEPTH_NS.min(DEPTH_BYTES * ns_per_byte),
            bytes => f64::from(bytes) * ns_per_byte,
        };
        let cost = (len as f64 * ns_per_byte).round() as i64;
        let full = now.0 as i64 - depth as i64;
        let paid_until = self.paid_until.map_or(full, |paid| paid.max(full)) + cost;
        self.paid_until = Some(paid_until);
        if paid_until > now.0 as i64 {
            let gather = QUANTUM_NS.min(depth as u64 / 2).saturating_sub(cost as u64);
            self.closed_until = Some(Time(paid_until as u64 + gather));
        }
    }
}
