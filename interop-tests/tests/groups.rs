//! A group commit as large as the settings allow, between two devices, with a reply for each message.

use rfx_interop::{Host, PATIENCE, Pair};
use rfx_rnic::{Access, CommitMode, Config, Device, Features, QpOptions, Reply, Status, Work};

/// Holds `count` WRITEs of `len` bytes at once, and only then commits them.
fn hold_all(hosts: [&Host; 2], extensions: Features, count: u32, len: usize) {
    let mut config = Config::default();
    (config.extensions, config.commit.replies) = (extensions, true);
    (config.commit.mode, config.commit.window) = (CommitMode::Explicit, count);
    let total = count as usize * len;
    let [(sender, completions, source), (receiver, arrivals, inbox)] = hosts.map(|host| {
        let device = host.enter(|| Device::open(&config)).unwrap();
        let (domain, cq) = (device.protection_domain(), device.completion_queue(count).unwrap());
        let mut options = QpOptions::new(&cq, &cq);
        options.max_sends = count;
        (domain.queue_pair(&options).unwrap(), cq, domain.allocate(total, Access::all()).unwrap())
    });
    hosts[1].enter(|| receiver.connect(&sender.endpoint())).unwrap();
    hosts[0].enter(|| sender.connect(&receiver.endpoint())).unwrap();

    let bytes: Vec<_> = (0..total).map(|i| (i % 251) as u8).collect();
    source.write(0, &bytes).unwrap();
    for (id, at) in (0..).zip((0..total).step_by(len)) {
        sender.post(Work::write(source.slice(at..at + len), inbox.remote(at)).id(id)).unwrap();
    }
    let held: Vec<_> = (0..count)
        .map(|held| arrivals.wait_arrival(Some(PATIENCE)).ok_or(held).expect("all can be held"))
        .collect();
    assert!(inbox.to_vec(..).unwrap() == bytes);
    assert!(completions.poll_one().unwrap().is_none());

    let reply_to = |id: u64| id.to_be_bytes().repeat(16);
    // In this order, the last verdict lets all replies go at once.
    for (id, arrival) in held.into_iter().enumerate().rev() {
        arrival.commit_with(reply_to(id as u64)).unwrap();
    }
    for id in 0..count.into() {
        let done = completions.wait(Some(PATIENCE)).unwrap().unwrap();
        assert_eq!((done.id, done.status), (id, Status::Success));
        assert_eq!(sender.take_reply(), Some(Reply { id, bytes: reply_to(id) }));
    }
}

fn hold_large_and_many(hosts: [&Host; 2], extensions: Features) {
    hold_all(hosts, extensions, 256, 256 << 10);
    hold_all(hosts, extensions, 16_384, 64);
}

#[test]
fn in_a_stream() {
    let Pair { a, b } = Pair::new();
    hold_large_and_many([&a, &b], Features::default());
}

#[test]
fn in_bare_packets() {
    let Pair { a, b } = Pair::new();
    hold_large_and_many([&a, &b], Features::REFLECTION);
}

#[test]
fn within_one_host() {
    let Pair { a, b: _b } = Pair::new();
    hold_large_and_many([&a, &a], Features::default());
}
