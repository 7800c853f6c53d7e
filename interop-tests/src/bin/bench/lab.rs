//! What an experiment works with: the veth pair, rounds, and a place for its figures.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rfx_interop::{IFACE, Pair};

use crate::experiments::Experiment;
use crate::row::{Row, Sample, Target};

/// After this many, an experiment's remaining rounds are not tried.
const MAX_FAILURES: usize = 2;

#[derive(Debug)]
pub struct Outcome {
    pub experiment: &'static Experiment,
    pub rows: Vec<Row>,
    pub failures: Vec<String>,
    pub took: Duration,
}

/// Whatever goes wrong in an experiment is a panic, which costs only the round that it ends.
#[derive(Debug)]
pub struct Lab {
    /// The directory of another build of rfx.
    pub against: Option<PathBuf>,
    shrink: u32,
    pair: Pair,
    rounds: u32,
    round: Cell<u32>,
    rows: RefCell<Vec<Row>>,
    failures: RefCell<Vec<String>>,
}

impl Lab {
    pub fn new(against: Option<PathBuf>, shrink: u32) -> Self {
        let (round, rows, failures) = Default::default();
        Self { against, shrink, pair: Pair::new(), rounds: 0, round, rows, failures }
    }

    pub fn run(&mut self, experiment: &'static Experiment, rounds: u32) -> Outcome {
        let start = Instant::now();
        self.rounds = rounds;
        self.attempt(|| (experiment.run)(self));
        let (rows, failures) = (self.rows.take(), self.failures.take());
        Outcome { experiment, rows, failures, took: start.elapsed() }
    }

    /// The one veth pair, with its MTU set to `mtu`.
    pub fn pair(&self, mtu: u32) -> &Pair {
        for host in [&self.pair.a, &self.pair.b] {
            host.ip(&format!("link set {IFACE} mtu {mtu}"));
        }
        &self.pair
    }

    /// How many queue pairs, processes or threads to use where an experiment calls for `full`.
    pub fn size(&self, full: u32) -> u32 {
        full.div_ceil(self.shrink)
    }

    /// Calls `round` once for each round.
    pub fn rounds(&self, mut round: impl FnMut()) {
        for number in 0..self.rounds {
            if self.failures.borrow().len() < MAX_FAILURES {
                self.round.set(number);
                self.attempt(&mut round);
            }
        }
    }

    /// Makes the runs one after another: backwards in every other round, so that drift favours
    /// none. Put a baseline between the runs that it is compared with.
    pub fn in_turn<T, const N: usize>(&self, mut runs: [&dyn Fn() -> T; N]) -> [T; N] {
        if self.round.get().is_multiple_of(2) {
            return runs.map(|run| run());
        }
        runs.reverse();
        let mut results = runs.map(|run| run());
        results.reverse();
        results
    }

    /// Adds this round's two figures to the row for `work` and these contenders.
    pub fn compare(&self, work: &str, subject: Sample, baseline: Sample, target: Option<Target>) {
        assert!(subject.unit == baseline.unit && baseline.value > 0.0, "{work}: {baseline:?}");
        self.add(work, subject, Some(baseline), target);
    }

    /// Adds a figure that has no baseline.
    pub fn note(&self, work: &str, subject: Sample, target: Option<Target>) {
        self.add(work, subject, None, target);
    }

    fn add(&self, work: &str, subject: Sample, baseline: Option<Sample>, target: Option<Target>) {
        let mut rows = self.rows.borrow_mut();
        let wanted = (work, subject.who, baseline.map(|sample| sample.who));
        let known = rows.iter_mut().find(|row| {
            (&*row.work, row.subject[0].who, row.baseline.first().map(|s| s.who)) == wanted
        });
        if let Some(row) = known {
            row.subject.push(subject);
            row.baseline.extend(baseline);
        } else {
            let baseline = Vec::from_iter(baseline);
            rows.push(Row { work: work.into(), target, subject: vec![subject], baseline });
        }
    }

    fn attempt(&self, work: impl FnOnce()) {
        if let Err(cause) = panic::catch_unwind(AssertUnwindSafe(work)) {
            let text = cause.downcast_ref::<String>().map(String::as_str);
            let text = text.or_else(|| cause.downcast_ref().copied()).unwrap_or("a panic");
            self.failures.borrow_mut().push(text.into());
        }
    }
}
