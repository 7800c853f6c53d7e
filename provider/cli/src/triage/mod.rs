//! `rfx triage`: what a fleet's flight records have in common.

mod cluster;
mod files;
mod incident;
mod record;
mod report;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use rfx_rnic::Records;

use self::files::Haul;
use self::report::Report;
use crate::exit::{Failure, Status};
use crate::output;
use crate::words::counted;

const HELP: &str = "\
Examples:
  rfx triage                    this user's records on this host
  rfx triage fleet/             a copy of every host's /var/log/rfx
  rfx triage --hosts 200 --json fleet/

Exit status:
  0 if all was read, 1 if there are no records, 3 if some are damaged and the rest is reported";

/// Sort flight records into populations, and find the host, peer, driver or date behind each
///
/// Every failed queue pair, digest mismatch and panic leaves a record: in $RFX_RECORDS, or else in
/// /var/log/rfx for root and in ~/.local/state/rfx for others. The two ends' records of one
/// failure count as one incident. Damaged records are named, and stop nothing.
#[derive(Debug, clap::Args)]
#[command(after_long_help = HELP)]
pub struct Triage {
    /// Directories to search through, or files [default: where this user's records go]
    #[arg(value_name = "DIR")]
    paths: Vec<PathBuf>,
    /// How many hosts the fleet has, if some have left no record
    #[arg(long, value_name = "COUNT")]
    hosts: Option<u32>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

impl Triage {
    pub fn run(mut self) -> Result<(), Failure> {
        if self.paths.is_empty() {
            self.paths.extend(Records::Auto.directory().filter(|directory| directory.exists()));
        }
        let report = Report::new(Haul::of(&self.paths), self.hosts.unwrap_or(0) as usize);
        output::print(
            |out| if self.json { output::json(out, &report) } else { report.write(out) },
        )?;
        match (report.records, report.damaged.len()) {
            (0, 0) => {
                Err(Status::Negative.because("found no records; name a directory that has some"))
            }
            (_, 0) => Ok(()),
            (_, count) => {
                let damaged = counted(count, "damaged record");
                Err(Status::Partial.because(format!("left out {damaged}; the report says why")))
            }
        }
    }
}
