//! Keeps a forked child from holding on to what its parent has open, or from disturbing it.
//!
//! The child closes every [`Private`] descriptor before `fork` returns, and never uses or drops
//! the values that owned them. A fork waits while such a value is being made or dropped, so it
//! sees all of its descriptors or none.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::descriptors::{self, OwnCall, Pass, briefly};

/// How long the parent waits for the child to close the descriptors. A debugger may be holding the child.
const HANDOVER: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU64 = AtomicU64::new(0);
static REGISTRY: Mutex<Registry> = Mutex::new(Registry { changes: 0, forking: 0, handover: None });
static SETTLED: Condvar = Condvar::new();

thread_local! {
    /// The registry's lock, from just before this thread's fork until just after.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Registry>>>> = const { Cell::new(None) };
}

struct Registry {
    /// How many [`Change`]s are under way, and how many forks wait for them.
    changes: usize,
    forking: usize,
    /// During a fork, a pipe that hangs up once the child has closed the descriptors.
    handover: Option<[OwnedFd; 2]>,
}

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u64);

impl Origin {
    pub fn here() -> Self {
        // Not a `Once`, which a fork could leave running for ever. Handlers may be installed twice.
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.load(Acquire) {
            // SAFETY: the C library forgets the handlers if this library is unloaded.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
            INSTALLED.store(true, Release);
        }
        Self(GENERATION.load(Relaxed))
    }

    /// Whether this is a forked copy, whose threads are gone and whose locks may be held for ever.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

impl Default for Origin {
    fn default() -> Self {
        Self::here()
    }
}

/// A static that starts afresh in a forked child, whatever state the fork caught it in.
#[derive(Debug, Default)]
pub struct PerProcess<T>(AtomicPtr<(Origin, T)>, PhantomData<T>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()), PhantomData)
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: a pointer that was stored is never freed.
            match unsafe { current.as_ref() } {
                Some((origin, value)) if !origin.is_inherited() => return value,
                _ => {}
            }
            let fresh = Box::into_raw(Box::default());
            if self.0.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

extern "C" fn before_fork() {
    if let held @ Some(_) = HELD.take() {
        return HELD.set(held);
    }
    let mut registry = registry();
    registry.forking += 1;
    let mut registry = SETTLED
        .wait_while(registry, |registry| registry.changes > 0)
        .unwrap_or_else(PoisonError::into_inner);
    registry.forking -= 1;
    if descriptors::any_is_listed() {
        let _pass = Pass::for_rfx();
        registry.handover = pipe_with(PipeFlags::CLOEXEC).ok().map(Into::into);
        registry.handover.iter().flatten().for_each(|end| descriptors::list(end.as_raw_fd()));
    }
    HELD.set(Some(ManuallyDrop::new(registry)));
}

/// Waits for the child, so that what the parent closes next is free at once.
extern "C" fn in_parent() {
    let Some(mut registry) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    let Some([reader, writer]) = registry.handover.take() else { return };
    let _own_call = OwnCall::begin();
    let close = |end: OwnedFd| descriptors::close_own(end.as_raw_fd(), || drop(end));
    close(writer);
    drop(registry);
    let _ = poll(&mut [PollFd::new(&reader, PollFlags::IN)], Some(&HANDOVER));
    close(reader);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Some(mut registry) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    // The pipe is closed last.
    registry.handover.iter().flatten().for_each(|end| descriptors::unlist(end.as_raw_fd()));
    // SAFETY: its owner is now inherited, so it is neither used nor closed again.
    descriptors::start_afresh(|descriptor| unsafe { rustix::io::close(descriptor) });
    (registry.forking, registry.handover) = (0, None);
}

/// Runs `work`, for which a fork can afford to wait, with no fork in the middle of it.
pub fn between_forks<T>(work: impl FnOnce() -> T) -> T {
    let _change = Change::begin();
    work()
}

/// Marks that descriptors or mappings are being made or dropped. Forks wait while one exists, and
/// they may nest.
pub(crate) struct Change(());

impl Change {
    pub fn begin() -> Self {
        // This installs the fork handlers.
        Origin::here();
        registry().changes += 1;
        Self(())
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.changes -= 1;
        if registry.changes == 0 && registry.forking > 0 {
            SETTLED.notify_all();
        }
    }
}

/// The owner of descriptors that the program cannot close, and that a forked child does not get.
///
/// In a child, using the value panics, since its numbers may be the program's by then.
#[derive(Debug)]
pub struct Private<T> {
    value: ManuallyDrop<T>,
    descriptor: Option<RawFd>,
    origin: Origin,
}

impl<T: AsFd + FromRawFd> Private<T> {
    /// `make` runs [`briefly`].
    pub fn open<E>(make: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        briefly(|| make().map(Self::new))
    }

    /// Takes over a descriptor, and gives it a number that is out of the program's way.
    pub fn new(mut value: T) -> Self {
        briefly(|| {
            if let Some(raised) = descriptors::raised(&value) {
                // SAFETY: it is the same file, and nothing else owns the duplicate.
                value = unsafe { T::from_raw_fd(raised.into_raw_fd()) };
            }
            Self::listing(Some(value.as_fd().as_raw_fd()), value)
        })
    }
}

impl<T: AsMut<OwnedFd>> Private<T> {
    /// As [`open`](Self::open), for a value that is more than its descriptor.
    pub(crate) fn open_holder<E>(make: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        briefly(|| {
            let mut value = make()?;
            let fd = value.as_mut();
            if let Some(raised) = descriptors::raised(&*fd) {
                *fd = raised;
            }
            Ok(Self::listing(Some(fd.as_raw_fd()), value))
        })
    }
}

impl<T> Private<T> {
    /// For a value whose descriptors are each private already, but which a child must not use or drop.
    pub(crate) fn composite(value: T) -> Self {
        Self::listing(None, value)
    }

    fn listing(descriptor: Option<RawFd>, value: T) -> Self {
        descriptor.into_iter().for_each(descriptors::list);
        Self { value: ManuallyDrop::new(value), descriptor, origin: Origin::here() }
    }

    /// The value, unless it is the parent's.
    #[inline]
    pub fn own(&self) -> Option<&T> {
        if self.origin.is_inherited() {
            std::hint::cold_path();
            return None;
        }
        Some(&self.value)
    }
}

impl<T> Deref for Private<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.own().expect("a forked child used an rfx object of its parent's")
    }
}

impl<T> DerefMut for Private<T> {
    fn deref_mut(&mut self) -> &mut T {
        assert!(!self.origin.is_inherited(), "a forked child used an rfx object of its parent's");
        &mut self.value
    }
}

impl<T: AsFd> AsFd for Private<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        T::as_fd(self)
    }
}

impl<T> Drop for Private<T> {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        briefly(|| {
            self.descriptor.into_iter().for_each(descriptors::unlist);
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        });
    }
}
