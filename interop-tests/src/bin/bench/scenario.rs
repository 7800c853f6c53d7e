//! Runs of our own C programs, for what perftest cannot do.

use rfx_interop::{CProgram, Output, Pair, Run};

use crate::baselines::figure;
use crate::perftest::{MESSAGE, Rfx};
use crate::row::{Rate, Sample};

const SOURCES: [&str; 4] = [
    "interop-tests/tests/verbs/rig.c",
    "interop-tests/src/bin/bench/c/stream.c",
    "interop-tests/src/bin/bench/c/commit.c",
    "interop-tests/src/bin/bench/c/queue_pairs.c",
];

pub fn play(pair: &Pair, scenario: &str) -> Output {
    let program = CProgram::new("bench-scenarios", &SOURCES).with_rfxdv().build();
    Rfx::extended(pair).command(&pair.b, program).args([scenario, &pair.a.namespace_path()]).run()
}

/// The stream of large messages that a scenario printed as `account`.
pub fn gigabits(output: &Output, account: &str, who: &'static str) -> Sample {
    let [per_second, cores] =
        ["per_s", "cores"].map(|name| figure(output, &format!("{account}_{name}")));
    Rate { who, per_second, bytes: MESSAGE, cores: Some(cores) }.gigabits()
}
