//! Many queue pairs: their rate, what idle ones cost a busy one, and their memory.

use super::Experiment;
use crate::baselines::figure;
use crate::lab::Lab;
use crate::perftest::Mtu;
use crate::row::{Sample, Target};
use crate::scenario::{gigabits, play};

pub const EXPERIMENT: Experiment =
    Experiment::new("queue-pairs", "Many queue pairs, path MTU 4096", run).rounds(5);

fn run(lab: &Lab) {
    let pair = lab.pair(Mtu::LARGE.link);
    lab.rounds(|| {
        for (scenario, who, least) in
            [("busy", "1,000 busy", 0.9), ("idle", "one among 10,000 idle", 0.95)]
        {
            let output = play(pair, scenario);
            let (many, one) = (gigabits(&output, "many", who), gigabits(&output, "one", "one"));
            lab.compare("64 KiB WRITEs", many, one, Some(Target::AtLeast(least)));
            let each = |name| Sample::new(who, figure(&output, name), "B");
            lab.note(
                "Memory for each, at rest",
                each("resting_bytes"),
                Some(Target::AtMost(4096.0)),
            );
            lab.note("Memory for each, just after traffic", each("active_bytes"), None);
        }
    });
}
