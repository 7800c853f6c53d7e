//! The process's channels and IDs, under the numbers that librdmacm knows them by.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rfx_link::{PerProcess, between_forks};
use rfx_rnic::cm::{Channel, Event, Id, Key, Notice};

use super::context::Context;
use super::file::FileId;
use super::kernel::{Kernel, KernelId};
use crate::abi::rdma_cm::rdma_ucm_event_resp;
use crate::boundary::{EINVAL, ENOENT, Errno, Result, ensure};
use crate::device::Lease;

/// A forked child gets a new one: dropping the parent's IDs would end its connections.
static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();

pub fn lock() -> MutexGuard<'static, Table> {
    TABLE.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// The channels' files, which a child must know even if the fork caught the table in use.
fn with_files<T>(work: impl FnOnce(&mut BTreeSet<FileId>) -> T) -> T {
    static FILES: Mutex<BTreeSet<FileId>> = Mutex::new(BTreeSet::new());
    between_forks(|| work(&mut FILES.lock().unwrap_or_else(PoisonError::into_inner)))
}

pub struct Group {
    pub uid: u64,
    pub context: u32,
    pub reported: u32,
    /// The kernel's number for it, if its ID is the kernel's.
    pub kernel: Option<u32>,
}

/// An event that comes from the program or the kernel, and not from one of our devices.
pub struct Posted {
    /// It lacks the program's names.
    pub response: rdma_ucm_event_resp,
    /// The ID of a request.
    pub request: Option<KernelId>,
}

pub struct Table {
    /// `None` for one that a forked child has inherited, and cannot use.
    channels: BTreeMap<FileId, Option<Channel>>,
    /// The last channel that was opened under each number.
    opened_as: BTreeMap<RawFd, FileId>,
    contexts: BTreeMap<u32, Context>,
    by_key: BTreeMap<Key, u32>,
    pub groups: BTreeMap<u32, Group>,
    /// By the handle of their context or group. An [`Event::Posted`] holds each one's place in the channel.
    posted: BTreeMap<u32, VecDeque<Posted>>,
    pub kernel: Kernel,
    /// librdmacm indexes an array by handle, so handles are used again.
    free_handles: Vec<u32>,
    handles: u32,
}

