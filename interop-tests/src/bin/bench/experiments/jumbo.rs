//! Large WRITEs on a link whose frames hold more than any path MTU.

use super::Experiment;
use crate::baselines::{OVERHEAD, bare_stream, tcp_stream};
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx};
use crate::row::{Rate, Target};

pub const EXPERIMENT: Experiment = Experiment::new("jumbo", "64 KiB at link MTU 9000", run);

const FULL_FRAME: u32 = Mtu::JUMBO.link + 14;

fn run(lab: &Lab) {
    let pair = lab.pair(Mtu::JUMBO.link);
    lab.rounds(|| {
        let rates = lab.in_turn([
            &|| bare_stream(pair, FULL_FRAME - OVERHEAD),
            &|| Rfx::extended(pair).large("ib_write_bw", Mtu::JUMBO),
            &|| tcp_stream(pair),
        ]);
        let [bare, rfx, tcp] = rates.map(Rate::gigabits);
        lab.compare("WRITE", rfx, bare, Some(Target::AtLeast(0.85)));
        lab.compare("WRITE", rfx, tcp, None);
    });
}
