//! `rfx inspect`: explains a RoCE capture as it reads it, in bounded memory.
//!
//! `file` yields frames, `layers` finds their packets, `duplicates` drops those that were recorded
//! before, and `analysis` hands each other one to the `flow` that `table` keeps for its connection.

mod analysis;
mod duplicates;
mod file;
mod flow;
mod frame;
mod icrc;
mod layers;
mod legacy;
mod management;
mod offload;
mod paths;
mod report;
mod segments;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod unread;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::mem::{Discriminant, discriminant};
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;

use self::analysis::Analysis;
use self::file::{Item, Reader, compression};
use self::report::{Event, Line, Summary};
use self::unread::Unread;
use crate::{Failure, Status, output};

pub const HELP: &str = "\
Examples:
  rfx run --capture run.pcapng -- PROGRAM; rfx inspect run.pcapng
  tcpdump -i eth0 -U -w - udp | rfx inspect -
  rfx inspect --json run.pcapng | jq 'select(.event == \"nak\")'

Exit status:
  0 if all was read; 1 if it holds no RoCE; 3 if it is damaged or cut short, and the rest was
  explained; 125 if it cannot be read";

/// How many events of each kind people are shown, unless they ask for all.
const SHOWN: u64 = 20;

#[derive(Debug, Default, Args)]
pub struct Options {
    /// A pcap or pcapng file, which may be compressed, or - for standard input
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
    let input: Box<dyn BufRead> = match options.is_live() {
        true => Box::new(io::stdin().lock()),
        false => Box::new(BufReader::with_capacity(1 << 16, File::open(name).map_err(unreadable)?)),
    };
    let reader = compression::open(input).and_then(Reader::new).map_err(unreadable)?;
    let mut ending = None;
    output::print(|out| explain(reader, options, out).map(|found| ending = Some(found)))?;
    match ending {
        Some(Ending { summary: Summary { frames, .. }, damage: Some(damage), .. }) => {
            Err(Status::Partial.because(format!(
                "cannot read {name:?} past frame {frames}: {damage}; the report ends there"
            )))
        }
        Some(Ending { summary: Summary { roce: 0, too_short, .. }, unread, .. }) => {
            let unread = unread.filter(|&(_, count)| count >= too_short).map(|(what, _)| what);
            let holds = unread.map_or(String::new(), |what| format!(" but holds {what}"));
            let remedy = match (unread, too_short) {
                (Some(what), _) => what.remedy(),
                (_, 1..) => "capture with a snap length of 128 or more, and 256 in a tunnel",
                _ => {
                    "tcpdump sees neither AF_XDP nor an RDMA NIC's frames, so use `rfx run --capture`"
                }
            };
            Err(Status::Negative.because(format!("{name:?} shows no RoCE{holds}; {remedy}")))
        }
        _ => Ok(()),
    }
}

impl Options {
    fn is_live(&self) -> bool {
        self.file.as_os_str() == "-"
    }
}

struct Ending {
    summary: Summary,
    /// What stopped the reading, if that was not the end.
    damage: Option<io::Error>,
    /// The most frequent kind of frame that was not read, and its count.
    unread: Option<(Unread, u64)>,
}

fn explain(
    mut reader: Reader<impl Read>,
    options: &Options,
    out: &mut dyn Write,
) -> io::Result<Ending> {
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
    analysis.finish();
    analysis.lines.iter().try_for_each(|line| printer.print(line))?;
    let omitted: u64 = printer.seen.values().map(|count| count.saturating_sub(SHOWN)).sum();
    if omitted > 0 {
        writeln!(out, "  events counted but not listed {omitted}: --all lists them")?;
    }
    let unread = analysis.unread.into_iter().max_by_key(|&(_, count)| count);
    Ok(Ending { summary: analysis.summary, damage, unread })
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
