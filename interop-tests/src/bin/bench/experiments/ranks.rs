//! Many processes on two hosts, each with a queue pair to every other.

use super::{Experiment, LINEAR, NO_SLOWER};
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx};
use crate::row::{Sample, Target};
use crate::scenario::{Played, both_ways, play_sized};

pub const EXPERIMENT: Experiment =
    Experiment::new("ranks", "All to all: connect, then two rounds of 4 KiB", run).rounds(1);

/// They have ten times the connections of 64. An interface serves at most 128 processes.
const RANKS: u32 = 200;

fn run(lab: &Lab) {
    let rfx = Rfx { link: "auto", ..Rfx::extended(lab.pair(Mtu::SMALL.link)) };
    // A quarter of them must still be several on each host.
    let many = lab.size(RANKS).max(16);
    let frames = |run: &Played, ranks: u32| {
        Sample::new(run.who, run.figure("frames") / f64::from(ranks * (ranks - 1)), "frames")
    };
    lab.rounds(|| {
        let [ours, standard] = both_ways(lab, rfx, "ranks", many);
        let work = |what| format!("{many} ranks: {what}");
        lab.note(&work("failed"), ours.sample("failed", "WRITEs"), Some(Target::AtMost(0.0)));
        lab.note(&work("failed"), standard.sample("failed", "WRITEs"), None);
        let [time, standard_time] = [&ours, &standard].map(|run| run.sample("seconds", "s"));
        lab.compare(&work("time"), time, standard_time, Some(NO_SLOWER));

        let (work, each) = (work("taken in for each queue pair"), frames(&ours, many));
        lab.compare(&work, each, frames(&standard, many), None);
        let few = frames(&play_sized(rfx, "ranks", many / 4), many / 4);
        lab.compare(&work, each, few.named("a quarter of the ranks"), Some(LINEAR));
    });
}
