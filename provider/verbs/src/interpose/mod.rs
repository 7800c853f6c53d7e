//! The functions of the C library that `librfx.so` stands in for, in the whole process.
//!
//! Each passes its call on to the next definition. A program may call them before any constructor
//! has run, from a signal handler, from its allocator, or in the child of a `vfork`. So they take no
//! lock and allocate nothing on the way, and in a program with no device they only pass the call on.
//!
//! This library's own calls arrive here too, those of Rust's standard library included.

mod asan;
mod close;
mod define;
mod exit;
mod fd_set;
mod next;
mod syscall;

pub use define::Outcome;
pub(crate) use define::stand_in_for;
pub use exit::{FIRST_GLIBC, sees_every_exit};
pub use fd_set::FdSet;
pub(crate) use next::next;
pub use next::{Next, missing};
