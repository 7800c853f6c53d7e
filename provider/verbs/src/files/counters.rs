//! A port's counters: the sums over the processes that have a device open on its interface.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::Duration;

use rfx_rnic::stat::{self, Snapshot};
use rfx_rnic::{Counters, without_cancellation};

use crate::boundary::{Errno, Result};
use crate::device;

/// The counters of rfx that make up one of the port's.
pub type Sum = &'static [&'static str];

const SENT: Sum = &["xdp_tx_frames", "packet_tx_frames", "udp_tx_frames", "local_tx_frames"];
const RECEIVED: Sum = &["xdp_rx_frames", "packet_rx_frames", "udp_rx_frames", "local_rx_frames"];

/// Those of InfiniBand's standard counters that rfx keeps.
pub fn standard() -> impl Iterator<Item = (&'static str, Sum)> {
    let counters: [(_, Sum); _] = [
        ("link_downed", &["link_downs"]),
        ("port_rcv_constraint_errors", &["dropped_bad_pkey"]),
        ("port_rcv_errors", &["dropped_malformed", "dropped_bad_icrc"]),
        ("port_rcv_packets", RECEIVED),
        ("port_xmit_discards", &["dropped_unsent"]),
        ("port_xmit_packets", SENT),
    ];
    counters.into_iter()
}

/// Those that rxe has too, under its names, and then all under our own.
pub fn of_hardware() -> impl Iterator<Item = (&'static str, Sum)> {
    let of_rxe: [(_, Sum); _] = [
        ("sent_pkts", SENT),
        ("rcvd_pkts", RECEIVED),
        ("duplicate_request", &["duplicate_requests"]),
        ("out_of_seq_request", &["out_of_sequence_requests"]),
        ("rcvd_rnr_err", &["rnr_naks_received"]),
        ("send_rnr_err", &["rnr_naks_sent"]),
        ("link_downed", &["link_downs"]),
    ];
    of_rxe.into_iter().chain(Counters::NAMES.iter().map(|name| (*name, std::slice::from_ref(name))))
}

pub struct Totals(BTreeMap<String, u64>);

impl Totals {
    /// A process that is silent, as a stopped one is, is left out.
    pub fn of(number: usize) -> Result<Self> {
        /// A device hangs up as it closes, and while it has too many viewers.
        const ATTEMPTS: u32 = 8;
        let interface = device::port(number)?.interface;
        for attempt in 0..ATTEMPTS {
            match without_cancellation(|| Self::ask(&interface)) {
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {
                    std::thread::sleep(Duration::from_millis(1 << attempt));
                }
                result => return Ok(result?),
            }
        }
        Err(Errno(libc::EAGAIN))
    }

    fn ask(interface: &str) -> std::io::Result<Self> {
        let mut totals = BTreeMap::<_, u64>::new();
        for answer in stat::ask_all(&[], Duration::ZERO)?.answers {
            // Anybody can listen under such a name, and take no calls.
            let is_silent = answer.line.as_ref().is_err_and(|it| it.kind() == ErrorKind::TimedOut);
            if answer.process.is_none() || is_silent {
                continue;
            }
            let snapshot: Snapshot = serde_json::from_slice(&answer.line?)?;
            if snapshot.interface == interface {
                for (name, count) in snapshot.counters {
                    let total = totals.entry(name).or_default();
                    *total = total.saturating_add(count.total);
                }
            }
        }
        Ok(Self(totals))
    }

    pub fn get(&self, sum: Sum) -> u64 {
        sum.iter().filter_map(|name| self.0.get(*name)).fold(0, |a, b| a.saturating_add(*b))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_is_made_of_counters_that_exist() {
        for (name, sum) in standard().chain(of_hardware()) {
            assert!(sum.iter().all(|part| Counters::NAMES.contains(part)), "{name}");
        }
    }
}
