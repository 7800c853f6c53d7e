//! Polling and waiting for completions and arrivals.

mod queue;
mod ready;

use std::sync::Arc;
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

pub(crate) use self::queue::{Cq, Entry};
pub use self::ready::Notifier;
use crate::engine::Caller;
use crate::error::at_most;
use crate::limits::MAX_COMPLETIONS;
use crate::{Arrival, Device, Error, Kind, Reason, Status, wait};

/// How many completions are handed over, and their commits acknowledged, together.
const BATCH: usize = 16;

/// How a work request ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The number that the request was posted with.
    pub id: u64,
    /// Which work it was.
    pub kind: Kind,
    /// How it ended.
    pub status: Status,
    /// Why a SEND or WRITE was not committed, if the peer is rfx and gave a reason other than 0.
    pub reason: Option<Reason>,
    /// The message's length in bytes. 0 unless it succeeded.
    pub len: u32,
    /// The immediate that a receive got.
    pub immediate: Option<u32>,
    /// The number of the queue pair that it was posted to.
    pub qpn: u32,
    /// The number of the queue pair at the other end.
    pub peer_qpn: u32,
    /// The key of ours that a received SEND invalidated.
    pub invalidated: Option<u32>,
    /// What the first 40 bytes of a datagram's receive hold. They count in `len`.
    pub grh: Option<Grh>,
    /// When it completed, by [`Device::clock`].
    pub timestamp: Duration,
}

/// The network header that comes with a datagram.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grh {
    /// An IPv4 header, in the last 20 bytes.
    Ipv4,
    /// An IPv6 header, or RoCEv1's GRH, which has the same layout.
    Ipv6,
}

/// Where queue pairs report completions and arrivals. Clones share the queue.
#[derive(Debug, Clone)]
pub struct CompletionQueue(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    device: Device,
    cq: Arc<Cq>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.device.engine().is_inherited() {
            self.cq.disarm(self.device.engine(), None);
        }
    }
}

/// The entries of a batch that the program has not been handed yet. If its code panics, they go
/// back to the queue: their senders may have been told that it has them.
struct Undelivered<'a> {
    queue: &'a CompletionQueue,
    entries: std::slice::Iter<'a, Entry>,
}

impl Drop for Undelivered<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.entries.len() > 0 {
            self.queue.shared().put_back(self.queue.device().engine(), self.entries.as_slice());
        }
    }
}

fn check_capacity(capacity: u32) -> Result<(), Error> {
    if capacity == 0 {
        return Err(Error::invalid("a completion queue needs room for at least one entry"));
    }
    at_most("the completion queue's capacity", capacity, MAX_COMPLETIONS)
}

