//! The process's channels and IDs, under the numbers that librdmacm knows them by.

use std::collections::{BTreeMap, BTreeSet};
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
    /// the device for.
    live: Option<(Id, Lease)>,
}

impl Context {
    pub fn new(uid: Option<u64>, fd: RawFd, space: PortSpace, transport: Service) -> Self {
        Self { uid, fd, space, transport, reported: 0, live: None }
    }

    pub fn id(&self) -> Option<&Id> {
        self.live.as_ref().map(|(id, _)| id)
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

    /// Gives a context that has just been added its ID.
    pub fn enliven(&mut self, handle: u32, id: Id, lease: Lease) {
        if let Some(context) = self.contexts.get_mut(&handle) {
            self.by_key.insert(id.key(), handle);
            context.live = Some((id, lease));
        }
    }

    pub fn remove(&mut self, handle: u32) {
        let Some(context) = self.contexts.remove(&handle) else { return };
        if let Some(id) = context.id() {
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

    /// A context's ID. Making that opens the device.
    pub fn id(&mut self, fd: RawFd, handle: u32) -> Result<&Id> {
        if let &mut Context { live: None, space, transport, .. } = self.context(fd, handle)? {
            let lease = Lease::take()?;
            self.enliven(handle, Id::new(&lease, &self.channel(fd)?, space, transport), lease);
        }
        self.context(fd, handle)?.id().ok_or(EINVAL)
    }

    pub fn abandon_all(&self) {
        if let Some((_, lease)) = self.contexts.values().find_map(|context| context.live.as_ref()) {
            cm::abandon_all(lease);
        }
    }
}
