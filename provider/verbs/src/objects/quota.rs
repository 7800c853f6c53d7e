//! The advertised limits on those objects of which the device itself could have any number.

use std::collections::BTreeMap;

use rfx_link::PerProcess;
use rfx_link::sync::Mutex;
use rfx_rnic::limits::MAX_QUEUE_PAIRS;

use crate::boundary::{Errno, Result, ensure};
use crate::device::Lease;

pub static PDS: Quota = Quota::new(1 << 20);
pub static AHS: Quota = Quota::new(1 << 20);
pub static SRQS: Quota = Quota::new(MAX_QUEUE_PAIRS);
/// Enough for two on each queue pair and one on each XRC queue, with some to spare.
pub static CQS: Quota = Quota::new(4 * MAX_QUEUE_PAIRS);

pub struct Quota {
    pub limit: u32,
    /// By the device's number.
    used: PerProcess<Mutex<BTreeMap<usize, u32>>>,
}

/// One object's part of a quota, which it gives back when it is dropped.
pub struct Share {
    used: &'static Mutex<BTreeMap<usize, u32>>,
    device: usize,
}

impl Quota {
    const fn new(limit: u32) -> Self {
        Self { limit, used: PerProcess::new() }
    }

    pub fn take(&'static self, device: &Lease) -> Result<Share> {
        let (used, device) = (self.used.get(), device.number);
        let mut counts = used.lock();
        let count = counts.entry(device).or_default();
        ensure(*count < self.limit, Errno(libc::ENOMEM))?;
        *count += 1;
        Ok(Share { used, device })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.used.lock().entry(self.device).and_modify(|count| *count -= 1);
    }
}
