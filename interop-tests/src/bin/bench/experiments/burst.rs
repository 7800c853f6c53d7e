//! A great many queue pairs that all send at once, over a long path and over a slow one.

use std::time::Duration;

use rfx_interop::{DelayLine, Host, Pair, Switch};

use super::{Experiment, NO_SLOWER};
use crate::lab::Lab;
use crate::perftest::Rfx;
use crate::row::Target;
use crate::scenario::both_ways;

pub const EXPERIMENT: Experiment =
    Experiment::new("burst", "One 1 KiB WRITE each way on every queue pair", run).rounds(1);

fn run(lab: &Lab) {
    let line = DelayLine::new(Duration::from_millis(50), 1000);
    let slow = Pair { a: Host::new(1), b: Host::new(2) };
    let switch = Switch::joining([&slow.a, &slow.b]);
    [&slow.a, &slow.b].into_iter().for_each(|host| switch.shape(host, 100, 128));
    lab.rounds(|| {
        // A device has at most 65,536 queue pairs.
        for (pair, path, count) in [(&line.pair, "50 ms", 20_000), (&slow, "100 Mbit/s", 60_000)] {
            let count = lab.size(count);
            let [ours, standard] = both_ways(lab, Rfx::extended(pair), "burst", count);
            let work = |what| format!("{count} through {path}: {what}");
            lab.note(&work("failed"), ours.sample("failed", "WRITEs"), Some(Target::AtMost(0.0)));
            lab.note(&work("failed"), standard.sample("failed", "WRITEs"), None);
            for (what, name, unit) in [("time", "seconds", "s"), ("traffic", "frames", "frames")] {
                // Work that failed has ended early, and is no measure of the whole.
                let target = (standard.figure("failed") == 0.0).then_some(NO_SLOWER);
                let (ours, standard) = (ours.sample(name, unit), standard.sample(name, unit));
                lab.compare(&work(what), ours, standard, target);
            }
        }
    });
}
