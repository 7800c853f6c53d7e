use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread;

use rfx_rnic::{
    Attributes, CommitMode, Device, Endpoint, Error, Kind, QpOptions, QueuePair, State, Status,
    Work,
};

use crate::{Side, join, pattern};

#[test]
fn one_sided_work_needs_no_call_by_the_target() {
    let (a, b) = Side::pair(CommitMode::Off);
    let bytes = pattern(1 << 19);
    a.memory.write(0, &bytes).unwrap();
    assert_eq!(a.run(Work::write(a.memory.slice(..1 << 19), b.memory.remote(3))), Status::Success);
    assert_eq!(a.run(Work::read(a.memory.slice(1 << 19..), b.memory.remote(3))), Status::Success);
    assert_eq!(a.memory.to_vec(1 << 19..).unwrap(), bytes);
}

#[test]
fn a_send_is_gathered_and_scattered_on_one_device() {
    let (device, _) = Device::pair().unwrap();
    let (a, b) = Side::connect(&device, &device, CommitMode::Off);
    a.memory.write(0, b"scattered").unwrap();
    b.qp.post_receive(7, [b.memory.slice(100..104), b.memory.slice(..50)]).unwrap();
    let work = Work::send_with_immediate([a.memory.slice(..2), a.memory.slice(2..9)], 42);
    assert_eq!(a.run(work), Status::Success);

    let done = b.completion();
    assert_eq!((done.id, done.kind, done.len, done.immediate), (7, Kind::Receive, 9, Some(42)));
    assert_eq!((done.qpn, done.peer_qpn), (b.qp.qpn(), a.qp.qpn()));
    assert_eq!(b.memory.to_vec(100..104).unwrap(), b"scat");
    assert_eq!(b.memory.to_vec(..5).unwrap(), b"tered");
}

#[test]
fn threads_that_share_queues_lose_no_atomic() {
    let (a, b) = Side::pair(CommitMode::Off);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..500 {
                    let add = Work::fetch_add(a.memory.slice(..8), b.memory.remote(8), 3);
                    assert_eq!(a.run(add), Status::Success);
                }
            });
        }
    });
    assert_eq!(b.memory.to_vec(8..16).unwrap(), 6000u64.to_ne_bytes());
}

#[test]
fn an_overrun_is_reported_and_the_lost_message_does_not_succeed() {
    let (left, right) = Device::pair().unwrap();
    let a = Side::new(&left);
    let cq = right.completion_queue(1).unwrap();
    let qp = right.protection_domain().queue_pair(&QpOptions::new(&cq, &cq)).unwrap();
    qp.connect(&a.qp.endpoint()).unwrap();
    a.qp.connect(&qp.endpoint()).unwrap();
    (0..2).for_each(|id| qp.post_receive(id, []).unwrap());

    assert_eq!(a.run(Work::send(b"")), Status::Success);
    assert_eq!(a.run(Work::send(b"")), Status::RemoteOperation);
    assert_eq!(cq.poll_one().unwrap().unwrap().id, 0);
    assert!(matches!(cq.poll_one(), Err(Error::Overrun)));
}

#[test]
fn a_refused_change_names_its_cause_and_changes_nothing() {
    let (device, _) = Device::pair().unwrap();
    let qp = Side::new(&device).qp;
    let mut changes = Attributes::default();
    changes.state = Some(State::Init);
    changes.port = Some(1);
    let error = qp.modify(&changes).unwrap_err();
    assert_eq!(error.to_string(), "Reset to Init needs access, pkey_index");
    assert_eq!((qp.state(), qp.query().port), (State::Reset, None));
    assert!(qp.post(Work::send(b"early")).is_err());
}

#[test]
fn a_queue_pair_connects_again_after_a_reset() {
    let (a, b) = Side::pair(CommitMode::Off);
    assert_eq!(a.run(Work::write(b"x", b.memory.remote(1 << 20))), Status::RemoteAccess);
    let mut reset = Attributes::default();
    reset.state = Some(State::Reset);
    for side in [&a, &b] {
        assert_eq!(side.qp.state(), State::Error);
        side.qp.modify(&reset).unwrap();
    }
    join(&a.qp, &b.qp);
    assert_eq!(a.run(Work::write(b"x", b.memory.remote(0))), Status::Success);
}

#[test]
fn a_peer_that_missed_a_reset_does_not_take_new_messages_for_duplicates() {
    let (a, b) = Side::pair(CommitMode::Off);
    assert_eq!(a.run(Work::write(b"old", b.memory.remote(0))), Status::Success);
    let mut reset = Attributes::default();
    reset.state = Some(State::Reset);
    a.qp.modify(&reset).unwrap();
    a.qp.connect(&b.qp.endpoint()).unwrap();
    assert_eq!(a.run(Work::write(b"new", b.memory.remote(0))), Status::RetryExceeded);
}

#[test]
fn gathered_requests_leave_though_their_sender_makes_no_further_call() {
    let (a, b) = Side::pair(CommitMode::Explicit);
    let post = |offset| a.qp.post(Work::write(b"x", b.memory.remote(offset))).unwrap();
    let mut held = Vec::new();
    for offset in 0..120 {
        // Polling has the background thread stand by, which is when requests are gathered.
        (0..100).for_each(|_| assert_eq!(a.cq.poll_one().unwrap(), None));
        post(offset);
        held.push(b.arrival());
    }
    rfx_rnic::Arrival::commit_all(held).unwrap();
    assert!((0..120).all(|_| a.completion().status == Status::Success));
}

#[test]
fn a_dropped_future_leaves_no_waker_behind() {
    struct Task;
    #[allow(unknown_lints, clippy::manual_noop_waker)]
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    let (a, _b) = Side::pair(CommitMode::Off);
    let task = Arc::new(Task);
    let poll = pin!(a.cq.next()).poll(&mut Context::from_waker(&Waker::from(task.clone())));
    assert!(poll.is_pending());
    assert_eq!(Arc::strong_count(&task), 1);
}

#[test]
fn an_endpoint_parses_back() {
    let (device, _) = Device::pair().unwrap();
    let endpoint = Side::new(&device).qp.endpoint();
    assert_eq!(format!("{endpoint}\n").parse::<Endpoint>().unwrap(), endpoint);
    for bad in ["", "192.0.2.1/1/2", "192.0.2.1/1000000/2/1024", "192.0.2.1/1/2/1000"] {
        assert!(bad.parse::<Endpoint>().is_err(), "{bad}");
    }
}

#[test]
fn a_reset_drops_only_its_own_completions() {
    let (a, _b) = Side::pair(CommitMode::Off);
    let other = a.domain.queue_pair(&QpOptions::new(&a.cq, &a.cq)).unwrap();
    other.connect(&other.endpoint()).unwrap();
    let enter = |qp: &QueuePair, state| {
        let mut change = Attributes::default();
        change.state = Some(state);
        qp.modify(&change).unwrap();
    };
    for (id, qp) in [(1, &a.qp), (2, &other)] {
        qp.post_receive(id, []).unwrap();
        enter(qp, State::Error);
    }
    enter(&a.qp, State::Reset);
    assert_eq!(a.completion().id, 2);
    assert_eq!(a.cq.poll_one().unwrap(), None);
}
