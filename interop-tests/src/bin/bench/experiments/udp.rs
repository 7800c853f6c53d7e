//! The UDP link, beside TCP and bare UDP.

use super::Experiment;
use super::latency::{BYTES, ITERATIONS};
use crate::baselines::{tcp_stream, udp_latency, udp_stream};
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx, STREAMS};
use crate::row::{Rate, Target};

pub const EXPERIMENT: Experiment =
    Experiment::new("udp", "The UDP link, and root's default: 64 KiB, and ib_send_lat", run)
        .rounds(5);

/// They take about as long as a baseline's run.
pub const MESSAGES: u32 = 15_000;

fn run(lab: &Lab) {
    lab.rounds(|| {
        for mtu in [Mtu::SMALL, Mtu::JUMBO] {
            let (pair, mtu) = (lab.pair(mtu.link), Mtu { messages: MESSAGES, ..mtu });
            for (operation, program) in STREAMS {
                let rates = lab.in_turn([
                    &|| Rfx::extended(pair).by_default().large(program, mtu),
                    &|| tcp_stream(pair),
                    &|| Rfx::extended(pair).on_udp().large(program, mtu),
                    &|| udp_stream(pair, mtu.link),
                ]);
                let [as_root, tcp, rfx, bare] = rates.map(Rate::gigabits);
                let work = format!("{operation}, link MTU {}", mtu.link);
                lab.compare(&work, rfx, tcp, Some(Target::AtLeast(1.0)));
                lab.compare(&work, rfx, bare, Some(Target::AtLeast(0.7)));
                lab.compare(&work, as_root.named("rfx as root"), tcp, Some(Target::AtLeast(1.0)));
            }
        }
        let standard = Rfx::standard(lab.pair(Mtu::LARGE.link));
        let rates = lab.in_turn([&|| standard.on_udp().large("ib_write_bw", Mtu::LARGE), &|| {
            standard.large("ib_write_bw", Mtu::LARGE)
        }]);
        let [udp, xdp] = rates.map(Rate::gigabits);
        let work = "WRITE, path MTU 4096";
        lab.compare(work, udp, xdp.named("on AF_XDP"), Some(Target::AtLeast(1.5)));

        let pair = lab.pair(Mtu::SMALL.link);
        let [rfx, bare] = lab.in_turn([
            &|| Rfx::extended(pair).on_udp().latency("ib_send_lat", BYTES, ITERATIONS),
            &|| udp_latency(pair, BYTES),
        ]);
        lab.compare("ib_send_lat", rfx.median, bare.median, Some(Target::AtMost(1.3)));
    });
}
