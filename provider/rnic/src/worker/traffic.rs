//! Counts the messages and bytes that queue pairs have moved.
//!
//! Each queue pair keeps its own totals anyway. They are added to the device's counters only when
//! someone is about to look, so the data path does no more than before.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use super::{QpState, Workers};
use crate::counters::{Stat, Stats};

impl QpState {
    /// Adds what it has moved since the last time.
    pub(super) fn count_traffic(&mut self, stats: &Stats) {
        let kinds = [
            (Stat::MessagesCompleted, Stat::BytesCompleted),
            (Stat::MessagesTaken, Stat::BytesTaken),
        ];
        let moved = self.transport.traffic().into_iter().zip(&mut self.data.counted);
        for ((now, counted), (messages, bytes)) in moved.zip(kinds) {
            let more = now.since(*counted);
            if more != Default::default() {
                *counted += more;
                stats.add(messages, more.messages as usize);
                stats.add(bytes, more.bytes as usize);
            }
        }
    }
}

impl Workers {
    pub fn count_traffic(&self) {
        self.each_qp(|qp| qp.count_traffic(&self.nic.stats));
    }

    /// Keeps the counters fresh for another process, in case this one is killed. It ends when its
    /// thread is unparked while the device closes.
    pub fn keep_counting_traffic(&self) {
        let nic = &self.nic;
        while !nic.network.closing.load(Relaxed) {
            self.count_traffic();
            // The first message matters most: it decides whether the run fails.
            let has_any =
                nic.stats.get(Stat::MessagesCompleted) + nic.stats.get(Stat::MessagesTaken) > 0;
            thread::park_timeout(Duration::from_millis(if has_any { 100 } else { 2 }));
        }
    }
}
