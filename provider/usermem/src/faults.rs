//! Turns a fault in an access into an error, and gives the program every other SIGSEGV and SIGBUS.
//!
//! Our handler stays installed with the program's own flags and mask, so the kernel picks the stack
//! and blocks signals as the program asked. The program sets and reads its action as if ours were
//! not there.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use libc::{
    SA_ONSTACK, SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, siginfo_t, ucontext_t,
};

use crate::arch;
use crate::sys::{self, Signals, page_size, signal_bit};
use crate::threads::{self, Thread};

const SIGNALS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];
const FAULTS: Signals = signal_bit(libc::SIGSEGV) | signal_bit(libc::SIGBUS);

/// The program's [`Choice`] for each of [`SIGNALS`].
static CHOICES: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
/// The process that `CHOICES` belongs to. The child of a `vfork` shares them, but not the actions.
static OWNER: AtomicUsize = AtomicUsize::new(0);

type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

/// The kernel's `struct sigaction`, which differs from the C library's.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Action {
    handler: usize,
    flags: u64,
    restorer: usize,
    mask: Signals,
}

/// What our action hides of the program's: its handler, and above that a bit for each of
/// [`Self::FLAGS`]. It is one word, so that a signal handler reads it whole.
#[derive(Clone, Copy)]
struct Choice(u64);

/// Puts our handler in front of the program's.
pub fn install() {
    adopt();
    for (signal, choice) in SIGNALS.into_iter().zip(&CHOICES) {
        let action = swap_action(signal, None);
        choose(signal, choice, action);
    }
}

/// Makes this process the owner of the program's choices, as a forked child is of its copy.
pub fn adopt() {
    OWNER.store(sys::process_id(), Relaxed);
}

/// Answers the program's `rt_sigaction`, if it is about a fault signal.
///
/// # Safety
///
/// Each pointer is null or valid.
pub unsafe fn sigaction(signal: c_int, new: *const Action, old: *mut Action) -> Option<isize> {
    let choice = choice_for(signal).filter(|_| OWNER.load(Relaxed) != 0)?;
    // SAFETY: the caller's promise.
    let new = (!new.is_null()).then(|| unsafe { new.read_unaligned() });
    let chosen = Choice(choice.load(SeqCst));
    let mut previous = match new {
        Some(new) if OWNER.load(Relaxed) == sys::process_id() => choose(signal, choice, new),
        _ => swap_action(signal, new),
    };
    if previous.is_ours() {
        previous = chosen.restore(previous);
    }
    if !old.is_null() {
        // SAFETY: the caller's promise.
        unsafe { old.write_unaligned(previous) };
    }
    Some(0)
}

/// Lets faults through to the handler. The kernel kills a thread that faults with them blocked, and
/// many programs block every signal in their workers.
#[cold]
pub fn unblock(thread: &Thread) {
    let blocked = sys::change_mask(libc::SIG_BLOCK, 0) & FAULTS;
    // Noted first, because a signal that is pending arrives at once.
    thread.unblocked.fetch_or(blocked, Relaxed);
    thread.set_takes_faults(true);
    if blocked != 0 {
        sys::change_mask(libc::SIG_UNBLOCK, blocked);
    }
}

/// Undoes [`unblock`], because the program is about to read or change this thread's mask.
pub fn restore_mask() {
    if let Some(thread) = threads::find_current() {
        block_again(thread);
    }
}

/// Makes the signals pending again that [`unblock`] let in during the access which has just ended.
#[cold]
pub fn return_signals(thread: &Thread) {
    block_again(thread);
    thread.set_aside.drain(send_again);
}

fn block_again(thread: &Thread) {
    thread.set_takes_faults(false);
    if let blocked @ 1.. = thread.unblocked.swap(0, Relaxed) {
        sys::change_mask(libc::SIG_BLOCK, blocked);
    }
}

/// The program's handler may throw an exception, or leave by `siglongjmp`.
unsafe extern "C-unwind" fn on_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both to a handler that has SA_SIGINFO.
    let (cause, interrupted) = unsafe { (&*info, &mut *context.cast::<ucontext_t>()) };
    if let Some(thread) = threads::find_current() {
        if is_fault_of_access(thread, cause) && thread.abandon(interrupted) {
            return;
        }
        // The program's handler may leave with the signal still blocked.
        thread.set_takes_faults(false);
        if thread.unblocked.load(Relaxed) & signal_bit(signal) != 0 {
            // Blocking it now would make a fault in the rest of the access fatal.
            if thread.is_in_access() && !is_fault(cause) {
                return thread.set_aside.put(cause);
            }
            thread.unblocked.fetch_and(!signal_bit(signal), Relaxed);
            return keep_blocked(cause, interrupted);
        }
    }
    let Some(choice) = choice_for(signal) else { return };
    let chosen = Choice(choice.load(SeqCst));
    match chosen.handler() {
        SIG_IGN if !is_fault(cause) => {}
        SIG_DFL | SIG_IGN => {
            swap_action(signal, Some(Action::default()));
            send_again_to_thread(cause);
        }
        handler => {
            if chosen.flags() & flag(SA_RESETHAND) != 0 {
                choice.store(chosen.0 - handler as u64, SeqCst);
            }
            // SAFETY: the program installed it. One that takes only the signal ignores the rest.
            unsafe { std::mem::transmute::<usize, Handler>(handler)(signal, info, context) };
        }
    }
}

