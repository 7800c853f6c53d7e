//! What it costs to hold the ACK until the program commits.

use super::Experiment;
use crate::baselines::figure;
use crate::lab::Lab;
use crate::perftest::Mtu;
use crate::row::{Sample, Target};
use crate::scenario::{gigabits, play};

pub const EXPERIMENT: Experiment =
    Experiment::new("commit", "Explicit commit, path MTU 4096", run).rounds(5);

fn run(lab: &Lab) {
    let pair = lab.pair(Mtu::LARGE.link);
    lab.rounds(|| {
        let output = play(pair, "commit_latency");
        let time = |name, who| Sample::new(who, figure(&output, name), "µs");
        let (work, committed) = ("One 64 B WRITE", time("committed_us", "committed"));
        lab.compare(work, committed, time("plain_us", "plain"), Some(Target::AtMost(1.15)));
        let answered = time("answered_us", "answered by a SEND");
        lab.compare(work, committed, answered, Some(Target::Below(1.0)));

        let output = play(pair, "commit_stream");
        let (work, plain) = ("Pipelined 64 KiB WRITEs", gigabits(&output, "plain", "plain"));
        for (account, who, least) in
            [("committed", "committed", 0.95), ("staged", "staged, with digest", 0.8)]
        {
            lab.compare(work, gigabits(&output, account, who), plain, Some(Target::AtLeast(least)));
        }
    });
}
