//! `rfx inspect`: explains a RoCE capture as it reads it, in bounded memory.
//!
//! `file` yields frames, `frame` finds their packets, and `analysis` hands each to the `flow` that
//! `table` keeps for its connection.

mod analysis;
mod file;
mod flow;
mod frame;
mod legacy;
mod management;
mod paths;
mod report;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod text;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::mem::{Discriminant, discriminant};
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;

use self::analysis::Analysis;
use self::file::{Item, Reader};
use self::report::{Event, Line, Summary};
use crate::{Failure, Status, output};

pub const HELP: &str = "\
Examples:
  rfx run --capture run.pcapng -- PROGRAM; rfx inspect run.pcapng
  tcpdump -i eth0 -U -w - udp port 4791 | rfx inspect -
  rfx inspect --json run.pcapng | jq 'select(.event == \"nak\")'

Exit status:
  0 if all was read; 1 if it holds no RoCE; 3 if it is damaged or cut short, and the rest was
  explained; 125 if it cannot be read";

/// How many events of each kind people are shown, unless they ask for all.
const SHOWN: u64 = 20;

#[derive(Debug, Default, Args)]
pub struct Options {
    /// A pcap or pcapng file, or - for standard input
    file: PathBuf,
    /// List every message, and more than the first 20 events of each other kind
    #[arg(long)]
    all: bool,
    /// Print a line of JSON for each event and connection, and one for the whole
    #[arg(long)]
    json: bool,
    /// Read frames whose ICRC is wrong, as it is where addresses were rewritten
    #[arg(long)]
    ignore_icrc: bool,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let name = &options.file;
    let unreadable = |error| {
        format!(
            "cannot read {name:?}: {error}; name a pcap or pcapng file, or pipe one to `rfx inspect -`"
        )
    };
    let input: Box<dyn Read> = match options.is_live() {
        true => Box::new(io::stdin().lock()),
        false => Box::new(BufReader::with_capacity(1 << 16, File::open(name).map_err(unreadable)?)),
    };
    let reader = Reader::new(input).map_err(unreadable)?;
    let mut ending = None;
    output::print(|out| explain(reader, options, out).map(|found| ending = Some(found)))?;
    match ending {
        Some((Summary { frames, .. }, Some(damage))) => Err(Status::Partial.because(format!(
            "cannot read {name:?} past frame {frames}: {damage}; the report ends there"
        ))),
        Some((Summary { roce: 0, too_short, unknown_link, .. }, None)) => {
            let remedy = match (too_short, unknown_link) {
                (1.., _) => "capture with a snap length of 128 or more",
                (_, 1..) => "capture Ethernet, Linux cooked or bare IP frames",
                _ => {
                    "tcpdump sees neither AF_XDP nor an RDMA NIC's frames, so use `rfx run --capture`"
                }
            };
            Err(Status::Negative.because(format!("{name:?} shows no RoCE; {remedy}")))
        }
        _ => Ok(()),
    }
}

impl Options {
    fn is_live(&self) -> bool {
        self.file.as_os_str() == "-"
    }
}

/// Returns the totals, and what stopped the reading if it was not the end.
fn explain(
    mut reader: Reader<impl Read>,
    options: &Options,
    out: &mut dyn Write,
) -> io::Result<(Summary, Option<io::Error>)> {
    let mut printer = Printer { options, out, seen: HashMap::new() };
    let (mut analysis, mut scratch) = (Analysis::default(), Vec::new());
    analysis.ignore_icrc = options.ignore_icrc;
    let damage = loop {
        match reader.next() {
            Ok(Some(Item::Frame(record))) => analysis.take(&record, &mut scratch),
            Ok(Some(Item::Remark(remark))) => analysis.note(remark),
            end => break end.err(),
        }
        analysis.lines.drain(..).try_for_each(|line| printer.print(&line))?;
    };
    analysis.close();
    analysis.lines.push(Line::Summary(analysis.summary.clone()));
    analysis.lines.iter().try_for_each(|line| printer.print(line))?;
    let omitted: u64 = printer.seen.values().map(|count| count.saturating_sub(SHOWN)).sum();
    if omitted > 0 {
        writeln!(out, "  events counted but not listed {omitted}: --all lists them")?;
    }
    Ok((analysis.summary, damage))
}

struct Printer<'a> {
    options: &'a Options,
    out: &'a mut dyn Write,
    seen: HashMap<Discriminant<Event>, u64>,
}

impl Printer<'_> {
    fn print(&mut self, line: &Line) -> io::Result<()> {
        #[derive(Serialize)]
        struct Versioned<'a> {
            version: u32,
            #[serde(flatten)]
            line: &'a Line,
        }

        if let (Line::Event(occurrence), false) = (line, self.options.all) {
            if let Event::Message { .. } = occurrence.event {
                return Ok(());
            }
            if !self.options.json {
                let seen = self.seen.entry(discriminant(&occurrence.event)).or_default();
                *seen += 1;
                if *seen > SHOWN {
                    return Ok(());
                }
            }
        }
        match self.options.json {
            true => output::json(self.out, &Versioned { version: 1, line })?,
            false => writeln!(self.out, "{line}")?,
        }
        if self.options.is_live() { self.out.flush() } else { Ok(()) }
    }
}
