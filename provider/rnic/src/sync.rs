//! The locks and atomics through which threads hand work to each other. Loom swaps in its own.
//!
//! Lock order: an RX ring (only ever tried), QP1, placement, workers by index, the table of keys, a TX
//! queue, a window, a stage, a region's bytes. All others come last, one at a time.

#[cfg(not(loom))]
pub(crate) use {
    futex::Mutex,
    rfx_link::sync::RwLock,
    rustix_futex_sync::MutexGuard,
    std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize},
};

#[cfg(loom)]
pub(crate) use modelled::{
    AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Mutex, MutexGuard, RwLock,
};

#[cfg(not(loom))]
mod futex {
    use rfx_link::Origin;

    use super::MutexGuard;

    /// As [`rfx_link::sync::Mutex`]. That keeps track of poisoning, which is half of its cost.
    #[derive(Debug, Default)]
    pub struct Mutex<T>(rustix_futex_sync::Mutex<T>, Origin);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(rustix_futex_sync::Mutex::new(value), Origin::here())
        }

        #[inline(always)]
        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.try_lock().unwrap_or_else(|| self.wait())
        }

        pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            self.0.try_lock()
        }

        /// Panics rather than wait for a holder that a fork left behind.
        #[cold]
        #[inline(never)]
        fn wait(&self) -> MutexGuard<'_, T> {
            assert!(!self.1.is_inherited(), "a forked child used an rfx object of its parent's");
            self.0.lock()
        }
    }
}

#[cfg(loom)]
mod modelled {
    pub use loom::sync::MutexGuard;
    pub use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
    use loom::sync::{RwLockReadGuard, RwLockWriteGuard};

    #[derive(Debug, Default)]
    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            self.0.try_lock().ok()
        }
    }

    #[derive(Debug, Default)]
    pub struct RwLock<T>(loom::sync::RwLock<T>);

    impl<T> RwLock<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::RwLock::new(value))
        }

        pub fn read(&self) -> RwLockReadGuard<'_, T> {
            self.0.read().unwrap()
        }

        pub fn write(&self) -> RwLockWriteGuard<'_, T> {
            self.0.write().unwrap()
        }
    }
}
