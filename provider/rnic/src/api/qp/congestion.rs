//! A queue pair's rate.

use super::QueuePair;
use crate::{CongestionSettings, Error};

/// Congestion control and pacing.
impl QueuePair {
    /// Sends at most `kbps` kbit/s from now on, which must be 1000 or more. 0 lifts the limit.
    ///
    /// Whole frames count, READ responses among them. ACKs neither count nor wait.
    pub fn set_rate_limit(&self, kbps: u32) -> Result<(), Error> {
        self.change_congestion_settings(|settings| settings.rate_limit_kbps = kbps)
    }

    /// How it answers congestion, and its rate limit.
    pub fn congestion_settings(&self) -> CongestionSettings {
        self.inspect(|qp| *qp.transport.congestion_settings())
    }

    /// Changes them, in any state: all that `change` does, or nothing. They outlast a reset.
    pub fn change_congestion_settings(
        &self,
        change: impl FnOnce(&mut CongestionSettings),
    ) -> Result<(), Error> {
        self.device.nic().refuse_if_inherited()?;
        let before = self.congestion_settings();
        let mut after = before;
        change(&mut after);
        self.act(|qp, _, _| {
            let settings = qp.congestion_settings().with_changes(before, after);
            qp.set_congestion_settings(settings).map_err(Error::invalid)
        })
    }

    /// The rate in kbit/s that a limit or congestion holds it to now, or `None` at full rate.
    pub fn paced_rate_kbps(&self) -> Option<u32> {
        self.act(|qp, now, _| qp.paced_rate_kbps(now))
    }
}
