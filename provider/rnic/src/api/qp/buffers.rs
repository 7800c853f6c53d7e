//! Buffers that move into a request, and come back with its completion.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::QueuePair;
use crate::error::at_most;
use crate::memory::Parcels;
use crate::sync::Mutex;
use crate::{
    Access, Completion, CompletionQueue, Error, Kind, MemoryRegion, ProtectionDomain, QpOptions,
    Remote, Slice, Status, Work, sys,
};

/// A completion queue that lends `Vec<u8>`s to requests, and hands each back with its completion.
///
/// A buffer is registered for as long as it is lent, and the device works on it where it lies. It comes
/// back however its request ends: also when that fails or is flushed, or its queue pair is dropped.
///
/// Each post returns the request's id, which has its top bit set. Other work may complete here too,
/// under lower ids, but if it overruns the queue, no more buffers come back. Clones share the queue.
/// Dropping the last one frees the buffers that are still lent, and their requests fail when they need them.
///
/// ```
/// # use rfx_rnic::*;
/// let (here, there) = Device::pair()?;
/// let outbox = here.protection_domain().buffer_queue(16)?;
/// let inbox = there.protection_domain().buffer_queue(16)?;
/// let (sender, receiver) = (outbox.queue_pair()?, inbox.queue_pair()?);
/// sender.connect(&receiver.endpoint())?;
/// receiver.connect(&sender.endpoint())?;
///
/// inbox.receive(&receiver, vec![0; 4096])?;
/// outbox.send(&sender, b"hello".to_vec())?;
/// assert_eq!(inbox.next_blocking()?.received(), b"hello");
/// assert_eq!(outbox.next_blocking()?.buffer, b"hello");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct BufferQueue(Arc<Shared>);

struct Shared {
    domain: ProtectionDomain,
    cq: CompletionQueue,
    parcels: Arc<Parcels>,
    region: MemoryRegion,
    loans: Mutex<Loans>,
}

struct Loans {
    by_id: FxHashMap<u64, Loan>,
    next_id: u64,
}

struct Loan {
    offset: usize,
    /// Tells its queue pair that a completion is owed.
    _counted: Arc<()>,
}

/// A completion from a [`BufferQueue`], with the buffer that its request had.
///
/// ```
/// # use rfx_rnic::*;
/// fn print_and_repost(queue: &BufferQueue, qp: &QueuePair) -> Result<(), Error> {
///     let returned = queue.next_blocking()?;
///     println!("{:?}: {:?}", returned.completion.status, returned.received());
///     queue.receive(qp, returned.buffer)?;
///     Ok(())
/// }
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Returned {
    /// How the request ended.
    pub completion: Completion,
    /// The buffer, as long as it was when it was posted. Empty for work that was lent none.
    pub buffer: Vec<u8>,
}

impl Returned {
    /// The part of the buffer that a receive, a READ or an atomic has filled. Empty if that failed.
    pub fn received(&self) -> &[u8] {
        match self.completion.kind {
            _ if self.completion.status != Status::Success => &[],
            Kind::Receive => self.buffer.get(..self.completion.len as usize).unwrap_or(&[]),
            Kind::Read | Kind::CompareSwap | Kind::FetchAdd => &self.buffer,
            _ => &[],
        }
    }
}

/// A request that a [`BufferQueue`] refused, and its buffer. `?` turns it into its [`Error`].
///
/// ```
/// # use rfx_rnic::*;
/// /// Returns the buffer if it has to wait for room.
/// fn offer(queue: &BufferQueue, qp: &QueuePair, buffer: Vec<u8>) -> Result<Option<Vec<u8>>, Error> {
///     match queue.send(qp, buffer) {
///         Ok(_) => Ok(None),
///         Err(NotPosted { error: Error::QueueFull, buffer, .. }) => Ok(Some(buffer)),
///         Err(other) => Err(other.into()),
///     }
/// }
/// ```
#[derive(thiserror::Error)]
#[error("the request was not posted: {error}")]
#[non_exhaustive]
pub struct NotPosted {
    /// Why.
    #[source]
    pub error: Error,
    /// The buffer, untouched.
    pub buffer: Vec<u8>,
}

impl From<NotPosted> for Error {
    fn from(refusal: NotPosted) -> Self {
        refusal.error
    }
}

impl ProtectionDomain {
    /// Creates a queue for `capacity` completions. It lends no more buffers than that at once, so
    /// they alone cannot overrun it.
    pub fn buffer_queue(&self, capacity: u32) -> Result<BufferQueue, Error> {
        let (cq, parcels) = (self.device.completion_queue(capacity)?, Arc::<Parcels>::default());
        let region = self.register_parcels(parcels.clone(), Access::LOCAL_WRITE)?;
        // A program that marks its own ids with the top bit is still unlikely to meet these.
        let next_id = 1 << 63 | u64::from(sys::random()) << 30;
        let loans = Mutex::new(Loans { by_id: FxHashMap::default(), next_id });
        Ok(BufferQueue(Arc::new(Shared { domain: self.clone(), cq, parcels, region, loans })))
    }
}

impl BufferQueue {
    /// The queue beneath: for [`QpOptions`], arrivals and a [notifier](CompletionQueue::notifier).
    /// A completion that is polled from it directly leaves its buffer lent.
    pub fn completion_queue(&self) -> &CompletionQueue {
        &self.0.cq
    }

    /// Creates an RC queue pair whose work completes here, and that has room for all of it.
    pub fn queue_pair(&self) -> Result<QueuePair, Error> {
        let Shared { domain, cq, .. } = &*self.0;
        domain.device.nic().refuse_if_inherited()?;
        let room = cq.capacity().min(crate::limits::MAX_WORK_REQUESTS);
        domain.queue_pair(&QpOptions {
            max_sends: room,
            max_receives: room,
            ..QpOptions::new(cq, cq)
        })
    }

