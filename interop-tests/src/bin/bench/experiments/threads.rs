//! Far more polling threads than cores.

use std::thread;

use super::{AS_FAST, Experiment};
use crate::lab::Lab;
use crate::perftest::{MESSAGE, Mtu, Rfx};
use crate::row::{Rate, Target};
use crate::scenario::{Played, play_sized};

pub const EXPERIMENT: Experiment =
    Experiment::new("threads", "64 KiB WRITEs from more threads than cores", run).rounds(1);

fn run(lab: &Lab) {
    let pair = lab.pair(Mtu::SMALL.link);
    let cores = thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    let rate = |run: &Played| {
        Rate { who: run.who, per_second: run.figure("per_s"), bytes: MESSAGE, cores: None }
            .gigabits()
    };
    lab.rounds(|| {
        for per_core in [16, 160].map(|threads| lab.size(threads)) {
            let at_each_end = (per_core * cores).div_ceil(2);
            let [yielding, spinning, standard] = lab.in_turn([
                &|| play_sized(Rfx::extended(pair), "yielding", at_each_end),
                &|| play_sized(Rfx::extended(pair), "spinning", at_each_end),
                &|| play_sized(Rfx::standard(pair), "spinning", at_each_end),
            ]);
            let (work, ours) = (format!("{per_core} spinning on each core"), rate(&spinning));
            lab.compare(&work, ours, rate(&yielding).named("yielding"), Some(Target::AtLeast(0.5)));
            lab.compare(&work, ours, rate(&standard), Some(AS_FAST));
            let [ours, standard] = [spinning, standard].map(|run| run.sample("gap_s", "s"));
            lab.compare(&format!("{work}: longest gap"), ours, standard, None);
        }
    });
}