impl CompletionQueue {
    pub(crate) fn new(device: Device, capacity: u32) -> Result<Self, Error> {
        check_capacity(capacity)?;
        Ok(Self(Arc::new(Handle { device, cq: Arc::new(Cq::new(capacity)) })))
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn shared(&self) -> &Arc<Cq> {
        &self.0.cq
    }

    /// How many completions it can hold.
    pub fn capacity(&self) -> u32 {
        self.shared().capacity()
    }

    /// Changes how many completions it can hold. Those that are here must fit.
    pub fn resize(&self, capacity: u32) -> Result<(), Error> {
        self.device().engine().refuse_if_inherited()?;
        check_capacity(capacity)?;
        let too_small = || Error::invalid("the queue holds more completions than that");
        self.shared().resize(capacity).then_some(()).ok_or_else(too_small)
    }

    /// Hands up to `max` completions to `each`, oldest first, and returns how many. If there are
    /// none, it first takes in the frames that are waiting. It never blocks, except that a failure
    /// waits for its flight record to be written, and for a second at most.
    ///
    /// In [`CommitMode::Polled`](crate::CommitMode::Polled), this commits the messages. An ACK
    /// that finds the link full leaves as soon as there is room.
    #[inline]
    pub fn poll(&self, max: usize, mut each: impl FnMut(Completion)) -> Result<usize, Error> {
        self.device().engine().refuse_if_inherited()?;
        self.progress_unless(self.shared().has_completions());
        let mut count = 0;
        while count < max && self.shared().has_completions() {
            match self.poll_batch(BATCH.min(max - count), &mut each) {
                Ok(taken) => count += taken,
                Err(error) if count == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(count)
    }

    #[inline]
    fn poll_batch(&self, max: usize, mut each: impl FnMut(Completion)) -> Result<usize, Error> {
        let mut batch = ArrayVec::<Entry, BATCH>::new();
        let engine = self.device().engine();
        if self.shared().take(max, |entry| batch.push(entry)).is_err() {
            engine.recorder.settle();
            return Err(Error::Overrun);
        }
        engine.acknowledge_seen();
        if batch.iter().any(|entry| entry.holder.is_some()) {
            self.hand_over(&mut batch);
        }
        let mut rest = Undelivered { queue: self, entries: batch.iter() };
        for &Entry { completion: done, qpn, peer_qpn, grh, at, .. } in &mut rest.entries {
            if done.status != Status::Success {
                engine.await_record(qpn);
            }
            each(Completion {
                id: done.id,
                kind: done.kind,
                status: done.status,
                reason: Reason::from_code(done.reason),
                len: done.len,
                immediate: done.immediate,
                qpn: qpn.get(),
                peer_qpn: done.source.unwrap_or(peer_qpn).get(),
                invalidated: done.invalidated,
                grh: done.source.and(grh),
                timestamp: Duration::from_nanos(at.0),
            });
        }
        Ok(batch.len())
    }

    /// Asks each held receive's queue pair whether it still stands. Its lock makes that and the
    /// hold's expiry one choice.
    #[inline(never)]
    fn hand_over(&self, batch: &mut [Entry]) {
        let engine = self.device().engine();
        for run in batch.chunk_by_mut(|a, b| a.qpn == b.qpn) {
            let Some(holder) = run.iter().find_map(|entry| entry.holder.clone()) else { continue };
            holder.act(engine, |qp, now, host| {
                for Entry { completion, .. } in run {
                    if completion.held.is_some_and(|seq| !qp.hand_over_receive(now, host, seq)) {
                        *completion = completion.flushed();
                    }
                }
            });
        }
    }

    /// The oldest completion, if there is one.
    pub fn poll_one(&self) -> Result<Option<Completion>, Error> {
        let mut one = None;
        self.poll(1, |completion| one = Some(completion)).map(|_| one)
    }

    /// The oldest arrival of the explicit-mode queue pairs that complete their receives here, if
    /// there is one. It never blocks.
    ///
    /// # Panics
    ///
    /// In a forked child, where none could ever come.
    pub fn poll_arrival(&self) -> Option<Arrival> {
        self.take_arrival(true)
    }

    /// As [`Self::poll_arrival`], but the verdict is given by number, as after
    /// [`Arrival::into_seq`]. The arrival only describes its message, and can be dropped.
    #[doc(hidden)]
    pub fn poll_numbered_arrival(&self) -> Option<Arrival> {
        self.take_arrival(false)
    }

    #[inline]
    fn take_arrival(&self, is_owned: bool) -> Option<Arrival> {
        let engine = self.device().engine();
        assert!(!engine.is_inherited(), "{}", Error::Inherited);
        self.progress_unless(self.shared().has_arrivals());
        while self.shared().has_arrivals() {
            let (qp, arrival) = self.shared().take_arrival()?;
            let (stands, shadow) = qp.with(engine, engine.now(), |session| {
                session.step(|qp, now, host| {
                    let stands = qp.hand_over_arrival(now, host, arrival.seq);
                    if is_owned {
                        qp.set_owned(arrival.seq, true);
                    }
                    (stands, qp.shadow(arrival.seq))
                })
            });
            if stands {
                return Some(Arrival::new(self.device().clone(), qp, arrival, shadow, is_owned));
            }
        }
        None
    }

    #[inline]
    fn progress_unless(&self, has_entries: bool) {
        // A poll that finds entries takes in no frames, so it does not relieve the other thread.
        if !has_entries {
            let engine = self.device().engine();
            engine.activity.polled(engine.recorder.watch(|| engine.progress(Caller::Program)));
        }
    }

    /// Has `waker` woken once, by the next completion or arrival. Entries that are here already
    /// do not wake it, so poll again after arming.
    ///
    /// With `solicited_only`, it is woken only by a failure, by a message that its sender marked
    /// as solicited, or by the arrival of a plain WRITE, which cannot be marked.
    ///
    /// The waker is woken outside the device's locks, and so possibly after the queue is dropped.
    pub fn arm(&self, solicited_only: bool, waker: &Waker) {
        self.shared().arm(self.device().engine(), solicited_only, waker);
    }

    /// Has `waker` woken when the queue overruns, as [`Self::arm`] would wake it.
    pub fn on_overrun(&self, waker: Waker) {
        self.shared().on_overrun(waker);
    }

    /// Sleeps until there is a completion. Returns `None` only if `timeout` passes first.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Completion>, Error> {
        self.block_on(timeout, || self.poll_one().transpose()).transpose()
    }

    /// Sleeps until there is an arrival. Returns `None` only if `timeout` passes first. It panics
    /// as [`Self::poll_arrival`] does.
    pub fn wait_arrival(&self, timeout: Option<Duration>) -> Option<Arrival> {
        self.block_on(timeout, || self.poll_arrival())
    }

    fn block_on<T>(&self, timeout: Option<Duration>, poll: impl Fn() -> Option<T>) -> Option<T> {
        if let Some(found) = poll() {
            return Some(found);
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let waker = wait::unparker();
        loop {
            self.arm(false, &waker);
            let found = poll();
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match left {
                _ if found.is_some() || left == Some(Duration::ZERO) => {
                    self.shared().disarm(self.device().engine(), Some(&waker));
                    return found;
                }
                Some(left) => thread::park_timeout(left),
                None => thread::park(),
            }
        }
    }
}
