//! A message that awaits the program's verdict.

use std::sync::Arc;

use rfx_transport::{Sge, Shadow};

use crate::memory::Place;
use crate::qp::{Qp, program_reason};
use crate::{Access, Device, Error, Reason, Remote};

/// A SEND or WRITE that is placed in full, and whose sender is waiting for a verdict.
///
/// Dropping it rejects it in its turn, unless a commit has covered it already; no later commit
/// does. A verdict must never wait for a later message: the peer may be unable to send one.
#[must_use = "dropping an arrival rejects it"]
pub struct Arrival {
    device: Device,
    qp: Arc<Qp>,
    message: rfx_transport::Arrival,
    shadow: Option<Shadow>,
    /// Someone else has given, or will give, the verdict.
    settled: bool,
}

impl Arrival {
    pub(crate) fn new(
        device: Device,
        qp: Arc<Qp>,
        message: rfx_transport::Arrival,
        shadow: Option<Shadow>,
    ) -> Self {
        Self { device, qp, message, shadow, settled: false }
    }

    /// The number of the queue pair that received it.
    pub fn qpn(&self) -> u32 {
        self.qp.qpn.get()
    }

    /// The [`context`](crate::QpOptions::context) of the queue pair that received it.
    pub fn context(&self) -> u64 {
        self.qp.context
    }

    /// Its number, which grows by one with each arrival on the queue pair.
    pub fn seq(&self) -> u64 {
        self.message.seq
    }

    /// Its length in bytes.
    pub fn len(&self) -> u32 {
        self.message.len
    }

    /// Whether its length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where a WRITE went. `None` for a SEND, which lies in the buffers of its receive.
    pub fn written(&self) -> Option<Remote> {
        self.message.written
    }

    /// The id of the receive that it consumed. `None` for a WRITE without immediate.
    pub fn receive_id(&self) -> Option<u64> {
        self.message.receive
    }

    /// Its immediate, if it has one.
    pub fn immediate(&self) -> Option<u32> {
        self.message.immediate
    }

    /// The bytes of a WRITE to a [staged](crate::MemoryRegion::stage) region, which a commit will
    /// publish. Nothing can change them.
    pub fn staged(&self) -> Option<&[u8]> {
        self.shadow.as_ref().map(|shadow| &shadow[..])
    }

    /// Copies out a WRITE's bytes. Unless they are [staged](Self::staged), a later WRITE to the
    /// same place can have changed them.
    pub fn to_vec(&self) -> Result<Vec<u8>, Error> {
        if let Some(bytes) = self.staged() {
            return Ok(bytes.to_vec());
        }
        let why = "a SEND's bytes lie in the buffers of its receive";
        let Remote { addr, key } = self.written().ok_or_else(|| Error::invalid(why))?;
        let mut bytes = vec![0; self.len() as usize];
        if !self.is_empty() {
            let regions = self.device.engine().regions.read();
            let read =
                regions.read(self.qp.user(), Place { key, addr }, &mut bytes, Access::REMOTE_WRITE);
            read.map_err(|_| Error::BadAddress)?;
        }
        Ok(bytes)
    }

    /// Where a WRITE's bytes lie, if they went to a region from
    /// [`register`](crate::ProtectionDomain::register) that is still registered.
    ///
    /// For a staged WRITE this is its shadow buffer, which must not be written. It lasts until a
    /// verdict covers the message, or the queue pair is reset or dropped.
    pub fn as_ptr(&self) -> Option<*mut u8> {
        if let Some(bytes) = self.staged() {
            return Some(bytes.as_ptr().cast_mut());
        }
        let Remote { addr, key } = self.written().filter(|_| !self.is_empty())?;
        let range = Sge { addr, len: self.len(), key };
        self.device.engine().regions.read().pointer(self.qp.user(), range).ok()
    }

    /// Commits this arrival and all before it on its queue pair: their senders see success.
    ///
    /// Fails with [`VerdictError::Void`](crate::VerdictError::Void) if it is too late.
    pub fn commit(mut self) -> Result<(), Error> {
        // With no other owner, the shadow buffer can be used again.
        (self.settled, self.shadow) = (true, None);
        self.qp.decide(self.device.engine(), |qp, now, host| qp.commit(now, host, self.seq()))
    }

    /// Rejects this arrival, once all before it are committed. Its sender sees
    /// [`Status::RemoteOperation`](crate::Status::RemoteOperation). Later arrivals are void and the
    /// queue pair fails, unless both ends set [`lone_rejects`](crate::CommitSettings::lone_rejects).
    ///
    /// An rfx sender learns `reason`. One above [`Reason::MAX_PROGRAM_CODE`] is an error, and the
    /// arrival counts as dropped.
    pub fn reject(mut self, reason: u32) -> Result<(), Error> {
        let reason = program_reason(reason)?;
        self.settled = true;
        self.abandon(reason)
    }

    /// Leaves the verdict to [`QueuePair::commit`](crate::QueuePair::commit),
    /// [`QueuePair::reject`](crate::QueuePair::reject) or a later arrival's commit, and returns
    /// the number to give it by.
    pub fn into_seq(mut self) -> u64 {
        self.settled = true;
        self.seq()
    }

    fn abandon(&self, reason: Reason) -> Result<(), Error> {
        self.qp
            .decide(self.device.engine(), |qp, now, host| qp.abandon(now, host, self.seq(), reason))
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        if !self.settled {
            // It fails if the message is committed or void already.
            let _ = self.abandon(Reason::Dropped);
        }
    }
}

impl std::fmt::Debug for Arrival {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Arrival");
        fields.field("qpn", &self.qpn()).field("seq", &self.seq()).field("len", &self.len());
        fields.finish_non_exhaustive()
    }
}
