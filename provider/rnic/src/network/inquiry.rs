//! Noticing that the kernel keeps the monitor waiting.
//!
//! It answers nothing about interfaces while a driver resets its NIC, which can take a second. So a long
//! wait is the only sign of such an outage until it is over.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rfx_transport::Time;

const PATIENCE: Duration = Duration::from_millis(30);

pub(crate) struct Inquiry {
    /// From when on it counts as stalled, or [`Time::NEVER`] between inquiries.
    stalls_at: AtomicU64,
}

impl Default for Inquiry {
    fn default() -> Self {
        Self { stalls_at: Time::NEVER.0.into() }
    }
}

impl Inquiry {
    pub fn begin(&self, now: Time) {
        self.stalls_at.store((now + PATIENCE).0, SeqCst);
    }

    pub fn is_stalled(&self, now: Time) -> bool {
        now.0 >= self.stalls_at.load(SeqCst)
    }

    /// Returns whether any thread may have found it stalled.
    pub fn end(&self, clock: impl FnOnce() -> Time) -> bool {
        let stalls_at = self.stalls_at.swap(Time::NEVER.0, SeqCst);
        clock().0 >= stalls_at
    }
}
