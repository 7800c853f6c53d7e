//! Reaches memory that a program has registered, and fails once the program has taken it away.
//!
//! A hardware NIC pins pages and reaches them by their physical address, so a program may unmap a
//! buffer that is still registered. A NIC in user space has only the virtual address, where a hole
//! or an unrelated mapping may lie by then. Two mechanisms stand in for the pin:
//!
//! - **Hooks.** `patch` diverts the C library's own system call instructions to `calls`. Before a
//!   call replaces registered pages, `registry` marks them as lost and waits for the copies that are
//!   under way. Replacing `munmap` by name would not do: `free`, `pthread_join` and `dlclose` call
//!   it from inside the C library.
//! - **Fault handlers.** A page can also become unreachable in place: it is protected, or its file
//!   is truncated. `faults` turns the signal into an error, and passes every other one on.
//!
//! An access itself takes no lock, and makes no system call and no atomic read-modify-write.
//!
//! The hooks run inside the allocator and inside signal handlers. So nothing that they reach may
//! allocate or use a thread-local, and they call the kernel directly.

#![warn(missing_docs)]

mod arch;
mod calls;
pub mod checkers;
mod copy;
mod faults;
mod lent;
mod maps;
mod patch;
mod registry;
mod set_aside;
mod setup;
mod sys;
mod threads;

pub use arch::system_call;
pub use copy::last_unit;
pub use lent::{Lent, Unreachable};
pub use maps::guard_descriptors_with;
pub use setup::{HookError, hook_memory_calls};
pub use sys::page_size;
