//! What sysfs and `/dev` would hold for `rfx0`, `rfx1` and so on, shown to the whole process.
//!
//! `calls` stands in for the C library's file functions, `resolve` finds out whether a path leads
//! into the `tree`, and a `stand_in` is what the program gets when it opens something there.
//!
//! All is made up when it is asked for. Nothing is on disk, so nothing can go stale, be left behind
//! or be tampered with.

mod attributes;
mod calls;
pub mod counters;
mod listing;
mod resolve;
mod stand_in;
mod status;
mod tree;

pub use attributes::port_states;
pub use listing::kernel_names;

use crate::device;

pub fn device_name(number: usize) -> String {
    format!("rfx{number}")
}

/// Named unlike any kernel's `uverbsN`.
pub fn uverbs_name(number: usize) -> String {
    format!("uverbs-rfx{number}")
}

/// The device with this [`uverbs_name`], which may be padded with NULs.
pub fn number_of_uverbs(name: &[u8]) -> Option<usize> {
    let name = str::from_utf8(name).ok()?.trim_end_matches('\0');
    (0..device::count()).find(|&number| uverbs_name(number) == name)
}

/// The number of `/dev/null`, which libibverbs gets as each device's command node.
pub const NULL_DEVICE: libc::dev_t = libc::makedev(1, 3);