    /// Sends `buffer` into the peer's next receive.
    pub fn send(&self, qp: &QueuePair, buffer: Vec<u8>) -> Result<u64, NotPosted> {
        self.post(qp, buffer, Work::send)
    }

    /// Writes `buffer` to the peer's memory.
    pub fn write(&self, qp: &QueuePair, buffer: Vec<u8>, to: Remote) -> Result<u64, NotPosted> {
        self.post(qp, buffer, |bytes| Work::write(bytes, to))
    }

    /// Fills the whole length of `buffer` from the peer's memory.
    pub fn read(&self, qp: &QueuePair, buffer: Vec<u8>, from: Remote) -> Result<u64, NotPosted> {
        self.post(qp, buffer, |bytes| Work::read(bytes, from))
    }

    /// Posts whatever `work` makes of the slice that names `buffer`. It is always signaled, and gets
    /// the id that is returned. Use the slice in no other request.
    pub fn post(
        &self,
        qp: &QueuePair,
        buffer: Vec<u8>,
        work: impl FnOnce(Slice) -> Work,
    ) -> Result<u64, NotPosted> {
        self.lend(qp, false, buffer, |id, bytes| qp.post(work(bytes).id(id).signaled(true)))
    }

    /// Posts a receive for a message of up to `buffer.len()` bytes.
    pub fn receive(&self, qp: &QueuePair, buffer: Vec<u8>) -> Result<u64, NotPosted> {
        self.lend(qp, true, buffer, |id, bytes| qp.post_receive(id, [bytes]))
    }

    /// The oldest completion, if there is one. See [`CompletionQueue::poll`].
    pub fn poll(&self) -> Result<Option<Returned>, Error> {
        Ok(self.0.cq.poll_one()?.map(|completion| self.reunite(completion)))
    }

    /// The next completion, on any runtime. Dropping the future loses none, and no buffer.
    pub async fn next(&self) -> Result<Returned, Error> {
        self.0.cq.next().await.map(|completion| self.reunite(completion))
    }

    /// Sleeps until there is a completion.
    pub fn next_blocking(&self) -> Result<Returned, Error> {
        self.0.cq.next_blocking().map(|completion| self.reunite(completion))
    }

    /// Sleeps until there is a completion. Returns `None` only if `timeout` passes first.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Returned>, Error> {
        Ok(self.0.cq.wait(timeout)?.map(|completion| self.reunite(completion)))
    }

    /// How many buffers have yet to come back.
    pub fn lent(&self) -> usize {
        self.0.loans.lock().by_id.len()
    }

    fn lend(
        &self,
        qp: &QueuePair,
        is_receive: bool,
        buffer: Vec<u8>,
        post: impl FnOnce(u64, Slice) -> Result<(), Error>,
    ) -> Result<u64, NotPosted> {
        let Shared { cq, parcels, region, loans, .. } = &*self.0;
        if let Err(error) = self.admit(qp, is_receive, buffer.len()) {
            return Err(NotPosted { error, buffer });
        }
        let (capacity, len) = (cq.capacity() as usize, buffer.len());
        let mut loans = loans.lock();
        if loans.by_id.len() >= capacity {
            return Err(NotPosted { error: Error::QueueFull, buffer });
        }
        let (id, offset) = (loans.next_id, parcels.insert(buffer));
        loans.next_id += 1;
        loans.by_id.insert(id, Loan { offset, _counted: qp.loans.clone() });
        // A post may run the program's wakers, and those may use this queue.
        drop(loans);
        match post(id, region.slice(offset..offset + len)) {
            Ok(()) => Ok(id),
            Err(error) => Err(NotPosted { error, buffer: self.take_back(id) }),
        }
    }

    /// Refuses a request whose buffer the device could not reach, or that would not come back here.
    fn admit(&self, qp: &QueuePair, is_receive: bool, len: usize) -> Result<(), Error> {
        qp.device.nic().refuse_if_inherited()?;
        at_most("a buffer's length", len, u32::MAX as usize)?;
        let is_ours = qp.inspect(|qp| {
            let cq = if is_receive { &qp.data.receive_cq } else { &qp.data.send_cq };
            Arc::ptr_eq(cq, self.0.cq.shared()) && qp.data.user().domain == self.0.domain.id
        });
        let why = "the queue pair completes its work in another queue, or is of another domain";
        is_ours.then_some(()).ok_or_else(|| Error::invalid(why))
    }

    fn reunite(&self, completion: Completion) -> Returned {
        Returned { completion, buffer: self.take_back(completion.id) }
    }

    fn take_back(&self, id: u64) -> Vec<u8> {
        let loan = self.0.loans.lock().by_id.remove(&id);
        loan.and_then(|loan| self.0.parcels.remove(loan.offset)).unwrap_or_default()
    }
}

impl QueuePair {
    /// Whether a buffer that was lent to its work has yet to come back.
    pub(super) fn has_loans(&self) -> bool {
        Arc::strong_count(&self.loans) > 1
    }

    /// A reset drops completions, and with them the only way back for their buffers.
    pub(super) fn refuse_reset_with_loans(&self) -> Result<(), Error> {
        let why = "buffers are lent to the queue pair; move it to the error state, and poll for them first";
        if self.has_loans() { Err(Error::Busy(why.into())) } else { Ok(()) }
    }
}

// These leave out the bytes, which may be many.

impl fmt::Debug for BufferQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferQueue").field("lent", &self.lent()).finish_non_exhaustive()
    }
}

impl fmt::Debug for NotPosted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NotPosted").field("error", &self.error).finish_non_exhaustive()
    }
}
