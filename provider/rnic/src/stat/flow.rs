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
    pub fn add(&mut self, Half { progress, domains, waits_for, is_busy }: Half) {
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
