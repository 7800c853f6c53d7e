//! `rfx top`. It only prints, so however it ends, the terminal needs no repair.

use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::Instant;

use rfx_rnic::stat::Snapshot;

use super::query::{Device, Survey};
use super::text::{self, BOLD, bits, figure, or_dash, time};
use super::{Choice, conclude};
use crate::exit::Failure;
use crate::output;

const HELP: &str = "\
Columns:
  OUT, IN   The payload of the work that this end posts, and of the messages that it receives
  DROP/S    Frames dropped, for any reason: `rfx stat` tells them apart
  RETX/S    Packets and frames sent again
  CNP/S     Congestion notifications received
  HELD      Messages that await their commit; OLDEST is the first one's age
  COMMIT    The time from placing to commit, at 99%

Exit status:
  With --count, that of `rfx stat` for the last screen";

/// Watch running devices and their flows, until Ctrl-C
///
/// Each device has a row, the busiest first, and each of its flows a line that says what limits it.
/// Many flows are first summed up by their limits.
#[derive(Debug, clap::Args)]
#[command(after_long_help = HELP)]
pub struct Top {
    #[command(flatten)]
    choice: Choice,
    /// Stop after this many screens
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print each screen as one line of the JSON of `rfx stat`
    #[arg(long)]
    json: bool,
}

impl Top {
    pub fn run(self) -> Result<(), Failure> {
        for screen in 1.. {
            let start = Instant::now();
            let survey = self.choice.survey()?;
            let mut has_reader = false;
            output::print(|out| {
                if self.json { output::json(out, &survey) } else { draw(out, &survey) }?;
                out.flush().map(|()| has_reader = true)
            })?;
            if !has_reader || self.count == Some(screen) {
                return conclude(&survey);
            }
            thread::sleep(self.choice.interval.saturating_sub(start.elapsed()));
        }
        Ok(())
    }
}

fn draw(out: &mut dyn Write, survey: &Survey) -> io::Result<()> {
    let mut screen = Vec::new();
    write_rows(&mut screen, survey)?;
    let screen = String::from_utf8_lossy(&screen);
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_row > 1);
    match size.filter(|_| io::stdout().is_terminal()) {
        None => writeln!(out, "{screen}"),
        Some(size) => {
            // Straight out, since NO_COLOR would strip these too: clear, and wrap no line.
            let mut terminal = io::stdout().lock();
            write!(terminal, "\x1b[H\x1b[J\x1b[?7l")?;
            let mut lines = screen.lines().take(usize::from(size.ws_row) - 1);
            lines.try_for_each(|line| writeln!(out, "{line}"))?;
            out.flush()?;
            write!(terminal, "\x1b[?7h").and_then(|()| terminal.flush())
        }
    }
}

const HEADINGS: [&str; 11] =
    ["PID", "PROGRAM", "QPS", "OUT", "IN", "DROP/S", "RETX/S", "CNP/S", "HELD", "OLDEST", "COMMIT"];

fn row(
    [pid, program, qps, out, into, drops, again, cnps, held, oldest, commit]: [String; 11],
) -> String {
    format!(
        "{pid:>7} {program:<15.15} {qps:>5} {out:>11} {into:>11} {drops:>6} {again:>6} {cnps:>6} \
         {held:>5} {oldest:>8} {commit:>8}"
    )
}

fn write_rows(out: &mut dyn Write, survey: &Survey) -> io::Result<()> {
    writeln!(out, "{BOLD}{}{BOLD:#}", row(HEADINGS.map(String::from)))?;
    let traffic = |it: &Snapshot| it.sent.bytes_per_second + it.received.bytes_per_second;
    let mut devices: Vec<_> = survey.devices.iter().collect();
    devices.sort_by(|a, b| traffic(&b.snapshot).total_cmp(&traffic(&a.snapshot)));
    for device in &devices {
        writeln!(out, "{}", row(cells(device)))?;
    }
    text::write_absent(out, survey)?;

    let (mut groups, mut flows) = (Vec::new(), Vec::new());
    for Device { pid, snapshot, .. } in devices {
        let summed_up = text::groups(snapshot).iter();
        groups.extend(summed_up.map(|it| (pid, it.rate, &it.limit, text::members(it))));
        flows.extend(snapshot.flows.iter().map(|it| (pid, it.rate, &it.limit, text::ends(it))));
    }
    flows.sort_by(|(_, a, ..), (_, b, ..)| b.bytes_per_second.total_cmp(&a.bytes_per_second));
    writeln!(
        out,
        "\n{BOLD}{:>7} {:>11} {:>7}  {:<17} FLOW{BOLD:#}",
        "PID", "RATE", "MSG/S", "LIMIT"
    )?;
    groups.into_iter().chain(flows).try_for_each(|(pid, rate, limit, name)| {
        let (rate, messages) = (bits(rate.bytes_per_second), figure(rate.messages_per_second));
        writeln!(out, "{pid:>7} {rate:>11} {messages:>7}  {limit:<17} {name}")
    })
}

fn cells(Device { pid, snapshot, .. }: &Device) -> [String; 11] {
    let per_second = |prefixes: &[&str]| {
        let counters = snapshot.counters.iter();
        let chosen = counters.filter(|(name, _)| prefixes.iter().any(|it| name.starts_with(it)));
        figure(chosen.map(|(_, count)| count.per_second).sum())
    };
    [
        pid.to_string(),
        snapshot.program.clone(),
        snapshot.queue_pairs.to_string(),
        bits(snapshot.sent.bytes_per_second),
        bits(snapshot.received.bytes_per_second),
        per_second(&["dropped_"]),
        per_second(&["retransmitted_packets", "delivery_frames_repeated"]),
        per_second(&["cnps_received"]),
        snapshot.held_messages.to_string(),
        or_dash(snapshot.oldest_held_seconds.map(time)),
        or_dash(snapshot.commit_latency.map(|latency| time(latency.p99_seconds))),
    ]
}
