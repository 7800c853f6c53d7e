//! Watches a device for a while.

use std::cmp::Reverse;
use std::env;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rfx_transport::{Gauges, Progress, State};

use super::flow::Tally;
use super::sample::Sample;
use super::{Count, Flow, Rate, Snapshot};
use crate::engine::Engine;
use crate::qp::Qp;
use crate::sys;

/// How many queue pairs are sampled: the busiest.
const SAMPLED: usize = 32;
/// The time between samples is from this to three times this, so as to beat with no program.
const PAUSE_MICROS: u32 = 1000;

/// `pause` sleeps, and returns `None` to give up.
pub(super) fn measure(
    engine: &Engine,
    length: Duration,
    pause: impl Fn(Duration) -> Option<()>,
) -> Option<Snapshot> {
    let (start, counted, qps) = (Instant::now(), engine.counters(), engine.all_qps());
    let stopwatch = engine.commit_times.start();
    let before: Vec<_> = qps.iter().map(gauges).collect();

    let mut busiest: Vec<_> = qps.iter().zip(&before).collect();
    if busiest.len() > SAMPLED {
        pause(length / 10)?;
        busiest.sort_by_cached_key(|&(qp, before)| Reverse(activity(before, &gauges(qp))));
    }
    let busiest: Vec<_> = busiest.into_iter().map(|(qp, _)| &**qp).take(SAMPLED).collect();
    let flows = sample(engine, &busiest, start + length, pause)?;

    let (mut sent, mut received) = (Progress::default(), Progress::default());
    for (after, before) in qps.iter().map(gauges).zip(&before) {
        sent += after.sent.since(before.sent);
        received += after.received.since(before.received);
    }
    let seconds = start.elapsed().as_secs_f64();
    let counters = engine.counters();
    let counters = counters.iter().zip(counted.iter()).map(|((name, total), (_, earlier))| {
        (name.into(), Count { total, per_second: total.saturating_sub(earlier) as f64 / seconds })
    });
    let present: Vec<_> = engine.all_qps().iter().map(gauges).collect();
    let oldest_held = present.iter().filter_map(|qp| qp.held_since).min();
    let program = env::current_exe().unwrap_or_default();
    Some(Snapshot {
        program: program.file_name().unwrap_or_default().to_string_lossy().into(),
        interface: engine.port().interface.clone(),
        link: engine.lanes.in_use.kind.to_string(),
        slot: engine.slot.number(),
        seconds,
        queue_pairs: present.len(),
        failed_queue_pairs: present.iter().filter(|qp| qp.state == State::Error).count(),
        sent: Rate::of(sent, seconds),
        received: Rate::of(received, seconds),
        held_messages: present.iter().filter_map(|qp| Some(qp.commit_window?.used)).sum(),
        oldest_held_seconds: oldest_held.map(|since| (engine.now() - since).as_secs_f64()),
        commit_latency: stopwatch.read(),
        counters: counters.collect(),
        flows,
    })
}

fn gauges(qp: &Arc<Qp>) -> Gauges {
    qp.locked.lock().transport.gauges()
}

/// The bytes that moved, then whether any work waits.
fn activity(before: &Gauges, after: &Gauges) -> (u64, bool) {
    let moved = after.sent.since(before.sent).bytes + after.received.since(before.received).bytes;
    (moved, after.send_queue.used > 0 || after.held_since.is_some())
}

/// The flows of `qps` from now until `end`, the fastest first.
fn sample(
    engine: &Engine,
    qps: &[&Qp],
    end: Instant,
    pause: impl Fn(Duration) -> Option<()>,
) -> Option<Vec<Flow>> {
    let mut tallies: Vec<_> =
        qps.iter().map(|_| (None, [Tally::default(), Tally::default()])).collect();
    let start = Instant::now();
    loop {
        let samples: Vec<_> = qps.iter().map(|qp| Sample::take(engine, qp)).collect();
        for (sample, (peer, [sending, receiving])) in samples.iter().zip(&mut tallies) {
            *peer = sample.peer.or(*peer);
            sending.add(sample.sending(&samples));
            receiving.add(sample.receiving());
        }
        if Instant::now() >= end {
            break;
        }
        pause(Duration::from_micros((PAUSE_MICROS + sys::random() % (2 * PAUSE_MICROS)).into()))?;
    }

    let (seconds, mut flows) = (start.elapsed().as_secs_f64(), Vec::new());
    for (qp, (peer, halves)) in qps.iter().zip(tallies) {
        let (qpn, (peer, peer_qpn)) = (qp.qpn.get(), peer.unzip());
        flows.extend(["out", "in"].into_iter().zip(halves).filter_map(|(direction, tally)| {
            let flow = Flow { qpn, direction: direction.into(), peer, peer_qpn, ..Flow::default() };
            tally.conclude(seconds, flow)
        }));
    }
    flows.sort_by(|a, b| b.rate.bytes_per_second.total_cmp(&a.rate.bytes_per_second));
    Some(flows)
}
