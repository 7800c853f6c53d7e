//! Completion and asynchronous events, as records on a descriptor that libibverbs reads.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::task::{Wake, Waker};

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, pthread_cond_t, pthread_mutex_t};
use rfx_link::descriptors::briefly;
use rfx_link::sync::Mutex;
use rfx_link::{PerProcess, Private};

use crate::abi::kernel::{ib_uverbs_async_event_desc as Record, ib_uverbs_comp_event_desc};
use crate::boundary::{EINVAL, Errno, Result, ensure};

/// Events on their way to the program. Adding one never blocks, and none is ever lost.
pub struct EventQueue {
    writer: Private<OwnedFd>,
    /// Shares the program's end: takes events back, and keeps the socket from breaking.
    reader: Private<OwnedFd>,
    /// How much of a record the program is sent: a completion event is only the element.
    record_len: usize,
    /// What the socket has no room for yet. Its lock also orders all sends.
    backlog: Mutex<VecDeque<Record>>,
}

impl EventQueue {
    /// A context's queue, and its `async_fd`.
    pub fn asynchronous() -> Result<(Arc<Self>, Private<OwnedFd>)> {
        briefly(|| Self::new(size_of::<Record>()).map(|(queue, fd)| (queue, Private::new(fd))))
    }

    /// Call it [`briefly`].
    fn new(record_len: usize) -> Result<(Arc<Self>, OwnedFd)> {
        let (mut ends, kind) = ([0; 2], libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC);
        // SAFETY: `ends` has room for the two descriptors.
        let made = unsafe { libc::socketpair(libc::AF_UNIX, kind, 0, ends.as_mut_ptr()) };
        ensure(made == 0, Errno::last())?;
        // SAFETY: both are new, and nothing else owns them.
        let [theirs, writer] = ends.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
        let (writer, reader) = (Private::new(writer), Private::new(theirs.try_clone()?));
        Ok((Arc::new(Self { writer, reader, record_len, backlog: Mutex::default() }), theirs))
    }

    /// Uses the room that the program has made by reading an event.
    pub fn refill(&self) {
        self.send_backlog(&mut self.backlog.lock());
    }

    fn send_backlog(&self, backlog: &mut VecDeque<Record>) {
        while backlog.pop_front_if(|record| self.send(record)).is_some() {}
    }

    fn send(&self, record: &Record) -> bool {
        let (fd, bytes) = (self.writer.as_raw_fd(), std::ptr::from_ref(record).cast());
        // SAFETY: `record_len` is at most the size of a record.
        unsafe { libc::send(fd, bytes, self.record_len, MSG_DONTWAIT | MSG_NOSIGNAL) > 0 }
    }

    fn take_back(&self) -> Option<Record> {
        let mut record = Record::default();
        let (fd, bytes) = (self.reader.as_raw_fd(), (&raw mut record).cast());
        // SAFETY: `record_len` is at most the size of a record, and any bytes make a valid one.
        let received = unsafe { libc::recv(fd, bytes, self.record_len, MSG_DONTWAIT) };
        (received > 0).then_some(record)
    }
}

/// The events of one CQ, QP or SRQ on one queue.
pub struct EventSource {
    queue: Arc<EventQueue>,
    /// The address of the C object.
    element: u64,
    // Both change only under the queue's lock.
    raised: AtomicU32,
    retired: AtomicBool,
}

impl EventSource {
    pub fn new<T>(queue: Arc<EventQueue>, element: *mut T) -> Arc<Self> {
        let element = element.expose_provenance() as u64;
        Arc::new(Self { queue, element, raised: 0.into(), retired: false.into() })
    }

    pub fn queue(&self) -> &EventQueue {
        &self.queue
    }

    /// Queues an event. A completion channel ignores `event_type`.
    pub fn raise(&self, event_type: u32) {
        let record = Record { element: self.element, event_type, reserved: 0 };
        let mut backlog = self.queue.backlog.lock();
        if self.retired.load(Relaxed) {
            return;
        }
        self.raised.fetch_add(1, Relaxed);
        self.queue.send_backlog(&mut backlog);
        if !(backlog.is_empty() && self.queue.send(&record)) {
            backlog.push_back(record);
        }
    }

    /// A waker that raises an event each time it is woken.
    pub fn waker(self: &Arc<Self>, event_type: u32) -> Waker {
        struct Raise(Arc<EventSource>, u32);

        impl Wake for Raise {
            fn wake(self: Arc<Self>) {
                self.0.raise(self.1);
            }
        }

        Arc::new(Raise(self.clone(), event_type)).into()
    }

    /// Withdraws the unread events and allows no more. Returns how many the program has read.
    pub fn retire(&self) -> u32 {
        let mut backlog = self.queue.backlog.lock();
        self.retired.store(true, Relaxed);
        let raised = self.raised.load(Relaxed);
        if raised == 0 {
            return 0;
        }
        let mut unread: VecDeque<_> = std::iter::from_fn(|| self.queue.take_back()).collect();
        unread.append(&mut backlog);
        backlog.extend(unread.iter().filter(|record| record.element != self.element));
        let withdrawn = unread.len() - backlog.len();
        self.queue.send_backlog(&mut backlog);
        raised.wrapping_sub(withdrawn as u32)
    }
}

/// Waits until the program has acknowledged `read` events.
///
/// # Safety
///
/// The pointers lead into a live C object, to a count and to the lock and condition that guard it.
pub unsafe fn await_acks(
    mutex: *mut pthread_mutex_t,
    changed: *mut pthread_cond_t,
    acknowledged: *const u32,
    read: u32,
) {
    // SAFETY: the caller vouches for the pointers, and the count is read under its lock.
    unsafe {
        libc::pthread_mutex_lock(mutex);
        while read.wrapping_sub(acknowledged.read()).cast_signed() > 0 {
            libc::pthread_cond_wait(changed, mutex);
        }
        libc::pthread_mutex_unlock(mutex);
    }
}

/// Completion channels by the program's descriptor: libibverbs allocates the C structure itself.
static CHANNELS: PerProcess<Mutex<BTreeMap<RawFd, Arc<EventQueue>>>> = PerProcess::new();

/// Makes a completion channel, and returns the descriptor that libibverbs will own.
pub fn open_channel() -> Result<RawFd> {
    let (queue, fd) = briefly(|| EventQueue::new(size_of::<ib_uverbs_comp_event_desc>()))?;
    CHANNELS.get().lock().insert(fd.as_raw_fd(), queue);
    Ok(fd.into_raw_fd())
}

pub fn channel(fd: RawFd) -> Result<Arc<EventQueue>> {
    CHANNELS.get().lock().get(&fd).cloned().ok_or(EINVAL)
}

/// Lets go of the channel behind `fd`, if there is one.
pub fn forget_channel(fd: RawFd) {
    CHANNELS.get().lock().remove(&fd);
}
