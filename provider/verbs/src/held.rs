//! A lock that one call from C takes, and a later one releases.

use std::cell::UnsafeCell;

/// It must not move once it has been acquired.
pub struct Held<T> {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    value: UnsafeCell<T>,
}

impl<T> Held<T> {
    pub fn new(value: T) -> Self {
        Self { mutex: libc::PTHREAD_MUTEX_INITIALIZER.into(), value: value.into() }
    }

    #[inline]
    pub fn acquire(&self) {
        // SAFETY: the mutex is initialised.
        unsafe { libc::pthread_mutex_lock(self.mutex.get()) };
    }

    /// # Safety
    ///
    /// This thread has acquired the lock, and `work` does not reach the value another way.
    #[inline]
    pub unsafe fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the caller's promise.
        work(unsafe { &mut *self.value.get() })
    }

    /// # Safety
    ///
    /// This thread has acquired the lock.
    #[inline]
    pub unsafe fn release(&self) {
        // SAFETY: the caller's promise.
        unsafe { libc::pthread_mutex_unlock(self.mutex.get()) };
    }
}
