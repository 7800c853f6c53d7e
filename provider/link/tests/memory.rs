//! The in-memory links keep the promises of `Link`.

use std::os::fd::AsRawFd;
use std::thread;

use rfx_link::{Busy, Link, MemoryLink};

/// Queues one frame for each number, as far as there is room, and returns how many.
fn send(link: &Link, mut numbers: impl Iterator<Item = u32>) -> usize {
    link.tx(0).transmit(1, 4, usize::MAX, &mut |buffer| {
        buffer[..4].copy_from_slice(&numbers.next()?.to_be_bytes());
        Some(4)
    })
}

fn number(frame: &[u8]) -> u32 {
    u32::from_be_bytes(frame.try_into().unwrap())
}

fn drain(link: &Link) -> Vec<u32> {
    let mut numbers = Vec::new();
    while link.rx().receive(&mut |frame| numbers.push(number(frame))).unwrap() > 0 {}
    numbers
}

fn is_readable(link: &Link) -> bool {
    let fd = link.control().frame_descriptors()[0].as_raw_fd();
    let mut request = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: `request` is one writable entry.
    unsafe { libc::poll(&mut request, 1, 0) == 1 }
}

#[test]
fn a_pair_carries_frames_each_way() {
    let (left, right) = MemoryLink::pair().unwrap();
    assert_eq!((send(&left, 0..3), send(&right, 7..9)), (3, 2));
    assert_eq!((drain(&right), drain(&left)), (vec![0, 1, 2], vec![7, 8]));
}

#[test]
fn a_full_link_has_no_room_and_loses_nothing() {
    let link = MemoryLink::looped().unwrap();
    let capacity = send(&link, 0..1_000_000);
    assert!((1..1_000_000).contains(&capacity));
    assert_eq!(link.tx(0).transmit(1, 4, 1, &mut |_| panic!("there is no room")), 0);
    assert!(drain(&link).into_iter().eq(0..capacity as u32));
    assert_eq!(send(&link, 0..1_000_000), capacity);
}

#[test]
fn the_descriptor_is_readable_just_while_frames_wait() {
    let link = MemoryLink::looped().unwrap();
    assert!(!is_readable(&link));
    let mut waiting = send(&link, 0..200);
    while waiting > 0 {
        assert!(is_readable(&link));
        waiting -= link.rx().receive(&mut |_| {}).unwrap();
    }
    assert!(!is_readable(&link));
}

#[test]
fn deliver_may_transmit_and_a_busy_queue_is_skipped() {
    let link = MemoryLink::looped().unwrap();
    send(&link, 0..1);
    let received = link.rx().receive(&mut |_| {
        send(&link, 1..2);
        assert_eq!(link.rx().receive(&mut |_| {}), Err(Busy));
    });
    assert_eq!(received, Ok(1));
    assert_eq!(drain(&link), [1]);
}

#[test]
fn frames_for_a_dropped_end_vanish() {
    let (left, right) = MemoryLink::pair().unwrap();
    send(&left, 0..1_000_000);
    drop(right);
    assert_eq!(send(&left, 0..5000), 5000);
}

#[test]
fn order_holds_across_threads() {
    const COUNT: u32 = 50_000;
    let (left, right) = MemoryLink::pair().unwrap();
    let sender = thread::spawn(move || {
        let mut next = 0;
        while next < COUNT {
            next += send(&left, next..COUNT) as u32;
            thread::yield_now();
        }
    });
    let mut numbers = Vec::new();
    while !sender.is_finished() {
        numbers.extend(drain(&right));
        thread::yield_now();
    }
    numbers.extend(drain(&right));
    assert!(numbers.into_iter().eq(0..COUNT));
}
