//! The results as text, Markdown and JSON.

use std::{fs, thread};

use serde_json::{Value, json};

use crate::lab::Outcome;
use crate::row::{Row, Sample, Spread};

const HEADINGS: [&str; 7] =
    ["Work", "Measured", "Baseline", "Ratio (range)", "Target", "CPU ns/B", "Rounds"];

#[derive(Debug)]
pub struct Report {
    machine: String,
    pub outcomes: Vec<Outcome>,
}

impl Report {
    pub fn new() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let (processors, kernel) = (read("/proc/cpuinfo"), read("/proc/sys/kernel/osrelease"));
        let model = processors.lines().find_map(|line| line.strip_prefix("model name\t: "));
        let (model, kernel) = (model.unwrap_or(std::env::consts::ARCH), kernel.trim());
        let cores = thread::available_parallelism().map_or(1, usize::from);
        Self { machine: format!("{cores} cores of {model}, Linux {kernel}"), outcomes: Vec::new() }
    }

    pub fn preamble(&self) -> String {
        format!("Medians on a veth pair, which is not a NIC. {}.", self.machine)
    }

    pub fn failed(&self) -> Vec<&str> {
        let failed = self.outcomes.iter().filter(|outcome| !outcome.failures.is_empty());
        failed.map(|outcome| outcome.experiment.name).collect()
    }

    pub fn summary(&self) -> String {
        let rows = self.outcomes.iter().flat_map(|outcome| &outcome.rows);
        let verdicts: Vec<_> = rows.filter_map(Row::is_met).collect();
        let met = verdicts.iter().filter(|&&met| met).count();
        let failed = match self.failed().join(", ") {
            names if names.is_empty() => names,
            names => format!(" FAILED: {names}."),
        };
        format!("{met} of {} targets met.{failed}", verdicts.len())
    }

    pub fn markdown(&self) -> String {
        let mut lines = vec![self.preamble()];
        for Outcome { experiment, rows, failures, .. } in &self.outcomes {
            lines.push(format!("\n### {} (`{}`)\n", experiment.title, experiment.name));
            lines.push(format!("| {} |\n|{}", HEADINGS.join(" | "), "---|".repeat(HEADINGS.len())));
            lines.extend(rows.iter().map(|row| format!("| {} |", cells(row).join(" | "))));
            lines.extend(failures.iter().map(|why| format!("\nFailed: {}", first_line(why))));
        }
        lines.join("\n") + "\n"
    }

    pub fn json(&self) -> Value {
        let experiments = self.outcomes.iter().map(|outcome| {
            json!({
                "name": outcome.experiment.name,
                "title": outcome.experiment.title,
                "seconds": outcome.took.as_secs_f64(),
                "failures": outcome.failures,
                "rows": Value::from_iter(outcome.rows.iter().map(row_json)),
            })
        });
        json!({ "version": 1, "machine": self.machine, "experiments": Value::from_iter(experiments) })
    }
}

pub fn text(Outcome { experiment, rows, failures, took }: &Outcome) -> String {
    let table: Vec<_> =
        [HEADINGS.map(String::from)].into_iter().chain(rows.iter().map(cells)).collect();
    let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max();
    let mut lines = vec![format!("{}: {} ({took:.0?})", experiment.name, experiment.title)];
    for row in &table {
        let pad = |(column, cell)| format!("  {cell:0$}", width(column).unwrap_or(0));
        lines.push(row.iter().enumerate().map(pad).collect::<String>().trim_end().into());
    }
    lines.extend(failures.iter().map(|why| format!("  FAILED: {}", first_line(why))));
    lines.join("\n")
}

/// With three significant digits, or all of those before the point.
pub fn number(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).min(4.0) };
    format!("{value:.*}", decimals as usize)
}

fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}

fn cells(row: &Row) -> [String; HEADINGS.len()] {
    let range = |spread: Spread| format!("({} to {})", number(spread.least), number(spread.most));
    let figure = |samples: &[Sample]| {
        let (Sample { who, unit, .. }, spread) = (samples.first()?, Spread::of_values(samples)?);
        // Where there is a ratio, its range says more.
        let shows_range = row.baseline.is_empty() && samples.len() > 1;
        let range = if shows_range { range(spread) } else { String::new() };
        Some(format!("{who}: {} {unit} {range}", number(spread.median)).trim_end().into())
    };
    let verdict = if row.is_met() == Some(true) { "met" } else { "MISSED" };
    let cpu = [&row.subject, &row.baseline].map(|samples| Spread::of_cpu(samples));
    [
        Some(row.work.clone()),
        figure(&row.subject),
        figure(&row.baseline),
        row.ratio().map(|ratio| format!("{} {}", number(ratio.median), range(ratio))),
        row.target.map(|target| format!("{target}: {verdict}")),
        match cpu.map(|spread| spread.map(|spread| number(spread.median))) {
            [Some(ours), Some(theirs)] => Some(format!("{ours} against {theirs}")),
            [ours, _] => ours,
        },
        Some(row.subject.len().to_string()),
    ]
    .map(Option::unwrap_or_default)
}

fn row_json(row: &Row) -> Value {
    let spread = |spread: Option<Spread>| {
        spread.map(|s| json!({ "least": s.least, "median": s.median, "most": s.most }))
    };
    let contender = |samples: &[Sample]| {
        samples.first().map(|first| {
            json!({
                "name": first.who,
                "unit": first.unit,
                "value": spread(Spread::of_values(samples)),
                "cpu_ns_per_byte": spread(Spread::of_cpu(samples)),
                "rounds": Value::from_iter(samples.iter().map(|sample| sample.value)),
            })
        })
    };
    json!({
        "work": row.work,
        "measured": contender(&row.subject),
        "baseline": contender(&row.baseline),
        "ratio": spread(row.ratio()),
        "target": row.target.map(|target| target.to_string()),
        "met": row.is_met(),
    })
}
