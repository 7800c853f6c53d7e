//! Hellos between two devices.

use std::time::{Duration, Instant};

use rfx_rnic::{Device, Features, QpOptions, QueuePair};

#[test]
fn thousands_that_connect_at_once_all_agree() {
    let (left, right) = Device::pair().unwrap();
    let [ours, theirs] = [left, right].map(|device| {
        let (domain, cq) = (device.protection_domain(), device.completion_queue(1).unwrap());
        let qps = (0..3000).map(|_| domain.queue_pair(&QpOptions::new(&cq, &cq)).unwrap());
        qps.collect::<Vec<QueuePair>>()
    });
    for (qp, peer) in ours.iter().zip(&theirs).chain(theirs.iter().zip(&ours)) {
        qp.connect(&peer.endpoint()).unwrap();
    }
    let start = Instant::now();
    while ours.iter().chain(&theirs).any(|qp| qp.extensions() != Some(Features::default())) {
        assert!(start.elapsed() < Duration::from_secs(30), "some never agreed");
        std::thread::sleep(Duration::from_millis(10));
    }
}
