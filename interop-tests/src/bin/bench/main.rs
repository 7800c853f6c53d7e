//! Measures stock perftest on rfx beside bare AF_XDP, on one veth pair.
//!
//! Runs differ a good deal on a shared machine, so the two take turns, and each ratio is the
//! median over rounds of two neighbouring runs.

mod runs;

use clap::Parser;
use rfx_interop::{Link, Pair};

use crate::runs::Runs;

/// Ethernet, IPv4, UDP, the BTH and the ICRC.
const OVERHEAD: u32 = 58;

#[derive(Debug, Parser)]
#[command(about = "Measures rfx beside bare AF_XDP, in namespaces of its own")]
struct Arguments {
    /// How often each pair of runs is repeated
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
}

struct Row {
    work: String,
    unit: &'static str,
    target: &'static str,
    /// rfx's figure and the bare one, for each round.
    rounds: Vec<(f64, f64)>,
}

impl Row {
    fn print(&self) {
        let sorted = |pick: fn(&(f64, f64)) -> f64| {
            let mut values: Vec<_> = self.rounds.iter().map(pick).collect();
            values.sort_by(f64::total_cmp);
            values
        };
        let (rfx, bare, ratio) = (sorted(|r| r.0), sorted(|r| r.1), sorted(|r| r.0 / r.1));
        let (middle, last) = (ratio.len() / 2, ratio.len() - 1);
        let Self { work, unit, target, .. } = self;
        println!(
            "{work:<36}{:>8.3}{:>8.3} {unit:<11}{:>5.2} ({:.2} to {:.2})  {target}",
            rfx[middle], bare[middle], ratio[middle], ratio[0], ratio[last],
        );
    }
}

fn main() {
    let Arguments { rounds } = Arguments::parse();
    let pair = Pair::with(Link { mtu: 4200, queues: 1 });
    let runs = Runs::new(&pair);
    println!("Medians of {rounds} rounds on a veth pair, which is not a NIC.\n");
    println!("{:<36}{:>8}{:>8} {:<11}{:<21} target", "", "rfx", "bare", "", "ratio (range)");

    for mtu in [1024, 4096] {
        let round =
            |_| (runs.write_frame_rate(mtu) / 1e6, runs.bare_frame_rate(mtu + OVERHEAD) / 1e6);
        let work = format!("ib_write_bw, 64 KiB, path MTU {mtu}");
        let rounds = (0..rounds).map(round).collect();
        Row { work, unit: "M frames/s", target: "at least 0.7", rounds }.print();
    }
    let rounds = (0..rounds).map(|_| (runs.send_latency(64), runs.bare_latency(64))).collect();
    let work = "ib_send_lat, 64 B, half round trip".into();
    Row { work, unit: "µs", target: "at most 2", rounds }.print();
}
