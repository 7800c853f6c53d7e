//! Splits incidents into populations, by the rule that docs/records.md states.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

use super::incident::Incident;

/// A cluster is less likely than this to be chance, allowing for all the candidates tried.
const CHANCE: f64 = 0.01;
/// Its odds are this many times the expected, so that a large count makes no cluster of a tilt.
const ODDS: f64 = 5.0;
/// It holds this share of the incidents.
const SHARE: f64 = 0.1;
/// A start date is told of a host's, peer's or driver's population if it holds this share.
const MOST: f64 = 0.9;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Dimension {
    Host,
    Peer,
    Driver,
    StartDate,
}

#[derive(Debug, Serialize)]
pub struct Cluster {
    pub on: Dimension,
    pub value: String,
    /// It holds `incidents` out of `of`, where an even spread would give it the share `expected`.
    pub incidents: usize,
    pub of: usize,
    pub expected: f64,
    /// At most how likely that is by chance.
    pub chance: f64,
    /// The machine at the other end of every one of them, which is as much to be suspected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub or: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pattern {
    Clustered,
    Spread,
    /// Even all on one host would not have been a cluster.
    Undecided,
}

#[derive(Debug)]
pub struct Population<'a> {
    pub incidents: Vec<&'a Incident<'a>>,
    pub pattern: Pattern,
    pub clusters: Vec<Cluster>,
}

/// What incidents could have been spread over: all that any record mentions.
#[derive(Debug)]
pub struct Fleet<'a> {
    /// Each host that left a record, and the drivers that it had.
    hosts: HashMap<&'a str, HashSet<&'a str>>,
    /// How many more hosts there are, which left none.
    quiet: usize,
    /// Hosts and peers.
    machines: usize,
    days: Vec<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Suspect<'a> {
    Machine(&'a str),
    Driver(&'a str),
    /// The first and the last.
    Days(u64, u64),
}

impl Suspect<'_> {
    fn covers(self, incident: &Incident) -> bool {
        match self {
            Self::Machine(name) => incident.machines().any(|machine| machine == name),
            Self::Driver(name) => incident.record.driver.as_deref() == Some(name),
            Self::Days(first, last) => (first..=last).contains(&incident.day()),
        }
    }
}

#[derive(Debug, Clone, Copy)]
struct Candidate<'a> {
    suspect: Suspect<'a>,
    count: usize,
    expected: f64,
}

type Incidents<'a> = Vec<&'a Incident<'a>>;

