//! Every hand-off between the program's threads and the background thread, under loom, on the
//! real engine with the default configuration. A test plays the background thread one turn at a time, and instead of sleeping
//! checks that the sleep it chose would have ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Wake, Waker};
use std::time::Duration;

use loom::sync::atomic::AtomicU32;
use rfx_link::{Busy, Deliver, RxQueue};
use rfx_transport::Time;

use crate::api::engine_pair;
use crate::engine::Caller;
use crate::engine::background::Background;
use crate::nic::Sleep;
use crate::{
    Access, CommitMode, CompletionQueue, Device, MemoryRegion, ProtectionDomain, QpOptions,
    QueuePair, Status, Work,
};

/// After every timer.
const LATE: Time = Time(60_000_000_000);

/// Lets loom see that threads contend for the RX ring, and switch while one holds it.
struct Modelled(Arc<dyn RxQueue>, AtomicU32);

impl RxQueue for Modelled {
    fn has_frames(&self) -> bool {
        self.1.fetch_add(1, Relaxed);
        self.0.has_frames()
    }

    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        self.1.fetch_add(1, Relaxed);
        self.0.receive(&mut |frame| {
            self.1.fetch_add(1, Relaxed);
            deliver(frame);
        })
    }
}

struct Side {
    device: Device,
    domain: ProtectionDomain,
    cq: CompletionQueue,
    qp: QueuePair,
    memory: MemoryRegion,
}

impl Side {
    fn pair(mode: CommitMode) -> (Self, Self) {
        let (left, right) =
            engine_pair(|link| link.wrap_rx(|queue| Modelled(queue, AtomicU32::new(0)))).unwrap();
        let [a, b] = [left, right].map(|engine| {
            let device = Device::without_thread(engine);
            let (domain, cq) = (device.protection_domain(), device.completion_queue(64).unwrap());
            let qp = domain.queue_pair(&QpOptions::new(&cq, &cq)).unwrap();
            let memory = domain.allocate(64, Access::all()).unwrap();
            Self { device, domain, cq, qp, memory }
        });
        b.qp.set_commit_mode(mode).unwrap();
        a.qp.connect(&b.qp.endpoint()).unwrap();
        b.qp.connect(&a.qp.endpoint()).unwrap();
        while a.take_in() + b.take_in() > 0 {}
        for side in [&a, &b] {
            assert!(
                side.device.workers().inspect(side.qp.qp, |qp| qp.transport.is_streaming())
                    == Some(true)
            );
            // A hello's timer would stand in for the wake-ups that the tests look for.
            side.expire()();
            side.was_rung();
        }
        (a, b)
    }

    fn take_in(&self) -> usize {
        self.device.engine().progress(Caller::Background)
    }

    fn send_to(&self, peer: &Self, id: u64) {
        peer.qp.post_receive(id, [peer.memory.slice(..)]).unwrap();
        self.qp.post(Work::send(b"hello")).unwrap();
    }

    fn status(&self) -> Option<Status> {
        self.cq.poll_one().unwrap().map(|completion| completion.status)
    }

    fn was_rung(&self) -> bool {
        self.device.nic().thread.wakeup.clear()
    }

    /// One turn of the background thread, to race with.
    fn turn(&self) -> impl FnOnce() -> Option<Sleep> + use<> {
        let device = self.device.clone();
        move || Background::default().turn(device.engine())
    }

    fn expire(&self) -> impl FnOnce() + use<> {
        let device = self.device.clone();
        move || device.engine().run_timers(LATE, false)
    }

    /// A timer that ran a second late would be taken for a stop of the process.
    fn expire_hold(&self) -> impl FnOnce() + use<> {
        let (device, limit) = (self.device.clone(), Duration::from_millis(1));
        self.qp.change_commit_settings(|settings| settings.hold_limit = limit).unwrap();
        move || device.engine().run_timers(Time(0) + 2 * limit, false)
    }
}

fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

fn race<T: Send + 'static, U>(
    other: impl FnOnce() -> T + Send + 'static,
    this: impl FnOnce() -> U,
) -> (T, U) {
    let other = spawn(other);
    let this = this();
    (other.join().unwrap(), this)
}

