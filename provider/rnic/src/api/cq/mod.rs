//! Polling and waiting for completions and arrivals.

mod ready;

use std::hint::cold_path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use rfx_transport::Time;

pub use self::ready::Notifier;
use crate::engine::{Engine, Polls};
use crate::error::at_most;
use crate::limits::MAX_COMPLETIONS;
use crate::wait::NO_TIMEOUT;
use crate::worker::{Completion, Cq, Cqe, Outcome, Polled, Sink, Worker};
use crate::{Arrival, Device, Error, wait};

/// How many completions leave the queue before the program's code is shown them.
const BATCH: usize = 16;

/// Where queue pairs report completions and arrivals. Clones share the queue.
///
/// ```
/// # use rfx_rnic::*;
/// fn drain(cq: &CompletionQueue) -> Result<(), Error> {
///     println!("{:?}", cq.next_blocking()?);
///     cq.poll(16, |completion| println!("{completion:?}"))?;
///     Ok(())
/// }
/// ```
#[derive(Debug, Clone)]
pub struct CompletionQueue(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    device: Device,
    cq: Arc<Cq>,
    polls: Polls,
    /// The timestamp of the last completion that was polled.
    latest: AtomicU64,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.device.nic().is_inherited() {
            // Its worker would keep it for ever. Queue pairs that still use it can do so like this.
            self.cq.share(self.device.workers());
            // They may also let go of it under their lock, where no waker may be dropped.
            self.cq.disarm(self.device.workers(), None);
            self.cq.on_overrun(self.device.workers(), None);
        }
    }
}

/// Completions that have left the queue. If the program's code panics before it has them all, the
/// rest go back: their senders may have been told that it has them.
struct Batch<'a> {
    queue: &'a CompletionQueue,
    cqes: ArrayVec<Cqe, BATCH>,
    delivered: usize,
}

impl Batch<'_> {
    /// Hands them to the program, and returns how many.
    #[inline(always)]
    fn deliver(&mut self, each: &mut impl FnMut(Completion)) -> usize {
        while let Some(cqe) = self.cqes.get(self.delivered) {
            self.delivered += 1;
            each(cqe.completion());
        }
        self.cqes.clear();
        std::mem::take(&mut self.delivered)
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.delivered < self.cqes.len() {
            self.queue
                .shared()
                .put_back(self.queue.device().workers(), &self.cqes[self.delivered..]);
        }
    }
}

