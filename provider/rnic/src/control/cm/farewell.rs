//! Making sure that every peer hears of its disconnect before the device closes.
//!
//! A kernel goes on repeating a DREQ after its process has ended. Nothing outlives this device, so
//! it repeats them now, at a pace that a peer's queue can take.

use std::thread;
use std::time::{Duration, Instant};

use super::Qp1;
use crate::worker::Workers;

/// The waits before each repeat. They start anew whenever a peer has answered. Linux answers only
/// when its program does, which may be never.
const WAITS_MS: [u64; 4] = [5, 20, 100, 250];
/// How many DREQs leave together, and the pause after them.
const BATCH: usize = 32;
const PAUSE: Duration = Duration::from_micros(500);

impl Qp1 {
    /// Ends every connection and handshake, as a kernel does when a process exits. `on_progress` is
    /// called every millisecond or so, unless this is stuck.
    pub fn hang_up(&self, workers: &Workers, on_progress: &dyn Fn()) {
        let all = self.with(workers, |_, env| Vec::from_iter(env.ids.by_exchange.clone()));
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
        let (mut fewest, mut tries) = (count(), 0);
        while let Some(&wait) = WAITS_MS.get(tries) {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(wait) {
                if count() == 0 {
                    return;
                }
                pause(on_progress);
            }
            let unheard = self.with(workers, |manager, _| manager.unheard_disconnects().clone());
            tries = if unheard.len() < fewest { 0 } else { tries + 1 };
            fewest = fewest.min(unheard.len());
            for batch in Vec::from_iter(unheard).chunks(BATCH) {
                self.with(workers, |manager, env| {
                    batch.iter().for_each(|&id| manager.repeat_disconnect(env, id));
                });
                pause(on_progress);
            }
        }
    }
}

fn pause(on_progress: &dyn Fn()) {
    on_progress();
    thread::sleep(PAUSE);
}