/// Explores `test`, which returns which of two outcomes it saw. Both must turn up, or there was
/// no race to check.
fn model(test: fn() -> bool) {
    let seen = Arc::new([AtomicBool::new(false), AtomicBool::new(false)]);
    let record = seen.clone();
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.max_branches = 100_000;
    builder.check(move || record[usize::from(spawn(test).join().unwrap())].store(true, Relaxed));
    assert_eq!(seen.each_ref().map(|outcome| outcome.load(Relaxed)), [true, true]);
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_new_timer_is_never_slept_through() {
    model(|| {
        let (a, b) = Side::pair(CommitMode::Off);
        let (sleep, ()) = race(a.turn(), || a.send_to(&b, 1));
        let rung = a.was_rung();
        assert!(rung || sleep.unwrap().until.is_some());
        rung
    });
}

#[test]
fn the_rest_of_a_long_message_is_never_left_behind() {
    model(|| {
        let (a, b) = Side::pair(CommitMode::Off);
        a.send_to(&b, 1); // sets the timer, so that only the work itself can ring
        a.was_rung();
        let long = a.domain.allocate(33 * 4096, Access::empty()).unwrap();
        let post = || a.qp.post(Work::write(long.slice(..), b.memory.remote(0))).unwrap();
        let (sleep, ()) = race(a.turn(), post);
        let all_sent = !a.device.workers().hints(a.qp.qp.worker).has_turns();
        let soon = sleep.unwrap().until.is_some_and(|at| at <= Time(0) + Duration::from_millis(1));
        let rung = a.was_rung();
        assert!(all_sent || soon || rung);
        rung
    });
}

/// Two sides that have replied to each other for long enough that ACKs wait for replies.
fn in_conversation() -> (Side, Side) {
    let (a, b) = Side::pair(CommitMode::Off);
    for id in 0..20 {
        a.send_to(&b, id);
        while b.status().is_some() {}
        b.send_to(&a, id);
        while a.status().is_some() {}
    }
    while b.status().is_some() {}
    b.device.workers().with(b.qp.qp.worker, |worker| worker.send_delayed_acks(LATE));
    b.turn()(); // forgets how busy the program was
    b.device.nic().thread.program_waits(); // so that the thread chooses to watch
    b.was_rung();
    (a, b)
}

#[test]
fn a_deferred_ack_is_never_left_behind() {
    model(|| {
        let (a, b) = in_conversation();
        a.send_to(&b, 20);
        let (sleep, _) = race(b.turn(), || b.status());
        assert_eq!(a.status(), None);
        // The path's own timer for its report is later than this.
        let soon =
            sleep.unwrap().until.is_some_and(|at| at <= Time(0) + Duration::from_micros(100));
        assert!(soon || b.was_rung());
        soon
    });
}

#[test]
fn no_thread_is_woken_to_defer_the_ack_of_a_program_that_sleeps() {
    model(|| {
        let (a, b) = in_conversation();
        b.cq.arm(false, Waker::noop());
        a.send_to(&b, 20);
        let (_, polled) = race(b.turn(), || b.status());
        assert_eq!(a.status(), Some(Status::Success));
        polled.is_some()
    });
}

#[test]
fn a_write_that_the_program_has_read_is_acknowledged() {
    model(|| {
        let (a, b) = Side::pair(CommitMode::Off);
        b.device.nic().let_acks_wait(false);
        a.qp.post(Work::write(&[7], b.memory.remote(0))).unwrap();
        let (_, is_seen) = race(b.turn(), || {
            let is_seen = b.memory.to_vec(..1).unwrap() == [7];
            assert!(!is_seen || a.status() == Some(Status::Success));
            is_seen
        });
        is_seen
    });
}

#[test]
fn a_completion_is_either_polled_or_wakes_the_waiter() {
    model(|| {
        let (a, b) = Side::pair(CommitMode::Off);
        a.send_to(&b, 1);
        let woken = Arc::new(Flag::default());
        let (_, polled) = race(b.turn(), || {
            b.cq.arm(false, &Waker::from(woken.clone()));
            b.status()
        });
        assert!(polled == Some(Status::Success) || woken.0.load(Relaxed));
        polled.is_some()
    });
}

#[test]
fn an_arrival_is_either_polled_or_wakes_the_waiter() {
    model(|| {
        let (a, b) = Side::pair(CommitMode::Explicit);
        a.qp.post(Work::write(b"hello", b.memory.remote(0))).unwrap();
        let woken = Arc::new(Flag::default());
        let (_, polled) = race(b.turn(), || {
            b.cq.arm(true, &Waker::from(woken.clone()));
            b.cq.poll_arrival()
        });
        assert!(polled.is_some() || woken.0.load(Relaxed));
        polled.is_some()
    });
}

#[test]
fn the_thread_never_stands_by_for_a_program_that_went_to_sleep() {
    model(|| {
        let (a, _b) = Side::pair(CommitMode::Off);
        assert_eq!(a.status(), None);
        let (sleep, ()) = race(a.turn(), || a.cq.arm(false, Waker::noop()));
        let watching = sleep.unwrap().watching;
        assert!(watching || a.was_rung());
        watching
    });
}

#[test]
fn two_threads_deliver_each_message_once_and_in_order() {
    model(|| {
        let (a, b) = Side::pair(CommitMode::Polled);
        (1..=2).for_each(|id| a.send_to(&b, id));
        let mut ids = Vec::new();
        let (_, early) = race(b.turn(), || b.cq.poll(2, |done| ids.push(done.id)).unwrap());
        b.cq.poll(2, |done| ids.push(done.id)).unwrap();
        assert_eq!(ids, [1, 2]);
        assert_eq!(
            [0; 3].map(|_| a.status()),
            [Some(Status::Success), Some(Status::Success), None]
        );
        early > 0
    });
}

#[test]
fn expiry_and_hand_over_are_one_choice() {
    model(|| {
        let (a, b) = Side::pair(CommitMode::Polled);
        a.send_to(&b, 1);
        b.turn()();
        let ((), received) = race(b.expire_hold(), || b.status());
        match (received.unwrap(), a.status().unwrap()) {
            (Status::Success, Status::Success) => true,
            (Status::Flushed, Status::RemoteOperation) => false,
            split => panic!("the two sides disagree: {split:?}"),
        }
    });
}

#[test]
fn a_commit_that_races_expiry_tells_both_sides_the_same() {
    model(|| {
        let (a, b) = Side::pair(CommitMode::Explicit);
        a.qp.post(Work::write(b"hello", b.memory.remote(0))).unwrap();
        b.turn()();
        let ((), verdict) =
            race(b.expire_hold(), || b.cq.poll_arrival().map(|new| new.commit().is_ok()));
        let expected = match verdict {
            Some(true) => Status::Success,
            Some(false) => Status::RemoteInvalidRequest,
            None => Status::RemoteOperation,
        };
        assert_eq!(a.status(), Some(expected));
        verdict == Some(true)
    });
}

#[test]
#[allow(unsafe_code)]
fn memory_is_never_written_after_it_is_deregistered() {
    model(|| {
        let (a, b) = Side::pair(CommitMode::Off);
        let byte = std::sync::atomic::AtomicU8::new(0);
        // SAFETY: `byte` outlives the region, and is only ever reached atomically.
        let region = unsafe { b.domain.register(byte.as_ptr(), 1, 0, Access::all()) }.unwrap();
        a.qp.post(Work::write(&[7], region.remote(0))).unwrap();
        let (_, when_dropped) = race(b.turn(), || {
            drop(region);
            byte.load(Relaxed)
        });
        assert_eq!(byte.load(Relaxed), when_dropped);
        let written = when_dropped == 7;
        assert_eq!(a.status(), Some(if written { Status::Success } else { Status::RemoteAccess }));
        written
    });
}

#[test]
fn destroying_a_queue_pair_commits_nothing() {
    model(|| {
        let (a, b) = Side::pair(CommitMode::Polled);
        a.send_to(&b, 1);
        race(b.turn(), || drop(b.qp));
        let received = b.cq.poll_one().unwrap().map(|completion| completion.status);
        assert!(matches!(received, None | Some(Status::Flushed)));
        assert_eq!(a.status(), received.map(|_| Status::RemoteOperation));
        received.is_some()
    });
}

#[test]
fn the_thread_never_sleeps_through_the_close() {
    model(|| {
        let (a, _b) = Side::pair(CommitMode::Off);
        let (sleep, ()) = race(a.turn(), || a.device.nic().thread.stop());
        assert!(sleep.is_none() || a.was_rung() && a.turn()().is_none());
        sleep.is_none()
    });
}
