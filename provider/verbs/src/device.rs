//! The one device that all contexts of a process share.

use std::fs::File;
use std::io::Write;
use std::ops::Deref;
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use parking_lot::{Mutex, MutexGuard};
use rfx_rnic::{Config, Device, Port};

use crate::attach;
use crate::boundary::{Result, guard, warn};

struct Shared {
    device: Device,
    leases: usize,
    /// The program's own exit handler may close the device after ours has run.
    recorded: bool,
}

impl Shared {
    /// Sends the ACKs that are owed, and records the counters.
    fn finish(&mut self) {
        self.device.flush();
        if !std::mem::replace(&mut self.recorded, true) {
            record_counters(&self.device);
        }
    }
}

/// Held while the device opens and closes, so that it never competes with itself for the queues.
static SHARED: Mutex<Option<Shared>> = Mutex::new(None);
/// The process that `SHARED` belongs to. A forked child has a copy, without the threads.
static OWNER: AtomicU32 = AtomicU32::new(0);

fn shared() -> MutexGuard<'static, Option<Shared>> {
    let mut shared = SHARED.lock();
    if OWNER.swap(process::id(), Relaxed) != process::id() {
        // Dropping the parent's device would act on the parent's sockets.
        std::mem::forget(shared.take());
    }
    shared
}

/// The open device's port, or else the one that it would have.
pub fn port() -> Result<Port> {
    if let Some(Shared { device, .. }) = &*shared() {
        return Ok(device.port().clone());
    }
    Ok(Port::find(Config::from_env()?.interface.as_deref())?)
}

/// Keeps the device open. The last one closes it.
pub struct Lease {
    /// `None` only while the lease is dropped.
    device: Option<Device>,
    process: u32,
}

impl Lease {
    pub fn take() -> Result<Self> {
        let mut shared = shared();
        let shared = match &mut *shared {
            Some(shared) => shared,
            none => none.insert(Shared { device: open()?, leases: 0, recorded: false }),
        };
        shared.leases += 1;
        Ok(Self { device: Some(shared.device.clone()), process: process::id() })
    }

    /// Whether this is a forked child's copy, which must be left as it is.
    pub fn is_inherited(&self) -> bool {
        self.process != process::id()
    }
}

impl Deref for Lease {
    type Target = Device;

    fn deref(&self) -> &Device {
        self.device.as_ref().expect("the lease is live")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.device = None;
        let mut shared = shared();
        let was_last = |shared: &mut Shared| {
            shared.leases -= 1;
            shared.leases == 0
        };
        if let Some(mut closing) = shared.take_if(was_last) {
            closing.finish();
        }
    }
}

fn open() -> Result<Device> {
    let opened = Config::from_env().and_then(|config| Device::open(&config));
    let device = opened.inspect_err(|error| warn(error))?;
    attach::warn_of_rivals(&device.port().interface);

    static REGISTER: Once = Once::new();
    // SAFETY: the library is never unloaded, so the function is still there at exit.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    Ok(device)
}

extern "C" fn at_exit() {
    const PATIENCE: Duration = Duration::from_secs(1);

    if OWNER.load(Relaxed) != process::id() {
        return;
    }
    // A signal handler may call `exit` while its own thread holds one of our locks. Another thread
    // takes that risk, and we wait for it only so long.
    let _ = guard(|| {
        let finisher = thread::Builder::new().spawn(|| shared().as_mut().map(Shared::finish))?;
        let start = Instant::now();
        while !finisher.is_finished() && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_micros(100));
        }
        Ok(())
    });
}

fn record_counters(device: &Device) {
    let Some(path) = env::var_os("RFX_COUNTERS").filter(|path| !path.is_empty()) else { return };
    let counters = device.counters();
    let members: Vec<_> =
        counters.iter().map(|(name, value)| format!("\"{name}\":{value}")).collect();
    // In one write, since other processes may be appending too.
    let line = format!("{{{}}}\n", members.join(","));
    let file = File::options().append(true).create(true).open(&path);
    if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
        warn(format_args!("cannot write to {path:?}: {error}; set RFX_COUNTERS to another file"));
    }
}
