//! Sees to it that a message which the program has seen is acknowledged, even if it exits at once.
//!
//! Unless the program has promised to flush the device first, no ACK waits for a reply. That leaves
//! one gap: a thread places a batch of messages before it answers any, and another thread can see
//! them meanwhile. That other thread then sends the ACKs itself.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use rfx_link::sync::Mutex;
use rfx_wire::Qpn;
use smallvec::SmallVec;

use super::Engine;

#[derive(Debug, Default)]
pub(crate) struct OwedAcks {
    may_wait: AtomicBool,
    /// The queue pairs in the batches that are being taken in, and the thread that has each.
    unanswered: Mutex<Vec<(ThreadId, Qpn)>>,
    /// Mirrors `unanswered`. Whoever sees a message has taken a lock since this was set for it.
    any_unanswered: AtomicBool,
}

impl OwedAcks {
    #[inline]
    pub fn may_wait(&self) -> bool {
        self.may_wait.load(Relaxed)
    }

    pub fn let_wait(&self, allowed: bool) {
        self.may_wait.store(allowed, Relaxed);
    }

    /// This thread is about to give frames to `qpn`.
    #[inline]
    pub fn on_delivery(&self, qpn: Qpn) {
        if !self.may_wait() {
            self.change(|unanswered, thread| unanswered.push((thread, qpn)));
        }
    }

    /// This thread has answered its batch.
    #[inline]
    pub fn on_answer(&self) {
        if self.any_unanswered.load(Relaxed) {
            self.change(|unanswered, thread| unanswered.retain(|entry| entry.0 != thread));
        }
    }

    #[inline(never)]
    fn change(&self, change: impl FnOnce(&mut Vec<(ThreadId, Qpn)>, ThreadId)) {
        let unanswered = &mut *self.unanswered.lock();
        change(unanswered, thread::current().id());
        self.any_unanswered.store(!unanswered.is_empty(), Relaxed);
    }
}

impl Engine {
    /// Call it after reading what messages have brought, and before handing that to the program.
    #[inline]
    pub fn acknowledge_seen(&self) {
        if self.owed_acks.any_unanswered.load(Relaxed) && !self.is_inherited() {
            self.answer_for_other_threads();
        }
    }

    #[inline(never)]
    fn answer_for_other_threads(&self) {
        let unanswered: SmallVec<[Qpn; 16]> =
            self.owed_acks.unanswered.lock().iter().map(|entry| entry.1).collect();
        for qp in unanswered.into_iter().filter_map(|qpn| self.find_qp(qpn)) {
            qp.try_to_pay(self);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use crate::engine::rig::Side;
    use crate::{Features, Work};

    fn in_each_protocol(test: impl Fn(Side, Side)) {
        for extensions in [Features::empty(), Features::default()] {
            let (a, b) = Side::pair(extensions, 1);
            b.engine().owed_acks.let_wait(false);
            test(a, b);
        }
    }

    /// As a thread that loses its core before it has answered.
    fn take_in_without_answering(side: &Side) {
        let engine = side.engine();
        assert!(engine.take_in(&engine.lanes.wire, &mut None) > 0);
    }

    #[test]
    fn no_ack_waits_for_a_reply() {
        in_each_protocol(|a, b| {
            for _ in 0..100 {
                a.write_to(&b);
                b.completed();
                assert_eq!(a.completed(), 1);
                b.write_to(&a);
                a.take_in();
            }
        });
    }

    #[test]
    fn a_receive_is_acknowledged_before_a_poll_hands_it_over() {
        in_each_protocol(|a, b| {
            b.qps[0].post_receive(0, [b.memory.slice(..8)]).unwrap();
            a.qps[0].post(Work::send(b"x")).unwrap();
            take_in_without_answering(&b);
            assert_eq!(a.completed(), 0);
            assert_eq!((b.completed(), a.completed()), (1, 1));
        });
    }

    #[test]
    fn a_write_is_acknowledged_before_its_bytes_are_handed_over() {
        in_each_protocol(|a, b| {
            a.write_to(&b);
            take_in_without_answering(&b);
            assert_eq!(a.completed(), 0);
            assert_eq!(b.memory.to_vec(..1).unwrap(), b"x");
            assert_eq!(a.completed(), 1);
        });
    }
}
