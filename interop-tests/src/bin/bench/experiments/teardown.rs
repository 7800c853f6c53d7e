//! Destroying queue pairs whose completions were never polled.

use super::{Experiment, LINEAR};
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx};
use crate::scenario::{both_ways, play_sized};

pub const EXPERIMENT: Experiment =
    Experiment::new("teardown", "Destroying queue pairs with 16 completions each", run).rounds(1);

fn run(lab: &Lab) {
    let (pair, many) = (lab.pair(Mtu::SMALL.link), lab.size(40_000));
    lab.rounds(|| {
        let few = play_sized(Rfx::extended(pair), "teardown", many.div_ceil(4));
        let [ours, standard] = both_ways(lab, Rfx::extended(pair), "teardown", many);
        let [few, ours, standard] = [few, ours, standard].map(|run| run.sample("each_us", "µs"));
        let work = format!("CPU time for each of {many}");
        lab.compare(&work, ours, few.named("a quarter as many"), Some(LINEAR));
        lab.compare(&work, ours, standard, None);
    });
}