impl Default for Table {
    fn default() -> Self {
        Self {
            channels: with_files(|inherited| inherited.iter().map(|&file| (file, None)).collect()),
            opened_as: BTreeMap::new(),
            contexts: BTreeMap::new(),
            by_key: BTreeMap::new(),
            groups: BTreeMap::new(),
            posted: BTreeMap::new(),
            kernel: Kernel::default(),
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
        let file = FileId::of(fd).ok_or(EINVAL)?;
        // A program that closes a channel's descriptor itself ends the channel, unless it has
        // a duplicate. One descriptor is our own.
        if let Some(old) = self.opened_as.insert(fd, file)
            && self.channel(old).is_ok()
            && old.descriptors() <= 1
        {
            self.close(old);
        }
        self.channels.insert(file, Some(channel));
        with_files(|files| files.insert(file));
        Ok(fd)
    }

    /// Ends the channel and its IDs, if `file` is one.
    pub fn close(&mut self, file: FileId) {
        if self.channels.remove(&file).is_some() {
            with_files(|files| files.remove(&file));
            let theirs = self.contexts.iter().filter(|(_, context)| context.file == file);
            for handle in theirs.map(|(&handle, _)| handle).collect::<Vec<_>>() {
                self.remove(handle);
            }
        }
    }

    pub fn knows(&self, file: FileId) -> bool {
        self.channels.contains_key(&file)
    }

    pub fn channel(&self, file: FileId) -> Result<Channel> {
        self.channels.get(&file).ok_or(EINVAL)?.clone().ok_or(Errno(libc::EACCES))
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
        for group in self.groups_of(handle) {
            self.remove_group(group);
        }
        self.withdraw(handle);
        let Some(context) = self.contexts.remove(&handle) else { return };
        for id in context.ids() {
            self.by_key.remove(&id.key());
        }
        self.free_handles.push(handle);
    }

    pub fn remove_group(&mut self, handle: u32) -> Option<Group> {
        self.withdraw(handle);
        self.groups.remove(&handle).inspect(|_| self.free_handles.push(handle))
    }

    fn groups_of(&self, handle: u32) -> Vec<u32> {
        let theirs = self.groups.iter().filter(|(_, group)| group.context == handle);
        theirs.map(|(&group, _)| group).collect()
    }

    /// Moves a context to another channel, with its waiting events in their order.
    pub fn migrate(&mut self, from: FileId, handle: u32, to: FileId) -> Result<()> {
        let (old, new, groups) = (self.channel(from)?, self.channel(to)?, self.groups_of(handle));
        let context = self.context(from, handle)?;
        context.file = to;
        let waiting = old.withdraw(|notice| match notice.event {
            Event::Posted { tag } => tag == handle || groups.contains(&tag),
            _ => context.ids().any(|id| id.key() == notice.key),
        });
        waiting.into_iter().for_each(|notice| new.post(notice));
        if context.uid.is_some() {
            context.ids().for_each(|id| id.migrate(&new));
        }
        Ok(())
    }

    /// Queues an event for a context or a group.
    pub fn post(&mut self, handle: u32, posted: Posted) {
        /// No ID has it.
        const NO_KEY: Key = 0;
        if let Some(channel) = self.channel_of(handle) {
            self.posted.entry(handle).or_default().push_back(posted);
            channel.post(Notice { key: NO_KEY, event: Event::Posted { tag: handle } });
        }
    }

    pub fn take_posted(&mut self, handle: u32) -> Result<Posted> {
        self.posted.get_mut(&handle).and_then(VecDeque::pop_front).ok_or(ENOENT)
    }

    pub fn backlog_is_full(&self, listener: u32) -> bool {
        let posted = self.posted.get(&listener).into_iter().flatten();
        let waiting = posted.filter(|posted| posted.request.is_some()).count();
        self.contexts.get(&listener).is_none_or(|context| waiting >= context.backlog)
    }

    fn withdraw(&mut self, handle: u32) {
        if self.posted.remove(&handle).is_some()
            && let Some(channel) = self.channel_of(handle)
        {
            channel.withdraw(|notice| notice.event == Event::Posted { tag: handle });
        }
    }

    /// The channel of a context or a group.
    fn channel_of(&self, handle: u32) -> Option<Channel> {
        let context = self.groups.get(&handle).map_or(handle, |group| group.context);
        self.channel(self.contexts.get(&context)?.file).ok()
    }

    /// The context, which must belong to the channel `file`.
    pub fn context(&mut self, file: FileId, handle: u32) -> Result<&mut Context> {
        let context = self.contexts.get_mut(&handle).ok_or(ENOENT)?;
        ensure(context.file == file, EINVAL).map(|()| context)
    }

    pub fn handle_of(&self, key: Key) -> Result<u32> {
        self.by_key.get(&key).copied().ok_or(ENOENT)
    }

    /// A context's ID, on the first device unless it has one.
    pub fn id(&mut self, file: FileId, handle: u32) -> Result<&Id> {
        if self.context(file, handle)?.live.is_empty() {
            self.place(file, handle, &[0])?;
        }
        self.context(file, handle)?.ids().next().ok_or(EINVAL)
    }

    /// Leaves a context with an ID on each of `devices` that opens, and on no other.
    pub fn place(&mut self, file: FileId, handle: u32, devices: &[usize]) -> Result<()> {
        let (channel, mut outcome) = (self.channel(file)?, Ok(()));
        let context = self.context(file, handle)?;
        let unwanted = context.live.extract_if(.., |(_, lease)| !devices.contains(&lease.number));
        for (id, _lease) in unwanted.collect::<Vec<_>>() {
            self.by_key.remove(&id.key());
            drop(id);
        }
        for &number in devices {
            let Context { live, space, transport, .. } = self.context(file, handle)?;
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
        if self.context(file, handle)?.live.is_empty() { outcome } else { Ok(()) }
    }

    /// A context's ID on the kernel's devices, which is made unless it has one.
    pub fn kernel_id(&mut self, file: FileId, handle: u32) -> Result<&KernelId> {
        let &mut Context { ref kernel, space, transport, .. } = self.context(file, handle)?;
        if kernel.is_none() {
            let id = self.kernel.create_id(handle, (space, transport))?;
            let context = self.context(file, handle)?;
            context.settings.iter().try_for_each(|&setting| id.set(setting))?;
            context.kernel = Some(id);
        }
        self.context(file, handle)?.kernel.as_ref().ok_or(EINVAL)
    }
}
