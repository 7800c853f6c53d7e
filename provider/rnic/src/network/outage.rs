//! While our own link is down no retry can succeed, so timers that run out wait for its return.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rfx_link::sync::Mutex;

use crate::counters::Stat;
use crate::engine::Engine;
use crate::qp::{Qp, Session};

#[derive(Default)]
pub(super) struct Outage {
    /// It changes under the lock.
    on: AtomicBool,
    /// Queue pairs whose timers have run out. Each sets no other until it is called.
    parked: Mutex<Vec<Arc<Qp>>>,
}

impl Outage {
    pub fn begin(&self) {
        let _parked = self.parked.lock();
        self.on.store(true, Relaxed);
    }

    fn park(&self, qp: &Arc<Qp>) -> bool {
        self.on.load(Relaxed) && {
            let mut parked = self.parked.lock();
            let still_on = self.on.load(Relaxed);
            parked.extend(still_on.then(|| qp.clone()));
            still_on
        }
    }
}

impl Engine {
    /// Answers a queue pair's timer. A peer's silence makes the monitor check the way to it.
    pub fn on_timer(&self, session: &mut Session) {
        if session.locked.next_hop.is_some() && self.network.outage.park(session.qp) {
            return;
        }
        let timeouts = self.stats.get(Stat::Timeout);
        session.on_timeout();
        if self.stats.get(Stat::Timeout) != timeouts
            && let Some(hop) = &session.locked.next_hop
        {
            self.network.doubt(hop);
        }
    }

    pub(super) fn end_outage(&self) {
        let outage = &self.network.outage;
        let parked = {
            let mut parked = outage.parked.lock();
            outage.on.store(false, Relaxed);
            std::mem::take(&mut *parked)
        };
        for qp in parked {
            qp.serve(self, self.now(), |session| session.on_timeout());
        }
        self.flush();
    }
}