#[inline(always)]
fn make_progress(
    engine: &Engine,
    cq: &Cq,
    polls: &Polls,
    mut harvest: impl FnMut(&mut Worker) -> usize,
) {
    engine.nic().recorder.watch(|| engine.poll(polls, cq.owner(), &mut harvest));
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
        Ok(Self(Arc::new(Handle {
            device,
            cq: Arc::new(Cq::new(capacity)),
            polls: Polls::default(),
            latest: AtomicU64::new(0),
        })))
    }

    #[inline]
    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Cq> {
        &self.0.cq
    }

    /// How many completions it can hold.
    pub fn capacity(&self) -> u32 {
        self.shared().gauge(self.device().workers()).credits as u32
    }

    /// Changes how many completions it can hold. Those that are here must fit.
    pub fn resize(&self, capacity: u32) -> Result<(), Error> {
        self.device().nic().refuse_if_inherited()?;
        check_capacity(capacity)?;
        let too_small = || Error::invalid("the queue holds more completions than that");
        self.shared().resize(self.device().workers(), capacity).then_some(()).ok_or_else(too_small)
    }

    /// Hands up to `max` completions to `each`, oldest first, and returns how many. If there are
    /// none, it first takes in the frames that are waiting. It never blocks, except that a failure
    /// waits for its flight record to be written, and for a second at most.
    ///
    /// In [`CommitMode::Polled`](crate::CommitMode::Polled), this commits the messages. An ACK
    /// that finds the link full leaves as soon as there is room.
    #[inline]
    pub fn poll(&self, max: usize, mut each: impl FnMut(Completion)) -> Result<usize, Error> {
        let mut batch = Batch { queue: self, cqes: ArrayVec::new(), delivered: 0 };
        let mut count = 0;
        loop {
            let store = |cqe: &Cqe| {
                let mut cqe = *cqe;
                cqe.at = Time(self.timestamp(&cqe));
                batch.cqes.push(cqe);
            };
            match self.poll_into(&mut Sink::new(BATCH.min(max - count), store)) {
                Ok(()) => {}
                Err(_) if count > 0 => return Ok(count),
                Err(error) => return Err(error),
            }
            let delivered = batch.deliver(&mut each);
            count += delivered;
            if delivered == 0 || count == max || self.shared().next_completion().is_none() {
                return Ok(count);
            }
        }
    }

    /// As [`Self::poll`], but `sink` is filled under the device's locks. It is for librfx.so, whose
    /// `sink` is its own code. It fails only if it has stored nothing.
    #[doc(hidden)]
    #[inline(always)]
    pub fn poll_into(&self, sink: &mut Sink<impl FnMut(&Cqe)>) -> Result<(), Error> {
        let Handle { device, cq, polls, .. } = &*self.0;
        let (cq, engine) = (&**cq, device.engine());
        let workers = &engine.workers;
        workers.nic.refuse_if_inherited()?;
        let max = sink.room();
        // A poll that finds entries takes in no frames, so it does not relieve the other thread.
        if cq.next_completion().is_none() {
            make_progress(
                engine,
                cq,
                polls,
                #[inline(always)]
                |worker| {
                    let has_next = cq.next_completion() == Some(worker.index());
                    if has_next { worker.take_completions(cq, sink) } else { 0 }
                },
            );
        }
        while sink.room() > 0
            && sink.worst != Outcome::Overrun
            && let Some(index) = cq.next_completion()
        {
            polls.found_work();
            let sent = workers.with(
                index,
                #[inline(always)]
                |worker| worker.take_completions(cq, sink),
            );
            // Another thread may have queued their ACKs, and not yet made the system call.
            if sent > 0 || !workers.nic.acks_may_wait() {
                workers.flush(index);
            }
        }
        if sink.worst != Outcome::Success {
            cold_path();
            workers.nic.recorder.settle();
            if sink.worst == Outcome::Overrun && sink.room() == max {
                return Err(Error::Overrun);
            }
        }
        Ok(())
    }

    /// The time in nanoseconds of the completion that a sink is being given.
    ///
    /// A thread reads the clock before it takes a worker's lock, and so may have been overtaken.
    #[doc(hidden)]
    #[inline]
    pub fn timestamp(&self, cqe: &Cqe) -> u64 {
        let timestamp = cqe.at.0.max(self.0.latest.load(Relaxed));
        self.0.latest.store(timestamp, Relaxed);
        timestamp
    }

    /// A [timestamp](Self::timestamp) as the time since the Unix epoch.
    #[doc(hidden)]
    pub fn wall_clock(&self, timestamp: u64) -> Duration {
        self.device().nic().wall_clock(Time(timestamp))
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

    /// Adds the arrivals that are here to `into`, or else those that one batch of frames brings.
    pub(crate) fn take_arrivals(&self, into: &mut Vec<Polled>) {
        let cq = self.shared();
        let mut harvest = |worker: &mut Worker| {
            while cq.next_arrival() == Some(worker.index()) {
                into.extend(worker.take_arrival(cq, false));
            }
            0
        };
        match cq.next_arrival() {
            Some(index) => _ = self.device().workers().with(index, harvest),
            None => make_progress(self.device().engine(), cq, &self.0.polls, &mut harvest),
        }
    }

    #[inline]
    fn take_arrival(&self, is_owned: bool) -> Option<Arrival> {
        let (cq, workers) = (self.shared(), self.device().workers());
        assert!(!workers.nic.is_inherited(), "{}", Error::Inherited);
        let mut polled = None;
        if cq.next_arrival().is_none() {
            make_progress(self.device().engine(), cq, &self.0.polls, |worker| {
                if polled.is_none() && cq.next_arrival() == Some(worker.index()) {
                    polled = worker.take_arrival(cq, is_owned);
                }
                0
            });
        }
        while polled.is_none() {
            polled = workers.with(cq.next_arrival()?, |worker| worker.take_arrival(cq, is_owned));
        }
        Some(Arrival::new(self.device().clone(), polled?, is_owned))
    }

    /// Has `waker` woken once, by the next completion or arrival. Entries that are here already
    /// do not wake it, so poll again after arming.
    ///
    /// With `solicited_only`, it is woken only by a failure, by a message that its sender marked
    /// as solicited, or by the arrival of a plain WRITE, which cannot be marked.
    ///
    /// The waker is woken outside the device's locks, and so possibly after the queue is dropped.
    pub fn arm(&self, solicited_only: bool, waker: &Waker) {
        self.shared().arm(self.device().workers(), solicited_only, waker);
    }

    /// As [`Self::arm`], by the rule of `ibv_req_notify_cq`: an entry that is here already wakes
    /// `waker` at once, unless nothing has come or been polled since the last wake.
    #[doc(hidden)]
    pub fn arm_or_wake(&self, solicited_only: bool, waker: &Waker) {
        self.shared().arm_or_wake(self.device().workers(), solicited_only, waker);
    }

    /// Has `waker` woken when the queue overruns, as [`Self::arm`] would wake it.
    pub fn on_overrun(&self, waker: Waker) {
        self.shared().on_overrun(self.device().workers(), Some(waker));
    }

    /// Sleeps until there is a completion.
    pub fn next_blocking(&self) -> Result<Completion, Error> {
        self.wait(None).transpose().expect(NO_TIMEOUT)
    }

    /// Sleeps until there is an arrival. It panics as [`Self::poll_arrival`] does.
    pub fn next_arrival_blocking(&self) -> Arrival {
        self.wait_arrival(None).expect(NO_TIMEOUT)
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
                    self.shared().disarm(self.device().workers(), Some(&waker));
                    return found;
                }
                Some(left) => thread::park_timeout(left),
                None => thread::park(),
            }
        }
    }
}
