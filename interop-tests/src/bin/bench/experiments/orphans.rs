//! Queue pairs whose other ends are gone, beside a healthy one to the same host.

use super::{Experiment, NO_SLOWER};
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx};
use crate::row::Target;
use crate::scenario::both_ways;

pub const EXPERIMENT: Experiment =
    Experiment::new("orphans", "Queue pairs whose other ends are gone", run).rounds(3);

/// Less than one timeout of those that fail.
const UNDELAYED_MS: f64 = 50.0;

fn run(lab: &Lab) {
    let (pair, count) = (lab.pair(Mtu::SMALL.link), lab.size(10_000));
    lab.rounds(|| {
        let [ours, standard] = both_ways(lab, Rfx::extended(pair), "orphans", count);
        let work = format!("A healthy one's slowest WRITE, beside {count}");
        lab.note(&work, ours.sample("slowest_ms", "ms"), Some(Target::AtMost(UNDELAYED_MS)));
        lab.note(&work, standard.sample("slowest_ms", "ms"), None);
        let (work, last) = ("Until the last has failed", ours.sample("last_s", "s"));
        lab.compare(work, last, standard.sample("last_s", "s"), Some(NO_SLOWER));
        let first = ours.sample("first_s", "s").named("the first");
        lab.compare(work, last, first, Some(Target::AtMost(2.0)));
    });
}
