//! Watches a device for a while.

use std::cmp::Reverse;
use std::env;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rfx_transport::{Gauges, Progress, State};

use super::flow::FlowSamples;
use super::group::sum_up;
use super::sample::Sample;
use super::{Count, Flow, Latency, Rate, Snapshot};
use crate::sys;
use crate::worker::{QpRef, Workers};

/// How many queue pairs are in every round of samples: the busiest. As many of the others take turns.
const SAMPLED: usize = 32;
/// The time between samples is from this to three times this, so as to beat with no program.
const PAUSE_MICROS: u32 = 1000;

/// `pause` sleeps, and returns `None` to give up.
pub(super) fn measure(
    workers: &Workers,
    length: Duration,
    pause: impl Fn(Duration) -> Option<()>,
) -> Option<Snapshot> {
    let nic = &workers.nic;
    workers.count_traffic();
    let (start, counted, stopwatch) = (Instant::now(), nic.counters(), nic.commit_times.start());
    let before = survey(workers);
    let gauges = |qp: &Surveyed| workers.lock(qp.id.worker).gauges(qp.id);

    let mut busiest: Vec<_> = before.iter().collect();
    if busiest.len() > SAMPLED {
        pause(length / 10)?;
        busiest.sort_by_cached_key(|qp| Reverse(gauges(qp).map(|now| activity(&qp.gauges, &now))));
    }
    let mut watched: Vec<_> = busiest.into_iter().map(Watched::new).collect();
    let (busiest, others) = watched.split_at_mut(SAMPLED.min(before.len()));
    let sampled_for = sample(workers, busiest, others, start + length, pause)?;
    let [mut flows, other_flows] = [busiest, others]
        .map(|qps| qps.iter().flat_map(|qp| qp.flows(sampled_for)).collect::<Vec<_>>());
    flows.sort_by(|a, b| b.rate.bytes_per_second.total_cmp(&a.rate.bytes_per_second));

    let (mut sent, mut received) = (Progress::default(), Progress::default());
    for &Watched { qp, latest, .. } in &watched {
        // Of one that has been destroyed meanwhile, the last sample counts.
        let after = gauges(qp).unwrap_or(latest);
        sent += after.sent.since(qp.gauges.sent);
        received += after.received.since(qp.gauges.received);
    }
    let seconds = start.elapsed().as_secs_f64();
    workers.count_traffic();
    let counters = nic.counters();
    let counters = counters.iter().zip(counted.iter()).map(|((name, total), (_, earlier))| {
        (name.into(), Count { total, per_second: total.saturating_sub(earlier) as f64 / seconds })
    });
    let present: Vec<_> = survey(workers).into_iter().map(|qp| qp.gauges).collect();
    let oldest_held = present.iter().filter_map(|qp| qp.held_since).min();
    let program = env::current_exe().unwrap_or_default();
    Some(Snapshot {
        program: program.file_name().unwrap_or_default().to_string_lossy().into(),
        interface: nic.port().interface.clone(),
        link: nic.links().in_use.kind.to_string(),
        slot: nic.slot.number(),
        seconds,
        queue_pairs: present.len(),
        failed_queue_pairs: present.iter().filter(|qp| qp.state == State::Error).count(),
        sent: Rate::of(sent, seconds),
        received: Rate::of(received, seconds),
        held_messages: present.iter().filter_map(|qp| Some(qp.commit_window?.used)).sum(),
        oldest_held_seconds: oldest_held.map(|since| (nic.now() - since).as_secs_f64()),
        commit_latency: stopwatch.read([50, 99, 100]).map(
            |(commits, [p50_seconds, p99_seconds, max_seconds])| Latency {
                commits,
                p50_seconds,
                p99_seconds,
                max_seconds,
            },
        ),
        counters: counters.collect(),
        groups: sum_up(flows.iter().chain(&other_flows)),
        flows,
    })
}

struct Surveyed {
    id: QpRef,
    qpn: u32,
    gauges: Gauges,
}

fn survey(workers: &Workers) -> Vec<Surveyed> {
    let mut all = Vec::new();
    workers.each_qp(|qp| {
        all.push(Surveyed {
            id: qp.data.id,
            qpn: qp.data.qpn.get(),
            gauges: qp.transport.gauges(),
        });
    });
    all
}

/// The bytes that moved, then whether any work waits.
fn activity(before: &Gauges, after: &Gauges) -> (u64, bool) {
    let moved = after.sent.since(before.sent).bytes + after.received.since(before.received).bytes;
    (moved, after.send_queue.used > 0 || after.held_since.is_some())
}

/// A queue pair, and its samples so far.
struct Watched<'a> {
    qp: &'a Surveyed,
    latest: Gauges,
    peer: Option<(IpAddr, u32)>,
    halves: [FlowSamples; 2],
}

impl<'a> Watched<'a> {
    fn new(qp: &'a Surveyed) -> Self {
        Self { qp, latest: qp.gauges, peer: None, halves: Default::default() }
    }

    fn sample(&mut self, workers: &Workers, with_domains: bool) {
        let Some(sample) = Sample::take(workers, self.qp.id) else { return };
        (self.latest, self.peer) = (sample.gauges, sample.peer.or(self.peer));
        for (samples, mut half) in
            self.halves.iter_mut().zip([sample.sending(), sample.receiving()])
        {
            half.domains.retain(|_| with_domains);
            samples.add(half);
        }
    }

    fn flows(&self, seconds: f64) -> impl Iterator<Item = Flow> {
        let (qpn, (peer, peer_qpn)) = (self.qp.qpn, self.peer.unzip());
        ["out", "in"].into_iter().zip(&self.halves).filter_map(move |(direction, samples)| {
            let flow = Flow { qpn, direction: direction.into(), peer, peer_qpn, ..Flow::default() };
            samples.conclude(seconds, flow)
        })
    }
}

/// Samples from now until `end`, and returns for how many seconds. The first and the last round take
/// in all the `others`, so that every rate covers the whole time.
fn sample(
    workers: &Workers,
    busiest: &mut [Watched],
    others: &mut [Watched],
    end: Instant,
    pause: impl Fn(Duration) -> Option<()>,
) -> Option<f64> {
    let mut turns = (0..others.len()).cycle();
    let mut round = |turns_taken: usize| {
        busiest.iter_mut().for_each(|qp| qp.sample(workers, true));
        let chosen = turns.by_ref().take(turns_taken.min(others.len()));
        chosen.for_each(|index| others[index].sample(workers, false));
    };
    let start = Instant::now();
    round(usize::MAX);
    loop {
        pause(Duration::from_micros((PAUSE_MICROS + sys::random() % (2 * PAUSE_MICROS)).into()))?;
        let now = Instant::now();
        round(if now < end { SAMPLED } else { usize::MAX });
        if now >= end {
            return Some((now - start).as_secs_f64());
        }
    }
}
