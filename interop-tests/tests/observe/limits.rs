//! What limits a flow: each test throttles one domain so hard that no load on the machine matters.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rfx_interop::{Host, IFACE, Pair, Run, wait_until};
use rfx_rnic::{CommitMode, Device, Features, LinkChoice, QpType, Records, Work};
use serde_json::Value;

use crate::{End, config, rfx};

const TICK: Duration = Duration::from_millis(10);

struct Bed {
    sender: Device,
    receiver: Device,
    hosts: Pair,
}

/// A program that keeps `depth` WRITEs of `size` going, and polls for one every `pause`.
#[derive(Clone, Copy)]
struct Load {
    size: usize,
    depth: usize,
    pause: Duration,
}

/// What `rfx stat` says of each end, and the bytes a second that the sending program counted.
struct Seen {
    sender: Value,
    receiver: Value,
    rate: f64,
}

impl Bed {
    fn new(extensions: Features) -> Self {
        Self::on(LinkChoice::Packet, extensions)
    }

    fn on(link: LinkChoice, extensions: Features) -> Self {
        let (hosts, mut config) = (Pair::new(), config(Records::Off));
        (config.link, config.extensions) = (link, extensions);
        let open = |host: &Host| host.enter(|| Device::open(&config)).unwrap();
        Self { sender: open(&hosts.a), receiver: open(&hosts.b), hosts }
    }

    /// Makes the wire slow, behind a queue of this size.
    fn shape(&self, queue: &str) {
        self.shape_to("20mbit", queue);
    }

    fn shape_to(&self, rate: &str, queue: &str) {
        let words = format!("qdisc add dev {IFACE} root tbf rate {rate} burst 4k limit {queue}");
        self.hosts.a.command("tc").args(words.split(' ')).run();
    }

    /// Runs `load`. An end in explicit mode commits a message every [`TICK`].
    fn watch(&self, a: &End, b: &End, load: Load) -> Seen {
        a.join_across(b, [&self.hosts.a, &self.hosts.b]);
        let (done, completed) = (AtomicBool::new(false), AtomicU64::new(0));
        let start = Instant::now();
        let running = || !done.load(Relaxed) && start.elapsed() < Duration::from_secs(30);
        // Each has a place of its own, or it would wait for the verdict on the one before.
        let post = |number: usize| {
            let to = b.memory.remote(number % load.depth * load.size % b.memory.len());
            a.qp.post(Work::write(a.memory.slice(..load.size), to)).unwrap();
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                (0..load.depth).for_each(post);
                while running() {
                    if let Some(completion) = a.cq.wait(Some(TICK)).unwrap() {
                        assert_eq!(completion.status, rfx_rnic::Status::Success);
                        post(completed.fetch_add(1, Relaxed) as usize);
                        sleep(load.pause);
                    }
                }
            });
            scope.spawn(|| {
                while running() {
                    if let Some(arrival) = b.cq.wait_arrival(Some(TICK)) {
                        sleep(TICK);
                        arrival.commit().unwrap();
                    }
                }
            });
            let settled = || completed.load(Relaxed) > 10 && start.elapsed() > 30 * TICK;
            wait_until("the flow has settled", || settled() || !running());
            let stat = |host| {
                let survey: Value = rfx(host, "stat --json").parse().unwrap();
                survey["devices"][0].clone()
            };
            let (since, before) = (Instant::now(), completed.load(Relaxed));
            let receiver = scope.spawn(move || stat(&self.hosts.b));
            let sender = stat(&self.hosts.a);
            let bytes = (completed.load(Relaxed) - before) as f64 * load.size as f64;
            let rate = bytes / since.elapsed().as_secs_f64();
            let receiver = receiver.join().unwrap();
            done.store(true, Relaxed);
            Seen { sender, receiver, rate }
        })
    }
}

#[track_caller]
fn assert_near(figure: &Value, rate: f64, device: &Value) {
    let ratio = figure.as_f64().unwrap_or(0.0) / rate;
    assert!((0.67..1.5).contains(&ratio), "{figure} is not near {rate}: {device:#}");
}

/// `device` has one flow, at `rate`, which waits for `limit`. If that is a domain, its bound is near.
#[track_caller]
fn assert_limit(device: &Value, limit: &str, rate: f64) {
    let [flow] = &device["flows"].as_array().unwrap()[..] else { panic!("{device:#}") };
    assert_eq!(flow["limit"], limit, "{device:#}");
    assert_near(&flow["bytes_per_second"], rate, device);
    if let Some(domain) = flow["domains"].as_array().unwrap().iter().find(|it| it["name"] == limit)
    {
        let bound = &domain["bound_bytes_per_second"];
        println!(
            "{limit}: bound {:.0} B/s, the program counted {rate:.0}",
            bound.as_f64().unwrap()
        );
        assert_near(bound, rate, device);
    } else {
        assert!(
            ["program", "sender", "pacer", "commits", "peer_commits"].contains(&limit),
            "{device:#}"
        );
    }
}

fn slow_committer(bed: &Bed, window: u32) -> End {
    let end = End::new(&bed.receiver);
    end.qp
        .change_commit_settings(|it| (it.mode, it.window) = (CommitMode::Explicit, window))
        .unwrap();
    end
}

const FLOOD: Load = Load { size: 16 << 10, depth: 64, pause: Duration::ZERO };

