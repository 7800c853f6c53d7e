//! A seeded simulation in virtual time.
//!
//! `RFX_SIM_RUNS` sets how many seeds each requester gets. `RFX_SIM_SEED` replays one, and prints
//! its plan and every packet.

mod excuses;
mod extensions;
mod ledger;
mod net;
mod node;
mod plan;
mod program;
mod saboteur;
mod world;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;

use self::ledger::{Checked, Harm};
use self::plan::{Peer, Plan};
use self::saboteur::Breach;
use self::world::World;
use crate::peers::Unknowns;

const RUNS: u64 = 2000;

/// The paths that every requester must take, and in how many of 1000 runs at the least.
const FLOORS: &[(&str, u64)] = &[
    ("all succeeded", 500),
    ("all succeeded after a second", 12),
    ("all succeeded both ways", 100),
    ("all succeeded in a storm", 30),
    ("ACK while holding", 300),
    ("NAK while holding", 5),
    ("RNR while holding", 50),
    ("result while holding", 150),
    ("frame refused: Icrc", 150),
    ("Committed", 450),
    ("published on commit", 50),
    ("changed under a READ", 30),
    ("Duplicate", 200),
    ("OutOfSequence", 250),
    ("Expired", 30),
    ("Rejected", 15),
    ("Destroy", 40),
    ("Kill", 15),
    ("Flushed", 20),
    ("RemoteAccess", 30),
    ("RemoteInvalidRequest", 30),
    ("RemoteOperation", 70),
    ("RetryExceeded", 70),
    ("RnrRetryExceeded", 15),
];

/// The same, between nodes that negotiate.
const EXTENDED_FLOORS: &[(&str, u64)] = &[
    ("all succeeded", 350),
    ("all succeeded in a storm", 15),
    ("all succeeded after a second", 10),
    ("nothing resent", 40),
    ("hello harmed", 250),
    ("sent: reflection", 150),
    ("sent: digest", 80),
    ("sent: delivery", 250),
    ("replied", 10),
    ("replied after a mishap", 20),
    ("rejected alone", 8),
    ("Rejected(2989)", 8),
    ("Dropped", 3),
    ("Expired", 20),
    ("NotHeld", 20),
    ("NoReflection", 20),
];

/// Returns the paths that the run took. `tail` is how many lines of its trace to print.
fn run(
    peer: Peer,
    extended: bool,
    seed: u64,
    breach: Option<Breach>,
    tail: usize,
) -> Checked<BTreeSet<String>> {
    let mut rng = Rng::with_seed(seed);
    let mut plan = Plan::draw(&mut rng, peer);
    if extended {
        plan.extend(&mut rng);
    }
    if seed % 3 == 2 {
        plan.stage();
    }
    let memory = [(); 2].map(|()| {
        let mut memory = vec![0; plan.memory];
        rng.fill(&mut memory[16..]);
        memory
    });
    let mut world = World::new(&plan, &memory, breach, rng);
    world.trace = (tail > 0).then(Vec::new);
    let result = catch_unwind(AssertUnwindSafe(|| world.run()));
    if let Some(trace) = world.trace {
        println!("{plan:?}\n{}", trace[trace.len().saturating_sub(tail)..].join("\n"));
    }
    result.unwrap_or_else(|panic| resume_unwind(panic)).map(|()| world.reached)
}

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn simulate(peer: Peer) {
    simulate_with(peer, false, FLOORS);
}

fn simulate_with(peer: Peer, extended: bool, floors: &[(&str, u64)]) {
    if let Some(seed) = setting("RFX_SIM_SEED") {
        println!("{:?}", run(peer, extended, seed, None, usize::MAX).unwrap());
        return;
    }
    let runs = setting("RFX_SIM_RUNS").unwrap_or(RUNS);
    let mut tally = BTreeMap::<String, u64>::new();
    for seed in 0..runs {
        let Ok(Ok(paths)) = catch_unwind(|| run(peer, extended, seed, None, 0)) else {
            let test = std::thread::current().name().unwrap_or("sim").to_owned();
            println!(
                "replay: RFX_SIM_SEED={seed} cargo test -p rfx-transport -- --nocapture {test}"
            );
            panic!("seed {seed}: {}", run(peer, extended, seed, None, 100).unwrap_err().what);
        };
        paths.into_iter().for_each(|path| *tally.entry(path).or_default() += 1);
    }
    println!("of {runs} runs against {peer:?}: {tally:?}");
    for &(path, floor) in floors {
        let count = tally.get(path).copied().unwrap_or(0);
        assert!(count >= runs / 1000 * floor, "only {count} of {runs} runs reached: {path}");
    }
}

