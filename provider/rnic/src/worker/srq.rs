//! Receives that several queue pairs share. Those may be any workers', so the queue has a lock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use rfx_transport::ReceiveRequest;

use super::shared_claims::SharedClaims;
use super::{Callbacks, Cq};
use crate::sync::Mutex;

#[derive(Debug)]
pub(crate) struct Srq {
    pub domain: u64,
    /// Where an XRC queue's receives complete.
    pub cq: Option<Arc<Cq>>,
    pub(super) claims: SharedClaims,
    pub max_slices: u32,
    pub contents: Mutex<Contents>,
}

#[derive(Debug)]
pub(crate) struct Contents {
    pub receives: VecDeque<ReceiveRequest>,
    pub capacity: u32,
    pub limit: Option<(u32, Waker)>,
}

impl Srq {
    pub fn new(domain: u64, capacity: u32, max_slices: u32, cq: Option<Arc<Cq>>) -> Self {
        let contents = Mutex::new(Contents { receives: VecDeque::new(), capacity, limit: None });
        Self { domain, cq, claims: SharedClaims::default(), max_slices, contents }
    }

    /// Takes the oldest receive, if it has room for `len` bytes.
    pub fn take(&self, len: u32, callbacks: &mut Callbacks) -> Option<ReceiveRequest> {
        let mut contents = self.contents.lock();
        let receive = contents.receives.pop_front_if(|it| it.buffers.bytes() >= len.into())?;
        let left = contents.receives.len();
        callbacks.wake(contents.limit.take_if(|(limit, _)| left < *limit as usize).map(|(_, w)| w));
        Some(receive)
    }
}
