//! How many cores two programs use while their traffic flows. Starting and stopping do not count:
//! perftest spends longer on calibrating its clock than on a short run.

use std::time::{Duration, Instant};
use std::{fs, thread};

use rfx_interop::{IFACE, PATIENCE, Process};

const INTERVAL: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug)]
struct Reading {
    at: Instant,
    cpu: Duration,
    /// That have crossed the interface, in both directions.
    bytes: u64,
}

/// Watches until `client` ends. There is no answer if the traffic was too brief.
pub fn cores(client: &mut Process, server: &Process) -> Option<f64> {
    let (deadline, mut readings) = (Instant::now() + PATIENCE, Vec::new());
    while client.is_running() && Instant::now() < deadline {
        readings.extend(read(client.id(), server.id()));
        thread::sleep(INTERVAL);
    }
    let moved: Vec<_> = readings.windows(2).map(|pair| pair[1].bytes - pair[0].bytes).collect();
    let most = *moved.iter().max()?;
    let flowing = |&bytes: &u64| bytes > most / 10;
    // Traffic fills only a part of its first and last intervals.
    let (from, to) = (moved.iter().position(flowing)? + 1, moved.iter().rposition(flowing)?);
    let (first, last) = (readings[from], readings[to]);
    (from < to).then(|| last.cpu.saturating_sub(first.cpu).div_duration_f64(last.at - first.at))
}

fn read(client: u32, server: u32) -> Option<Reading> {
    let table = fs::read_to_string(format!("/proc/{client}/net/dev")).ok()?;
    let counts =
        table.lines().find_map(|line| line.trim().strip_prefix(IFACE)?.strip_prefix(':'))?;
    let bytes = counts.split_whitespace().step_by(8).flat_map(str::parse::<u64>).sum();
    Some(Reading { at: Instant::now(), cpu: cpu_time(client)? + cpu_time(server)?, bytes })
}

/// How long the threads of a process have run.
pub fn cpu_time(process: u32) -> Option<Duration> {
    let threads = fs::read_dir(format!("/proc/{process}/task")).ok()?;
    let ran = threads.map(|thread| {
        let statistics = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        statistics.split(' ').next()?.parse().ok().map(Duration::from_nanos)
    });
    ran.sum()
}
