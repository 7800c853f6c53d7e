//! Runs of our own C programs, for what perftest cannot do.

use std::path::PathBuf;
use std::time::Duration;

use rfx_interop::{CProgram, Output, Pair, Run};

use crate::baselines::figure;
use crate::perftest::{MESSAGE, Rfx};
use crate::row::{Rate, Sample};

/// How long a scenario may take that is large, or runs under valgrind.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// The program `name`, from the rig and these files of the folder `c`.
pub fn program(name: &str, files: &[&str]) -> PathBuf {
    let own = ["stream.c"].iter().chain(files);
    let own: Vec<_> = own.map(|file| format!("interop-tests/src/bin/bench/c/{file}")).collect();
    let mut sources = vec!["interop-tests/tests/verbs/rig.c"];
    sources.extend(own.iter().map(String::as_str));
    CProgram::new(name, &sources).with_rfxdv().build()
}

pub fn play(pair: &Pair, scenario: &str) -> Output {
    let program = program("bench-scenarios", &["commit.c", "queue_pairs.c"]);
    Rfx::extended(pair).command(&pair.b, program).args([scenario, &pair.a.namespace_path()]).run()
}

/// The stream of large messages that a scenario printed as `account`.
pub fn gigabits(output: &Output, account: &str, who: &'static str) -> Sample {
    let [per_second, cores] =
        ["per_s", "cores"].map(|name| figure(output, &format!("{account}_{name}")));
    Rate { who, per_second, bytes: MESSAGE, cores: Some(cores) }.gigabits()
}
