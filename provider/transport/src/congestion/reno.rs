//! The window of a requester that goes back N. As Reno's, it is halved by a loss, and grows by one
//! packet with each window that is acknowledged.

use super::{Acknowledged, Controller, Signal};
use crate::Time;

const LEAST: u32 = 4;

#[derive(Debug)]
pub(super) struct Reno {
    window: u32,
    /// Packets acknowledged towards the next one to add.
    earned: u32,
}

impl Reno {
    pub fn new(window: u32) -> Self {
        Self { window, earned: 0 }
    }
}

impl Controller for Reno {
    type Limit = u32;

    fn limit(&self) -> u32 {
        self.window
    }

    fn on_acknowledged(&mut self, _: Time, acknowledged: Acknowledged) {
        self.earned += acknowledged.count.min(self.window);
        if self.earned >= self.window {
            self.earned -= self.window;
            self.window += 1;
        }
    }

    fn on_congestion(&mut self, _: Time, _: Signal) {
        *self = Self::new(LEAST.max(self.window / 2));
    }
}
