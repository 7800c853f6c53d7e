//! The latency of operations whose target makes no verbs call, so that its thread must wake.

use super::Experiment;
use super::latency::BYTES;
use crate::baselines::blocking_tcp_latency;
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx};
use crate::row::{Sample, Target};

pub const EXPERIMENT: Experiment =
    Experiment::new("one-sided", "ib_write_lat and ib_read_lat, 64 B", run);

pub const ITERATIONS: u32 = 5000;

fn run(lab: &Lab) {
    let rfx = Rfx::extended(lab.pair(Mtu::SMALL.link));
    lab.rounds(|| {
        let [write, tcp, read] = lab.in_turn([
            &|| rfx.latency("ib_write_lat", BYTES, ITERATIONS),
            &|| blocking_tcp_latency(rfx.pair, BYTES),
            &|| rfx.latency("ib_read_lat", BYTES, ITERATIONS),
        ]);
        let target = Some(Target::AtMost(2.0));
        lab.compare("WRITE, half a round trip", write.median, tcp.median, target);
        lab.compare("WRITE, p99", write.p99, tcp.p99, None);
        let whole = |half: Sample| Sample { value: 2.0 * half.value, ..half };
        lab.compare("READ, a whole round trip", read.median, whole(tcp.median), target);
        lab.compare("READ, p99", read.p99, whole(tcp.p99), None);
    });
}
