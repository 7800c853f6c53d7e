//! Four hosts that WRITE into one shaped link, which drops and does not mark.

use std::time::Duration;

use rfx_interop::flows::{Flow, Rdma, Tcp, device, race};
use rfx_interop::{Host, Switch};
use rfx_rnic::{Config, Features};

use super::Experiment;
use crate::lab::Lab;
use crate::row::{Sample, Target};

pub const EXPERIMENT: Experiment =
    Experiment::new("bottleneck", "Four senders into 200 Mbit/s, 128 KiB of buffer", run).rounds(3);

/// Two cores drive this with room to spare.
const MBPS: u32 = 200;
const BUFFER_KIB: u32 = 128;
const SETTLE: Duration = Duration::from_millis(400);
const SPAN: Duration = Duration::from_millis(1600);

fn run(lab: &Lab) {
    let hosts = [1, 2, 3, 4, 5, 6].map(Host::new);
    let switch = Switch::joining(&hosts);
    let [sink, tcp_host, senders @ ..] = &hosts;
    switch.shape(sink, MBPS, BUFFER_KIB);
    lab.rounds(|| {
        for (who, extensions) in
            [("rfx", Features::default()), ("rfx, standard", Features::empty())]
        {
            let mut config = Config::default();
            config.extensions = extensions;
            let receiver = device(sink, &config);
            let rdma = senders
                .each_ref()
                .map(|host| Rdma::new((host, &device(host, &config)), (sink, &receiver)));
            let mut flows: Vec<&dyn Flow> = rdma.iter().map(|flow| flow as _).collect();
            let target = |least| (!extensions.is_empty()).then_some(Target::AtLeast(least));
            let mbps = |who, value| Sample::new(who, value, "Mbit/s");

            let rates = race(&flows, SETTLE, SPAN);
            let (sum, link) = (rates.iter().sum::<f64>(), mbps("the link", MBPS.into()));
            lab.compare("All four", mbps(who, sum), link, target(0.85));
            let jain = sum * sum / (4.0 * rates.iter().map(|rate| rate * rate).sum::<f64>());
            lab.note("Jain's fairness", Sample::new(who, jain, "of 1"), target(0.95));

            let tcp = Tcp::new(tcp_host, sink);
            flows.push(&tcp);
            let rates = race(&flows, SETTLE, SPAN);
            let each = mbps(who, rates[..4].iter().sum::<f64>() / 4.0);
            lab.compare("A fifth flow", mbps("TCP", rates[4]), each, target(0.7));
        }
    });
}
