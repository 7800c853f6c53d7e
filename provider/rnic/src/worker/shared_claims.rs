//! The claims of all the queue pairs on one shared receive queue, and who is waiting for them.
//!
//! A place goes to those who want it in the order in which they asked. Otherwise the queue pair
//! that gives it up would take it again at once, and the others would run into their hold limit.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rfx_transport::{Claim, Claims};

use super::QpRef;
use crate::sync::Mutex;

#[derive(Debug, Default)]
pub(crate) struct SharedClaims {
    in_use: AtomicBool,
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
struct Table {
    claims: Claims,
    /// Oldest first, and each queue pair at most once.
    waiters: Vec<Waiter>,
}

#[derive(Debug)]
struct Waiter {
    qp: QpRef,
    wanted: Claim,
    /// It has been told that its place is free.
    called: bool,
}

impl SharedClaims {
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.in_use.load(Relaxed)
    }

    /// As [`Claims::exchange`]. If this returns false, `qp` is called once the place is free.
    /// `call` is given the waiters whose place this frees.
    pub fn exchange(
        &self,
        qp: QpRef,
        held: &mut Claim,
        wanted: Claim,
        call: impl FnMut(QpRef),
    ) -> bool {
        self.in_use.store(true, Relaxed);
        self.change(call, |table| {
            let place = table.waiters.iter().position(|waiter| waiter.qp == qp);
            let is_release = wanted.is_empty();
            // A message that has started must be able to end, or nobody's wait would.
            let may_go =
                !held.is_empty() || table.is_first(place.unwrap_or(table.waiters.len()), &wanted);
            let result = if may_go { table.claims.exchange(held, wanted) } else { Err(wanted) };
            let is_granted = result.is_ok();
            let waiter = result.err().map(|wanted| Waiter { qp, wanted, called: false });
            match (waiter, place) {
                (Some(waiter), Some(place)) => table.waiters[place] = waiter,
                (Some(waiter), None) => table.waiters.push(waiter),
                (None, Some(place)) if !is_release => drop(table.waiters.remove(place)),
                (None, _) => {}
            }
            is_granted
        })
    }

    pub fn is_awaited(&self, claim: &Claim) -> bool {
        let table = self.table.lock();
        !table.is_first(table.waiters.len(), claim)
    }

    /// `qp` no longer has a message that waits.
    pub fn stop_waiting(&self, qp: QpRef, call: impl FnMut(QpRef)) {
        self.change(call, |table| table.waiters.retain(|waiter| waiter.qp != qp));
    }

    fn change<T>(&self, call: impl FnMut(QpRef), change: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = self.table.lock();
        let result = change(&mut table);
        table.call_waiters(call);
        result
    }
}

impl Table {
    /// Whether none of the first so many waiters wants part of `wanted`.
    fn is_first(&self, ahead: usize, wanted: &Claim) -> bool {
        !self.waiters[..ahead].iter().any(|waiter| waiter.wanted.conflicts_with(wanted))
    }

    fn call_waiters(&mut self, mut call: impl FnMut(QpRef)) {
        for place in 0..self.waiters.len() {
            let Waiter { qp, wanted, called: false } = &self.waiters[place] else { continue };
            if self.claims.is_free(wanted) && self.is_first(place, wanted) {
                call(*qp);
                self.waiters[place].called = true;
            }
        }
    }
}
