//! The process's channels and IDs, under the numbers that librdmacm knows them by.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;
use std::net::SocketAddr;
use std::os::fd::{IntoRawFd, RawFd};
use std::process;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rfx_link::{PerProcess, between_forks};
use rfx_rnic::cm::{self, Channel, Id, Key, PortSpace, Service};

use crate::boundary::{EINVAL, ENOENT, Errno, Result, ensure};
use crate::device::Lease;

/// A forked child gets a new one: dropping the parent's IDs would end its connections.
static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();
/// The last process to use a table.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub fn lock() -> MutexGuard<'static, Table> {
    OWNER.store(process::id(), Relaxed);
    TABLE.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// The channels' descriptors, which a child must know even if the fork caught the table in use.
fn with_descriptors<T>(work: impl FnOnce(&mut BTreeSet<RawFd>) -> T) -> T {
    static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
    between_forks(|| work(&mut DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)))
}

pub fn is_in_use() -> bool {
    OWNER.load(Relaxed) == process::id()
}

pub struct Context {
    /// The program's name for it. A request has none until it is accepted, and so no events.
    pub uid: Option<u64>,
    pub fd: RawFd,
    pub space: PortSpace,
    pub transport: Service,
    /// How many of its events the program has taken, and so has to acknowledge.
    pub reported: u32,
    /// Made when first needed: librdmacm creates an ID merely to probe, which is not worth opening
    /// a device for. One that is bound to a wildcard has an ID on every device.
    pub live: Vec<(Id, Lease)>,
    /// For IDs that are yet to be made.
    settings: Vec<Setting>,
}

#[derive(Clone, Copy)]
pub enum Setting {
    TrafficClass(u8),
    ReuseAddress(bool),
    V6Only(bool),
    AckTimeout(u8),
}

impl Setting {
    fn apply(self, id: &Id) {
        match self {
            Self::TrafficClass(class) => id.set_traffic_class(class),
            Self::ReuseAddress(on) => id.change_options(|options| options.reuse_address = on),
            Self::V6Only(on) => id.change_options(|options| options.v6_only = on),
            Self::AckTimeout(code) => id.change_options(|options| options.ack_timeout = Some(code)),
        }
    }
}

impl Context {
    pub fn new(uid: Option<u64>, fd: RawFd, space: PortSpace, transport: Service) -> Self {
        Self { uid, fd, space, transport, reported: 0, live: Vec::new(), settings: Vec::new() }
    }

    pub fn ids(&self) -> impl Iterator<Item = &Id> {
        self.live.iter().map(|(id, _)| id)
    }

    /// The address that it is bound to.
    pub fn local(&self) -> Option<SocketAddr> {
        self.ids().next()?.info().local
    }

    pub fn set(&mut self, setting: Setting) {
        self.settings.retain(|old| discriminant(old) != discriminant(&setting));
        self.settings.push(setting);
        self.ids().for_each(|id| setting.apply(id));
    }
}

pub struct Group {
    pub uid: u64,
    pub context: u32,
    pub reported: u32,
}

pub struct Table {
    /// `None` for one that a forked child has inherited, and cannot use.
    channels: BTreeMap<RawFd, Option<Channel>>,
    contexts: BTreeMap<u32, Context>,
    by_key: BTreeMap<Key, u32>,
    pub groups: BTreeMap<u32, Group>,
    /// librdmacm indexes an array by handle, so handles are used again.
    free_handles: Vec<u32>,
    handles: u32,
}

impl Default for Table {
    fn default() -> Self {
        Self {
            channels: with_descriptors(|inherited| {
                inherited.iter().map(|&fd| (fd, None)).collect()
            }),
            contexts: BTreeMap::new(),
            by_key: BTreeMap::new(),
            groups: BTreeMap::new(),
            free_handles: Vec::new(),
            handles: 0,
        }
    }
}

impl Table {
    /// Makes a channel, and returns the descriptor that librdmacm will own.
    pub fn open(&mut self) -> Result<RawFd> {
        let channel = Channel::pollable()?;
        let fd = channel.descriptor().ok_or(EINVAL)?.try_clone_to_owned()?.into_raw_fd();
        self.close(fd);
        self.channels.insert(fd, Some(channel));
        with_descriptors(|descriptors| descriptors.insert(fd));
        Ok(fd)
    }

