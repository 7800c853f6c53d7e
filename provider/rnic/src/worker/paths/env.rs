//! What a path sees of its worker: the queue pairs, each behind its own guard against panics.

use std::hint::cold_path;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rfx_transport::{Counter, PathHost, QueuePair as Transport, Time};
use rfx_wire::Qpn;
use slotmap::SlotMap;

use crate::counters::Stat;
use crate::id_table::IdTable;
use crate::memory::Regions;
use crate::nic::Nic;
use crate::worker::routes::Panics;
use crate::worker::{QpEnv, QpGuard, QpKey, QpState, Resources};

/// While it is `RECEIVING`, the queue pairs are being given chunks, and will have to answer them.
pub(super) struct PathEnv<'a, const RECEIVING: bool> {
    pub qps: &'a mut SlotMap<QpKey, Box<QpState>>,
    pub by_number: &'a IdTable<QpKey>,
    pub worker: &'a mut Resources,
    pub nic: &'a Nic,
    pub regions: &'a Regions,
    pub panics: &'a mut Panics,
    pub now: Time,
}

impl<const RECEIVING: bool> PathHost for PathEnv<'_, RECEIVING> {
    type Host<'a> = QpEnv<'a>;

    #[inline(always)]
    fn visit<T>(
        &mut self,
        qpn: Qpn,
        work: impl FnOnce(&mut Transport, &mut QpEnv) -> T,
    ) -> Option<T> {
        let Some(&key) = self.by_number.get(qpn.get()).filter(|&&key| !self.has_panicked(key))
        else {
            cold_path();
            self.worker.counts.add(Stat::UnknownQp, RECEIVING.into());
            return None;
        };
        let state = &mut self.qps[key];
        let mut qp = QpGuard::new(state, self.worker, None, self.nic, self.regions, self.now);
        let result = catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || {
                if RECEIVING {
                    qp.answer_later();
                } else {
                    qp.begin_turn();
                }
                let result = work(qp.transport, &mut qp.env);
                if !RECEIVING {
                    qp.end_turn_on_path();
                }
                result
            },
        ));
        result
            .map_err(|panic| {
                cold_path();
                self.panics.qps.push(key);
                self.worker.callbacks.record(panic);
            })
            .ok()
    }

    #[inline]
    fn credit(&mut self) -> u16 {
        self.worker.credits.share()
    }

    fn count(&mut self, counter: Counter) {
        self.worker.counts.add(counter.into(), 1);
    }
}

impl<const RECEIVING: bool> PathEnv<'_, RECEIVING> {
    #[inline(always)]
    fn has_panicked(&self, key: QpKey) -> bool {
        !self.panics.qps.is_empty() && {
            cold_path();
            self.panics.qps.contains(&key)
        }
    }
}
