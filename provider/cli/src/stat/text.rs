//! A survey, for people to read.

use std::io::{self, Write};

use anstyle::Style;
use rfx_rnic::stat::{Domain, Flow, Group, Rate, Snapshot};

use super::query::{Device, Survey, Unanswered};
use crate::words::counted;

pub const BOLD: Style = Style::new().bold();

/// More flows than this would not fit a screen with their domains.
const MOST_FLOWS: usize = 4;

/// What to show that is otherwise left out.
#[derive(Debug, Clone, Copy)]
pub struct Detail {
    pub zeros: bool,
    pub flows: bool,
}

pub fn write(out: &mut dyn Write, survey: &Survey, detail: Detail) -> io::Result<()> {
    for device in &survey.devices {
        write_device(out, device, detail)?;
    }
    write_absent(out, survey)
}

/// The devices that are not shown.
pub fn write_absent(out: &mut dyn Write, survey: &Survey) -> io::Result<()> {
    survey.unanswered.iter().try_for_each(|device| writeln!(out, "{}", excuse(device)))?;
    if survey.hidden > 0 {
        writeln!(out, "Not shown: {} of other users", counted(survey.hidden, "device"))?;
    }
    Ok(())
}

pub fn excuse(Unanswered { pid, problem }: &Unanswered) -> String {
    pid.map_or_else(|| problem.clone(), |pid| format!("process {pid}: {problem}"))
}

fn write_device(out: &mut dyn Write, device: &Device, detail: Detail) -> io::Result<()> {
    let Detail { zeros, flows } = detail;
    let Device { pid, snapshot, .. } = device;
    let Snapshot { program, interface, link, failed_queue_pairs: failed, .. } = snapshot;
    let qps = counted(snapshot.queue_pairs, "queue pair");
    writeln!(
        out,
        "{BOLD}{program} ({pid}){BOLD:#} on {interface}, {link} link: {qps}, {failed} in error"
    )?;
    writeln!(out, "  Sent      {}", rate(snapshot.sent))?;
    writeln!(out, "  Received  {}", rate(snapshot.received))?;
    if let Some(oldest) = snapshot.oldest_held_seconds {
        let held = counted(snapshot.held_messages as usize, "message");
        writeln!(out, "  Held      {held}, the oldest for {}", time(oldest))?;
    }
    if let Some(it) = snapshot.commit_latency {
        let [p50, p99, max] = [it.p50_seconds, it.p99_seconds, it.max_seconds].map(time);
        writeln!(out, "  Commits   after {p50} at the median, {p99} at 99%, {max} at most")?;
    }
    writeln!(out, "\n  {:<32}{:>16}{:>14}", "Counter", "total", "per second")?;
    for (name, count) in snapshot.counters.iter().filter(|(_, count)| zeros || count.total > 0) {
        writeln!(out, "  {name:<32}{:>16}{:>14}", count.total, figure(count.per_second))?;
    }
    let groups = groups(snapshot);
    if flows || groups.is_empty() {
        snapshot.flows.iter().try_for_each(|flow| write_flow(out, flow))?;
    }
    for group in groups {
        writeln!(out, "\n  {}: {}", members(group), rate(group.rate))?;
        writeln!(out, "  {BOLD}Limited by {}{BOLD:#}", limit(&group.limit))?;
    }
    if !flows && !groups.is_empty() {
        writeln!(out, "\n  --flows shows the busiest one by one")?;
    }
    writeln!(out)
}

/// None, if the flows are so few that they need no summing up.
pub fn groups(snapshot: &Snapshot) -> &[Group] {
    let flows = snapshot.groups.iter().map(|group| group.flows).fold(0, usize::saturating_add);
    if flows > MOST_FLOWS { &snapshot.groups } else { &[] }
}

pub fn members(group: &Group) -> String {
    let peers = if group.peers == 0 { "any peer".into() } else { counted(group.peers, "peer") };
    format!("{} {} {peers}", counted(group.flows, "flow"), way(&group.direction))
}

