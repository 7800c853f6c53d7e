//! A peer that is stopped is waited for, and no other is.

use std::time::Duration;

use rfx_interop::Pair;
use rfx_rnic::{Status, Work};

use crate::{LEN, Scene, filter_input, in_both_places};

/// Longer than the retries last, than a dead peer takes to be reported, and than the hold limit.
const STOP: Duration = Duration::from_millis(3500);

impl Scene {
    /// Starts to WRITE new bytes, and to READ them back.
    fn post_round_trip(&self) {
        let bytes = Vec::from_iter((0..LEN).map(|_| fastrand::u8(..)));
        self.memory.write(0, &bytes).unwrap();
        self.connections[0].post(Work::write(self.memory.slice(..LEN), self.remote)).unwrap();
        self.connections[0].post(Work::read(self.memory.slice(LEN..), self.remote)).unwrap();
    }

    #[track_caller]
    fn assert_waits(&self, time: Duration) {
        assert_eq!(self.cq.wait(Some(time)).unwrap(), None);
        assert!(!self.connections[0].is_closed());
    }
}

#[test]
fn work_waits_and_then_completes() {
    let run = |hosts: [&_; 2], flags: &[&str]| {
        let mut scene = Scene::new(hosts, flags, 1);
        scene.stop_peer();
        scene.post_round_trip();
        scene.assert_waits(STOP);
        scene.peer.signal(libc::SIGCONT);
        assert_eq!([scene.status(), scene.status()], [Status::Success; 2], "{flags:?}");
        assert!(scene.memory.to_vec(..LEN).unwrap() == scene.memory.to_vec(LEN..).unwrap());
    };
    in_both_places(|hosts| run(hosts, &[]));
    let Pair { a, b } = Pair::new();
    run([&a, &b], &["--link", "udp", "--extensions", "reflection"]);
}

#[test]
fn a_lost_syn_does_not_fail_it() {
    let Pair { a, b } = Pair::new();
    let mut scene = Scene::new([&a, &b], &[], 1);
    scene.assert_waits(Duration::from_secs(1));
    filter_input(&b, "tcp flags syn numgen inc mod 2 0 drop");
    scene.stop_peer();
    scene.post_round_trip();
    scene.assert_waits(Duration::from_secs(1));
}

#[test]
fn a_stop_does_not_count_against_the_hold_limit() {
    let Pair { a, b } = Pair::new();
    let mut scene = Scene::new([&a, &b], &["--commit", "polled"], 1);
    scene.connections[0].post(Work::send(b"held")).unwrap();
    scene.assert_waits(Duration::from_millis(200));
    scene.stop_peer();
    scene.assert_waits(STOP);
    scene.peer.signal(libc::SIGCONT);
    scene.assert_waits(Duration::from_millis(200));
    scene.peer.send_line("receive");
    assert_eq!(scene.status(), Status::Success);
}

#[test]
fn work_fails_once_the_stopped_peer_is_killed() {
    in_both_places(|hosts| {
        let mut scene = Scene::new(hosts, &[], 1);
        scene.stop_peer();
        scene.post_round_trip();
        scene.assert_waits(Duration::from_secs(1));
        scene.peer.kill();
        assert_ne!(scene.status(), Status::Success);
        scene.assert_all_close();
    });
}

#[test]
fn work_fails_if_the_host_is_unreachable_and_the_connection_closes() {
    let Pair { a, b } = Pair::new();
    let mut scene = Scene::new([&a, &b], &["--link", "udp"], 1);
    filter_input(&b, "drop");
    scene.stop_peer();
    scene.post_round_trip();
    assert_eq!(scene.status(), Status::RetryExceeded);
    // A keep-alive would take half a minute to find that out.
    assert!(scene.connections[0].wait_closed(Some(Duration::from_secs(10))));
}

#[test]
fn work_fails_if_the_process_runs_and_its_queue_pair_is_gone() {
    in_both_places(|hosts| {
        let mut scene = Scene::new(hosts, &[], 1);
        scene.stop_peer();
        scene.peer.signal(libc::SIGCONT);
        scene.peer.send_line("fail");
        scene.peer.wait_for_line("ready");
        scene.post_round_trip();
        assert_eq!(scene.status(), Status::RetryExceeded);
    });
}
