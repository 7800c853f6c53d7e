//! A ping-pong of small SENDs.

use super::Experiment;
use crate::baselines::{bare_latency, spinning_tcp_latency};
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx};
use crate::row::Target;

pub const EXPERIMENT: Experiment =
    Experiment::new("latency", "ib_send_lat, 64 B, half a round trip", run);

pub const BYTES: u32 = 64;
pub const ITERATIONS: u32 = 20_000;

fn run(lab: &Lab) {
    let pair = lab.pair(Mtu::SMALL.link);
    lab.rounds(|| {
        for rfx in [Rfx::extended(pair), Rfx::standard(pair)] {
            let [bare, ours, tcp] = lab.in_turn([
                &|| bare_latency(pair, BYTES),
                &|| rfx.latency("ib_send_lat", BYTES, ITERATIONS),
                &|| spinning_tcp_latency(pair, BYTES),
            ]);
            // The targets are for rfx as it comes.
            let target = |target| rfx.extensions.then_some(target);
            lab.compare("Median", ours.median, bare.median, target(Target::AtMost(1.4)));
            lab.compare("Median", ours.median, tcp.median, target(Target::Below(1.0)));
            lab.compare("p99", ours.p99, bare.p99, target(Target::AtMost(2.0)));
            lab.compare(
                "p99",
                ours.p99,
                ours.median.named("its median"),
                target(Target::AtMost(3.0)),
            );
        }
    });
}
