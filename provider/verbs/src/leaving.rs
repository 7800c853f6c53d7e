//! Sends the ACKs that are owed before the process ends, is stopped, or becomes another program.
//! One that ends in good order then ends its rdma_cm connections too.
//!
//! That may be asked in a signal handler whose thread holds a lock of ours or of the allocator's.
//! So the work falls to a thread that sleeps while any device is open, and is awaited only so long.

use std::collections::BTreeMap;
use std::process;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rfx_link::PerProcess;
use rfx_link::sync::Mutex;
use rfx_rnic::{Device, cm, spawn_without_signals};
use rustix::thread::futex::{self, Flags, Timespec};

use crate::boundary::{Result, guard};
use crate::interpose::sees_every_exit;

/// How long the thread may be stuck. The wait is cut into steps, of which a late one counts no more
/// than a punctual one, so that a busy host does not look like a held lock.
const PATIENCE: Duration = Duration::from_secs(1);
const STEP: Duration = Duration::from_millis(10);

type Job = fn();

static DEVICES: PerProcess<Mutex<BTreeMap<usize, Device>>> = PerProcess::new();
static THREAD: PerProcess<Mutex<Option<JoinHandle<()>>>> = PerProcess::new();
/// The process in which the thread runs, or 0. A child, also of a `vfork`, has no ACKs to send.
static PROCESS: AtomicU32 = AtomicU32::new(0);
/// How many threads are about to end the process.
static LEAVING: AtomicU32 = AtomicU32::new(0);
/// The process is ending, so its peers are to be told.
static HANGING_UP: AtomicBool = AtomicBool::new(false);
/// It grows while they are.
static PROGRESS: AtomicU32 = AtomicU32::new(0);
/// The number of the last request to the thread, and of the last that it has served.
static ASKED: AtomicU32 = AtomicU32::new(0);
static SERVED: AtomicU32 = AtomicU32::new(0);
/// What an exit handler wants done, and how many such jobs have ended.
static JOB: PerProcess<Mutex<Option<Job>>> = PerProcess::new();
static JOBS_DONE: AtomicU32 = AtomicU32::new(0);

/// Takes on a device's ACKs, which may then wait for replies. Calls of this and of [`forget`] must
/// not overlap.
pub fn watch(number: usize, device: &Device) -> Result<()> {
    let (mut devices, mut thread) = (DEVICES.get().lock(), THREAD.get().lock());
    if thread.is_none() {
        // The first use allocates, which an exit handler must not.
        JOB.get();
        *thread = Some(spawn_without_signals("rfx-exit", serve)?);
        PROCESS.store(process::id(), SeqCst);
    }
    device.defer_acks(LEAVING.load(SeqCst) == 0 && sees_every_exit());
    devices.insert(number, device.clone());
    Ok(())
}

/// Lets go of a device that has been flushed. The thread ends with the last.
pub fn forget(number: usize) {
    let mut devices = DEVICES.get().lock();
    devices.remove(&number);
    if devices.is_empty() {
        drop(devices);
        PROCESS.store(0, SeqCst);
        ask();
        THREAD.get().lock().take().map(JoinHandle::join);
    }
}

/// Whether this process has a device that may owe ACKs.
pub fn is_watched() -> bool {
    let watched = PROCESS.load(SeqCst);
    watched != 0 && watched == process::id()
}

/// Runs `leave` once the ACKs are out. Until it returns, if it does, no ACK waits for a reply.
pub fn after_acks<T>(leave: impl FnOnce() -> T) -> T {
    if !is_watched() {
        return leave();
    }
    LEAVING.fetch_add(1, SeqCst);
    await_count(&SERVED, ask());
    let result = leave();
    LEAVING.fetch_sub(1, SeqCst);
    ask();
    result
}

/// As [`after_acks`], for a call that ends the process in good order.
pub fn after_hanging_up<T>(end: impl FnOnce() -> T) -> T {
    if is_watched() {
        HANGING_UP.store(true, SeqCst);
    }
    after_acks(end)
}

/// After the program's exit handlers, which may still use their connections.
#[used]
// SAFETY: the section holds functions of this type.
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = {
    extern "C" fn hang_up() {
        // It stays raised, as in `before_exit`.
        after_hanging_up(|| LEAVING.fetch_add(1, SeqCst));
    }
    hang_up
};

/// Has another thread run `job` for an exit handler, if a device is open.
pub fn before_exit(job: Job) {
    if is_watched() {
        let done = JOBS_DONE.load(SeqCst);
        *JOB.get().lock() = Some(job);
        // It stays raised: the process is exiting, so no ACK may wait from now on.
        LEAVING.fetch_add(1, SeqCst);
        ask();
        await_count(&JOBS_DONE, done.wrapping_add(1));
    }
}

/// Returns the request's number.
fn ask() -> u32 {
    let request = ASKED.fetch_add(1, SeqCst).wrapping_add(1);
    let _ = futex::wake(&ASKED, Flags::PRIVATE, 1);
    request
}

fn await_count(counter: &AtomicU32, wanted: u32) {
    let step = Timespec { tv_sec: 0, tv_nsec: STEP.subsec_nanos().into() };
    let (mut stuck, mut progress) = (Duration::ZERO, PROGRESS.load(SeqCst));
    while let count = counter.load(SeqCst)
        && wanted.wrapping_sub(count).cast_signed() > 0
        && stuck < PATIENCE
    {
        let start = Instant::now();
        let _ = futex::wait(counter, Flags::PRIVATE, count, Some(&step));
        let before = std::mem::replace(&mut progress, PROGRESS.load(SeqCst));
        stuck = if before == progress { stuck + start.elapsed().min(STEP) } else { Duration::ZERO };
    }
}

/// A job gets a thread of its own: it may need a lock whose holder waits for this one to end.
fn start_job() {
    let Some(job) = JOB.get().lock().take() else { return };
    let _ = spawn_without_signals("rfx-exit-job", move || {
        let _ = guard(|| {
            job();
            Ok(())
        });
        JOBS_DONE.fetch_add(1, SeqCst);
        let _ = futex::wake(&JOBS_DONE, Flags::PRIVATE, 1);
    });
}

fn serve() {
    loop {
        let request = ASKED.load(SeqCst);
        start_job();
        let devices = DEVICES.get().lock();
        let (leaving, is_last) = (LEAVING.load(SeqCst) > 0, devices.is_empty());
        for device in devices.values() {
            device.defer_acks(!leaving && sees_every_exit());
            let _ = guard(|| Ok(leaving.then(|| device.flush())));
        }
        if HANGING_UP.swap(false, SeqCst) {
            for device in devices.values() {
                let _ = guard(|| {
                    device.flush();
                    cm::hang_up(device, &|| _ = PROGRESS.fetch_add(1, SeqCst));
                    Ok(())
                });
            }
        }
        drop(devices);
        SERVED.store(request, SeqCst);
        let _ = futex::wake(&SERVED, Flags::PRIVATE, i32::MAX.cast_unsigned());
        if is_last {
            return;
        }
        let _ = futex::wait(&ASKED, Flags::PRIVATE, request, None);
    }
}
