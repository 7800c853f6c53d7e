//! The flight recorder: one small file for each failure.
//!
//! A failure is found under a worker's lock, so it is only queued there. A thread that lives
//! as long as the queue has entries writes the files. Whoever is about to tell the program of the
//! failure waits for that thread, since the program may exit next.

mod archive;
mod cause;
mod record;
mod trace;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{mem, thread};

use rfx_link::sync::Mutex;
use rfx_link::{Driver, PerProcess};

use self::archive::Archive;
pub use self::archive::Records;
pub(crate) use self::cause::Cause;
pub(crate) use self::record::{Connection, Failure};
use self::record::{Machine, Nic, Record};
pub(crate) use self::trace::PacketTrace;
use crate::network::LinkKind;
use crate::sys;

/// How many failures can wait for the disk. More are only counted.
const QUEUE: usize = 1024;
/// How many records are written between two prunings.
const BATCH: usize = 64;
/// How long one spell of writing can hold the program up, however slow the disk is.
const PATIENCE: Duration = Duration::from_secs(1);
/// A panic that repeats within this time, or passes another catcher, is recorded once.
const PANIC_ECHO: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Recorder {
    archive: Option<Archive>,
    nic: Nic,
    queue: Mutex<Queue>,
    lost: AtomicU64,
}

#[derive(Debug, Default)]
struct Queue {
    waiting: Vec<Failure>,
    writing_since: Option<Instant>,
}

#[derive(Default)]
struct Panics {
    /// That of the device that was opened last.
    recorder: Weak<Recorder>,
    last: Option<(String, Instant)>,
}

static PANICS: PerProcess<Mutex<Panics>> = PerProcess::new();

impl Recorder {
    pub fn new(
        records: &Records,
        interface: &str,
        link: LinkKind,
        driver: Option<Driver>,
    ) -> Arc<Self> {
        // Devices that are joined in memory are for tests, which fail on purpose.
        let records = match records {
            Records::Auto if link == LinkKind::Memory => &Records::Off,
            records => records,
        };
        let this = Self::of(Nic::new(interface, link.to_string(), driver), records);
        PANICS.get().lock().recorder = Arc::downgrade(&this);
        this
    }

    fn of(nic: Nic, records: &Records) -> Arc<Self> {
        let archive = records.directory().map(Archive);
        Arc::new(Self { archive, nic, queue: Mutex::default(), lost: AtomicU64::new(0) })
    }

    /// How many failures left no record, because the disk refused it or fell behind.
    pub fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// Waits for the records that are on their way. Hold no lock.
    pub fn settle(&self) {
        while self.queue.lock().writing_since.is_some_and(|since| since.elapsed() < PATIENCE) {
            sys::without_cancellation(|| thread::sleep(Duration::from_micros(200)));
        }
    }

    /// Runs `work`. A panic is recorded, and goes on its way.
    #[inline]
    pub fn watch<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
            self.panicked(&*payload);
            resume_unwind(payload)
        })
    }

    #[cold]
    pub fn panicked(self: &Arc<Self>, payload: &(dyn Any + Send)) {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or_default();
        let message: String = text.chars().take(256).collect();
        let last = PANICS.get().lock().last.replace((message.clone(), Instant::now()));
        if last.is_none_or(|(last, at)| last != message || at.elapsed() > PANIC_ECHO) {
            self.submit(Failure { detail: Some(message), ..Failure::now(Cause::PANIC) });
            self.settle();
        }
    }

    pub fn submit(self: &Arc<Self>, failure: Failure) {
        if self.archive.is_none() {
            return;
        }
        let mut queue = self.queue.lock();
        if queue.writing_since.is_none() {
            let this = self.clone();
            let writer = sys::spawn_without_signals("rfx-records", move || this.write_all());
            queue.writing_since = writer.ok().map(|_| Instant::now());
        }
        if queue.writing_since.is_some() && queue.waiting.len() < QUEUE {
            queue.waiting.push(failure);
        } else {
            self.lost.fetch_add(1, Relaxed);
        }
    }

    fn write_all(&self) {
        let Some(archive) = &self.archive else { return };
        let machine = Machine::here();
        while let Some(failures) = self.take_waiting() {
            for batch in failures.chunks(BATCH) {
                let records = batch.iter().map(|failure| Record::new(failure, &machine, &self.nic));
                let refused = records.filter(|record| archive.add(record).is_err()).count();
                self.lost.fetch_add(refused as u64, Relaxed);
                archive.prune();
            }
        }
    }

    fn take_waiting(&self) -> Option<Vec<Failure>> {
        let mut queue = self.queue.lock();
        if queue.waiting.is_empty() {
            queue.writing_since = None;
            return None;
        }
        Some(mem::take(&mut queue.waiting))
    }
}

/// Records a panic that was caught where no device is at hand.
#[doc(hidden)]
pub fn record_panic(payload: &(dyn Any + Send)) {
    let latest = PANICS.get().lock().recorder.upgrade();
    latest.unwrap_or_else(|| Recorder::of(Nic::unknown(), &Records::Auto)).panicked(payload);
}
