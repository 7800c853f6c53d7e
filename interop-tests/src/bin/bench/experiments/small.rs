//! Small WRITEs, of which two rfx devices put many in a frame.

use super::Experiment;
use crate::baselines::bare_stream;
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx};
use crate::row::{Rate, Target};

pub const EXPERIMENT: Experiment =
    Experiment::new("small", "32 B WRITEs in lists of 32, link MTU 1500", run);

const BYTES: u32 = 32;

fn run(lab: &Lab) {
    let pair = lab.pair(Mtu::SMALL.link);
    let writes = |rfx: Rfx, count: u32| {
        rfx.stream("ib_write_bw", BYTES, &format!("-l 32 -Q 32 -t 512 -n {count}"))
    };
    lab.rounds(|| {
        let rates = lab.in_turn([
            &|| writes(Rfx::extended(pair), 640_000),
            &|| bare_stream(pair, BYTES),
            &|| writes(Rfx::standard(pair), 96_000),
        ]);
        let [extended, bare, standard] = rates.map(Rate::millions);
        lab.compare("Messages against frames", extended, bare, Some(Target::AtLeast(10.0)));
        lab.compare("Messages against frames", standard, bare, None);
    });
}
