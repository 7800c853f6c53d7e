//! What the scenarios and the simulation stand on.

mod device;
mod endpoint;
mod owner;
mod pair;
mod wire;

use std::time::Duration;

pub use device::{Device, KEY, NO_KEY, READ_ONLY, VAST};
pub use endpoint::{Endpoint, MTU, REASON, START, params, remote, sge};
pub use pair::{MEMORY, Pair};
pub use wire::{Answer, Owned, ack_packet};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
