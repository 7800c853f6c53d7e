//! Devices for tests, which move only when they are told to.

#![cfg_attr(loom, allow(dead_code))]

use rfx_link::MemoryLink;
use rfx_transport::Time;

use crate::api::{engine_pair_with, memory_port};
use crate::engine::{Caller, Engine};
use crate::network::{LinkSet, Network};
use crate::worker::QpRef;
use crate::{
    Access, CompletionQueue, Config, Device, Features, MemoryRegion, Prefix, ProtectionDomain,
    QpOptions, QueuePair, Status, Work,
};

/// The network of a device that is joined to itself.
pub(crate) fn network(allowed_peers: [Vec<Prefix>; 2]) -> Network {
    let links = LinkSet::memory(MemoryLink::looped().unwrap(), None).unwrap();
    Network::new(memory_port(1).unwrap(), links, allowed_peers).unwrap()
}

pub(crate) struct Side {
    device: Device,
    domain: ProtectionDomain,
    pub cq: CompletionQueue,
    pub memory: MemoryRegion,
    pub qps: Vec<QueuePair>,
}

impl Side {
    pub fn new(engine: Engine) -> Self {
        let device = Device::without_thread(engine);
        let (domain, cq) = (device.protection_domain(), device.completion_queue(1024).unwrap());
        let memory = domain.allocate(1 << 20, Access::all()).unwrap();
        Self { device, domain, cq, memory, qps: Vec::new() }
    }

    /// Two with so many `connections`, which have agreed on `extensions`.
    pub fn pair(extensions: Features, connections: usize) -> (Self, Self) {
        let config = Config { extensions, ..Config::default() };
        let (left, right) = engine_pair_with([&config; 2], |_| {}).unwrap();
        let (mut a, mut b) = (Self::new(left), Self::new(right));
        for _ in 0..connections {
            let (near, far) = (a.add_qp(), b.add_qp());
            near.connect(&far.endpoint()).unwrap();
            far.connect(&near.endpoint()).unwrap();
        }
        while a.take_in() + b.take_in() > 0 {}
        (a, b)
    }

    pub fn add_qp(&mut self) -> &QueuePair {
        self.qps.push_mut(self.domain.queue_pair(&QpOptions::new(&self.cq, &self.cq)).unwrap())
    }

    pub fn engine(&self) -> &Engine {
        self.device.engine()
    }

    /// A queue pair as the engine sees it.
    pub fn qp(&self, index: usize) -> QpRef {
        self.qps[index].qp
    }

    /// Returns whether any had been waiting until `now`.
    pub fn send_delayed_acks(&self, now: Time) -> bool {
        self.engine().workers.with(self.qp(0).worker, |worker| worker.send_delayed_acks(now)) > 0
    }

    /// Takes in all frames, and returns how many. It runs no timer, so a stall changes nothing.
    pub fn take_in(&self) -> usize {
        let batches = std::iter::repeat_with(|| self.engine().progress(Caller::Background));
        batches.take_while(|&frames| frames > 0).sum()
    }

    /// Posts a short WRITE on each connection.
    pub fn write_to(&self, peer: &Self) {
        for qp in &self.qps {
            qp.post(Work::write(b"x", peer.memory.remote(0))).unwrap();
        }
    }

    /// How many requests have completed since this was last asked.
    pub fn completed(&self) -> usize {
        self.take_in();
        // A poll of an empty queue would run timers.
        if self.cq.shared().next_completion().is_none() {
            return 0;
        }
        self.cq.poll(usize::MAX, |done| assert_eq!(done.status, Status::Success)).unwrap()
    }
}
