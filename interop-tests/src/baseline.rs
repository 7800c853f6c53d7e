//! What the benchmark's baseline programs share: how they start, fail and report a ping-pong.

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

/// Gives `run` the program's arguments, and prints its error after `name`.
pub fn run_baseline(
    name: &str,
    run: impl FnOnce(&[String]) -> Result<(), Box<dyn Error>>,
) -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match run(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{name}: {error}");
            ExitCode::FAILURE
        }
    }
}

/// The median and p99 of half a round trip, as the benchmark reads them. `None` without samples.
pub fn summarize_round_trips(trips: &mut [Duration]) -> Option<String> {
    trips.sort_unstable();
    let count = trips.len();
    let at = |percent: usize| trips.get(count * percent / 100).map(|trip| trip.as_secs_f64() * 5e5);
    Some(format!("half_round_trip_us={:.3} p99_us={:.3} samples={count}", at(50)?, at(99)?))
}
