//! Devices of the Rust API that share an interface: many of them, many threads, and a fork.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{fs, thread};

use rfx_interop::{Host, PATIENCE, Pair, wait_until};
use rfx_rnic::{
    Access, CommitMode, CompletionQueue, Config, Device, Error, LinkChoice, LinkKind, MemoryRegion,
    QpOptions, QueuePair, Status, Work,
};

fn open(link: LinkChoice) -> Device {
    let mut config = Config::default();
    config.link = link;
    Device::open(&config).unwrap()
}

struct End {
    qp: QueuePair,
    cq: CompletionQueue,
    memory: MemoryRegion,
}

impl End {
    fn new(device: &Device, len: usize) -> Self {
        let (domain, cq) = (device.protection_domain(), device.completion_queue(256).unwrap());
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let qp = domain.queue_pair(&QpOptions::new(&cq, &cq)).unwrap();
        Self { qp, cq, memory: domain.allocate(len, access).unwrap() }
    }

    fn connect(&self, host: &Host, peer: &Self) {
        host.enter(|| self.qp.connect(&peer.qp.endpoint())).unwrap();
    }

    fn succeeds(&self) {
        assert_eq!(self.cq.wait(Some(PATIENCE)).unwrap().unwrap().status, Status::Success);
    }
}

#[test]
fn a_peer_on_this_host_that_gets_no_core_costs_no_retries() {
    let Pair { a, b: _b } = Pair::new();
    let [near, far] = [(); 2].map(|()| a.enter(|| open(LinkChoice::Auto)));
    let [(sender, receiver), (culprit, victim)] = [(); 2].map(|()| {
        let (ours, theirs) = (End::new(&near, 8), End::new(&far, 8));
        ours.connect(&a, &theirs);
        theirs.connect(&a, &ours);
        (ours, theirs)
    });
    // Nobody polls `far`, so it reads nothing while its thread is in this handler.
    let turnstile = Arc::new(Barrier::new(2));
    let handlers = turnstile.clone();
    victim.qp.on_event(move |_| (0..2).for_each(|_| _ = handlers.wait()));
    culprit.qp.post(Work::write(b"x", victim.memory.remote(8))).unwrap();
    turnstile.wait();

    sender.qp.post(Work::write(b"x", receiver.memory.remote(0))).unwrap();
    // Its retries alone would last for half a second.
    assert_eq!(sender.cq.wait(Some(Duration::from_secs(3))).unwrap(), None);
    turnstile.wait();
    let outcome = sender.cq.wait(Some(PATIENCE)).unwrap().map(|done| done.status);
    assert_eq!(outcome, Some(Status::Success));
}

