//! Turning on again the offloads that attaching a program has turned off.

use crate::Nic;
use crate::survey::{MERGING, Queries};

/// Restores them when it is dropped, which must be after the program has left. A forked child's copy does
/// nothing.
pub struct Offloads {
    queries: Queries,
    were_on: Vec<&'static str>,
}

impl Offloads {
    /// `None` if none is at stake.
    pub fn remember(nic: &Nic, interface: u32) -> Option<Self> {
        let were_on = Vec::from_iter(MERGING.into_iter().filter(|name| nic.has_offload(name)));
        (!were_on.is_empty()).then(|| Self { queries: Queries::about(interface), were_on })
    }
}

impl Drop for Offloads {
    fn drop(&mut self) {
        self.were_on.iter().for_each(|offload| self.queries.turn_on(offload));
    }
}
