//! Making sure that every peer hears of its disconnect before the device closes.
//!
//! A kernel goes on repeating a DREQ after its process has ended. Nothing outlives this device, so
//! it repeats them now, at a pace that a peer's queue can take.

use std::thread;
use std::time::{Duration, Instant};

use super::Qp1;
use crate::worker::Workers;

/// The waits before each repeat. Linux answers only when its program does, which may be never.
const WAITS_MS: [u64; 4] = [5, 20, 100, 250];
/// The last wait is repeated while it brings answers, up to so many times.
const MORE_WAITS: usize = 8;
/// How many DREQs leave together, and the pause after them.
const BATCH: usize = 32;
const PAUSE: Duration = Duration::from_micros(500);

impl Qp1 {
    /// Ends every connection and handshake, as a kernel does when a process exits. `on_progress` is
    /// called every millisecond or so, unless this is stuck.
    pub fn hang_up(&self, workers: &Workers, on_progress: &dyn Fn()) {
        let all = self.with(workers, |_, env| {
            env.ids.is_leaving = true;
            Vec::from_iter(env.ids.by_exchange.clone())
        });
        for (index, batch) in all.chunks(BATCH).enumerate() {
            if index > 0 {
                pause(on_progress);
            }
            self.with(workers, |manager, env| {
                batch.iter().for_each(|&(id, key)| env.release(manager, id, key));
            });
        }
        self.await_dreps(workers, on_progress);
    }

    fn await_dreps(&self, workers: &Workers, on_progress: &dyn Fn()) {
        let count = || self.with(workers, |manager, _| manager.unheard_disconnects().len());
        let (mut before, last) = (usize::MAX, WAITS_MS[WAITS_MS.len() - 1]);
        for (round, wait) in WAITS_MS.into_iter().chain([last; MORE_WAITS]).enumerate() {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(wait) {
                if count() == 0 {
                    return;
                }
                pause(on_progress);
            }
            let unheard = self.with(workers, |manager, _| manager.unheard_disconnects().clone());
            let has_progress = unheard.len() < std::mem::replace(&mut before, unheard.len());
            for batch in Vec::from_iter(unheard).chunks(BATCH) {
                self.with(workers, |manager, env| {
                    batch.iter().for_each(|&id| manager.repeat_disconnect(env, id));
                });
                pause(on_progress);
            }
            if !has_progress && round + 1 >= WAITS_MS.len() {
                return;
            }
        }
    }
}

fn pause(on_progress: &dyn Fn()) {
    on_progress();
    thread::sleep(PAUSE);
}
