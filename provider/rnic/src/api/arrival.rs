//! A message that awaits the program's verdict.

use rfx_transport::limits::MAX_REPLY;
use rfx_transport::{Sge, VerdictError};

use crate::memory::Place;
use crate::worker::Polled;
use crate::{Access, Device, Error, Remote};

/// A SEND or WRITE that is placed in full, and whose sender is waiting for a verdict.
///
/// While it exists, no verdict on another arrival decides it. Verdicts take effect in the order of the
/// messages, so one may wait for those before it. A verdict must never wait for a later message:
/// the peer may be unable to send one.
///
/// Dropping it ends the connection, and its sender learns that the outcome is unknown, by
/// [`Status::RemoteInvalidRequest`](crate::Status::RemoteInvalidRequest).
///
/// ```
/// # use rfx_rnic::*;
/// fn store_next_write(cq: &CompletionQueue, store: &mut Vec<Vec<u8>>) -> Result<(), Error> {
///     let arrival = cq.next_arrival_blocking();
///     if arrival.is_empty() {
///         return arrival.reject(1);
///     }
///     store.push(arrival.to_vec()?);
///     arrival.commit()
/// }
/// ```
#[must_use = "dropping an arrival fails its message and ends the connection"]
pub struct Arrival {
    device: Device,
    polled: Polled,
    /// Someone else has given, or will give, the verdict.
    settled: bool,
}

impl Arrival {
    pub(crate) fn new(device: Device, polled: Polled, is_owned: bool) -> Self {
        Self { device, polled, settled: !is_owned }
    }

    /// The number of the queue pair that received it.
    pub fn qpn(&self) -> u32 {
        self.polled.user.qpn.get()
    }

    /// The [`context`](crate::QpOptions::context) of the queue pair that received it.
    pub fn context(&self) -> u64 {
        self.polled.context
    }

    /// Its number, which grows by one with each arrival on the queue pair.
    pub fn seq(&self) -> u64 {
        self.polled.message.seq
    }

    /// Its length in bytes.
    pub fn len(&self) -> u32 {
        self.polled.message.len
    }

    /// Whether its length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where a WRITE went. `None` for a SEND, which lies in the buffers of its receive.
    pub fn written(&self) -> Option<Remote> {
        self.polled.message.written
    }

    /// The id of the receive that it consumed. `None` for a WRITE without immediate.
    pub fn receive_id(&self) -> Option<u64> {
        self.polled.message.receive
    }

    /// Its immediate, if it has one.
    pub fn immediate(&self) -> Option<u32> {
        self.polled.message.immediate
    }

    /// The bytes of a WRITE to a [staged](crate::MemoryRegion::stage) region, which a commit will
    /// publish. Nothing can change them.
    pub fn staged(&self) -> Option<&[u8]> {
        self.polled.shadow.as_ref().map(|shadow| &shadow[..])
    }

    /// Copies out a WRITE's bytes. No later message on its queue pair or shared receive queue
    /// changes them before the verdict.
    pub fn to_vec(&self) -> Result<Vec<u8>, Error> {
        if let Some(bytes) = self.staged() {
            return Ok(bytes.to_vec());
        }
        let why = "a SEND's bytes lie in the buffers of its receive";
        let Remote { addr, key } = self.written().ok_or_else(|| Error::invalid(why))?;
        let mut bytes = vec![0; self.len() as usize];
        if !self.is_empty() {
            let regions = self.device.workers().regions();
            let read = regions.read(
                self.polled.user,
                Place { key, addr },
                &mut bytes,
                Access::REMOTE_WRITE,
            );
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
        self.device.workers().regions().pointer(self.polled.user, range).ok()
    }

    /// Commits this arrival and no other. Its sender sees success once all earlier arrivals on the
    /// queue pair are decided, unless one of those ends the connection.
    ///
    /// Fails with [`VerdictError::Void`] if it is too late.
    pub fn commit(mut self) -> Result<(), Error> {
        let seq = self.settle();
        self.device.decide(self.polled.qp, |qp, now, env| qp.commit_one(now, env, seq))
    }

    /// As [`Self::commit`], with a reply for a sender that keeps
    /// [`replies`](crate::CommitSettings::replies). Any other sees a plain commit.
    ///
    /// A reply of more than [`MAX_REPLY`](crate::limits::MAX_REPLY) bytes is an error, and the
    /// arrival is dropped: its sender must not see success without the reply.
    pub fn commit_with(mut self, reply: impl AsRef<[u8]>) -> Result<(), Error> {
        let reply = reply.as_ref();
        if reply.len() > MAX_REPLY {
            return Err(VerdictError::ReplyTooLong.into());
        }
        let seq = self.settle();
        self.device
            .decide(self.polled.qp, |qp, now, env| qp.commit_with_reply(now, env, seq, reply))
    }

    /// Commits each of `arrivals`, with one ACK for each run that a queue pair has among them.
    ///
    /// If any is void, the rest are committed all the same, and the first error is returned.
    pub fn commit_all(arrivals: impl IntoIterator<Item = Self>) -> Result<(), Error> {
        let mut arrivals: Vec<_> = arrivals.into_iter().collect();
        let commit_run = |run: &mut [Self]| {
            let seqs: Vec<_> = run.iter_mut().map(Self::settle).collect();
            run[0].device.decide(run[0].polled.qp, |qp, now, env| {
                seqs.iter().map(|&seq| qp.commit_one(now, env, seq)).fold(Ok(()), Result::and)
            })
        };
        let runs =
            arrivals.chunk_by_mut(|a, b| a.polled.qp == b.polled.qp && a.device.is(&b.device));
        runs.map(commit_run).fold(Ok(()), Result::and)
    }

    /// Rejects this arrival, once all before it are decided. Its sender sees
    /// [`Status::RemoteOperation`](crate::Status::RemoteOperation). Later arrivals are void and the
    /// queue pair fails, unless both ends set [`lone_rejects`](crate::CommitSettings::lone_rejects).
    ///
    /// An rfx sender learns `reason`. One above
    /// [`Reason::MAX_PROGRAM_CODE`](crate::Reason::MAX_PROGRAM_CODE) is an error, and the arrival
    /// is rejected without a reason.
    pub fn reject(mut self, reason: u32) -> Result<(), Error> {
        let seq = self.settle();
        self.device.reject(self.polled.qp, seq, reason)
    }

    /// Leaves the verdict to [`QueuePair::commit`](crate::QueuePair::commit), of this number or a
    /// later one, or to [`QueuePair::reject`](crate::QueuePair::reject).
    pub fn into_seq(mut self) -> u64 {
        let seq = self.settle();
        if !self.device.nic().is_inherited() {
            self.device.workers().inspect(self.polled.qp, |qp| qp.transport.set_owned(seq, false));
        }
        seq
    }

    /// Has the drop do nothing, and returns the number to give the verdict by.
    fn settle(&mut self) -> u64 {
        // With no other owner, the shadow buffer can be used again.
        (self.settled, self.polled.shadow) = (true, None);
        self.seq()
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        if !self.settled {
            let seq = self.seq();
            // It fails if the message is decided or void already.
            let _ = self.device.decide(self.polled.qp, |qp, now, env| qp.abandon(now, env, seq));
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
