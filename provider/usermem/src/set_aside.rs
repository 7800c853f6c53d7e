//! Fault signals that were sent to a program which has them blocked, kept while an access lasts.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use libc::siginfo_t;

const WORDS: usize = size_of::<siginfo_t>() / size_of::<u64>();

/// The kernel keeps the first SIGSEGV and the first SIGBUS for a thread, and likewise for its
/// process. So does this. Only one thread and its signal handlers use it.
#[derive(Default)]
pub struct SetAside([Slot; 4]);

#[derive(Default)]
struct Slot {
    is_full: AtomicBool,
    cause: [AtomicU64; WORDS],
}

impl SetAside {
    pub fn put(&self, cause: &siginfo_t) {
        let (is_bus, is_for_thread) =
            (cause.si_signo == libc::SIGBUS, cause.si_code == libc::SI_TKILL);
        let slot = &self.0[2 * usize::from(is_bus) + usize::from(is_for_thread)];
        if !slot.is_full.swap(true, Release) {
            // SAFETY: the kernel fills all of a `siginfo_t`, which holds only numbers and addresses.
            let words = unsafe { std::mem::transmute::<siginfo_t, [u64; WORDS]>(*cause) };
            slot.cause.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        }
    }

    pub fn drain(&self, each: impl Fn(&siginfo_t)) {
        for slot in self.0.iter().filter(|slot| slot.is_full.swap(false, Acquire)) {
            let words = slot.cause.each_ref().map(|word| word.load(Relaxed));
            // SAFETY: `put` took these words from a `siginfo_t`.
            each(&unsafe { std::mem::transmute::<[u64; WORDS], siginfo_t>(words) });
        }
    }
}
