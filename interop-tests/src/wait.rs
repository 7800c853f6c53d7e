//! Waiting on conditions, so that a loaded machine makes tests slower and not flaky.

use std::thread;
use std::time::{Duration, Instant};

/// How long the harness waits for something that should happen promptly.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Returns once `condition` holds, and panics naming `what` if that takes over [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let outcome = poll(PATIENCE, || condition().then_some(()));
    assert!(outcome.is_some(), "timed out waiting until {what}");
}

/// Tries `attempt` until it yields a value or `limit` has passed.
pub(crate) fn poll<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_micros(200);
    loop {
        let expired = Instant::now() >= deadline;
        let value = attempt();
        if value.is_some() || expired {
            return value;
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(10));
    }
}
