//! The experiments, one to a file.

mod bandwidth;
mod bottleneck;
mod builds;
mod commit;
mod guests;
mod idle;
mod instructions;
mod jumbo;
mod latency;
mod loss;
mod one_sided;
mod queue_pairs;
mod small;
mod stat;

use crate::lab::Lab;

pub const ALL: &[Experiment] = &[
    instructions::EXPERIMENT,
    bandwidth::SMALL_MTU,
    bandwidth::LARGE_MTU,
    latency::EXPERIMENT,
    one_sided::EXPERIMENT,
    small::EXPERIMENT,
    jumbo::EXPERIMENT,
    commit::EXPERIMENT,
    queue_pairs::EXPERIMENT,
    loss::EXPERIMENT,
    bottleneck::EXPERIMENT,
    idle::EXPERIMENT,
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
