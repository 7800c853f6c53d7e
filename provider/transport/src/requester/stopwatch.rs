//! The stage times of the messages that asked for them.

use std::collections::VecDeque;
use std::time::Duration;

use crate::seq::Seq;
use crate::stages::keep;
use crate::{Host, StageTimes, Time};

#[derive(Debug, Default)]
pub(super) struct Stopwatch {
    /// Each with the end of its message, in order.
    running: VecDeque<(Seq, StageTimes)>,
    pub finished: VecDeque<StageTimes>,
}

impl Stopwatch {
    pub fn start(&mut self, host: &impl Host, end: Seq, id: u64) {
        self.running
            .push_back((end, StageTimes { id, posted: now(host), ..StageTimes::default() }));
    }

    pub fn on_sent(&mut self, host: &impl Host, end: Seq) {
        if let Some(times) = self.find(end).filter(|times| times.first_sent.is_none()) {
            times.first_sent = now(host);
        }
    }

    pub fn on_times(&mut self, end: Seq, stages: [Option<u64>; 3]) {
        if let Some(times) = self.find(end) {
            *times = times.at_responder(stages);
        }
    }

    #[cold]
    pub fn stop(&mut self, host: &impl Host, end: Seq) {
        if let Some((_, times)) = self.running.pop_front_if(|(oldest, _)| *oldest == end) {
            keep(&mut self.finished, StageTimes { completed: now(host), ..times });
        }
    }

    fn find(&mut self, end: Seq) -> Option<&mut StageTimes> {
        let index = self.running.binary_search_by_key(&end, |(end, _)| *end).ok()?;
        Some(&mut self.running[index].1)
    }
}

fn now(host: &impl Host) -> Option<Duration> {
    Some(host.clock() - Time(0))
}
