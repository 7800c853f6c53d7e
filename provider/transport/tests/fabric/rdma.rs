//! Flows between real queue pairs, which always have more to send.

use rfx_transport::{CongestionSettings, Status, Time};
use rfx_wire::Mtu;

use crate::net::{End, Flow, Frame};
use crate::worker::Worker;

const MESSAGE: u32 = 64 << 10;

#[derive(Debug, Clone, Copy)]
pub struct Rdma {
    pub delivery: bool,
    /// The receiver READs, where otherwise the sender WRITEs.
    pub reads: bool,
    pub mtu: Mtu,
    pub settings: CongestionSettings,
    /// How many messages are posted at a time.
    pub depth: u32,
    /// The queue pairs' `timeout`.
    pub timeout: u8,
    /// When posting starts. By then the ends have agreed on their extensions.
    pub start: Time,
}

impl Rdma {
    pub fn new(delivery: bool) -> Self {
        let (settings, start) = (CongestionSettings::default(), Time(1_000_000));
        Self { delivery, reads: false, mtu: Mtu::B1024, settings, depth: 16, timeout: 14, start }
    }

    pub fn name(self) -> &'static str {
        match (self.delivery, self.reads) {
            (true, _) => "delivery",
            (false, false) => "standard",
            (false, true) => "standard READs",
        }
    }

    pub fn flows(self, count: usize) -> Vec<Flow> {
        (0..count).map(|_| [self.end(0), self.end(1)]).collect()
    }

    fn end(self, side: u32) -> Box<dyn End> {
        let posts = self.reads == (side == 1);
        Box::new(Node {
            worker: Worker::new(self, side, 1),
            rdma: self,
            posts,
            posted: 0,
            completed: 0,
        })
    }
}

struct Node {
    worker: Worker,
    rdma: Rdma,
    posts: bool,
    posted: u64,
    completed: u64,
}

impl End for Node {
    fn receive(&mut self, now: Time, frame: &Frame) {
        self.worker.receive(now, frame);
    }

    fn transmit(&mut self, now: Time) -> Option<Frame> {
        for (_, status) in self.worker.take_completions() {
            assert_eq!(status, Status::Success, "a queue pair failed");
            self.completed += 1;
        }
        while self.posts
            && self.rdma.start <= now
            && self.posted < self.completed + u64::from(self.rdma.depth)
        {
            self.worker.post(0, self.rdma.reads, MESSAGE);
            self.posted += 1;
        }
        self.worker.transmit(now)
    }

    fn deadline(&self) -> Option<Time> {
        let start = (self.posts && self.posted == 0).then_some(self.rdma.start);
        start.into_iter().chain(self.worker.deadline()).min()
    }

    fn on_timeout(&mut self, now: Time) {
        self.worker.on_timeout(now);
    }

    fn received(&self) -> u64 {
        self.worker.received()
    }
}
