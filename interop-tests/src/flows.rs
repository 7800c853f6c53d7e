//! Streams of messages between devices in this process. They sleep while they wait, so that many
//! can share a few cores, and check every byte.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rfx_rnic::{
    Access, CompletionQueue, Config, Device, MemoryRegion, QpOptions, QueuePair, Status, Work,
};

use crate::{Host, PATIENCE};

const MESSAGE: usize = 32 << 10;
const DEPTH: usize = 16;

/// Something that sends for as long as it is let.
pub trait Flow: Sync {
    /// Calls `arrived` with the length of each piece that has, until that returns false.
    fn run(&self, arrived: &dyn Fn(usize) -> bool);
}

/// Opens a device on `host`.
pub fn device(host: &Host, config: &Config) -> Device {
    host.enter(|| Device::open(config).unwrap())
}

/// One end of a connection.
#[derive(Debug)]
pub struct End {
    /// Its queue pair.
    pub qp: QueuePair,
    cq: CompletionQueue,
    memory: MemoryRegion,
}

/// WRITEs by the sender, or READs by the receiver.
#[derive(Debug)]
pub struct Rdma {
    /// Where the data comes from.
    pub sender: End,
    receiver: End,
    reads: bool,
}

impl Rdma {
    /// Connects the two devices, for WRITEs.
    pub fn new(from: (&Host, &Device), to: (&Host, &Device)) -> Self {
        let [sender, receiver] = [from.1, to.1].map(|device| {
            let (domain, cq) = (device.protection_domain(), device.completion_queue(64).unwrap());
            let qp = domain.queue_pair(&QpOptions::new(&cq, &cq)).unwrap();
            End { qp, cq, memory: domain.allocate(DEPTH * MESSAGE, Access::all()).unwrap() }
        });
        let mut bytes = vec![0; DEPTH * MESSAGE];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        sender.memory.write(0, &bytes).unwrap();
        let (ours, theirs) = (sender.qp.endpoint(), receiver.qp.endpoint());
        to.0.enter(|| receiver.qp.connect(&ours).unwrap());
        from.0.enter(|| sender.qp.connect(&theirs).unwrap());
        Self { sender, receiver, reads: false }
    }

    /// With READs instead, if `reads`.
    pub fn reading(self, reads: bool) -> Self {
        Self { reads, ..self }
    }

    fn requester(&self) -> &End {
        if self.reads { &self.receiver } else { &self.sender }
    }

    fn post(&self, at: usize) {
        let (from, to, range) = (&self.sender.memory, &self.receiver.memory, at..at + MESSAGE);
        to.write(at, &[0; MESSAGE]).unwrap();
        let work = match self.reads {
            true => Work::read(to.slice(range), from.remote(at)),
            false => Work::write(from.slice(range), to.remote(at)),
        };
        self.requester().qp.post(work.id(at as u64)).unwrap();
    }
}

impl Flow for Rdma {
    fn run(&self, arrived: &dyn Fn(usize) -> bool) {
        (0..DEPTH).for_each(|slot| self.post(slot * MESSAGE));
        let mut outstanding = DEPTH;
        while outstanding > 0 {
            let done = self.requester().cq.wait(Some(PATIENCE)).unwrap().expect("the flow hangs");
            assert_eq!(done.status, Status::Success, "a queue pair failed");
            let at = done.id as usize;
            let [sent, got] =
                [&self.sender, &self.receiver].map(|end| end.memory.to_vec(at..at + MESSAGE));
            assert!(sent.unwrap() == got.unwrap(), "a message arrived with wrong bytes");
            if arrived(MESSAGE) { self.post(at) } else { outstanding -= 1 }
        }
    }
}

/// A stream of the kernel's TCP.
#[derive(Debug)]
pub struct Tcp {
    sender: TcpStream,
    receiver: TcpStream,
}

impl Tcp {
    /// Connects the two hosts. It can be run once.
    pub fn new(from: &Host, to: &Host) -> Self {
        let listener = to.enter(|| TcpListener::bind((to.ipv4(), 0)).unwrap());
        let sender = from.enter(|| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        Self { sender, receiver: listener.accept().unwrap().0 }
    }
}

impl Flow for Tcp {
    fn run(&self, arrived: &dyn Fn(usize) -> bool) {
        thread::scope(|scope| {
            scope.spawn(|| while (&self.sender).write_all(&[0; MESSAGE]).is_ok() {});
            let mut buffer = [0; MESSAGE];
            self.receiver.set_read_timeout(Some(PATIENCE)).unwrap();
            while (&self.receiver).read(&mut buffer).is_ok_and(arrived) {}
            self.sender.shutdown(std::net::Shutdown::Both).unwrap();
        });
    }
}

/// Runs the flows together, lets them `settle`, and returns the Mbit/s of each over `span`.
pub fn race(flows: &[&dyn Flow], settle: Duration, span: Duration) -> Vec<f64> {
    let bytes: Vec<_> = flows.iter().map(|_| AtomicU64::new(0)).collect();
    let going = &AtomicBool::new(true);
    thread::scope(|scope| {
        for (flow, bytes) in flows.iter().zip(&bytes) {
            scope.spawn(move || {
                flow.run(&|len| {
                    bytes.fetch_add(len as u64, Relaxed);
                    going.load(Relaxed)
                });
            });
        }
        thread::sleep(settle);
        bytes.iter().for_each(|bytes| bytes.store(0, Relaxed));
        let start = Instant::now();
        thread::sleep(span);
        going.store(false, Relaxed);
        let micros = start.elapsed().as_secs_f64() * 1e6;
        bytes.iter().map(|bytes| bytes.load(Relaxed) as f64 * 8.0 / micros).collect()
    })
}
