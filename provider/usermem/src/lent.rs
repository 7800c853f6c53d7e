//! A range of the program's memory, and the one way to touch it.

use std::ops::Range;

use crate::registry::Registration;
use crate::{HookError, faults, hook_memory_calls, threads};

/// The pages have been unmapped, replaced, discarded or protected, or their file has been cut short.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Unreachable;

/// Addresses that the program has lent to a device.
#[derive(Debug, Clone)]
pub struct Lent(Registration);

impl Lent {
    /// The pages that are mapped at `addresses` now. One that is replaced is lost for good.
    ///
    /// Fails where the C library cannot be hooked, since a later mapping would then go unnoticed.
    pub fn pages(addresses: Range<usize>) -> Result<Self, &'static HookError> {
        hook_memory_calls()?;
        Ok(Self(Registration::new(addresses)))
    }

    /// Whatever is mapped at the time of each access, as with on-demand paging.
    pub fn on_demand() -> Self {
        // This needs only the fault handlers, which are installed even if the hooks fail.
        let _ = hook_memory_calls();
        Self(Registration::new(0..0))
    }

    /// Runs `touch`, unless a page of the `len` bytes at `at` is lost. Until it returns, no other
    /// thread can unmap them. If it faults on them, it is abandoned where it stands.
    ///
    /// # Safety
    ///
    /// `touch` may be abandoned at any access to those bytes, so it holds no lock and nothing that
    /// must be dropped. It does not panic, and does not call this function.
    #[inline(always)]
    pub unsafe fn access<T>(
        &self,
        at: *const u8,
        len: usize,
        touch: impl FnOnce() -> T + Copy,
    ) -> Result<T, Unreachable> {
        let addresses = at.addr()..at.addr().wrapping_add(len);
        let thread = threads::current();
        // The access is announced first and checked second. `registry::lose` marks first and looks
        // for accesses second, so at least one of the two sees the other.
        thread.begin(addresses.clone());
        if !thread.takes_faults() {
            faults::unblock(thread);
        }
        let lost = self.0.any_lost(addresses);
        // SAFETY: the caller's promise.
        let result = if lost { None } else { unsafe { thread.run(touch) } };
        thread.end();
        if !thread.takes_faults() {
            faults::return_signals(thread);
        }
        result.ok_or(Unreachable)
    }

    /// As [`Self::access`], for a short copy to or from `at`. That needs no checkpoint.
    ///
    /// Returns `None` if this thread or these pages need more care. Call `access` then.
    ///
    /// # Safety
    ///
    /// `at` is `to` or `from`, and lent. The other is valid. `unit` is at most `len`.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(crate) unsafe fn copy_short(
        &self,
        at: *const u8,
        (to, from): (*mut u8, *const u8),
        len: usize,
        unit: usize,
    ) -> Option<Result<(), Unreachable>> {
        /// It hands `has_failed` back, so that the caller need not keep that in a register across the
        /// call. `black_box` stops the compiler from undoing this.
        #[cold]
        #[inline(never)]
        fn return_signals(thread: &threads::Thread, has_failed: bool) -> Result<(), Unreachable> {
            faults::return_signals(thread);
            if std::hint::black_box(has_failed) { Err(Unreachable) } else { Ok(()) }
        }

        if len > crate::arch::SHORT {
            return None;
        }
        let thread = threads::claimed()?;
        thread.begin(at.addr()..at.addr().wrapping_add(len));
        if !thread.takes_faults() || self.0.is_suspect() {
            std::hint::cold_path();
            return None;
        }
        // SAFETY: the caller's promise, and the access has been announced to the fault handler.
        let has_failed = unsafe { crate::arch::copy_short(to, from, len - unit, unit) };
        thread.end();
        if !thread.takes_faults() {
            return Some(return_signals(thread, has_failed));
        }
        Some(if has_failed { Err(Unreachable) } else { Ok(()) })
    }
}
