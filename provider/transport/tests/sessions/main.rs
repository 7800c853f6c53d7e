//! Seeded runs of a message sender and its receiver. `RFX_SIM_RUNS` sets their number.

mod world;

use rfx_transport::session::{Action, Fate, Ledger, Limits, MessageId};
use rfx_wire::session::{Greeting, Label, Purpose};

use self::world::Depth;

#[test]
fn each_message_is_delivered_at_most_once_and_its_sender_learns_the_truth() {
    let runs = std::env::var("RFX_SIM_RUNS").map_or(3000, |runs| runs.parse().unwrap());
    let mut depth = Depth::empty();
    for seed in 0..runs {
        let mut random = fastrand::Rng::with_seed(seed);
        let run = std::panic::catch_unwind(move || world::run(1000, &mut |n| random.usize(..n)));
        depth |= run.unwrap_or_else(|_| panic!("seed {seed}"));
    }
    assert!(depth.is_all(), "{depth:?}");
}

#[test]
fn a_message_that_a_departed_sender_never_delivered_is_denied_for_good() {
    let mut ledger = Ledger::new(Limits::default());
    let label = |purpose, number| Label { purpose, open: 0, number };
    let greeting = |session, first| Greeting { session, first };
    let (mut gone, _) = ledger.open(greeting(1, 0), 1);
    ledger.on_arrival(&mut gone, (label(Purpose::Withdrawal, 0), &[]), ());
    ledger.close(gone);

    let (mut asker, _) = ledger.open(greeting(2, 0), 2);
    let id = MessageId { sender: 1, number: 1 }.to_bytes();
    let denied = Action::Answer((), Fate::NotReceived);
    assert_eq!(ledger.on_arrival(&mut asker, (label(Purpose::Question, 0), &id), ()), denied);
    let (mut back, _) = ledger.open(greeting(1, 1), 3);
    assert_eq!(ledger.on_arrival(&mut back, (label(Purpose::Message, 1), &[]), ()), denied);
}