fn connectx(repeated_ack_resets_timer: bool, accepts_rnr_for_write: bool) -> Peer {
    Peer::ConnectX(Unknowns { repeated_ack_resets_timer, accepts_rnr_for_write })
}

#[test]
fn against_rfx() {
    simulate(Peer::Rfx);
}

#[test]
fn against_rfx_with_any_extensions() {
    simulate_with(Peer::Rfx, true, EXTENDED_FLOORS);
}

#[test]
fn against_rxe_that_is_offered_extensions() {
    simulate_with(Peer::Rxe, true, FLOORS);
}

#[test]
fn against_rxe() {
    simulate(Peer::Rxe);
}

#[test]
fn against_connectx_at_its_best() {
    simulate(connectx(true, true));
}

#[test]
fn against_connectx_deaf_to_repeated_acks() {
    simulate(connectx(false, true));
}

#[test]
fn against_connectx_refusing_rnr_for_writes() {
    simulate(connectx(true, false));
}

#[test]
fn against_connectx_at_its_worst() {
    simulate(connectx(false, false));
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert_eq!(
            run(Peer::Rxe, false, seed, None, 0).unwrap(),
            run(Peer::Rxe, false, seed, None, 0).unwrap()
        );
    }
}

/// Some seed that passes with the honest responder must come to this harm with the breach.
fn assert_caught(breach: Breach, harm: Harm) {
    let harms =
        |seed| run(Peer::Rxe, false, seed, Some(breach), 0).is_err_and(|it| it.harm == harm);
    let seed =
        (0..10 * RUNS).find(|&seed| harms(seed) && run(Peer::Rxe, false, seed, None, 0).is_ok());
    assert!(seed.is_some(), "no run noticed a responder that {breach:?}");
}

#[test]
fn catches_a_breach_of_rule_1() {
    assert_caught(Breach::AcksTheHeldPsn, Harm::FalseSuccess);
    assert_caught(Breach::NaksBehindTheHeldPsn, Harm::FalseSuccess);
}

#[test]
fn catches_a_breach_of_rule_2() {
    assert_caught(Breach::AcksOnlyWholeMessages, Harm::NeedlessFailure);
}

#[test]
fn catches_a_breach_of_rule_3() {
    assert_caught(Breach::RepeatsNoAck, Harm::NeedlessFailure);
    assert_caught(Breach::AcksAResult, Harm::WrongBytes);
}

#[test]
fn catches_a_breach_of_rule_4() {
    assert_caught(Breach::SendsRnrToAnyPeer, Harm::NeedlessFailure);
    assert_caught(Breach::KeepsSendingSequenceNaks, Harm::NeedlessFailure);
}

#[test]
fn catches_a_breach_of_rule_5() {
    assert_caught(Breach::IgnoresDuplicates, Harm::NeedlessFailure);
    assert_caught(Breach::AcksOnlyOnce, Harm::Stuck);
}

#[test]
fn catches_a_breach_of_rule_6() {
    assert_caught(Breach::RejectsTheNextMessageToo, Harm::FalseSuccess);
}

#[test]
fn catches_a_breach_of_rule_7() {
    assert_caught(Breach::RejectsWhatWasSeen, Harm::FalseRejection);
    assert_caught(Breach::HoldsForEver, Harm::Stuck);
}

#[test]
fn catches_a_breach_of_rule_8() {
    assert_caught(Breach::LeavesTheAckBehind, Harm::NeedlessFailure);
    assert_caught(Breach::CommitsByHangingUp, Harm::FalseSuccess);
}
