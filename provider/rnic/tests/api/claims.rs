//! An undecided message keeps its bytes, on its queue pair and on its shared receive queue.

use std::time::Duration;

use rfx_rnic::{
    Access, CommitMode, Device, MemoryRegion, QpOptions, QueuePair, SharedReceiveQueue, Status,
    Work,
};

use crate::{Side, join};

const A_WHILE: Option<Duration> = Some(Duration::from_millis(50));

#[test]
fn a_second_message_to_one_place_waits_for_the_verdict_on_the_first() {
    for sends in [false, true] {
        let (a, b) = Side::pair(CommitMode::Explicit);
        for text in [b"AAAA", b"BBBB"] {
            b.qp.post_receive(0, [b.memory.slice(..64)]).unwrap();
            let work = if sends { Work::send(text) } else { Work::write(text, b.memory.remote(0)) };
            a.qp.post(work).unwrap();
        }
        for text in [b"AAAA", b"BBBB"] {
            let arrival = b.arrival();
            assert!(b.cq.wait_arrival(A_WHILE).is_none());
            assert_eq!(b.memory.to_vec(..4).unwrap(), text);
            arrival.commit().unwrap();
            assert_eq!(a.completion().status, Status::Success);
        }
    }
}

/// Clients that each have a queue pair on one shared receive queue of `server`'s.
struct Shared {
    server: Side,
    srq: SharedReceiveQueue,
    memory: MemoryRegion,
    connections: Vec<(Side, QueuePair)>,
}

impl Shared {
    fn new(modes: &[CommitMode]) -> Self {
        let (left, right) = Device::pair().unwrap();
        let server = Side::new(&right);
        let srq = server.domain.shared_receive_queue(16, 1).unwrap();
        let mut options = QpOptions::new(&server.cq, &server.cq);
        options.srq = Some(srq.clone());
        let connect = |&mode| {
            let (client, qp) = (Side::new(&left), server.domain.queue_pair(&options).unwrap());
            qp.set_commit_mode(mode).unwrap();
            join(&client.qp, &qp);
            (client, qp)
        };
        let connections = modes.iter().map(connect).collect();
        let memory = server.domain.allocate(64, Access::all()).unwrap();
        Self { server, srq, memory, connections }
    }

    fn send(&self, client: usize, text: &[u8; 4]) {
        self.srq.post(0, [self.memory.slice(..)]).unwrap();
        self.connections[client].0.qp.post(Work::send(text)).unwrap();
    }

    fn text(&self) -> Vec<u8> {
        self.memory.to_vec(..4).unwrap()
    }
}

#[test]
fn a_receive_that_is_posted_again_waits_whichever_queue_pair_takes_it() {
    for mode in [CommitMode::Explicit, CommitMode::Off] {
        let shared = Shared::new(&[CommitMode::Explicit, mode]);
        shared.send(0, b"AAAA");
        let first = shared.server.arrival();
        shared.send(1, b"BBBB");
        // Longer than the second client's retries would last without keep-alives.
        let (client, qp) = &shared.connections[1];
        assert_eq!(client.cq.wait(Some(qp.peer_wait() * 3 / 2)).unwrap(), None);
        assert_eq!(shared.text(), b"AAAA");
        first.commit().unwrap();
        if mode == CommitMode::Explicit {
            shared.server.arrival().commit().unwrap();
        }
        assert_eq!((client.completion().status, shared.text()), (Status::Success, b"BBBB".into()));
    }
}

#[test]
fn a_place_goes_to_those_who_wait_in_order_and_a_destroyed_one_is_passed_over() {
    let mut shared = Shared::new(&[CommitMode::Explicit; 3]);
    shared.send(0, b"AAAA");
    let first = shared.server.arrival();
    for (client, text) in [(2, b"gone"), (1, b"BBBB"), (0, b"CCCC")] {
        shared.send(client, text);
        assert!(shared.server.cq.wait_arrival(A_WHILE).is_none());
    }
    shared.connections.pop();
    first.commit().unwrap();
    for text in [b"BBBB", b"CCCC"] {
        let arrival = shared.server.arrival();
        assert_eq!(shared.text(), text);
        arrival.commit().unwrap();
    }
}