/// How many this process has. Other tests open none while this one has its hosts.
fn sockets() -> usize {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = descriptors.flat_map(|entry| fs::read_link(entry.path()));
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

#[test]
fn many_devices_open_at_once_and_flood_one_without_loss() {
    // In one process, each pair of devices costs two of its 1024 descriptors.
    const DEVICES: usize = 20;
    const LEN: usize = 2 << 20;
    let Pair { a, b: _b } = Pair::new();
    let devices: Vec<_> = thread::scope(|scope| {
        let opening = [(); DEVICES].map(|()| scope.spawn(|| a.enter(|| open(LinkChoice::Auto))));
        opening.map(|thread| thread.join().unwrap()).into()
    });
    assert_eq!(devices.iter().filter(|device| device.link().kind == LinkKind::Xdp).count(), 1);

    let ends = |device| (End::new(device, LEN), End::new(&devices[0], LEN));
    let pairs: Vec<_> = devices.iter().map(ends).collect();
    for (number, (from, to)) in (1..).zip(&pairs) {
        from.connect(&a, to);
        to.connect(&a, from);
        from.memory.write(0, &vec![number; LEN]).unwrap();
    }
    for (from, to) in &pairs {
        from.qp.post(Work::write(from.memory.slice(..), to.memory.remote(0))).unwrap();
    }
    for (number, (from, to)) in (1..).zip(&pairs) {
        from.succeeds();
        assert!(to.memory.to_vec(..).unwrap() == vec![number; LEN]);
    }
    for counters in devices.iter().map(Device::counters) {
        assert_eq!(counters.get("out_of_sequence_requests"), Some(0), "{counters:?}");
    }
}

#[test]
fn queue_pairs_on_separate_completion_queues_send_on_separate_tx_queues() {
    const WRITES: u64 = 200;
    let Pair { a, b } = Pair::with(rfx_interop::Link { mtu: 1500, queues: 2 });
    let [near, far] = [&a, &b].map(|host| host.enter(|| open(LinkChoice::Xdp)));
    let pairs = [(); 2].map(|()| (End::new(&near, 8), End::new(&far, 8)));
    for (queue, (from, to)) in pairs.iter().enumerate() {
        let before = b.frames_by_queue();
        from.connect(&a, to);
        to.connect(&b, from);
        for _ in 0..WRITES {
            from.qp.post(Work::write(b"x", to.memory.remote(0))).unwrap();
            from.succeeds();
        }
        let after = b.frames_by_queue();
        let sent = |queue: usize| after[queue] - before[queue];
        assert!(sent(queue) >= WRITES && sent(1 - queue) < WRITES / 4, "{before:?} to {after:?}");
    }
}

#[test]
fn threads_share_a_queue_pair_on_every_link() {
    const THREADS: usize = 4;
    const EACH: usize = 500;
    let Pair { a, b } = Pair::new();
    let (xdp, packet) = (LinkChoice::Xdp, LinkChoice::Packet);
    for (link, far_host, far_link) in [(xdp, &b, packet), (packet, &b, xdp), (packet, &a, packet)] {
        let from = a.enter(|| End::new(&open(link), 8));
        let to = far_host.enter(|| End::new(&open(far_link), 8 * THREADS * EACH));
        from.connect(&a, &to);
        to.connect(far_host, &from);

        let completed = AtomicUsize::new(0);
        let poll = || {
            let check =
                |completion: rfx_rnic::Completion| assert_eq!(completion.status, Status::Success);
            completed.fetch_add(from.cq.poll(16, check).unwrap(), Relaxed);
        };
        let write_all = |first: usize| {
            for word in (first..THREADS * EACH).step_by(THREADS) {
                let work = || Work::write(&(word as u64).to_be_bytes(), to.memory.remote(8 * word));
                while let Err(error) = from.qp.post(work()) {
                    assert!(matches!(error, Error::QueueFull));
                    poll();
                    thread::yield_now();
                }
                poll();
            }
        };
        thread::scope(|scope| {
            for first in 0..THREADS {
                scope.spawn(move || write_all(first));
            }
        });
        wait_until("every WRITE completes", || {
            poll();
            completed.load(Relaxed) == THREADS * EACH
        });
        let expected = (0..(THREADS * EACH) as u64).flat_map(u64::to_be_bytes);
        assert!(to.memory.to_vec(..).unwrap().into_iter().eq(expected));
    }
}

#[test]
fn devices_that_come_and_go_leave_nothing_with_one_that_stays() {
    let Pair { a, b: _b } = Pair::new();
    let _stays = a.enter(|| open(LinkChoice::Packet));
    let rings = || fs::read_to_string("/proc/self/maps").unwrap().matches("rfx-local").count();
    let before = (sockets(), rings());
    for _ in 0..10 {
        assert_eq!(a.enter(|| open(LinkChoice::Auto)).link().kind, LinkKind::Xdp);
    }
    wait_until("their channels are closed", || (sockets(), rings()) == before);
}

#[test]
fn a_forked_child_drops_an_arrival_and_all_else_without_a_trace() {
    let Pair { a, b } = Pair::new();
    let [from, to] = [&a, &b].map(|host| host.enter(|| End::new(&open(LinkChoice::Auto), 8)));
    to.qp.set_commit_mode(CommitMode::Explicit).unwrap();
    from.connect(&a, &to);
    to.connect(&b, &from);
    from.qp.post(Work::write(b"held", to.memory.remote(0))).unwrap();
    let arrival = to.cq.wait_arrival(Some(PATIENCE)).unwrap();

    // SAFETY: the child only uses rfx and glibc's allocator, which both allow for a fork.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let results = [to.qp.commit(arrival.seq()), to.cq.poll_one().map(drop)];
        let refused = results.iter().all(|result| matches!(result, Err(Error::Inherited)));
        drop((arrival, from, to));
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit((!refused).into()) };
    }
    let mut status = -1;
    // SAFETY: `status` is writable.
    wait_until(
        "the child exits",
        || unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) } == child,
    );
    assert_eq!(status, 0);

    assert!(from.cq.poll_one().unwrap().is_none());
    arrival.commit().unwrap();
    from.succeeds();
}
