//! Scripted exchanges between two rfx queue pairs, or between one and a modelled peer.

mod claims;
mod congestion;
mod delivery;
mod digests;
mod errors;
mod floor;
mod groups;
mod hold;
mod negotiation;
mod operations;
mod panics;
mod recovery;
mod reflection;
mod replies;
mod reuse;
mod rxe_stall;
mod services;
mod states;
mod verdicts;

/// What nearly every scenario names.
mod prelude {
    pub use rfx_transport::Status::*;
    pub use rfx_transport::*;
    pub use rfx_wire::{Nak, Operation, Syndrome};

    pub use crate::harness::Answer::{Ack, Rnr};
    pub use crate::harness::*;

    pub const SEND: SendOp = SendOp::Send { immediate: None };

    pub fn registered(buffers: &[Sge]) -> Data {
        Data::Registered(buffers.iter().copied().collect())
    }

    /// Runs a scenario in both modes that hold ACKs.
    pub fn in_both_modes(scenario: impl Fn(Pair)) {
        for mode in [CommitMode::Polled, CommitMode::Explicit] {
            println!("in {mode:?} mode");
            scenario(Pair::holding(mode));
        }
    }
}
