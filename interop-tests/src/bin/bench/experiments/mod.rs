//! The experiments, one to a file.

mod bandwidth;
mod bottleneck;
mod builds;
mod burst;
mod commit;
mod committed;
mod guests;
mod idle;
mod instructions;
mod jumbo;
mod latency;
mod local;
mod long_path;
mod loss;
mod one_sided;
mod orphans;
mod queue_pairs;
mod ranks;
mod sleeping;
mod small;
mod stat;
mod teardown;
mod threads;
mod udp;

use crate::lab::Lab;
use crate::row::Target;

/// Extensions must never do worse than standard frames. These bounds on a cost and on a rate leave
/// a tenth for noise.
const NO_SLOWER: Target = Target::AtMost(1.1);
const AS_FAST: Target = Target::AtLeast(0.9);
/// A bound on the cost of each item when there are four times as many. Quadratic work gives 4.
const LINEAR: Target = Target::AtMost(1.5);

pub const ALL: &[Experiment] = &[
    instructions::EXPERIMENT,
    bandwidth::SMALL_MTU,
    bandwidth::LARGE_MTU,
    latency::EXPERIMENT,
    one_sided::EXPERIMENT,
    small::EXPERIMENT,
    jumbo::EXPERIMENT,
    udp::EXPERIMENT,
    sleeping::EXPERIMENT,
    local::EXPERIMENT,
    commit::EXPERIMENT,
    committed::EXPERIMENT,
    queue_pairs::EXPERIMENT,
    loss::EXPERIMENT,
    bottleneck::EXPERIMENT,
    idle::EXPERIMENT,
    burst::EXPERIMENT,
    orphans::EXPERIMENT,
    long_path::EXPERIMENT,
    ranks::EXPERIMENT,
    threads::EXPERIMENT,
    teardown::EXPERIMENT,
    guests::EXPERIMENT,
    builds::EXPERIMENT,
    stat::EXPERIMENT,
];

#[derive(Debug)]
pub struct Experiment {
    pub name: &'static str,
    pub title: &'static str,
    /// It runs unless others are asked for.
    pub by_default: bool,
    /// Unless another number is asked for.
    pub rounds: u32,
    /// Sets up, and then calls [`Lab::rounds`].
    pub run: fn(&Lab),
}

impl Experiment {
    pub const fn new(name: &'static str, title: &'static str, run: fn(&Lab)) -> Self {
        Self { name, title, by_default: true, rounds: 7, run }
    }

    pub const fn rounds(self, rounds: u32) -> Self {
        Self { rounds, ..self }
    }

    pub const fn on_request(self) -> Self {
        Self { by_default: false, ..self }
    }
}
