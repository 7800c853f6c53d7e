//! Buffers that move into a request, and come back with its completion.

use std::collections::HashMap;

use rfx_rnic::{
    Access, Attributes, BufferQueue, CommitMode, Device, Error, MemoryRegion, QueuePair, Returned,
    State, Status, Work,
};

use crate::{PATIENCE, join, pattern};

struct End {
    queue: BufferQueue,
    qp: QueuePair,
    memory: MemoryRegion,
}

fn ends(capacity: u32) -> [End; 2] {
    let [a, b] = <[_; 2]>::from(Device::pair().unwrap()).map(|device| {
        let domain = device.protection_domain();
        let queue = domain.buffer_queue(capacity).unwrap();
        let memory = domain.allocate(1 << 20, Access::all()).unwrap();
        End { qp: queue.queue_pair().unwrap(), queue, memory }
    });
    join(&a.qp, &b.qp);
    [a, b]
}

#[track_caller]
fn next(queue: &BufferQueue) -> Returned {
    queue.wait(PATIENCE).unwrap().expect("a completion")
}

/// Posts `buffer`, and returns what checks that the very same allocation has come back.
fn lend<E: std::fmt::Debug>(
    buffer: Vec<u8>,
    post: impl FnOnce(Vec<u8>) -> Result<u64, E>,
) -> (u64, (*const u8, usize)) {
    let place = (buffer.as_ptr(), buffer.len());
    (post(buffer).unwrap(), place)
}

#[track_caller]
fn back(queue: &BufferQueue, loan: (u64, (*const u8, usize))) -> Returned {
    let it = next(queue);
    assert_eq!((it.completion.id, (it.buffer.as_ptr(), it.buffer.len())), loan);
    assert_eq!(it.completion.status, Status::Success);
    it
}

fn enter(qp: &QueuePair, state: State) -> Result<(), Error> {
    let mut changes = Attributes::default();
    changes.state = Some(state);
    qp.modify(&changes)
}

#[test]
fn each_kind_of_work_returns_the_allocation_that_it_was_given() {
    let [a, b] = ends(4);
    for len in [0, 1, 300, 200_001] {
        let receive = lend(vec![0xff; len + 9], |buffer| b.queue.receive(&b.qp, buffer));
        let send = lend(pattern(len), |buffer| a.queue.send(&a.qp, buffer));
        assert_eq!(back(&b.queue, receive).received(), pattern(len));
        assert_eq!(back(&a.queue, send).buffer, pattern(len));

        let write = lend(pattern(len), |buffer| a.queue.write(&a.qp, buffer, b.memory.remote(8)));
        let read = lend(vec![0xff; len], |buffer| a.queue.read(&a.qp, buffer, b.memory.remote(8)));
        assert!(back(&a.queue, write).received().is_empty());
        assert_eq!(back(&a.queue, read).received(), pattern(len));
    }

    b.memory.write(0, &5u64.to_ne_bytes()).unwrap();
    let add = |original| Work::fetch_add(original, b.memory.remote(0), 1).signaled(false);
    a.qp.post(Work::write(b"plain", b.memory.remote(8)).id(3)).unwrap();
    let atomic = lend(vec![0; 8], |buffer| a.queue.post(&a.qp, buffer, add));
    let plain = next(&a.queue);
    assert_eq!((plain.completion.id, plain.buffer.len()), (3, 0));
    assert_eq!(back(&a.queue, atomic).received(), 5u64.to_ne_bytes());
    assert_eq!([a.queue.lent(), b.queue.lent()], [0, 0]);
}

#[test]
fn buffers_come_back_from_a_queue_pair_that_fails_or_is_dropped() {
    for ending in ["rejected", "failed", "dropped"] {
        let [End { queue, qp, .. }, b] = ends(8);
        b.qp.set_commit_mode(CommitMode::Explicit).unwrap();
        let mut loans = HashMap::from([
            lend(pattern(10), |buffer| queue.write(&qp, buffer, b.memory.remote(0))),
            lend(pattern(20), |buffer| queue.read(&qp, buffer, b.memory.remote(0))),
            lend(pattern(30), |buffer| queue.send(&qp, buffer)),
            lend(pattern(40), |buffer| queue.receive(&qp, buffer)),
        ]);
        let arrival = b.queue.completion_queue().wait_arrival(PATIENCE).unwrap();
        match ending {
            "rejected" => arrival.reject(1).unwrap(),
            "failed" => enter(&qp, State::Error).unwrap(),
            _ => drop(qp),
        }
        while !loans.is_empty() {
            let it = next(&queue);
            assert_eq!(
                loans.remove(&it.completion.id),
                Some((it.buffer.as_ptr(), it.buffer.len()))
            );
            assert!(
                it.completion.status != Status::Success && it.received().is_empty(),
                "{ending}"
            );
        }
        assert_eq!(queue.lent(), 0);
    }
}

#[test]
fn a_held_message_and_an_unconnected_receive_come_back_too() {
    let [a, b] = ends(4);
    b.qp.set_commit_mode(CommitMode::Explicit).unwrap();
    let id = b.queue.receive(&b.qp, vec![0; 8]).unwrap();
    a.qp.post(Work::send(b"held")).unwrap();
    let arrival = b.queue.completion_queue().wait_arrival(PATIENCE).unwrap();
    assert_eq!(arrival.receive_id(), Some(id));
    let unconnected = b.queue.queue_pair().unwrap();
    unconnected.init().unwrap();
    b.queue.receive(&unconnected, vec![0; 9]).unwrap();
    drop((b.qp, unconnected));
    let both = [next(&b.queue), next(&b.queue)].map(|it| (it.completion.status, it.buffer.len()));
    assert_eq!(both, [(Status::Flushed, 8), (Status::Flushed, 9)]);
}

#[test]
fn a_refused_request_keeps_its_buffer() {
    let [a, b] = ends(1);
    let refused = a.queue.send(&b.qp, pattern(7)).unwrap_err();
    assert!(refused.to_string().contains("another queue") && refused.buffer == pattern(7));
    let refused = a.queue.send(&a.queue.queue_pair().unwrap(), pattern(8)).unwrap_err();
    assert!(matches!(refused.error, Error::Invalid(_)) && refused.buffer == pattern(8));

    a.queue.receive(&a.qp, pattern(1)).unwrap();
    let refused = a.queue.send(&a.qp, pattern(9)).unwrap_err();
    assert!(matches!(refused.error, Error::QueueFull) && refused.buffer == pattern(9));
}

#[test]
fn a_reset_waits_until_the_buffers_are_back() {
    let [a, _b] = ends(4);
    a.queue.receive(&a.qp, pattern(5)).unwrap();
    assert!(matches!(enter(&a.qp, State::Reset), Err(Error::Busy(_))));
    assert_eq!(a.qp.state(), State::Rts);
    enter(&a.qp, State::Error).unwrap();
    assert_eq!(a.queue.next_blocking().unwrap().buffer, pattern(5));
    enter(&a.qp, State::Reset).unwrap();
}

#[test]
fn a_message_for_a_buffer_that_was_freed_with_its_queue_fails() {
    let [a, b] = ends(4);
    b.queue.receive(&b.qp, vec![0; 8]).unwrap();
    drop(b.queue);
    a.queue.send(&a.qp, pattern(8)).unwrap();
    assert_ne!(next(&a.queue).completion.status, Status::Success);
}
