//! Makes the device look like hardware to the sanitizers and to Valgrind's memcheck.
//!
//! They watch the whole process, but do not understand this code: they see no locks in it, and take
//! a NIC's copies for the program's. In a process that none of them watches, nothing here has any effect.

pub mod memcheck;
pub mod sanitizers;

/// Whether a tool wants to see each of the device's accesses to the program's memory.
pub(crate) fn watch_accesses() -> bool {
    sanitizers::checks_addresses() || memcheck::is_running()
}