#[test]
fn the_send_queue() {
    // Two messages fit the network window, and spend their time on the slow wire.
    let bed = Bed::on(LinkChoice::Udp, Features::empty());
    bed.shape_to("5mbit", "256k");
    let (a, b) = (End::with(&bed.sender, 64, |it| it.max_sends = 2), End::new(&bed.receiver));
    let seen = bed.watch(&a, &b, Load { size: 32 << 10, depth: 2, ..FLOOD });
    assert_limit(&seen.sender, "send_queue", seen.rate);
    assert_limit(&seen.receiver, "sender", seen.rate);
}

#[test]
fn slow_commits_are_named_by_both_ends() {
    let bed = Bed::new(Features::default());
    // A lone message is decided before a keep-alive can tell its sender of the hold.
    for (depth, max_sends) in [(14, 128), (2, 2), (1, 128)] {
        let a = End::with(&bed.sender, 256, |it| it.max_sends = max_sends);
        let seen = bed.watch(&a, &slow_committer(&bed, 256), Load { size: 256, depth, ..FLOOD });
        assert_limit(&seen.sender, "peer_commits", seen.rate);
        assert_limit(&seen.receiver, "commits", seen.rate);
    }
}

#[test]
fn hundreds_of_connections_fit_one_screen() {
    let bed = Bed::new(Features::default());
    let hosts = [&bed.hosts.a, &bed.hosts.b];
    let connect = |number| {
        let [a, b] = [&bed.sender, &bed.receiver].map(|device| End::with(device, 4, |_| {}));
        b.qp.change_commit_settings(|it| {
            (it.mode, it.hold_limit) = (CommitMode::Explicit, Duration::from_secs(600));
        })
        .unwrap();
        a.join_across(&b, hosts);
        // The last twenty stay idle.
        if number < 200 {
            a.qp.post(Work::write(b"x", b.memory.remote(0))).unwrap();
        }
        (a, b)
    };
    let ends: Vec<_> = (0..220).map(connect).collect();
    wait_until("all are held", || ends[..200].iter().all(|(a, _)| a.qp.awaiting_verdict() == 1));

    let expected = [("to", "the peer's commits"), ("from", "this program's commits")];
    for (host, (way, limit)) in hosts.into_iter().zip(expected) {
        let [text, flows, top] =
            ["stat", "stat --flows", "top -n 1"].map(|form| rfx(host, &format!("{form} -i 0.1")));
        print!("{text}");
        let group = format!("200 flows {way} 1 peer");
        assert!(text.contains(&format!("{group}: 0 bit/s, 0 messages/s\n  Limited by {limit}")));
        assert!(text.lines().count() <= 30 && !text.contains("QP 0x"), "{text}");
        assert_eq!(flows.matches("QP 0x").count(), 32, "{flows}");
        assert!(top.lines().take(5).any(|line| line.ends_with(&group)), "{top}");
    }
    let metrics = rfx(hosts[1], "stat --openmetrics -i 0.1");
    assert!(metrics.contains("direction=\"in\",limit=\"commits\"} 200\n"), "{metrics}");
}

#[test]
fn the_commit_window() {
    let bed = Bed::new(Features::default());
    let (a, b) = (End::new(&bed.sender), slow_committer(&bed, 4));
    let Seen { receiver, rate, .. } = bed.watch(&a, &b, Load { size: 1024, ..FLOOD });
    assert_limit(&receiver, "commit_window", rate);
    assert_eq!(receiver["held_messages"], 4);
    // Little's law and the timed commits are two measurements of one wait.
    let waited = receiver["flows"][0]["domains"][0]["latency_seconds"].as_f64().unwrap();
    assert!(waited >= 3.5 * TICK.as_secs_f64(), "{receiver:#}");
    assert_near(&receiver["commit_latency"]["p50_seconds"], waited, &receiver);
}

#[test]
fn the_network_window() {
    for extensions in [Features::empty(), Features::all()] {
        // The packet link would wait for the queue, and lose nothing.
        let bed = Bed::on(LinkChoice::Udp, extensions);
        // A longer queue could take all that the program has outstanding.
        bed.shape("256k");
        let seen = bed.watch(&End::new(&bed.sender), &End::new(&bed.receiver), FLOOD);
        assert_limit(&seen.sender, "network_window", seen.rate);
    }
}

#[test]
fn the_tx_ring() {
    let bed = Bed::new(Features::default());
    bed.shape("8m");
    // UC has no window to fill first.
    let [a, b] =
        [&bed.sender, &bed.receiver].map(|at| End::with(at, 256, |it| it.kind = QpType::Uc));
    let seen = bed.watch(&a, &b, FLOOD);
    assert_limit(&seen.sender, "tx_ring", seen.rate);
}

#[test]
fn the_completion_queue() {
    let bed = Bed::new(Features::default());
    let (a, b) = (End::with(&bed.sender, 16, |_| {}), End::new(&bed.receiver));
    let seen = bed.watch(&a, &b, Load { size: 1024, depth: 16, pause: TICK });
    assert_limit(&seen.sender, "completion_queue", seen.rate);
}

#[test]
fn no_domain_but_the_program_or_the_pacer() {
    let bed = Bed::new(Features::default());
    let (a, b) = (End::new(&bed.sender), End::new(&bed.receiver));
    let seen = bed.watch(&a, &b, Load { size: 1024, depth: 2, pause: TICK });
    assert_limit(&seen.sender, "program", seen.rate);

    drop((a, b));
    let (a, b) = (End::new(&bed.sender), End::new(&bed.receiver));
    a.qp.set_rate_limit(8000).unwrap();
    let seen = bed.watch(&a, &b, FLOOD);
    assert_limit(&seen.sender, "pacer", seen.rate);
}
