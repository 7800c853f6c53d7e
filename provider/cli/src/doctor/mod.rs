//! `rfx doctor`: what stands between this host and a fast rfx, and how to remove it.

mod firewall;
mod interface;
mod software;
mod xdp_mode;

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use clap::Args;
use rfx_rnic::Config;
use serde::Serialize;

use crate::words::tame;
use crate::{Failure, Status, output};

pub const HELP: &str = "\
Examples:
  sudo rfx doctor
  rfx doctor --iface eth1 --json

Exit status:
  0 if rfx can work, with or without warnings; 1 if a check fails; 125 if rfx failed";

#[derive(Debug, Args)]
pub struct Options {
    /// The interface [default: the one with the default route] [env: RFX_IFACE]
    #[arg(long, value_name = "IF")]
    iface: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The part that runs as a program under rfx
    #[arg(long, hide = true)]
    list_devices: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// rfx works, but slower or with less than it could.
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
struct Check {
    check: &'static str,
    /// `None` for what concerns the whole host.
    interface: Option<String>,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Debug, Serialize)]
struct Finding {
    status: Level,
    found: String,
    remedy: Option<String>,
}

fn fine(found: impl Into<String>) -> Finding {
    Finding { status: Level::Ok, found: found.into(), remedy: None }
}

impl Level {
    fn found(self, found: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { status: self, found: found.into(), remedy: Some(remedy.into()) }
    }

    /// For one of rfx's own lines, "cause; remedy".
    fn explained(self, line: impl ToString) -> Finding {
        let line = line.to_string();
        let (found, remedy) = line.split_once("; ").unwrap_or((&line, "see `rfx run --help`"));
        self.found(found, remedy)
    }
}

#[derive(Debug, Serialize)]
struct Report {
    version: u32,
    status: Level,
    checks: Vec<Check>,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    if options.list_devices {
        return software::list_devices();
    }
    let checks = examine(options.iface.clone());
    let status = checks.iter().map(|check| check.finding.status).max().unwrap_or(Level::Ok);
    let report = Report { version: 1, status, checks };
    output::print(|out| if options.json { output::json(out, &report) } else { report.show(out) })?;
    match status {
        Level::Fail => Err(Status::Negative.because("a check failed; follow its remedy")),
        _ => Ok(()),
    }
}

fn examine(iface: Option<String>) -> Vec<Check> {
    let host = |check, finding| Check { check, interface: None, finding };
    let mut checks = vec![host("kernel", software::kernel())];
    let config = Config::from_env().unwrap_or_else(|error| {
        checks.push(host("settings", Level::Fail.explained(error)));
        Config::default()
    });
    let names = match iface {
        Some(list) => list.split(',').map(Into::into).collect(),
        None => Config::interfaces_from_env().unwrap_or_default(),
    };
    let default = names.is_empty().then_some(None);
    let mut usable = None;
    for name in names.iter().map(|name| Some(name.as_str())).chain(default) {
        match interface::Patient::admit(name, config.link) {
            Ok(patient) => {
                let interface = usable.insert(patient.name().to_owned());
                let check =
                    |(check, finding)| Check { check, interface: Some(interface.clone()), finding };
                checks.extend(patient.findings().into_iter().map(check));
            }
            Err(error) => checks.push(host("interface", Level::Fail.explained(error))),
        }
    }
    // The library needs an interface, and valid settings, to list a device.
    if checks.iter().all(|check| check.check != "settings") {
        checks.extend(usable.map(|interface| host("rdma-core", software::rdma_core(&interface))));
    }
    checks
}

impl Report {
    fn show(&self, out: &mut dyn Write) -> io::Result<()> {
        const BOLD: Style = Style::new().bold();
        for Check { check, finding, .. } in &self.checks {
            let (word, colour) = match finding.status {
                Level::Ok => ("ok", AnsiColor::Green),
                Level::Warn => ("warn", AnsiColor::Yellow),
                Level::Fail => ("FAIL", AnsiColor::Red),
            };
            let style = colour.on_default().bold();
            writeln!(out, "{style}{word:5}{style:#} {check:14} {}", tame(&finding.found))?;
            if let Some(remedy) = &finding.remedy {
                writeln!(out, "{:20} {BOLD}remedy:{BOLD:#} {}", "", tame(remedy))?;
            }
        }
        Ok(())
    }
}
