//! The program's code runs under no lock of the device's, and its panics harm nothing.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::time::Duration;

use rfx_rnic::{Access, CommitMode, Event, Remote, State, Status, Work};

use crate::{PATIENCE, Side};

fn with_wrong_key(side: &Side) -> Work {
    Work::write(b"lost", Remote { key: side.memory.key() ^ 1, ..side.memory.remote(0) })
}

/// Takes the lock of the queue pair, of the regions and of the completion queue.
fn use_everything(side: &Side) -> State {
    drop(side.domain.allocate(8, Access::all()).unwrap());
    side.cq.capacity();
    side.qp.state()
}

#[test]
fn a_handler_that_panics_causes_no_false_success() {
    let (a, b) = Side::pair(CommitMode::Off);
    b.qp.on_event(|event| panic!("on purpose: {event:?}"));
    a.qp.post(with_wrong_key(&b)).unwrap();
    a.qp.post(Work::write(b"next", b.memory.remote(8))).unwrap();
    assert_eq!([(); 2].map(|()| a.completion().status), [Status::RemoteAccess, Status::Flushed]);
    assert_eq!(b.qp.failure(), Some(Event::AccessViolation));
}

#[test]
fn a_handler_may_use_the_device() {
    let (a, b) = Side::pair(CommitMode::Off);
    let (b, (tell, told)) = (Arc::new(b), mpsc::channel());
    let side = Arc::downgrade(&b);
    b.qp.on_event(move |event| {
        tell.send((event, use_everything(&side.upgrade().unwrap()))).unwrap()
    });
    a.qp.post(with_wrong_key(&b)).unwrap();
    assert_eq!(told.recv_timeout(PATIENCE.unwrap()), Ok((Event::AccessViolation, State::Error)));
}

#[test]
fn a_waker_may_use_the_device_and_may_panic() {
    struct Meddling(Arc<Side>, mpsc::Sender<()>);

    impl Wake for Meddling {
        fn wake(self: Arc<Self>) {
            panic!("on purpose: {:?}", use_everything(&self.0));
        }
    }

    impl Drop for Meddling {
        fn drop(&mut self) {
            use_everything(&self.0);
            self.1.send(()).unwrap();
        }
    }

    let (a, b) = Side::pair(CommitMode::Off);
    let (b, (tell, dropped)) = (Arc::new(b), mpsc::channel());
    let waker = || Waker::from(Arc::new(Meddling(b.clone(), tell.clone())));
    b.cq.on_overrun(waker());
    b.cq.on_overrun(Waker::noop().clone());
    b.cq.arm(false, &waker());
    b.qp.post_receive(0, [b.memory.slice(..)]).unwrap();
    assert_eq!(a.run(Work::send(b"x")), Status::Success);
    (0..2).for_each(|_| dropped.recv_timeout(PATIENCE.unwrap()).unwrap());
    // Only `b`'s background thread can answer this.
    assert_eq!(a.run(Work::write(b"x", b.memory.remote(0))), Status::Success);
}

#[test]
fn a_batch_and_a_change_of_settings_may_use_the_device() {
    let (a, b) = Side::pair(CommitMode::Off);
    a.qp.post_batch(|batch| {
        batch.post(Work::write(b"x", b.memory.remote(0))).unwrap();
        use_everything(&a);
    });
    assert_eq!(a.completion().status, Status::Success);

    let hold_limit = Duration::from_secs(5);
    a.qp.change_commit_settings(|outer| {
        a.qp.change_commit_settings(|inner| inner.window = 7).unwrap();
        outer.hold_limit = hold_limit;
    })
    .unwrap();
    assert_eq!((a.qp.commit_settings().window, a.qp.commit_settings().hold_limit), (7, hold_limit));
    a.qp.change_congestion_settings(|outer| {
        a.qp.set_rate_limit(5000).unwrap();
        outer.ecn = false;
    })
    .unwrap();
    assert!(a.qp.congestion_settings().rate_limit_kbps == 5000 && !a.qp.congestion_settings().ecn);
}

#[test]
fn what_was_posted_before_a_batch_panicked_is_sent() {
    let (a, b) = Side::pair(CommitMode::Off);
    let fill = || {
        a.qp.post_batch(|batch| {
            batch.post(Work::write(b"x", b.memory.remote(0))).unwrap();
            panic!("on purpose");
        })
    };
    catch_unwind(AssertUnwindSafe(fill)).unwrap_err();
    assert_eq!((a.completion().status, a.qp.state()), (Status::Success, State::Rts));
}

#[test]
fn a_poll_that_panics_loses_no_later_completion() {
    let (a, b) = Side::pair(CommitMode::Off);
    for id in 0..3 {
        b.qp.post_receive(id, [b.memory.slice(..)]).unwrap();
        assert_eq!(a.run(Work::send(b"x")), Status::Success);
    }
    catch_unwind(AssertUnwindSafe(|| b.cq.poll(3, |_| panic!("on purpose")))).unwrap_err();
    assert_eq!([(); 2].map(|()| b.completion().id), [1, 2]);
}
