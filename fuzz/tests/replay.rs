//! Replays the kept inputs, with no fuzzer.

use std::fs;
use std::path::Path;

use bitflags::Flags;
use rfx_fuzz::{cm, connection, delivery, frame, reflection, session, staging};

#[test]
fn frame_inputs_pass_and_reach_everything() {
    replay("frame", frame::run);
}

#[test]
fn connection_inputs_pass_and_reach_everything() {
    replay("connection", connection::run);
}

#[test]
fn cm_inputs_pass_and_reach_everything() {
    replay("cm", cm::run);
}

#[test]
fn reflection_inputs_pass_and_reach_everything() {
    replay("reflection", reflection::run);
}

/// Any bytes make a plausible run, so this needs no fuzzer.
#[test]
fn random_reflection_and_delivery_inputs_pass() {
    for seed in 0..5000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut input = vec![0; rng.usize(..400)];
        rng.fill(&mut input);
        println!("seed {seed}");
        reflection::run(&input);
        delivery::run(&input);
    }
}

#[test]
fn session_inputs_pass_and_reach_everything() {
    replay("session", session::run);
}

#[test]
fn staging_inputs_pass_and_reach_everything() {
    replay("staging", staging::run);
}

#[test]
fn delivery_inputs_pass_and_reach_everything() {
    replay("delivery", delivery::run);
}

fn replay<Depth: Flags + std::fmt::Debug>(target: &str, run: fn(&[u8]) -> Depth) {
    let mut missed = Depth::all();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs").join(target);
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        println!("{}", path.display());
        missed.remove(run(&fs::read(path).unwrap()));
    }
    assert!(missed.is_empty(), "no input reaches {missed:?}: renew the seeds, as README.md says");
}
