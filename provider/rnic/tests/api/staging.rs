use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rfx_rnic::limits::SNAPSHOT_BYTES;
use rfx_rnic::{
    Access, CommitMode, Config, Device, Error, Event, Features, Remote, Status, VerdictError,
    WindowType, Work,
};
use rfx_wire::{Frame, Operation};

use crate::{Side, pattern};

const LEN: usize = 10_000;

/// The first side's memory starts with a pattern, and the second's is staged.
fn staged(mode: CommitMode) -> (Side, Side) {
    let (a, b) = Side::pair(mode);
    a.memory.write(0, &pattern(LEN)).unwrap();
    b.memory.stage().unwrap();
    (a, b)
}

fn write(from: &Side, to: Remote) -> Work {
    Work::write(from.memory.slice(..LEN), to)
}

fn is_untouched(side: &Side) -> bool {
    side.memory.to_vec(..).unwrap().iter().all(|&byte| byte == 0)
}

#[test]
fn each_write_has_its_own_shadow_and_appears_with_its_commit() {
    let (a, b) = staged(CommitMode::Explicit);
    a.qp.post(write(&a, b.memory.remote(0))).unwrap();
    a.qp.post(Work::write(b"later", b.memory.remote(0))).unwrap();
    let [first, second] = [(); 2].map(|()| b.arrival());
    assert_eq!(first.staged().unwrap(), pattern(LEN));
    assert_eq!(second.to_vec().unwrap(), b"later");
    assert!(is_untouched(&b));

    first.commit().unwrap();
    assert_eq!(b.memory.to_vec(..LEN).unwrap(), pattern(LEN));
    second.commit().unwrap();
    assert_eq!(b.memory.to_vec(..6).unwrap(), b"later\x05");
    assert_eq!([(); 2].map(|()| a.completion().status), [Status::Success; 2]);
}

#[test]
fn a_rejected_write_leaves_the_region_untouched() {
    let (a, b) = staged(CommitMode::Explicit);
    a.qp.post(write(&a, b.memory.remote(0))).unwrap();
    b.arrival().reject(0).unwrap();
    assert_eq!(a.completion().status, Status::RemoteOperation);
    assert!(is_untouched(&b));
}

#[test]
fn an_expired_write_stays_readable_and_is_never_published() {
    let (a, b) = staged(CommitMode::Explicit);
    a.qp.post(write(&a, b.memory.remote(0))).unwrap();
    let arrival = b.arrival();
    b.qp.change_commit_settings(|it| it.hold_limit = Duration::from_millis(1)).unwrap();
    assert_eq!(a.completion().status, Status::RemoteInvalidRequest);
    assert_eq!(arrival.staged().unwrap(), pattern(LEN));
    assert!(matches!(arrival.commit(), Err(Error::Verdict(VerdictError::Void))));
    assert!(is_untouched(&b));
}

#[test]
fn other_modes_publish_on_the_last_packet() {
    for mode in [CommitMode::Off, CommitMode::Polled] {
        let (a, b) = staged(mode);
        assert_eq!(a.run(write(&a, b.memory.remote(0))), Status::Success);
        assert_eq!(b.memory.to_vec(..LEN).unwrap(), pattern(LEN));
    }
}

#[test]
fn writes_wait_for_shadow_memory_and_one_too_large_fails() {
    let (a, b) = staged(CommitMode::Explicit);
    b.qp.change_commit_settings(|it| it.shadow_limit = 2 * LEN as u32).unwrap();
    (0..3).for_each(|i| a.qp.post(write(&a, b.memory.remote(i * LEN))).unwrap());
    a.qp.post(Work::write(a.memory.slice(..=2 * LEN), b.memory.remote(0))).unwrap();
    let [first, second] = [(); 2].map(|()| b.arrival());
    assert!(b.cq.wait_arrival(Some(Duration::from_millis(100))).is_none());

    first.commit().unwrap();
    let third = b.arrival();
    second.commit().unwrap();
    third.commit().unwrap();
    let expected = [Status::Success, Status::Success, Status::Success, Status::RemoteOperation];
    assert_eq!([(); 4].map(|()| a.completion().status), expected);
    assert_eq!(b.qp.failure(), Some(Event::ShadowExhausted));
    assert_eq!(b.memory.to_vec(..3 * LEN).unwrap(), pattern(LEN).repeat(3));
}

#[test]
fn a_commit_fails_once_the_region_is_gone() {
    let (a, b) = Side::pair(CommitMode::Explicit);
    let region = b.domain.allocate(LEN, Access::all()).unwrap();
    region.stage().unwrap();
    a.qp.post(write(&a, region.remote(0))).unwrap();
    let (arrival, guard) = (b.arrival(), region.guard(..).unwrap());
    drop(region);
    assert_eq!(arrival.staged().unwrap().len(), LEN);
    assert!(matches!(arrival.commit(), Err(Error::Verdict(VerdictError::Void))));
    assert_eq!(a.completion().status, Status::RemoteAccess);
    assert!(matches!(guard.read(0, &mut [0]), Err(Error::BadAddress)));
}

