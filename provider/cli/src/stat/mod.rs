//! `rfx stat` and `rfx top`: the inside of running devices.

mod openmetrics;
mod query;
mod text;
mod top;

use std::time::Duration;

use rfx_rnic::stat::Request;

use self::query::Survey;
use self::text::Detail;
pub use self::top::Top;
use crate::exit::{Failure, Status};
use crate::output;
use crate::words::counted;

const HELP: &str = "\
Examples:
  rfx stat
  rfx stat --json --interval 5 1234
  rfx stat --openmetrics
  nsenter -t 1234 -n rfx stat     a process in another network namespace

Exit status:
  0 if every device answered, 1 if there is none to show, 3 if some did not answer";

/// Show running devices' rates, drops and held messages, and what limits each flow
///
/// It measures every device in this network namespace that you own, or as root all of them. It
/// shows no key and no payload.
#[derive(Debug, clap::Args)]
#[command(after_long_help = HELP)]
pub struct Stat {
    #[command(flatten)]
    choice: Choice,
    /// Also list the counters that are zero
    #[arg(short, long)]
    all: bool,
    /// Show the domains of the busiest flows, also where there are so many that they are summed up
    #[arg(long)]
    flows: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Print OpenMetrics text, for Prometheus
    #[arg(long, conflicts_with = "json")]
    openmetrics: bool,
}

/// What to measure.
#[derive(Debug, clap::Args)]
struct Choice {
    /// Only these processes
    #[arg(value_name = "PID")]
    pids: Vec<i32>,
    /// How long to measure, from 0.01 to 60
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = 0.01..=f64::from(Request::LONGEST) / 1000.0;
    let seconds = text.parse().ok().filter(|seconds| allowed.contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0.01 to 60")
}

impl Choice {
    fn survey(&self) -> Result<Survey, Failure> {
        Survey::take(&self.pids, self.interval)
    }
}

impl Stat {
    pub fn run(self) -> Result<(), Failure> {
        let survey = self.choice.survey()?;
        output::print(|out| match self {
            Self { json: true, .. } => output::json(out, &survey),
            Self { openmetrics: true, .. } => openmetrics::write(out, &survey),
            Self { all, flows, .. } => text::write(out, &survey, Detail { zeros: all, flows }),
        })?;
        conclude(&survey)
    }
}

fn conclude(survey: &Survey) -> Result<(), Failure> {
    if let Some(first) = survey.unanswered.first() {
        let devices = counted(survey.unanswered.len(), "device");
        Err(Status::Partial.because(format!("no answer from {devices}; {}", text::excuse(first))))
    } else if !survey.devices.is_empty() {
        Ok(())
    } else if survey.hidden > 0 {
        Err(Status::Negative.because("only other users have a device open; run this as root"))
    } else {
        let remedy = "for a process in another network namespace, use `nsenter -t PID -n rfx stat`";
        Err(Status::Negative.because(format!("found no open device; {remedy}")))
    }
}
