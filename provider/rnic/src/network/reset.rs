//! The two ends of a NIC's reset, during which frames are lost though the link does not show as down.
//!
//! While a driver resets its NIC, which can take a second, the kernel answers nothing about interfaces. So
//! the monitor's long wait is the only sign. Afterwards, the first frames can be lost too.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rfx_transport::Time;

/// An inquiry of the kernel that takes longer has stalled.
const PATIENCE: Duration = Duration::from_millis(30);
/// The kernel forgets its neighbours with the link, and repeats a lost request for one after a second.
const SETTLING: Duration = Duration::from_millis(1200);

pub(crate) struct ResetSigns {
    /// It is [`Time::NEVER`] between inquiries.
    stalls_at: AtomicU64,
    settles_at: AtomicU64,
}

impl Default for ResetSigns {
    fn default() -> Self {
        Self { stalls_at: Time::NEVER.0.into(), settles_at: 0.into() }
    }
}

impl ResetSigns {
    pub fn begin_inquiry(&self, now: Time) {
        self.stalls_at.store((now + PATIENCE).0, SeqCst);
    }

    pub fn is_stalled(&self, now: Time) -> bool {
        now.0 >= self.stalls_at.load(SeqCst)
    }

    /// Returns whether any thread may have found it stalled.
    pub fn end_inquiry(&self, clock: impl FnOnce() -> Time) -> bool {
        let stalls_at = self.stalls_at.swap(Time::NEVER.0, SeqCst);
        clock().0 >= stalls_at
    }

    pub fn on_link_back(&self, now: Time) {
        self.settles_at.store((now + SETTLING).0, SeqCst);
    }

    /// Until when a link that has just come back may go on losing frames.
    pub fn settling(&self, now: Time) -> Option<Time> {
        Some(Time(self.settles_at.load(SeqCst))).filter(|&until| now < until)
    }
}
