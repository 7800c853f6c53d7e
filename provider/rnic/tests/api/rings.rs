//! Many queue pairs share one peer's ring.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use rfx_rnic::{Config, Features};
use rfx_wire::{Frame, delivery};

use super::*;

const QUEUE_PAIRS: usize = 20;
const MANY: usize = QUEUE_PAIRS * 32;
const LEN: usize = 256 << 10;

fn wait_until(done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(Some(start.elapsed()) < PATIENCE);
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Returns how many data frames are sent towards a peer that has gone deaf, before any is given
/// up. It then hears again, and all must arrive.
fn unanswered_frames(extensions: Features) -> usize {
    let mut config = Config::default();
    config.extensions = extensions;
    let (deaf, frames) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let probed = Arc::new(AtomicUsize::new(0));
    let (is_deaf, count, probes) = (deaf.clone(), frames.clone(), probed.clone());
    let (left, right) = Device::pair_through(&config, move |frame, deliver| {
        let opcode = Frame::parse(frame).unwrap().packet.headers.bth.opcode;
        if !is_deaf.load(Relaxed) {
            deliver(frame);
        } else if opcode == delivery::STATUS {
            probes.fetch_add(1, Relaxed);
        } else if probes.load(Relaxed) < 3 && opcode != delivery::PADDED && frame.len() > 1000 {
            count.fetch_add(1, Relaxed);
        }
    })
    .unwrap();
    let pairs = [(); QUEUE_PAIRS].map(|()| Side::connect(&left, &right, CommitMode::Off));
    let agreed = |side: &Side| extensions.is_empty() || side.qp.extensions().is_some();
    wait_until(|| pairs.iter().all(|(a, b)| agreed(a) && agreed(b)));

    deaf.store(true, Relaxed);
    for (a, b) in &pairs {
        a.memory.write(0, &[7; LEN]).unwrap();
        a.qp.post(Work::write(a.memory.slice(..LEN), b.memory.remote(0))).unwrap();
    }
    wait_until(|| probed.load(Relaxed) >= 3 || frames.load(Relaxed) >= MANY);
    deaf.store(false, Relaxed);
    for (a, b) in &pairs {
        assert_eq!(a.completion().status, Status::Success);
        assert!(b.memory.to_vec(..LEN).unwrap() == [7; LEN]);
    }
    frames.load(Relaxed)
}

#[test]
fn together_they_stay_within_its_first_credit() {
    assert!((1..=32).contains(&unanswered_frames(Features::default())));
    assert!(unanswered_frames(Features::empty()) >= MANY);
}
