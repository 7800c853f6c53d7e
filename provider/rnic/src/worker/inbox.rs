//! Receives that the device makes up as SENDs come, each with a buffer of that message's length.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rfx_transport::{ReceiveRequest, Sge};

use crate::memory::Parcels;

/// What a message is charged beyond its bytes, so that empty ones are bounded too.
const OVERHEAD: usize = 128;

/// The bytes that may wait for the program, over many queue pairs.
#[derive(Debug)]
pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: 0.into() })
    }
}

/// Those of one queue pair. A receive's id is its offset in `parcels`, whose region has `key`.
#[derive(Debug)]
pub(crate) struct Inbox {
    parcels: Arc<Parcels>,
    key: u32,
    max_len: u32,
    budget: Arc<Budget>,
    charged: AtomicUsize,
    /// A SEND does not tell its length until it ends, so each is expected to be like the last.
    last_len: AtomicUsize,
}

impl Inbox {
    pub fn new(parcels: Arc<Parcels>, key: u32, max_len: u32, budget: Arc<Budget>) -> Self {
        Self { parcels, key, max_len, budget, charged: 0.into(), last_len: 0.into() }
    }

    /// There is none while the budget is spent, and the sender is then told to wait.
    pub(super) fn make_receive(&self) -> Option<ReceiveRequest> {
        if self.budget.used.load(Relaxed) >= self.budget.limit {
            return None;
        }
        let addr = self.parcels.insert(Vec::with_capacity(self.last_len.load(Relaxed))) as u64;
        let buffers = [Sge { addr, len: self.max_len, key: self.key }].into_iter().collect();
        Some(ReceiveRequest { id: addr, buffers })
    }

    #[inline(never)]
    pub(super) fn on_message(&self, len: usize) {
        self.last_len.store(len, Relaxed);
        self.charged.fetch_add(len + OVERHEAD, Relaxed);
        self.budget.used.fetch_add(len + OVERHEAD, Relaxed);
    }

    /// The message that has filled receive `id`. It stays charged until it is [refunded](Self::refund).
    pub fn take(&self, id: u64) -> Vec<u8> {
        let mut bytes = self.parcels.remove(id as usize).unwrap_or_default();
        bytes.shrink_to(bytes.len() + OVERHEAD);
        bytes
    }

    pub fn refund(&self, len: usize) {
        self.charged.fetch_sub(len + OVERHEAD, Relaxed);
        self.budget.used.fetch_sub(len + OVERHEAD, Relaxed);
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(*self.charged.get_mut(), Relaxed);
    }
}