impl<'a> Fleet<'a> {
    pub fn new(incidents: &'a [Incident<'a>], size: usize) -> Self {
        let mut hosts = HashMap::<_, HashSet<_>>::new();
        for record in incidents.iter().flat_map(Incident::records) {
            hosts.entry(record.host.as_str()).or_default().extend(record.driver.as_deref());
        }
        let machines: HashSet<_> = incidents.iter().flat_map(Incident::machines).collect();
        let days: BTreeSet<_> = incidents.iter().map(Incident::day).collect();
        let (quiet, machines) = (size.saturating_sub(hosts.len()), machines.len().max(size));
        Self { hosts, quiet, machines, days: days.into_iter().collect() }
    }

    pub fn hosts(&self) -> usize {
        self.hosts.len() + self.quiet
    }

    /// The largest population comes first.
    pub fn populations(&self, incidents: &'a [Incident<'a>]) -> Vec<Population<'a>> {
        let mut by_cause = BTreeMap::<_, Incidents>::new();
        for incident in incidents {
            by_cause.entry(&incident.record.cause).or_default().push(incident);
        }
        let mut all: Vec<_> = by_cause.into_values().flat_map(|some| self.split(some)).collect();
        all.sort_by_key(|population| usize::MAX - population.incidents.len());
        all
    }

    /// Takes the strongest cluster off the incidents of one cause, for as long as there is one.
    fn split(&self, mut rest: Incidents<'a>) -> Vec<Population<'a>> {
        let (mut populations, mut taken) = (Vec::new(), Vec::new());
        while let Some((place, cluster)) = strongest(&self.places(&rest, &taken), &rest) {
            let incidents: Incidents = rest.extract_if(.., |it| place.covers(it)).collect();
            let date = strongest(&self.dates(&incidents), &incidents).map(|(_, date)| date);
            let date = date.filter(|date| date.incidents as f64 >= MOST * date.of as f64);
            let clusters = [cluster].into_iter().chain(date).collect();
            populations.push(Population { incidents, pattern: Pattern::Clustered, clusters });
            taken.push(place);
        }
        if let Some((days, cluster)) = strongest(&self.dates(&rest), &rest) {
            let (incidents, clusters) =
                (rest.extract_if(.., |it| days.covers(it)).collect(), vec![cluster]);
            populations.push(Population { incidents, pattern: Pattern::Clustered, clusters });
        }
        if !rest.is_empty() {
            let places = self.places(&rest, &taken);
            let is_host = |place: &&Candidate| match place.suspect {
                Suspect::Machine(name) => self.hosts.contains_key(name),
                _ => false,
            };
            let could_show = places.iter().filter(is_host).any(|&host| {
                chance(Candidate { count: rest.len(), ..host }, rest.len(), places.len()).is_some()
            });
            let pattern = if could_show { Pattern::Spread } else { Pattern::Undecided };
            populations.push(Population { incidents: rest, pattern, clusters: Vec::new() });
        }
        populations
    }

    /// The machines and drivers among `incidents`, in the fleet without those that were `taken`.
    fn places(&self, incidents: &Incidents<'a>, taken: &[Suspect]) -> Vec<Candidate<'a>> {
        let is_taken = |driver: &&str| taken.contains(&Suspect::Driver(driver));
        let left = self.hosts.iter().filter(|(host, drivers)| {
            !taken.contains(&Suspect::Machine(host))
                && (drivers.is_empty() || !drivers.iter().all(is_taken))
        });
        let hosts = (left.clone().count() + self.quiet) as f64;
        let drivers = tally(left.flat_map(|(_, all)| all.iter().copied().filter(|d| !is_taken(d))));
        let installed = drivers.values().sum::<usize>() as f64;

        // A host can be the end that made the record. Any machine but that one can be the other.
        let machines =
            self.machines - taken.iter().filter(|s| matches!(s, Suspect::Machine(_))).count();
        let with_peer = incidents.iter().filter(|it| it.machines().count() == 2).count();
        let (with_peer, machines) = (with_peer as f64 / incidents.len() as f64, machines as f64);
        let by_machine = tally(incidents.iter().flat_map(|it| it.machines()));
        let by_machine = by_machine.into_iter().map(|(name, count)| {
            let expected = if self.hosts.contains_key(name) {
                1.0 / hosts + with_peer / machines
            } else {
                with_peer / (machines - 1.0)
            };
            Candidate { suspect: Suspect::Machine(name), count, expected }
        });

        let uses =
            incidents.iter().filter_map(|it| Some((it.record.driver.as_deref()?, &it.record.host)));
        let users = tally(tally(uses.clone()).into_keys().map(|(driver, _)| driver));
        let by_driver = tally(uses.map(|(driver, _)| driver)).into_iter();
        // What happens on one host says nothing of its driver.
        let by_driver = by_driver.filter(|(name, _)| users[name] > 1).map(|(name, count)| {
            let expected = drivers.get(name).map_or(1.0, |&hosts| hosts as f64 / installed);
            Candidate { suspect: Suspect::Driver(name), count, expected }
        });
        by_machine.chain(by_driver).collect()
    }

    /// Each day of `incidents`: alone, and with all that follow up to their last.
    fn dates(&self, incidents: &Incidents<'a>) -> Vec<Candidate<'a>> {
        // Two days may be one hour around midnight.
        if self.days.len() < 3 {
            return Vec::new();
        }
        let by_day: BTreeMap<_, _> =
            tally(incidents.iter().map(|it| it.day())).into_iter().collect();
        let candidate = |first, last, count| {
            let days = self.days.partition_point(|&day| day <= last)
                - self.days.partition_point(|&day| day < first);
            let expected = days as f64 / self.days.len() as f64;
            Candidate { suspect: Suspect::Days(first, last), count, expected }
        };
        let (last, mut since) = (by_day.keys().last().copied().unwrap_or_default(), 0);
        let each = by_day.iter().rev().flat_map(|(&day, &count)| {
            since += count;
            [candidate(day, day, count), candidate(day, last, since)]
        });
        each.collect()
    }
}

fn tally<T: Hash + Eq>(items: impl Iterator<Item = T>) -> HashMap<T, usize> {
    let mut counts = HashMap::new();
    items.for_each(|item| *counts.entry(item).or_default() += 1);
    counts
}

/// The logarithm of Chernoff's bound on the chance that one of `tried` candidates gets so many of
/// `total` incidents, if that makes it a cluster.
fn chance(Candidate { count, expected, .. }: Candidate, total: usize, tried: usize) -> Option<f64> {
    let share = count as f64 / total as f64;
    let stands_out = share * (1.0 - expected) >= ODDS * expected * (1.0 - share);
    let term = |is: f64, due: f64| if is > 0.0 { is * (is / due).ln() } else { 0.0 };
    let divergence = term(share, expected) + term(1.0 - share, 1.0 - expected);
    let chance = (tried as f64).ln() - total as f64 * divergence;
    (expected < 1.0 && stands_out && share >= SHARE && chance < CHANCE.ln()).then_some(chance)
}

fn strongest<'a>(
    candidates: &[Candidate<'a>],
    among: &Incidents,
) -> Option<(Suspect<'a>, Cluster)> {
    let clusters =
        candidates.iter().filter_map(|&it| Some((chance(it, among.len(), candidates.len())?, it)));
    let (chance, Candidate { suspect, count, expected }) = clusters
        .min_by(|(a, one), (b, other)| a.total_cmp(b).then(one.suspect.cmp(&other.suspect)))?;
    let members = || among.iter().filter(|it| suspect.covers(it));
    let (on, value, or) = match suspect {
        Suspect::Machine(name) => {
            let own = members().filter(|it| it.records().any(|record| record.host == name)).count();
            let on = if 2 * own >= count { Dimension::Host } else { Dimension::Peer };
            let others =
                tally(members().flat_map(|it| it.machines()).filter(|&other| other != name));
            let or = others.into_iter().find(|&(_, times)| times == count);
            (on, name.to_owned(), or.map(|(other, _)| other.to_owned()))
        }
        Suspect::Driver(name) => (Dimension::Driver, name.to_owned(), None),
        Suspect::Days(first, _) => {
            let start = humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(first * 86_400));
            (Dimension::StartDate, format!("{:.10}", start.to_string()), None)
        }
    };
    let chance = chance.exp().max(1e-99);
    Some((suspect, Cluster { on, value, incidents: count, of: among.len(), expected, chance, or }))
}