fn way(direction: &str) -> &'static str {
    if direction == "out" { "to" } else { "from" }
}

fn write_flow(out: &mut dyn Write, flow: &Flow) -> io::Result<()> {
    writeln!(out, "\n  {}: {}", ends(flow), rate(flow.rate))?;
    let (limit, share) = (limit(&flow.limit), 100.0 * flow.limit_share);
    writeln!(out, "  {BOLD}Limited by {limit}{BOLD:#} ({share:.0}% of the time)")?;
    let mut row = |name: &str, cells: [String; 5], mark| {
        let [credits, used, size, latency, bound] = cells;
        writeln!(out, "    {name:<17}{credits:>8}{used:>8}{size:>10}{latency:>10}{bound:>14}{mark}")
    };
    row("Domain", ["credits", "in use", "size", "latency", "bound"].map(String::from), "")?;
    for domain in &flow.domains {
        let Domain { name, credits, in_use, .. } = domain;
        let cells = [
            format!("{credits:.0}"),
            format!("{in_use:.1}"),
            or_dash(domain.bytes_per_credit.map(|bytes| scaled(bytes, "B"))),
            or_dash(domain.latency_seconds.map(time)),
            or_dash(domain.bound_bytes_per_second.map(bits)),
        ];
        row(name, cells, if *name == flow.limit { "  binds" } else { "" })?;
    }
    Ok(())
}

pub fn ends(flow: &Flow) -> String {
    let way = way(&flow.direction);
    let peer = flow.peer.map_or("any peer".into(), |peer| peer.to_string());
    format!("QP {:#08x} {way} {peer}", flow.qpn)
}

fn limit(name: &str) -> &str {
    match name {
        "send_queue" => "the send queue",
        "read_window" => "the READs and atomics that may be in flight",
        "network_window" => "the network window",
        "tx_ring" => "the TX ring",
        "peer_ring" => "the peer's receive ring",
        "commit_window" => "the commit window",
        "completion_queue" => "the completion queue",
        "pacer" => "no domain, but by the pacer: a rate limit, or congestion",
        "commits" => "this program's commits, which the sender waits for",
        "peer_commits" => "the peer's commits: it holds its ACKs until its program decides",
        "peer_receives" => "no domain, but by the peer, which has no receive posted",
        "cpu" => "no domain, but by this host's CPU: packets are ready, and all has room",
        "program" => "no domain, but by the program, which posts no more",
        "sender" => "no domain here, but by the sender or the network: look there",
        later => later,
    }
}

pub fn or_dash(text: Option<String>) -> String {
    text.unwrap_or_else(|| "-".into())
}

fn rate(Rate { bytes_per_second, messages_per_second }: Rate) -> String {
    format!("{}, {} messages/s", bits(bytes_per_second), figure(messages_per_second))
}

pub fn bits(bytes_per_second: f64) -> String {
    scaled(8.0 * bytes_per_second, "bit/s")
}

pub fn figure(value: f64) -> String {
    scaled(value, "").replace(' ', "")
}

fn scaled(value: f64, unit: &str) -> String {
    three_digits(value, &["", "k", "M", "G", "T"]) + unit
}

pub fn time(seconds: f64) -> String {
    three_digits(seconds * 1e9, &["ns", "µs", "ms", "s"])
}

/// Each of `units` is a thousand of the one before.
fn three_digits(value: f64, units: &[&str]) -> String {
    match units {
        [_, larger @ ..] if value >= 999.5 && !larger.is_empty() => {
            three_digits(value / 1e3, larger)
        }
        _ if value == 0.0 => format!("0 {}", units[0]),
        _ => {
            let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
            format!("{value:.decimals$} {}", units[0])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_have_three_digits_and_a_unit() {
        assert_eq!([0.0, 1.5, 999.6, 12_345.0].map(figure), ["0", "1.50", "1.00k", "12.3k"]);
        assert_eq!([2.5e-6, 0.1, 4000.0].map(time), ["2.50 µs", "100 ms", "4000 s"]);
        assert_eq!(bits(125e6), "1.00 Gbit/s");
    }
}
