//! `rfx demo`: experiments that each show one thing, in a few seconds.
//!
//! None has anything to clean up, however it ends: namespaces have no names, files are unlinked
//! from the start, and children die with their parent.

mod digest;
mod hold;
mod host;
mod log;
mod partial;
mod pingpong;
mod report;
mod rig;
mod staging;
mod stock;
mod timeline;
mod tour;
mod writes;

use std::thread;
use std::time::{Duration, Instant};

use anstyle::{AnsiColor, Style};
use clap::ValueEnum;

use crate::Failure;
use report::Report;

/// How long any step may take before the demo gives up.
const PATIENCE: Duration = Duration::from_secs(30);

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const GOOD: Style = AnsiColor::Green.on_default().bold();
const BAD: Style = AnsiColor::Red.on_default().bold();

/// A variant's comment is its title, here and in `--help`.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Demo {
    /// A stock program over rfx, then one WRITE placed, committed and rejected
    #[default]
    Tour,
    /// A large unreliable transfer loses a packet, and resends one chunk
    Partial,
    /// Readers see half of an update, unless the region is staged
    Staging,
    /// A flipped bit that the ICRC cannot see, and the digest that can
    Digest,
    /// A replicated log keeps every acknowledged record through crashes
    Log,
    /// A hold of ten seconds resends no data
    Hold,
    /// A peer without extensions gets only standard packets, and cannot pass for one that commits
    Stock,
}

impl Demo {
    pub fn run(self) -> Result<(), Failure> {
        let report = || Report::new(&self.title());
        match self {
            Self::Tour => tour::show(),
            Self::Staging => staging::show(&mut report()?),
            Self::Digest => digest::show(&mut report()?),
            Self::Partial => partial::show(&mut report()?),
            Self::Hold => hold::show(&mut report()?),
            Self::Stock => stock::show(&mut report()?),
            Self::Log => log::show(&mut report()?),
        }
    }

    fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().into()
    }

    fn title(self) -> String {
        let value = self.to_possible_value().expect("none is hidden");
        value.get_help().expect("each has a comment").to_string()
    }
}

fn wait_until(what: &str, mut done: impl FnMut() -> Result<bool, Failure>) -> Result<(), Failure> {
    let start = Instant::now();
    while !done()? {
        if start.elapsed() > PATIENCE {
            return Err(timed_out(what));
        }
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn timed_out(what: &str) -> Failure {
    format!("gave up waiting for {what} after {PATIENCE:?}; is this machine overloaded?").into()
}