/// Whether an instruction raised the signal, and will again if the handler returns.
fn is_fault(cause: &siginfo_t) -> bool {
    cause.si_code > 0 && (cause.si_signo, cause.si_code) != (libc::SIGBUS, libc::BUS_MCEERR_AO)
}

fn is_fault_of_access(thread: &Thread, cause: &siginfo_t) -> bool {
    // SAFETY: every fault has an address, and for other signals the bytes go unused.
    let page = unsafe { cause.si_addr() }.addr() & !(page_size() - 1);
    is_fault(cause) && thread.is_touching(&(page..page.saturating_add(page_size())))
}

/// Does what the kernel would have done had we not unblocked the signal. A fault then comes again
/// and kills the process. A signal that was sent waits, or goes to another thread.
fn keep_blocked(cause: &siginfo_t, interrupted: &mut ucontext_t) {
    // SAFETY: the set is valid, and so is the signal.
    unsafe { libc::sigaddset(&raw mut interrupted.uc_sigmask, cause.si_signo) };
    if !is_fault(cause) {
        send_again(cause);
    }
}

/// Blocks a signal that was sent, and sends it again to the thread or the process that it was for.
fn send_again(cause: &siginfo_t) {
    if cause.si_code == libc::SI_TKILL {
        send_again_to_thread(cause);
    } else {
        sys::change_mask(libc::SIG_BLOCK, signal_bit(cause.si_signo));
        let (process, signal) = (sys::process_id(), cause.si_signo as usize);
        // Only the main thread may send the process a signal that names another sender.
        // SAFETY: `cause` is readable.
        let _ = unsafe {
            sys::call(libc::SYS_rt_sigqueueinfo, [process, signal, &raw const *cause as usize])
                .or_else(|_| sys::call(libc::SYS_kill, [process, signal]))
        };
    }
}

/// It arrives when the handler has returned, so a core dump shows the interrupted code.
fn send_again_to_thread(cause: &siginfo_t) {
    sys::change_mask(libc::SIG_BLOCK, signal_bit(cause.si_signo));
    let (process, signal) = (sys::process_id(), cause.si_signo as usize);
    // SAFETY: `cause` is readable.
    let _ = unsafe {
        let thread = sys::call(libc::SYS_gettid, []).unwrap_or(process);
        sys::call(
            libc::SYS_rt_tgsigqueueinfo,
            [process, thread, signal, &raw const *cause as usize],
        )
    };
}

fn choice_for(signal: c_int) -> Option<&'static AtomicU64> {
    SIGNALS.iter().position(|&each| each == signal).map(|index| &CHOICES[index])
}

/// Notes `action` as the program's, and installs ours in its place. Returns the kernel's last one.
fn choose(signal: c_int, choice: &AtomicU64, action: Action) -> Action {
    if action.is_ours() {
        return swap_action(signal, Some(action));
    }
    choice.store(Choice::of(action).0, SeqCst);
    let mut ours = Action { handler: on_signal as Handler as usize, ..action };
    ours.flags = action.flags & !flag(SA_RESETHAND) | flag(SA_SIGINFO);
    if matches!(action.handler, SIG_DFL | SIG_IGN) {
        // Go's threads need the alternate stack, and an ignored signal must interrupt no call.
        ours.flags |= flag(SA_ONSTACK | SA_RESTART);
    }
    // An action that was never set has no code through which a handler returns.
    if let Some(restorer) = arch::RESTORER.filter(|_| ours.flags & arch::SA_RESTORER == 0) {
        (ours.restorer, ours.flags) = (restorer as usize, ours.flags | arch::SA_RESTORER);
    }
    swap_action(signal, Some(ours))
}

fn swap_action(signal: c_int, new: Option<Action>) -> Action {
    let mut old = Action::default();
    let new = new.as_ref().map_or(0, |new| &raw const *new as usize);
    let arguments = [signal as usize, new, &raw mut old as usize, size_of::<Signals>()];
    // SAFETY: both pointers are null or valid, and the handler is ours or the program's.
    let _ = unsafe { sys::call(libc::SYS_rt_sigaction, arguments) };
    old
}

const fn flag(flag: c_int) -> u64 {
    flag.cast_unsigned() as u64
}

impl Action {
    fn is_ours(&self) -> bool {
        self.handler == on_signal as Handler as usize
    }
}

impl Choice {
    const FLAGS: [u64; 4] =
        [flag(SA_SIGINFO), flag(SA_RESETHAND), flag(SA_ONSTACK), flag(SA_RESTART)];
    const SHIFT: usize = 64 - Self::FLAGS.len();

    fn of(action: Action) -> Self {
        let bits = Self::bits().filter(|(flag, _)| action.flags & flag != 0).map(|(_, bit)| bit);
        Self(action.handler as u64 | bits.sum::<u64>())
    }

    fn handler(self) -> usize {
        self.0 as usize & ((1 << Self::SHIFT) - 1)
    }

    fn flags(self) -> u64 {
        Self::bits().filter(|(_, bit)| self.0 & bit != 0).map(|(flag, _)| flag).sum()
    }

    /// The program's action, for which `ours` was installed.
    fn restore(self, ours: Action) -> Action {
        let flags = ours.flags & !Self::FLAGS.iter().sum::<u64>() | self.flags();
        Action { handler: self.handler(), flags, ..ours }
    }

    /// Each flag, with the bit that stands for it.
    fn bits() -> impl Iterator<Item = (u64, u64)> {
        Self::FLAGS.into_iter().zip((Self::SHIFT..64).map(|shift| 1 << shift))
    }
}