    /// Ends the channel behind `fd` and its IDs, if there is one.
    pub fn close(&mut self, fd: RawFd) {
        if self.channels.remove(&fd).is_some() {
            with_descriptors(|descriptors| descriptors.remove(&fd));
            let theirs = self.contexts.iter().filter(|(_, context)| context.fd == fd);
            for handle in theirs.map(|(&handle, _)| handle).collect::<Vec<_>>() {
                self.remove(handle);
            }
        }
    }

    pub fn knows(&self, fd: RawFd) -> bool {
        self.channels.contains_key(&fd)
    }

    pub fn channel(&self, fd: RawFd) -> Result<Channel> {
        self.channels.get(&fd).ok_or(EINVAL)?.clone().ok_or(Errno(libc::EACCES))
    }

    pub fn new_handle(&mut self) -> u32 {
        self.free_handles.pop().unwrap_or_else(|| {
            self.handles += 1;
            self.handles - 1
        })
    }

    pub fn add(&mut self, context: Context) -> u32 {
        let handle = self.new_handle();
        self.contexts.insert(handle, context);
        handle
    }

    /// Gives a context an ID.
    pub fn enliven(&mut self, handle: u32, id: Id, lease: Lease) {
        if let Some(context) = self.contexts.get_mut(&handle) {
            self.by_key.insert(id.key(), handle);
            context.settings.iter().for_each(|setting| setting.apply(&id));
            context.live.push((id, lease));
        }
    }

    pub fn remove(&mut self, handle: u32) {
        let Some(context) = self.contexts.remove(&handle) else { return };
        for id in context.ids() {
            self.by_key.remove(&id.key());
        }
        let left = self.groups.extract_if(.., |_, group| group.context == handle);
        self.free_handles.extend(left.map(|(group, _)| group).chain([handle]));
    }

    pub fn remove_group(&mut self, handle: u32) -> Option<Group> {
        self.groups.remove(&handle).inspect(|_| self.free_handles.push(handle))
    }

    /// The context, which must belong to the channel `fd`.
    pub fn context(&mut self, fd: RawFd, handle: u32) -> Result<&mut Context> {
        let context = self.contexts.get_mut(&handle).ok_or(ENOENT)?;
        ensure(context.fd == fd, EINVAL).map(|()| context)
    }

    pub fn handle_of(&self, key: Key) -> Result<u32> {
        self.by_key.get(&key).copied().ok_or(ENOENT)
    }

    /// A context's ID, on the first device unless it has one.
    pub fn id(&mut self, fd: RawFd, handle: u32) -> Result<&Id> {
        if self.context(fd, handle)?.live.is_empty() {
            self.place(fd, handle, &[0])?;
        }
        self.context(fd, handle)?.ids().next().ok_or(EINVAL)
    }

    /// Leaves a context with an ID on each of `devices` that opens, and on no other.
    pub fn place(&mut self, fd: RawFd, handle: u32, devices: &[usize]) -> Result<()> {
        let (channel, mut outcome) = (self.channel(fd)?, Ok(()));
        let context = self.context(fd, handle)?;
        let unwanted = context.live.extract_if(.., |(_, lease)| !devices.contains(&lease.number));
        for (id, _lease) in unwanted.collect::<Vec<_>>() {
            self.by_key.remove(&id.key());
            drop(id);
        }
        for &number in devices {
            let Context { live, space, transport, .. } = self.context(fd, handle)?;
            if live.iter().any(|(_, lease)| lease.number == number) {
                continue;
            }
            match Lease::take(number) {
                Ok(lease) => {
                    let id = Id::new(&lease, &channel, *space, *transport);
                    self.enliven(handle, id, lease);
                }
                Err(errno) => outcome = Err(errno),
            }
        }
        if self.context(fd, handle)?.live.is_empty() { outcome } else { Ok(()) }
    }

    pub fn abandon_all(&self) {
        let leases = self.contexts.values().flat_map(|context| &context.live);
        let devices: BTreeMap<_, _> = leases.map(|(_, lease)| (lease.number, lease)).collect();
        devices.values().for_each(|lease| cm::abandon_all(lease));
    }
}
