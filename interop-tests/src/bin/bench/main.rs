//! Measures rfx beside bare AF_XDP and kernel TCP, on one veth pair.
//!
//! Runs differ a good deal on a shared machine, so the contenders take short turns, and each ratio
//! is the median over rounds of two neighbouring runs. docs/performance.md has the method.

mod baselines;
mod experiments;
mod lab;
mod meter;
mod perftest;
mod plot;
mod report;
mod row;
mod scenario;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{fs, io};

use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};
use rfx_interop::scratch_dir;

use crate::experiments::{ALL, Experiment};
use crate::lab::Lab;
use crate::report::Report;

#[derive(Debug, Parser)]
#[command(
    about = "Measures rfx beside bare AF_XDP and kernel TCP, in namespaces of its own",
    after_help = "Exit status: 1 if an experiment could not be run. A missed target is no failure."
)]
struct Arguments {
    /// Runs just these experiments
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = names())]
    only: Vec<String>,
    /// How often each experiment is repeated [default: its own number]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: Option<u32>,
    /// Divides the counts of the experiments burst, orphans, ranks, threads and teardown
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    shrink: u32,
    /// Another build's rfx and librfx.so, for the experiment `builds`, which it makes the default
    #[arg(long, value_name = "DIRECTORY", value_parser = build_directory)]
    against: Option<PathBuf>,
}

fn names() -> PossibleValuesParser {
    PossibleValuesParser::new(ALL.iter().map(|each| PossibleValue::new(each.name).help(each.title)))
}

fn build_directory(path: &str) -> Result<PathBuf, String> {
    let directory = fs::canonicalize(path).map_err(|error| error.to_string())?;
    match ["rfx", "librfx.so"].into_iter().find(|name| !directory.join(name).exists()) {
        Some(name) => Err(format!("it has no {name}")),
        None => Ok(directory),
    }
}

impl Arguments {
    fn selects(&self, experiment: &Experiment) -> bool {
        match (&self.only[..], &self.against) {
            ([], None) => experiment.by_default,
            ([], Some(_)) => experiment.name == "builds",
            (only, _) => only.iter().any(|name| name == experiment.name),
        }
    }
}

fn main() -> io::Result<ExitCode> {
    let arguments = Arguments::parse();
    let mut lab = Lab::new(arguments.against.clone(), arguments.shrink);
    let (mut report, directory) = (Report::new(), scratch_dir("bench"));
    println!("{}", report.preamble());
    for experiment in ALL.iter().filter(|experiment| arguments.selects(experiment)) {
        let outcome = lab.run(experiment, arguments.rounds.unwrap_or(experiment.rounds));
        println!("\n{}", report::text(&outcome));
        report.outcomes.push(outcome);
        // After each one, so that an interrupted run keeps what it has.
        fs::write(directory.join("results.json"), format!("{:#}\n", report.json()))?;
        fs::write(directory.join("results.md"), report.markdown())?;
        fs::write(directory.join("results.svg"), plot::ratios(&report))?;
    }
    println!("\n{}\nSee results.json, .md and .svg in {}", report.summary(), directory.display());
    Ok(if report.failed().is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
