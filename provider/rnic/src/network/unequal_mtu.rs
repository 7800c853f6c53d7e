//! The line for a connection whose two ends have different path MTUs.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rfx_transport::UnequalMtu;
use rfx_wire::Qpn;

use super::PortEvent;

/// A bit for each pair of sizes that has had its line, so that no peer can flood the log.
#[derive(Debug, Default)]
pub(crate) struct UnequalMtus(AtomicU64);

impl UnequalMtus {
    pub fn warning(&self, qpn: Qpn, peer: IpAddr, unequal: UnequalMtu) -> Option<PortEvent> {
        let UnequalMtu { ours, theirs, or_more } = unequal;
        let bit = 1 << (8 * ours as u8 + theirs as u8);
        (self.0.fetch_or(bit, Relaxed) & bit == 0).then(|| {
            PortEvent::Warning(format!(
                "queue pair {:#08x} has a path MTU of {}, but its peer at {peer} has one of {}{}; \
                 give both ends a path MTU of {}",
                qpn.get(),
                ours.bytes(),
                theirs.bytes(),
                if or_more { " or more" } else { "" },
                ours.min(theirs).bytes(),
            ))
        })
    }
}
