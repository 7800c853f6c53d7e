//! Large WRITEs through a bridge that drops frames at random, in both directions.

use std::time::Duration;

use rfx_interop::flows::{Tcp, race};
use rfx_interop::{Host, Pair, Switch};

use super::Experiment;
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx};
use crate::row::{Sample, Target};

pub const EXPERIMENT: Experiment =
    Experiment::new("loss", "64 KiB through a bridge with random loss", run).rounds(3);

/// The loss in percent, the least that selective repeat is to keep, and how many messages
/// go-back-N gets through in about the time that the others run.
const LOSSES: [(u32, f64, u32); 2] = [(1, 0.8, 300), (5, 0.5, 30)];
const MESSAGES: u32 = 2000;

fn run(lab: &Lab) {
    let pair = Pair { a: Host::new(1), b: Host::new(2) };
    let switch = Switch::joining([&pair.a, &pair.b]);
    let measure = |percent, going_back| {
        // The handshake is not what is measured.
        switch.lose(0);
        let tcp = Tcp::new(&pair.b, &pair.a);
        switch.lose(percent);
        let write = |rfx: Rfx, messages| rfx.large("ib_write_bw", Mtu { messages, ..Mtu::SMALL });
        let tcp = race(&[&tcp], Duration::from_millis(50), Duration::from_millis(500))[0];
        [
            ("Selective repeat", write(Rfx::extended(&pair), MESSAGES).gigabits()),
            ("Go-back-N", write(Rfx::standard(&pair), going_back).gigabits()),
            ("TCP", Sample::new("TCP", tcp / 1000.0, "Gbit/s")),
        ]
    };
    lab.rounds(|| {
        let [(one, _, at_one), (five, _, at_five)] = LOSSES;
        let [at_one, free, at_five] =
            lab.in_turn([&|| measure(one, at_one), &|| measure(0, MESSAGES), &|| {
                measure(five, at_five)
            }]);
        for ((percent, least, _), lossy) in LOSSES.into_iter().zip([at_one, at_five]) {
            let targets = [Some(Target::AtLeast(least)), None, None];
            for (((how, lossy), (_, free)), target) in lossy.into_iter().zip(free).zip(targets) {
                let work = format!("{how}, {percent}% loss");
                lab.compare(&work, lossy.named("lossy"), free.named("loss-free"), target);
            }
        }
    });
}
