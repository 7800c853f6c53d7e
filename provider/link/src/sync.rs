//! Locks that a forked child can rely on: the standard library's, without poisoning.
//!
//! parking_lot queues waiting threads in one table for the whole process. A fork copies that table
//! with its buckets locked and its waiters gone, which can hang any lock that the child waits for,
//! even a new one. So parking_lot serves only for locks that are tried and never waited for.

use std::sync::{
    self, LockResult, MutexGuard, PoisonError, RwLockReadGuard, RwLockWriteGuard, TryLockError,
    TryLockResult,
};

use crate::Origin;

#[derive(Debug, Default)]
pub struct Mutex<T>(sync::Mutex<T>, Origin);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(sync::Mutex::new(value), Origin::here())
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| wait(self.1, || self.0.lock()))
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        taken(self.0.try_lock())
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug, Default)]
pub struct RwLock<T>(sync::RwLock<T>, Origin);

impl<T> RwLock<T> {
    pub fn new(value: T) -> Self {
        Self(sync::RwLock::new(value), Origin::here())
    }

    #[inline]
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        taken(self.0.try_read()).unwrap_or_else(|| wait(self.1, || self.0.read()))
    }

    #[inline]
    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        taken(self.0.try_write()).unwrap_or_else(|| wait(self.1, || self.0.write()))
    }
}

#[inline]
fn taken<G>(attempt: TryLockResult<G>) -> Option<G> {
    match attempt {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// Panics rather than wait for a holder that the fork left behind.
#[cold]
fn wait<G>(origin: Origin, lock: impl FnOnce() -> LockResult<G>) -> G {
    assert!(!origin.is_inherited(), "a forked child used an rfx object of its parent's");
    lock().unwrap_or_else(PoisonError::into_inner)
}
