//! The devices that all contexts of a process share, by the number that ends their names.

use std::collections::BTreeMap;
use std::collections::btree_map::{Entry, OccupiedEntry};
use std::fs::File;
use std::io::Write;
use std::ops::Deref;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{env, process};

use rfx_link::sync::Mutex;
use rfx_link::{PerProcess, Private, check_file_limit};
use rfx_rnic::{Config, Counters, Device, LinkInUse, Port};
use serde::{Serialize, Serializer};

use crate::boundary::{Result, warn};
use crate::port_events::Audience;
use crate::{attach, leaving};

struct Shared {
    device: Device,
    audience: Audience,
    leases: usize,
    /// The program's own exit handler may close the device after ours has run.
    recorded: bool,
}

impl Shared {
    /// Sends the ACKs that are owed, and records the counters.
    fn finish(&mut self) {
        // A later exit handler may yet take messages.
        self.device.defer_acks(false);
        self.device.flush();
        if !std::mem::replace(&mut self.recorded, true) {
            record_counters(&self.device);
            self.device.capture_stopped().inspect(|why| warn(why));
        }
    }
}

/// Held while a device opens and closes, so that it never competes with itself for the queues.
static SHARED: PerProcess<Mutex<BTreeMap<usize, Shared>>> = PerProcess::new();
/// The last process to open the device. A forked child inherits its exit handler.
static OWNER: AtomicU32 = AtomicU32::new(0);

fn shared() -> MutexGuard<'static, BTreeMap<usize, Shared>> {
    SHARED.get().lock()
}

/// How many devices there are. A bad list gives one, so that opening it can say what is wrong.
pub fn count() -> usize {
    Config::interfaces_from_env().map_or(1, |names| names.len().max(1))
}

pub fn config(number: usize) -> std::result::Result<Config, rfx_rnic::Error> {
    let mut config = Config::from_env()?;
    config.interface = Config::interfaces_from_env()?.into_iter().nth(number);
    Ok(config)
}

/// The open device's link, and why it has that one.
pub fn link(number: usize) -> Option<LinkInUse> {
    shared().get(&number).map(|shared| shared.device.link().clone())
}

/// The open device's port, or else the one that it would have.
pub fn port(number: usize) -> Result<Port> {
    let open = shared().get(&number).map(|shared| shared.device.port());
    if let Some(port) = open.filter(|port| !port.removed) {
        return Ok(port);
    }
    Ok(Port::find(config(number)?.interface.as_deref())?)
}

/// Keeps the device open. The last one closes it.
pub struct Lease {
    /// `None` only while the lease is dropped.
    device: Option<Device>,
    pub number: usize,
    pub audience: Audience,
}

impl Lease {
    pub fn take(number: usize) -> Result<Self> {
        let mut shared = shared();
        // A failed device makes way at once, since some library may never close its context.
        if let Entry::Occupied(held) = shared.entry(number)
            && held.get().device.port().removed
        {
            retire(held);
        }
        let shared = match shared.entry(number) {
            Entry::Occupied(shared) => shared.into_mut(),
            Entry::Vacant(place) => {
                let device = open(number)?;
                leaving::watch(number, &device)?;
                place.insert(Shared {
                    audience: Audience::of(&device),
                    device,
                    leases: 0,
                    recorded: false,
                })
            }
        };
        shared.leases += 1;
        Ok(Self { device: Some(shared.device.clone()), number, audience: shared.audience.clone() })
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
        let Entry::Occupied(mut held) = shared.entry(self.number) else { return };
        if held.get().audience.is(&self.audience) {
            held.get_mut().leases -= 1;
            if held.get().leases == 0 {
                retire(held);
            }
        }
    }
}

/// Stops sharing a device, which closes unless a lease still has it.
fn retire(held: OccupiedEntry<usize, Shared>) {
    let (number, mut closing) = held.remove_entry();
    closing.finish();
    leaving::forget(number);
}

fn open(number: usize) -> Result<Device> {
    let opened = config(number).and_then(|config| Device::open(&config));
    let device = opened.inspect_err(|error| warn(error))?;
    if let LinkInUse { obstructed: true, kind, reason, .. } = device.link() {
        warn(format_args!("using the {kind} link: {reason}"));
    }
    attach::warn_of_rivals(&device.port().interface);

    if OWNER.swap(process::id(), Relaxed) == 0 {
        // SAFETY: the library is never unloaded, so the function is still there at exit.
        unsafe { libc::atexit(at_exit) };
    }
    Ok(device)
}

extern "C" fn at_exit() {
    if OWNER.load(Relaxed) == process::id() {
        leaving::before_exit(|| shared().values_mut().for_each(Shared::finish));
    }
}

/// What `RFX_COUNTERS` gets.
#[derive(Serialize)]
struct CounterLine<'a> {
    link: String,
    link_reason: &'a str,
    #[serde(flatten, serialize_with = "by_name")]
    counters: Counters,
}

fn by_name<S: Serializer>(counters: &Counters, to: S) -> std::result::Result<S::Ok, S::Error> {
    to.collect_map(counters.iter())
}

fn record_counters(device: &Device) {
    let Some(path) = env::var_os("RFX_COUNTERS").filter(|path| !path.is_empty()) else { return };
    let LinkInUse { kind, reason, .. } = device.link();
    let line =
        CounterLine { link: kind.to_string(), link_reason: reason, counters: device.counters() };
    // In one write, since other processes may be appending too.
    let line = serde_json::to_string(&line).expect("its keys are strings") + "\n";
    let file = Private::open(|| File::options().append(true).create(true).open(&path));
    let append = |file: Private<File>| {
        check_file_limit(file.metadata()?.len() + line.len() as u64)?;
        (&*file).write_all(line.as_bytes())
    };
    if let Err(error) = file.and_then(append) {
        warn(format_args!("cannot write to {path:?}: {error}; set RFX_COUNTERS to another file"));
    }
}
