//! Seeded runs of a message sender and its receiver. `RFX_SIM_RUNS` sets their number.

mod world;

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