#[test]
fn a_window_is_staged_with_its_region() {
    let (a, b) = staged(CommitMode::Explicit);
    let window = b.domain.window(WindowType::Two).unwrap();
    let (key, rights) = (window.key(), Access::REMOTE_WRITE | Access::REMOTE_READ);
    assert_eq!(b.run(Work::bind(key, b.memory.slice(8..8 + LEN), rights, false)), Status::Success);
    let through = Remote { key, ..b.memory.remote(8) };

    a.qp.post(write(&a, through)).unwrap();
    let arrival = b.arrival();
    assert!(is_untouched(&b));
    arrival.commit().unwrap();
    assert_eq!(a.completion().status, Status::Success);
    assert_eq!(a.run(Work::read(a.memory.slice(LEN..2 * LEN), through)), Status::Success);
    assert_eq!(a.memory.to_vec(LEN..2 * LEN).unwrap(), pattern(LEN));

    a.qp.post(Work::write(b"late", through)).unwrap();
    let arrival = b.arrival();
    assert_eq!(b.run(Work::invalidate(key)), Status::Success);
    assert!(arrival.commit().is_err());
    assert_eq!(a.completion().status, Status::RemoteAccess);
    assert_eq!(b.memory.to_vec(8..8 + LEN).unwrap(), pattern(LEN));
}

#[test]
fn a_guard_holds_its_range_still_and_blocks_nothing() {
    let (a, b) = staged(CommitMode::Explicit);
    assert!(a.memory.guard(..).is_err());
    let guard = b.memory.guard(..LEN + 8).unwrap();
    a.qp.post(write(&a, b.memory.remote(0))).unwrap();
    b.arrival().commit().unwrap();
    assert_eq!(a.completion().status, Status::Success);
    let add = Work::fetch_add(a.memory.slice(..8), b.memory.remote(LEN), 1);
    assert_eq!(a.run(add), Status::Success);

    let mut seen = [1; LEN + 8];
    guard.read(0, &mut seen).unwrap();
    assert_eq!(seen, [0; LEN + 8]);
    assert!(matches!(guard.read(1, &mut seen), Err(Error::Invalid(_))));
    assert_eq!(b.memory.to_vec(LEN..LEN + 8).unwrap(), 1u64.to_ne_bytes());
}

/// Each READ's second packet is lost until the region has changed.
#[test]
fn a_retried_read_gets_the_old_bytes_or_fails() {
    let (losing, lost) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicUsize::new(0)));
    let mut config = Config::default();
    config.extensions = Features::empty();
    let link = (losing.clone(), lost.clone());
    let (left, right) = Device::pair_through(&config, move |frame, deliver| {
        let (losing, lost) = &link;
        let operation = Frame::parse(frame).unwrap().packet.headers.bth.opcode.operation();
        if operation.is_some_and(|it| it.is_read_response() && it != Operation::ReadResponseFirst)
            && losing.load(Relaxed)
        {
            lost.fetch_add(1, Relaxed);
        } else {
            deliver(frame);
        }
    })
    .unwrap();
    let (a, b) = Side::connect(&left, &right, CommitMode::Off);
    let region = b.domain.allocate(SNAPSHOT_BYTES, Access::all()).unwrap();
    region.stage().unwrap();
    let read_across = |change: &dyn Fn()| {
        losing.store(true, Relaxed);
        lost.store(0, Relaxed);
        a.qp.post(Work::read(a.memory.slice(..8000), region.remote(0))).unwrap();
        while lost.load(Relaxed) == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        change();
        losing.store(false, Relaxed);
        a.completion().status
    };

    region.write(0, &[1; 8000]).unwrap();
    assert_eq!(read_across(&|| region.write(0, &[2; 8000]).unwrap()), Status::Success);
    assert_eq!(a.memory.to_vec(..8000).unwrap(), [1; 8000]);

    // This guard takes all the room for old bytes, but for its first piece.
    let guard = region.guard(..).unwrap();
    region.write(16 << 10, &vec![3; SNAPSHOT_BYTES - (16 << 10)]).unwrap();
    assert_eq!(read_across(&|| region.write(0, &[3; 8000]).unwrap()), Status::RetryExceeded);
    assert!(!a.memory.to_vec(..8000).unwrap().contains(&3));
    assert!(right.counters().get("staged_reads_refused") > Some(0));

    guard.read(0, &mut [0]).unwrap();
    let newer = region.guard(..1).unwrap();
    region.write(0, &[4]).unwrap();
    assert!(matches!(guard.read(0, &mut [0]), Err(Error::Stale)));
    newer.read(0, &mut [0]).unwrap();
}
