//! What two hosts did, in the order and at the times that they did it.

use std::io::{self, Write};
use std::sync::Mutex;
use std::time::Instant;

use anstyle::Style;

use super::DIM;

const COLUMN: usize = 30;

#[derive(Debug, Clone, Copy)]
pub enum Side {
    Sender,
    Receiver,
}

#[derive(Debug)]
struct Entry {
    at: Instant,
    side: Side,
    style: Style,
    text: String,
}

/// Both hosts are in this process, so they share one clock.
#[derive(Debug, Default)]
pub struct Timeline(Mutex<Vec<Entry>>);

impl Timeline {
    pub fn note(&self, side: Side, style: Style, text: impl Into<String>) {
        let mut entries = self.0.lock().expect("no holder panics");
        entries.push(Entry { at: Instant::now(), side, style, text: text.into() });
    }

    pub fn print(self, out: &mut impl Write) -> io::Result<()> {
        let entries = self.0.into_inner().expect("no holder panics");
        writeln!(out, "{DIM}{:16}  {:COLUMN$}│ receiver{DIM:#}", "", "sender")?;
        for Entry { at, side, style, text } in &entries {
            let millis = at.duration_since(entries[0].at).as_secs_f64() * 1e3;
            write!(out, "{millis:13.3} ms  ")?;
            match side {
                Side::Sender => writeln!(out, "{style}{text:COLUMN$}{style:#}{DIM}│{DIM:#}"),
                Side::Receiver => {
                    writeln!(out, "{:COLUMN$}{DIM}│{DIM:#} {style}{text}{style:#}", "")
                }
            }?;
        }
        Ok(())
    }
}
