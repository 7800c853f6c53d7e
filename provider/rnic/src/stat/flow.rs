//! What limits a flow, from many samples of it.
//!
//! A domain's latency follows from Little's law: the credits in use on average, over the rate at
//! which credits come back. So no packet carries a timestamp, and the data path reads no clock.
//! Domains nest, and a full inner one fills those around it, so the least bound does not tell which
//! binds. What the next packet is found waiting for does.

use std::collections::BTreeMap;

use rfx_transport::Progress;

use super::sample::{Half, Limit};
use super::{Domain, Flow, Rate};

#[derive(Debug, Default)]
pub(super) struct FlowSamples {
    samples: u32,
    first: Option<Progress>,
    last: Progress,
    was_busy: bool,
    most_held: u64,
    waits: BTreeMap<Limit, u32>,
    domains: BTreeMap<Limit, Sums>,
}

#[derive(Debug, Default)]
struct Sums {
    credits: u64,
    used: u64,
    passed: u64,
    last_passed: u64,
    samples: u32,
}

impl FlowSamples {
    pub fn add(&mut self, Half { progress, domains, mut waits_for, is_busy, held }: Half) {
        self.most_held = self.most_held.max(held);
        if waits_for == Limit::Sender && self.sender_awaits_commits(held, progress) {
            waits_for = Limit::Commits;
        }
        self.samples += 1;
        self.first.get_or_insert(progress);
        self.last = progress;
        self.was_busy |= is_busy;
        *self.waits.entry(waits_for).or_default() += 1;
        for (limit, gauge) in domains {
            let new = || Sums { last_passed: gauge.passed, ..Sums::default() };
            let sums = self.domains.entry(limit).or_insert_with(new);
            sums.credits += gauge.credits;
            sums.used += gauge.used;
            sums.passed += gauge.passed.saturating_sub(sums.last_passed);
            sums.last_passed = sums.last_passed.max(gauge.passed);
            sums.samples += 1;
        }
    }

    /// A receiver cannot see how many messages its sender dares to leave undecided. But a sender that
    /// has reached that number falls silent, or only replaces each message that is decided.
    fn sender_awaits_commits(&self, held: u64, progress: Progress) -> bool {
        let moved = progress.since(self.last);
        let is_at_its_most = held * 8 >= self.most_held * 7;
        held > 0 && if moved.messages > 0 { is_at_its_most } else { moved.bytes == 0 }
    }

    /// Completes `flow` from the samples of `seconds`, unless it was idle all along.
    pub fn conclude(&self, seconds: f64, flow: Flow) -> Option<Flow> {
        let moved = self.last.since(self.first?);
        if moved == Progress::default() && !self.was_busy {
            return None;
        }
        let rate = Rate::of(moved, seconds);
        let (limit, &waits) = self.waits.iter().max_by_key(|&(_, count)| count)?;
        let domains = self.domains.iter().map(|(limit, sums)| sums.domain(*limit, rate, seconds));
        Some(Flow {
            rate,
            limit: limit.name().into(),
            limit_share: f64::from(waits) / f64::from(self.samples),
            domains: domains.collect(),
            ..flow
        })
    }
}

impl Sums {
    fn domain(&self, limit: Limit, rate: Rate, seconds: f64) -> Domain {
        let [credits, in_use] =
            [self.credits, self.used].map(|sum| sum as f64 / self.samples as f64);
        let returns = (self.passed > 0).then(|| self.passed as f64 / seconds);
        // Where flows share a domain, this is the flow's share of each credit.
        let size = returns.map(|returns| rate.bytes_per_second / returns);
        let latency = returns.filter(|_| self.used > 0).map(|returns| in_use / returns);
        Domain {
            name: limit.name().into(),
            credits,
            in_use,
            bytes_per_credit: size,
            latency_seconds: latency,
            bound_bytes_per_second: size
                .zip(latency)
                .map(|(size, latency)| credits * size / latency),
        }
    }
}

impl Rate {
    pub(super) fn of(Progress { bytes, messages }: Progress, seconds: f64) -> Self {
        Self {
            bytes_per_second: bytes as f64 / seconds,
            messages_per_second: messages as f64 / seconds,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What limits a receiver whose sample `n` finds these bytes and messages in, and so many held.
    fn limit_of(story: impl Fn(u64) -> (u64, u64, u64)) -> String {
        let mut samples = FlowSamples::default();
        for (bytes, messages, held) in (0..500).map(story) {
            let (progress, domains) = (Progress { bytes, messages }, Vec::new());
            samples.add(Half { progress, domains, waits_for: Limit::Sender, is_busy: true, held });
        }
        samples.conclude(1.0, Flow::default()).unwrap().limit
    }

    #[test]
    fn commits_are_blamed_if_the_sender_waits_for_them() {
        assert_eq!(limit_of(|_| (1400, 14, 14)), "commits");
        assert_eq!(limit_of(|n| (n / 5 * 1400, n / 5 * 14, 14)), "commits");
        assert_eq!(limit_of(|n| (n * 300, n * 3, 14 - n % 2)), "commits");
    }

    #[test]
    fn a_sender_that_streams_on_while_messages_are_held_is_not_waiting() {
        // Groups that grow until their commit, and long messages over a slow link.
        assert_eq!(limit_of(|n| (n * 1000, n * 10, 50 + n % 5 * 10)), "sender");
        assert_eq!(limit_of(|n| (n * 5000, n / 6, 1)), "sender");
        assert_eq!(limit_of(|n| (n / 50, n / 50, (n % 50 == 0).into())), "sender");
    }
}
