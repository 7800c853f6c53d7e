//! Many queue pairs share one peer's ring.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use rfx_rnic::{Config, Features};
use rfx_wire::{Frame, delivery};

use super::*;

const QUEUE_PAIRS: usize = 8;
const MANY: usize = QUEUE_PAIRS * 32;
const LEN: usize = 128 << 10;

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
        let frames_so_far = count.load(Relaxed);
        if !is_deaf.load(Relaxed) {
            deliver(frame);
        } else if opcode == delivery::STATUS && frames_so_far > 0 {
            probes.fetch_add(1, Relaxed);
        } else if probes.load(Relaxed) < 3 && opcode != delivery::PADDED && frame.len() > 1000 {
            count.fetch_add(1, Relaxed);
        }
    })
    .unwrap();
    // Queue pairs that share a completion queue share a worker, and so a path.
    let (a, b) = (Side::new(&left), Side::new(&right));
    let add = |side: &Side| side.domain.queue_pair(&QpOptions::new(&side.cq, &side.cq)).unwrap();
    let pairs = [(); QUEUE_PAIRS].map(|()| (add(&a), add(&b)));
    pairs.iter().for_each(|(near, far)| join(near, far));
    let write = |index: usize, len: usize| {
        pairs[index]
            .0
            .post(Work::write(a.memory.slice(..len), b.memory.remote(index * len)))
            .unwrap();
    };
    let complete = || assert!(pairs.iter().all(|_| a.completion().status == Status::Success));
    // Streams start with the last of five hellos, which three round trips leave time for.
    for _ in 0..3 {
        (0..QUEUE_PAIRS).for_each(|index| write(index, 1));
        complete();
    }

    deaf.store(true, Relaxed);
    a.memory.write(0, &[7; LEN]).unwrap();
    (0..QUEUE_PAIRS).for_each(|index| write(index, LEN));
    wait_until(|| probed.load(Relaxed) >= 3 || frames.load(Relaxed) >= MANY);
    deaf.store(false, Relaxed);
    complete();
    assert!(b.memory.to_vec(..QUEUE_PAIRS * LEN).unwrap().iter().all(|&byte| byte == 7));
    frames.load(Relaxed)
}

#[test]
fn together_they_stay_within_the_first_window() {
    assert!((1..=32).contains(&unanswered_frames(Features::default())));
    assert!(unanswered_frames(Features::empty()) >= MANY);
}
