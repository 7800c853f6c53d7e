//! `rfx demo`: a stock program over rfx, then what a held ACK changes.

mod host;
mod pingpong;
mod timeline;
mod writes;

use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use anstyle::{AnsiColor, Style};

use crate::Failure;
use host::Host;

/// How long any step may take before the demo gives up.
const PATIENCE: Duration = Duration::from_secs(30);

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const GOOD: Style = AnsiColor::Green.on_default().bold();
const BAD: Style = AnsiColor::Red.on_default().bold();

pub fn run() -> Result<(), Failure> {
    // Styles are dropped unless this is a terminal that wants them.
    let out = &mut anstream::stdout();
    let [sender, receiver] = &Host::pair()?;
    writeln!(out, "{BOLD}rfx{BOLD:#} is an RDMA NIC in software: RoCEv2 over AF_XDP.")?;
    writeln!(
        out,
        "This demo made two hosts of its own, {} and {}, joined by a veth pair.",
        sender.address, receiver.address
    )?;
    pingpong::show(out, sender, receiver)?;
    writes::show(out, sender, receiver)?;
    writeln!(
        out,
        "\nThe sender did the same each time, and any RoCEv2 device could play its part."
    )?;
    writeln!(out, "To give your own program the device:  {BOLD}rfx run -- PROGRAM{BOLD:#}")?;
    Ok(())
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
