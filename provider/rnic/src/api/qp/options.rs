//! What a queue pair is created with.

use std::sync::Arc;

use rfx_transport::Capacity;

use crate::error::at_most;
use crate::limits::{MAX_INLINE, MAX_SGES, MAX_WORK_REQUESTS};
use crate::worker::Srq;
use crate::{CompletionQueue, Error, ProtectionDomain, QpType, SharedReceiveQueue};

/// How to create a [`QueuePair`](crate::QueuePair).
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let cq = device.completion_queue(1024)?;
/// let mut options = QpOptions::new(&cq, &cq);
/// options.max_sends = 512;
/// let qp = domain.queue_pair(&options)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct QpOptions {
    /// Its type. RC by default.
    pub kind: QpType,
    /// Where its receives come from, if it is to have no queue of its own. Their buffers lie in
    /// that queue's protection domain, which may be another.
    pub srq: Option<SharedReceiveQueue>,
    /// Where sends complete.
    pub send_cq: CompletionQueue,
    /// Where receives complete, and arrivals are reported.
    pub receive_cq: CompletionQueue,
    /// How many sends may be outstanding. 128 by default.
    pub max_sends: u32,
    /// How many receives may be posted. 128 by default.
    pub max_receives: u32,
    /// How many slices a send may have. 4 by default.
    pub max_send_slices: u32,
    /// How many slices a receive may have. 4 by default.
    pub max_receive_slices: u32,
    /// How many bytes a send may carry inline. 256 by default.
    pub max_inline: u32,
    /// A number of the program's own, which each [`Arrival`](crate::Arrival) carries.
    pub context: u64,
}

impl QpOptions {
    /// The defaults. Both queues may be the same.
    pub fn new(send_cq: &CompletionQueue, receive_cq: &CompletionQueue) -> Self {
        Self {
            kind: QpType::Rc,
            srq: None,
            send_cq: send_cq.clone(),
            receive_cq: receive_cq.clone(),
            max_sends: 128,
            max_receives: 128,
            max_send_slices: 4,
            max_receive_slices: 4,
            max_inline: 256,
            context: 0,
        }
    }

    pub(super) fn shared_receives(
        &self,
        domain: &ProtectionDomain,
    ) -> Result<Option<Arc<Srq>>, Error> {
        let Some(srq) = &self.srq else { return Ok(None) };
        if !srq.device().is(&domain.device) || srq.number().is_some() {
            return Err(Error::invalid(
                "the shared receive queue is for XRC, or belongs to another device",
            ));
        }
        Ok(Some(srq.shared().clone()))
    }

    pub(super) fn capacity(&self) -> Result<Capacity, Error> {
        at_most("the send queue's size", self.max_sends, MAX_WORK_REQUESTS)?;
        at_most("the receive queue's size", self.max_receives, MAX_WORK_REQUESTS)?;
        at_most("the number of buffers in a send", self.max_send_slices, MAX_SGES)?;
        at_most("the number of buffers in a receive", self.max_receive_slices, MAX_SGES)?;
        at_most("the size of inline data", self.max_inline, MAX_INLINE)?;
        Ok(Capacity {
            sends: if self.kind == QpType::XrcReceive { 0 } else { self.max_sends },
            receives: self.max_receives,
            send_sges: self.max_send_slices,
            receive_sges: self.max_receive_slices,
            inline_bytes: self.max_inline,
        })
    }
}
