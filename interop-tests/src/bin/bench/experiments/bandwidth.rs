//! Large messages at both path MTUs, with standard frames and with extensions.

use super::Experiment;
use crate::baselines::{bare_stream, tcp_stream};
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx, STREAMS};
use crate::row::{Rate, Target};

pub const SMALL_MTU: Experiment =
    Experiment::new("mtu1024", "64 KiB at path MTU 1024, link MTU 1500", |lab| {
        run(lab, Mtu::SMALL)
    });
pub const LARGE_MTU: Experiment =
    Experiment::new("mtu4096", "64 KiB at path MTU 4096, link MTU 4200", |lab| {
        run(lab, Mtu::LARGE)
    });

fn run(lab: &Lab, mtu: Mtu) {
    let pair = lab.pair(mtu.link);
    lab.rounds(|| {
        for (operation, program) in STREAMS {
            // Of equal payloads, the ratio of the bit rates is that of the frame rates.
            let rates = lab.in_turn([
                &|| Rfx::standard(pair).large(program, mtu),
                &|| bare_stream(pair, mtu.path),
                &|| Rfx::extended(pair).large(program, mtu),
            ]);
            let [standard, bare, extended] = rates.map(Rate::gigabits);
            lab.compare(operation, standard, bare, Some(Target::AtLeast(0.9)));
            lab.compare(operation, extended, bare, None);
            if operation == "WRITE" {
                lab.compare(operation, extended, tcp_stream(pair).gigabits(), None);
            }
        }
    });
}
