//! Watches a device for a while.

use std::cmp::Reverse;
use std::env;
use std::time::{Duration, Instant};

use rfx_transport::{Gauges, Progress, State};

use super::flow::FlowSamples;
use super::sample::Sample;
use super::{Count, Flow, Latency, Rate, Snapshot};
use crate::sys;
use crate::worker::{QpRef, Workers};

/// How many queue pairs are sampled: the busiest.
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
    let mut sampled: Vec<_> = busiest.into_iter().take(SAMPLED).cloned().collect();
    let flows = sample(workers, &mut sampled, start + length, pause)?;

    let (mut sent, mut received) = (Progress::default(), Progress::default());
    for qp in &before {
        // Of one that has been destroyed meanwhile, the last sample counts.
        let last_sample = || sampled.iter().find(|it| it.id == qp.id).map(|it| it.gauges);
        let after = gauges(qp).or_else(last_sample).unwrap_or(qp.gauges);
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
        flows,
    })
}

#[derive(Clone)]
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

/// The flows of `qps` from now until `end`, the fastest first. It keeps their gauges up to date.
fn sample(
    workers: &Workers,
    qps: &mut [Surveyed],
    end: Instant,
    pause: impl Fn(Duration) -> Option<()>,
) -> Option<Vec<Flow>> {
    let mut tallies: Vec<_> =
        qps.iter().map(|_| (None, [FlowSamples::default(), FlowSamples::default()])).collect();
    let start = Instant::now();
    loop {
        for (qp, (peer, [sending, receiving])) in qps.iter_mut().zip(&mut tallies) {
            let Some(sample) = Sample::take(workers, qp.id) else { continue };
            qp.gauges = sample.gauges;
            *peer = sample.peer.or(*peer);
            sending.add(sample.sending());
            receiving.add(sample.receiving());
        }
        if Instant::now() >= end {
            break;
        }
        pause(Duration::from_micros((PAUSE_MICROS + sys::random() % (2 * PAUSE_MICROS)).into()))?;
    }

    let (seconds, mut flows) = (start.elapsed().as_secs_f64(), Vec::new());
    for (qp, (peer, halves)) in qps.iter().zip(tallies) {
        let (qpn, (peer, peer_qpn)) = (qp.qpn, peer.unzip());
        flows.extend(["out", "in"].into_iter().zip(halves).filter_map(|(direction, samples)| {
            let flow = Flow { qpn, direction: direction.into(), peer, peer_qpn, ..Flow::default() };
            samples.conclude(seconds, flow)
        }));
    }
    flows.sort_by(|a, b| b.rate.bytes_per_second.total_cmp(&a.rate.bytes_per_second));
    Some(flows)
}
