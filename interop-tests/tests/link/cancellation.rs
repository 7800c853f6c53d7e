//! No call on the data path acts on a pending `pthread_cancel`.

use std::ffi::c_int;

use rfx_interop::Pair;
use rfx_link::{Capture, Link, MemoryLink, XdpUse};

use super::end::*;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// A cancellation point in `work` aborts the process. The calling thread must be about to end.
fn with_cancellation_pending(work: impl FnOnce()) {
    const DISABLE: c_int = 1;
    // SAFETY: the request stays pending, and this thread ends without acting on it.
    unsafe { libc::pthread_cancel(libc::pthread_self()) };
    work();
    let mut state = DISABLE;
    // SAFETY: `state` is writable.
    unsafe { pthread_setcancelstate(DISABLE, &mut state) };
    assert_ne!(state, DISABLE, "cancellation was left turned off");
}

/// As [`assert_cross`], which sleeps, and so is a cancellation point.
fn cross(from: &Link, to: &Link, frames: &[Vec<u8>]) -> usize {
    queue(from, frames);
    from.tx(0).flush();
    let mut count = 0;
    for _ in 0..100_000 {
        to.control().attend();
        count += to.rx().receive(&mut |_| {}).unwrap();
        if count >= frames.len() {
            break;
        }
    }
    count
}

#[test]
fn frames_cross_every_link_while_they_are_captured_and_peers_come_and_go() {
    let Pair { a, b } = Pair::new();
    let path = std::env::temp_dir().join(format!("rfx-cancellation-{}", std::process::id()));
    let capture = Capture::open(&path, Capture::DEFAULT_LIMIT).unwrap();
    std::fs::remove_file(path).unwrap();
    let (mut fast, mut slow) = (device(&a, XdpUse::Required), device(&b, XdpUse::Never));
    capture.tap(&mut fast);
    capture.tap(&mut slow);
    // `slow` has yet to accept the connections of these two, and to notice that one has gone.
    let neighbour = device(&b, XdpUse::Never);
    drop(device(&b, XdpUse::Never));
    let memory = MemoryLink::looped().unwrap();

    let (xdp, packet) = (fast.xdp.as_ref().unwrap(), &slow.packet);
    let crossings: [(&Link, &Link, _); 5] = [
        (xdp, packet, frames_to(&b, &slow, 0..3, 64)),
        (packet, xdp, frames_to(&a, &fast, 0..3, 64)),
        (&slow.local, &neighbour.local, frames_to(&b, &neighbour, 0..3, 64)),
        (&slow.local, &slow.local, frames_to(&b, &slow, 0..3, 64)),
        (&memory, &memory, frames_for(&a, 0..3, 64)),
    ];
    let mut counts = [0; 5];
    b.enter(|| {
        with_cancellation_pending(|| {
            counts = crossings.map(|(from, to, frames)| cross(from, to, &frames));
        });
    });
    assert_eq!((counts, capture.stopped()), ([3; 5], None));
}
