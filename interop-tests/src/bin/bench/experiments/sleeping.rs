//! What a byte costs when both programs sleep on events, and what an open device costs TCP.

use rfx_interop::Run;

use super::Experiment;
use super::udp::MESSAGES;
use crate::baselines::tcp_stream;
use crate::lab::Lab;
use crate::perftest::{MESSAGE, Mtu, PORT, Rfx};
use crate::row::{Rate, Sample, Target};

pub const EXPERIMENT: Experiment =
    Experiment::new("sleeping", "CPU for each byte with events, and TCP beside open devices", run)
        .rounds(5);

fn run(lab: &Lab) {
    lab.rounds(|| {
        for mtu in [Mtu::SMALL, Mtu::JUMBO] {
            let pair = lab.pair(mtu.link);
            let arguments = format!("-e -m {} -n {MESSAGES}", mtu.path);
            let stream = |rfx: Rfx| rfx.stream("ib_send_bw", MESSAGE, &arguments);
            let rates = lab.in_turn([
                &|| stream(Rfx::extended(pair).on_udp()),
                &|| tcp_stream(pair),
                &|| stream(Rfx::extended(pair).by_default()),
            ]);
            let [udp, tcp, as_root] = rates.map(cpu_for_each_byte);
            for rfx in [udp, as_root.named("rfx as root")] {
                lab.compare(
                    &format!("SEND, link MTU {}", mtu.link),
                    rfx,
                    tcp,
                    Some(Target::AtMost(1.5)),
                );
            }
        }
        let pair = lab.pair(Mtu::SMALL.link);
        let beside_devices = || {
            let _idle = [&pair.a, &pair.b].map(|host| {
                let mut program =
                    Rfx::extended(pair).by_default().command(host, "ibv_rc_pingpong").start();
                program.wait_for_port(PORT);
                program
            });
            tcp_stream(pair)
        };
        let [beside, alone] =
            lab.in_turn([&beside_devices, &|| tcp_stream(pair)]).map(Rate::gigabits);
        lab.compare("Root's idle device at each end", beside, alone.named("with none"), None);
    });
}

fn cpu_for_each_byte(rate: Rate) -> Sample {
    Sample::new(
        rate.who,
        rate.gigabits().cpu_per_byte.expect("the run was too brief to meter"),
        "ns",
    )
}
