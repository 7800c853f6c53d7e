//! The Rust API, on two devices joined in memory, with their real background threads.

// Loom has its own tests, and none of what these depend on.
#![cfg(not(loom))]

mod buffers;
mod callbacks;
mod chunks;
mod claims;
mod commits;
mod connections;
mod digests;
mod errors;
mod memory;
mod messages;
mod negotiation;
mod panics;
mod recovery;
mod rings;
mod services;
mod staging;
mod tearing;
mod transfers;
mod windows;
mod workers;

use std::time::Duration;

use rfx_rnic::{
    Access, Arrival, CommitMode, Completion, CompletionQueue, Device, MemoryRegion,
    ProtectionDomain, QpOptions, QueuePair, Status, Work,
};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

struct Side {
    domain: ProtectionDomain,
    cq: CompletionQueue,
    qp: QueuePair,
    memory: MemoryRegion,
}

impl Side {
    fn new(device: &Device) -> Self {
        Self::with(device, |_, _| {})
    }

    fn with(device: &Device, change: impl FnOnce(&ProtectionDomain, &mut QpOptions)) -> Self {
        let (domain, cq) = (device.protection_domain(), device.completion_queue(1024).unwrap());
        let mut options = QpOptions::new(&cq, &cq);
        change(&domain, &mut options);
        let qp = domain.queue_pair(&options).unwrap();
        let memory = domain.allocate(1 << 20, Access::all()).unwrap();
        Self { domain, cq, qp, memory }
    }

    /// The second side receives in `mode`.
    fn pair(mode: CommitMode) -> (Self, Self) {
        let (left, right) = Device::pair().unwrap();
        Self::connect(&left, &right, mode)
    }

    fn connect(left: &Device, right: &Device, mode: CommitMode) -> (Self, Self) {
        let (a, b) = (Self::new(left), Self::new(right));
        b.qp.set_commit_mode(mode).unwrap();
        join(&a.qp, &b.qp);
        (a, b)
    }

    #[track_caller]
    fn completion(&self) -> Completion {
        self.cq.wait(PATIENCE).unwrap().expect("a completion")
    }

    #[track_caller]
    fn arrival(&self) -> Arrival {
        self.cq.wait_arrival(PATIENCE).expect("an arrival")
    }

    #[track_caller]
    fn run(&self, work: Work) -> Status {
        self.qp.post(work).unwrap();
        self.completion().status
    }
}

fn join(a: &QueuePair, b: &QueuePair) {
    a.connect(&b.endpoint()).unwrap();
    b.connect(&a.endpoint()).unwrap();
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i % 251) as u8).collect()
}
