//! A panic inside the device fails the queue pair that it touched, and no other.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rfx_rnic::{CommitMode, Config, Device, Event, Features, Site, State, Status, Work};

use crate::Side;

#[test]
fn other_queue_pairs_and_their_timers_go_on() {
    // With extensions, both connections are on one path.
    let on_path = (Features::default(), Site::Placing);
    let bare = [Site::Sending, Site::Received, Site::Placing].map(|it| (Features::empty(), it));
    for (extensions, site) in bare.into_iter().chain([on_path]) {
        let mut config = Config::default();
        config.extensions = extensions;
        let (left, right) = Device::pair_through(&config, |frame, deliver| deliver(frame)).unwrap();
        let (a, b) = Side::connect(&left, &right, CommitMode::Off);
        let (c, d) = Side::connect(&left, &right, CommitMode::Polled);
        let (device, victim) = if site == Site::Sending { (&left, &a) } else { (&right, &b) };
        device.corrupt(site, |bytes| assert_ne!(bytes, b"fatal", "on purpose"));

        let post = || a.qp.post(Work::write(b"fatal", b.memory.remote(0))).unwrap();
        assert_eq!(catch_unwind(AssertUnwindSafe(post)).is_err(), site == Site::Sending);
        assert_ne!(a.completion().status, Status::Success);
        assert_eq!(
            (victim.qp.state(), victim.qp.failure()),
            (State::Error, Some(Event::InternalError))
        );

        assert_eq!(c.run(Work::write(b"fine", d.memory.remote(0))), Status::Success);
        // Nobody polls `d`, so only its device's thread can end this hold.
        d.qp.change_commit_settings(|it| it.hold_limit = Duration::from_millis(20)).unwrap();
        d.qp.post_receive(0, [d.memory.slice(..)]).unwrap();
        assert_eq!(c.run(Work::send(b"held")), Status::RemoteOperation);
    }
}

#[test]
fn work_that_is_posted_after_a_failure_is_flushed() {
    let (a, b) = Side::pair(CommitMode::Explicit);
    // Work that requires a commit waits for the hellos, and so travels in the delivery stream.
    a.qp.change_commit_settings(|it| it.require_commit = true).unwrap();
    let post = |offset| a.qp.post(Work::write(b"x", b.memory.remote(offset))).unwrap();
    (0..2).for_each(post);
    b.arrival().reject(1).unwrap();
    assert_eq!(a.completion().status, Status::RemoteOperation);
    post(2);
    assert_eq!([(); 2].map(|()| a.completion().status), [Status::Flushed; 2]);
}
