//! The one way in which the baselines report a ping-pong.

use std::time::Duration;

/// The median and p99 of half a round trip, as the benchmark reads them. `None` without samples.
pub fn summarize_round_trips(trips: &mut [Duration]) -> Option<String> {
    trips.sort_unstable();
    let count = trips.len();
    let at = |percent: usize| trips.get(count * percent / 100).map(|trip| trip.as_secs_f64() * 5e5);
    Some(format!("half_round_trip_us={:.3} p99_us={:.3} samples={count}", at(50)?, at(99)?))
}
