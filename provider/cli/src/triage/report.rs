//! What triage found, as JSON and as text.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, Write};
use std::time::SystemTime;

use anstyle::Style;
use serde::Serialize;

use super::cluster::{Cluster, Dimension, Fleet, Pattern, Population};
use super::files::{Damage, Haul};
use super::incident::incidents;
use crate::words::counted;

#[derive(Debug, Serialize)]
pub struct Report {
    version: u32,
    pub records: usize,
    duplicates: usize,
    incidents: usize,
    hosts: usize,
    populations: Vec<Summary>,
    pub damaged: Vec<Damage>,
}

#[derive(Debug, Serialize)]
struct Summary {
    cause: String,
    explanation: String,
    incidents: usize,
    records: usize,
    hosts: usize,
    first: String,
    last: String,
    pattern: Pattern,
    clusters: Vec<Cluster>,
}

impl Report {
    /// The fleet has at least `size` hosts.
    pub fn new(Haul { mut records, damaged, duplicates, .. }: Haul, size: usize) -> Self {
        records.sort_by(|a, b| (a.time, &a.host).cmp(&(b.time, &b.host)));
        let incidents = incidents(&records);
        let fleet = Fleet::new(&incidents, size);
        Self {
            version: 1,
            records: records.len(),
            duplicates,
            incidents: incidents.len(),
            hosts: fleet.hosts(),
            populations: fleet.populations(&incidents).into_iter().map(Summary::new).collect(),
            damaged,
        }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { records, incidents, hosts, .. } = *self;
        write!(out, "{} of {}", counted(records, "record"), counted(incidents, "incident"))?;
        write!(out, " among {}", counted(hosts, "host"))?;
        writeln!(out, ": {}", counted(self.populations.len(), "population"))?;
        if self.duplicates > 0 {
            writeln!(out, "Left out {}", counted(self.duplicates, "duplicate"))?;
        }
        for (number, population) in (1..).zip(&self.populations) {
            population.write(out, number, hosts)?;
        }
        if !self.damaged.is_empty() {
            writeln!(out, "\n{BOLD}{} damaged{BOLD:#}", self.damaged.len())?;
        }
        self.damaged.iter().try_for_each(|it| writeln!(out, "   {}: {}", it.file, it.problem))
    }
}

const MOST_EXPLANATIONS: usize = 3;
const BOLD: Style = Style::new().bold();

impl Summary {
    fn new(Population { incidents, pattern, clusters }: Population) -> Self {
        let records = || incidents.iter().flat_map(|incident| incident.records());
        let times = || records().map(|record| record.time);
        let show = |time: Option<SystemTime>| {
            humantime::format_rfc3339_seconds(time.unwrap_or(SystemTime::UNIX_EPOCH)).to_string()
        };
        // One cause can be met in several ways, as a reject and a dropped arrival are.
        let ways: BTreeSet<_> = incidents.iter().map(|it| it.record.explanation.as_str()).collect();
        Self {
            cause: incidents[0].record.cause.clone(),
            explanation: Vec::from_iter(ways.into_iter().take(MOST_EXPLANATIONS)).join("; or "),
            incidents: incidents.len(),
            records: records().count(),
            hosts: records().map(|record| &record.host).collect::<HashSet<_>>().len(),
            first: show(times().min()),
            last: show(times().max()),
            pattern,
            clusters,
        }
    }

    fn write(&self, out: &mut dyn Write, number: usize, fleet: usize) -> io::Result<()> {
        let Self { cause, explanation, first, last, hosts, .. } = self;
        let incidents = counted(self.incidents, "incident");
        writeln!(out, "\n{BOLD}{number}. {cause}{BOLD:#}: {incidents}, {first} to {last}")?;
        writeln!(out, "   {explanation}")?;
        let reach = format!("{hosts} of {}", counted(fleet, "host"));
        match self.pattern {
            Pattern::Clustered => self.clusters.iter().try_for_each(|it| write_cluster(out, it)),
            Pattern::Spread => writeln!(
                out,
                "   {BOLD}Spread{BOLD:#} over {reach}: no host, peer, driver or date stands out"
            ),
            Pattern::Undecided => writeln!(
                out,
                "   {BOLD}Undecided{BOLD:#}: seen on {reach}, but there are too few incidents or \
                 hosts for one to stand out"
            ),
        }
    }
}

fn write_cluster(out: &mut dyn Write, cluster: &Cluster) -> io::Result<()> {
    let Cluster { value, incidents, of, expected, chance, .. } = cluster;
    let on = match cluster.on {
        Dimension::Host => "host",
        Dimension::Peer => "peer",
        Dimension::Driver => "driver",
        Dimension::StartDate => "start date",
    };
    let due = expected * *of as f64;
    writeln!(
        out,
        "   {BOLD}Clusters on {on} {value}{BOLD:#}: {incidents} of {of}, where an even spread \
         gives {due:.1} (chance at most {chance:.0e})"
    )?;
    match &cluster.or {
        Some(other) => writeln!(out, "   It may as well be {other}, the other end of every one"),
        None => Ok(()),
    }
}
