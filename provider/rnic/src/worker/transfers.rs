//! The large transfers that a UC queue pair expects, and what has arrived of each.

use std::sync::Arc;
use std::task::Waker;

use rfx_transport::{Coverage, Remote, Time};

use super::Callbacks;
use crate::error::Error;
use crate::limits::MAX_TRANSFERS;
use crate::sync::Mutex;

/// By their keys. The program's handle shares each, and can outlive the queue pair.
#[derive(Default)]
pub(crate) struct Transfers(Vec<(u32, Arc<Mutex<Tracker>>)>);

#[derive(Debug)]
pub(crate) struct Tracker {
    pub coverage: Coverage,
    /// When a packet last brought something new.
    pub news_at: Time,
    pub waiters: Vec<Waker>,
}

impl Transfers {
    pub fn add(&mut self, key: u32, tracker: Arc<Mutex<Tracker>>) -> Result<(), Error> {
        if self.0.len() >= MAX_TRANSFERS as usize {
            return Err(Error::Exhausted("the queue pair has its limit of 64 transfers"));
        }
        self.0.push((key, tracker));
        Ok(())
    }

    pub fn remove(&mut self, key: u32) {
        self.0.retain(|(other, _)| *other != key);
    }

    #[inline]
    pub fn has(&self, key: u32) -> bool {
        self.0.iter().any(|(other, _)| *other == key)
    }

    pub fn placed(&self, at: Remote, len: u32, now: Time, callbacks: &mut Callbacks) {
        let Some((_, tracker)) = self.0.iter().find(|(key, _)| *key == at.key) else { return };
        let mut tracker = tracker.lock();
        if tracker.coverage.mark(at.addr, len) {
            tracker.news_at = now;
            if tracker.coverage.is_complete() {
                callbacks.wake(tracker.waiters.drain(..));
            }
        }
    }
}
