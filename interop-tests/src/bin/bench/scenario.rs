//! Runs of our own C programs, for what perftest cannot do.

use std::path::PathBuf;
use std::time::Duration;

use rfx_interop::{CProgram, Output, Pair, Run};

use crate::baselines::figure;
use crate::lab::Lab;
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

/// What one run of a scenario printed.
#[derive(Debug)]
pub struct Played {
    pub who: &'static str,
    output: Output,
}

impl Played {
    pub fn figure(&self, name: &str) -> f64 {
        figure(&self.output, name)
    }

    pub fn sample(&self, name: &str, unit: &'static str) -> Sample {
        Sample::new(self.who, self.figure(name), unit)
    }
}

/// Plays a scenario that takes a number of queue pairs, processes or threads.
pub fn play_sized(rfx: Rfx, scenario: &str, size: u32) -> Played {
    let program = program("bench-sized", &["crowds.c", "ranks.c", "threads.c"]);
    let mut command = rfx.command(&rfx.pair.b, program);
    command.args([scenario, &rfx.pair.a.namespace_path()]).env("BENCH_SIZE", size.to_string());
    // Thousands of queue pairs may fail, on purpose.
    command.env("RFX_RECORDS", "off");
    Played { who: rfx.name(), output: command.start().patience(PATIENCE).succeed() }
}

/// With extensions, and with standard frames.
pub fn both_ways(lab: &Lab, rfx: Rfx, scenario: &str, size: u32) -> [Played; 2] {
    let play = |extensions| play_sized(Rfx { extensions, ..rfx }, scenario, size);
    lab.in_turn([&|| play(true), &|| play(false)])
}

/// The stream of large messages that a scenario printed as `account`.
pub fn gigabits(output: &Output, account: &str, who: &'static str) -> Sample {
    let [per_second, cores] =
        ["per_s", "cores"].map(|name| figure(output, &format!("{account}_{name}")));
    Rate { who, per_second, bytes: MESSAGE, cores: Some(cores) }.gigabits()
}
