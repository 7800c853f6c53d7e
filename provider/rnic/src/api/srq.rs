//! Receives that several queue pairs share.

use std::sync::Arc;
use std::task::Waker;

use rfx_transport::ReceiveRequest;

use crate::error::at_most;
use crate::limits::{MAX_SGES, MAX_WORK_REQUESTS};
use crate::worker::{Cq, Srq};
use crate::{CompletionQueue, Device, Error, ProtectionDomain, Slice, XrcDomain};

/// A queue of receives for all the queue pairs that are created with it. Clones share it.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let (cq, srq) = (device.completion_queue(16)?, domain.shared_receive_queue(16, 1)?);
/// let inbox = domain.allocate(4096, Access::LOCAL_WRITE)?;
/// srq.post(0, [inbox.slice(..)])?;
///
/// let mut options = QpOptions::new(&cq, &cq);
/// options.srq = Some(srq);
/// let (first, second) = (domain.queue_pair(&options)?, domain.queue_pair(&options)?);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct SharedReceiveQueue(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    domain: ProtectionDomain,
    srq: Arc<Srq>,
    xrc: Option<(XrcDomain, u32)>,
}

impl ProtectionDomain {
    /// Creates a queue for `capacity` receives of up to `max_slices` slices each.
    pub fn shared_receive_queue(
        &self,
        capacity: u32,
        max_slices: u32,
    ) -> Result<SharedReceiveQueue, Error> {
        let srq = self.srq(capacity, max_slices, None)?;
        Ok(SharedReceiveQueue(Arc::new(Handle { domain: self.clone(), srq, xrc: None })))
    }

    /// As [`Self::shared_receive_queue`], for the senders that reach `xrc` and name this queue's
    /// number. Their requests use this domain's memory, and the receives complete in `cq`.
    pub fn xrc_receive_queue(
        &self,
        xrc: &XrcDomain,
        cq: &CompletionQueue,
        capacity: u32,
        max_slices: u32,
    ) -> Result<SharedReceiveQueue, Error> {
        if !(xrc.device.is(&self.device) && cq.device().is(&self.device)) {
            return Err(Error::invalid("the XRC domain or the queue belongs to another device"));
        }
        self.device.nic().refuse_if_inherited()?;
        // The queue pairs that complete there may be any workers'.
        cq.shared().share(self.device.workers());
        let srq = self.srq(capacity, max_slices, Some(cq.shared().clone()))?;
        let xrc = Some((xrc.clone(), xrc.add(srq.clone())?));
        Ok(SharedReceiveQueue(Arc::new(Handle { domain: self.clone(), srq, xrc })))
    }

    fn srq(&self, capacity: u32, max_slices: u32, cq: Option<Arc<Cq>>) -> Result<Arc<Srq>, Error> {
        check_capacity(capacity)?;
        at_most("the number of buffers in a receive", max_slices, MAX_SGES)?;
        Ok(Arc::new(Srq::new(self.id, capacity, max_slices, cq)))
    }
}

fn check_capacity(capacity: u32) -> Result<(), Error> {
    if capacity == 0 {
        return Err(Error::invalid("a shared receive queue needs room for at least one receive"));
    }
    at_most("the shared receive queue's size", capacity, MAX_WORK_REQUESTS)
}

impl SharedReceiveQueue {
    pub(crate) fn shared(&self) -> &Arc<Srq> {
        &self.0.srq
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.domain.device
    }

    /// The number by which XRC senders name it.
    pub fn number(&self) -> Option<u32> {
        self.0.xrc.as_ref().map(|(_, number)| *number)
    }

    /// How many receives it can hold.
    pub fn capacity(&self) -> u32 {
        self.shared().contents.lock().capacity
    }

    /// The limit that is armed, or 0.
    pub fn limit(&self) -> u32 {
        self.shared().contents.lock().limit.as_ref().map_or(0, |(limit, _)| *limit)
    }

    /// Posts a receive.
    pub fn post(&self, id: u64, buffers: impl IntoIterator<Item = Slice>) -> Result<(), Error> {
        self.0.domain.device.nic().refuse_if_inherited()?;
        let (srq, buffers) = (self.shared(), Slice::list(buffers));
        at_most("the number of buffers", buffers.entries().len(), srq.max_slices as usize)?;
        let mut contents = srq.contents.lock();
        if contents.receives.len() >= contents.capacity as usize {
            return Err(Error::QueueFull);
        }
        contents.receives.push_back(ReceiveRequest { id, buffers });
        Ok(())
    }

    /// Changes how many receives it can hold. Those that are posted must fit.
    pub fn resize(&self, capacity: u32) -> Result<(), Error> {
        self.0.domain.device.nic().refuse_if_inherited()?;
        check_capacity(capacity)?;
        let mut contents = self.shared().contents.lock();
        at_most("the number of posted receives", contents.receives.len(), capacity as usize)?;
        contents.capacity = capacity;
        Ok(())
    }

    /// Has `waker` woken once, when a message leaves fewer than `limit` receives. 0 disarms.
    pub fn arm_limit(&self, limit: u32, waker: &Waker) -> Result<(), Error> {
        self.0.domain.device.nic().refuse_if_inherited()?;
        // Declared first, so that whichever waker it ends up with is dropped after the lock.
        let mut other = (limit > 0).then(|| (limit, waker.clone()));
        let mut contents = self.shared().contents.lock();
        at_most("the limit", limit, contents.capacity)?;
        std::mem::swap(&mut contents.limit, &mut other);
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.domain.device.nic().is_inherited() {
            return;
        }
        if let Some((domain, number)) = &self.xrc {
            domain.xrc.queues.write().remove(number);
        }
        // A queue pair may let go of the rest under its lock, where no waker may be dropped.
        let _limit = self.srq.contents.lock().limit.take();
    }
}
