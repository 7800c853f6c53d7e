//! Standard output, for the commands that report.

use std::io::{self, BufWriter, ErrorKind, Write};

use serde::Serialize;

use crate::Failure;

/// Runs `report` on buffered standard output, which drops styles unless it is a terminal that wants
/// them. A reader that leaves early, as `head` does, is no failure.
pub fn print(report: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let mut out = BufWriter::new(anstream::stdout());
    match report(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("cannot write the report: {error}; check where it is redirected").into())
        }
        _ => Ok(()),
    }
}

/// Writes `value` as one line of JSON.
pub fn json(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    writeln!(out)
}
