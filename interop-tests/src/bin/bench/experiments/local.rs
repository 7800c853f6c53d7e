//! Two processes on one host.

use super::Experiment;
use super::latency::{BYTES, ITERATIONS};
use crate::baselines::{bare_latency, tcp_stream_between};
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx, STREAMS};
use crate::row::{Rate, Target};

pub const EXPERIMENT: Experiment =
    Experiment::new("local", "Within one host: 64 KiB, and ib_send_lat", run).rounds(5);

const MESSAGES: u32 = 30_000;

fn run(lab: &Lab) {
    let rfx =
        |mtu: Mtu| Rfx { within_one_host: true, ..Rfx::extended(lab.pair(mtu.link)).by_default() };
    lab.rounds(|| {
        for mtu in [Mtu::SMALL, Mtu::LARGE] {
            let (rfx, mtu) = (rfx(mtu), Mtu { messages: MESSAGES, ..mtu });
            for (operation, program) in STREAMS {
                let rates = lab.in_turn([&|| rfx.large(program, mtu), &|| {
                    tcp_stream_between([&rfx.pair.a; 2])
                }]);
                let [rfx, tcp] = rates.map(Rate::gigabits);
                lab.compare(
                    &format!("{operation}, path MTU {}", mtu.path),
                    rfx,
                    tcp,
                    Some(Target::AtLeast(2.0)),
                );
            }
        }
        let rfx = rfx(Mtu::SMALL);
        let [ours, bare] = lab
            .in_turn([&|| rfx.latency("ib_send_lat", BYTES, ITERATIONS), &|| {
                bare_latency(rfx.pair, BYTES)
            }]);
        lab.compare("ib_send_lat", ours.median, bare.median, Some(Target::AtMost(0.3)));
    });
}
