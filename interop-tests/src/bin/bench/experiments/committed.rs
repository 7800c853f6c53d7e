//! The message API, beside a tokio service on TCP that has an ack of its own.

use rfx_interop::{Output, Pair, Run, release_dir};

use super::Experiment;
use crate::baselines::figure;
use crate::lab::Lab;
use crate::perftest::Mtu;
use crate::row::{Rate, Sample, Target};

pub const EXPERIMENT: Experiment =
    Experiment::new("committed", "The message API as root, beside tokio's TCP, link MTU 1500", run);

/// A message's length, how many are in flight, and the milliseconds that a sync takes.
type Load = [u32; 3];

fn run(lab: &Lab) {
    let pair = lab.pair(Mtu::SMALL.link);
    let both = |load: Load| {
        let [rfx, tcp] = lab.in_turn([&|| play(pair, "rfx", load), &|| play(pair, "tcp", load)]);
        [("rfx", rfx), ("TCP", tcp)]
    };
    let rates = |load @ [bytes, ..]: Load| {
        both(load).map(|(who, output)| Rate {
            who,
            per_second: figure(&output, "per_s"),
            bytes,
            cores: None,
        })
    };
    lab.rounds(|| {
        let [rfx, tcp] =
            both([256, 1, 0]).map(|(who, it)| Sample::new(who, figure(&it, "median_us"), "µs"));
        lab.compare("One 256 B message", rfx, tcp, Some(Target::AtMost(0.7)));
        let [rfx, tcp] = rates([256, 256, 0]).map(Rate::millions);
        lab.compare("256 B, 256 in flight", rfx, tcp, Some(Target::AtLeast(2.0)));
        let [rfx, tcp] = rates([64 << 10, 256, 5]).map(Rate::gigabits);
        lab.compare("64 KiB, 256 in flight, 5 ms sync", rfx, tcp, Some(Target::AtLeast(1.0)));
    });
}

fn play(Pair { a, b }: &Pair, transport: &str, load: Load) -> Output {
    let address = format!("{}:7471", a.ipv4());
    let [mut server, mut client] = [(a, "server"), (b, "client")].map(|(host, role)| {
        let mut command = host.command(release_dir().join("committed"));
        command
            .arg(format!("{transport}-{role}"))
            .arg(&address)
            .args(load.map(|it| it.to_string()));
        command
    });
    let mut server = server.start();
    server.wait_for_line("listening");
    client.run()
}
