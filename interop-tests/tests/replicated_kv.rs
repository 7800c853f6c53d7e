//! The example `replicated_kv`, and the message API, between hosts that fail.

#[allow(dead_code)]
#[path = "../../provider/rnic/examples/replicated_kv/client.rs"]
mod client;
#[allow(dead_code)]
#[path = "../../provider/rnic/examples/replicated_kv/log.rs"]
mod log;
#[allow(dead_code)]
#[path = "../../provider/rnic/examples/replicated_kv/request.rs"]
mod request;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use rfx_interop::{Host, IFACE, PATIENCE, Pair, Process, Run, Switch, for_nobody, scratch_dir};
use rfx_rnic::message::{Outcome, Receiver, Sender};
use rfx_rnic::{Config, Device};
use tokio::task::JoinSet;

use self::client::{Client, Decision};
use self::request::{Request, VALUE_TOO_LONG};

const PROGRAM: &str = env!("CARGO_BIN_EXE_replicated-kv");
const PORT: u16 = 7471;
const CLIENTS: usize = 100;
/// Each round spares one replica its kills, and ends once all have caught up.
const ROUNDS: usize = 4;
const FAULTS_IN_A_ROUND: usize = 50;
/// Every host has an interface on each of two networks.
const NETWORKS: [(&str, [u8; 3]); 2] = [("near", [192, 0, 2]), ("far", [198, 51, 100])];

static UNKNOWNS: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; _];

fn open(host: &Host, interface: &str) -> Device {
    let mut config = Config::default();
    (config.interface, config.records) = (Some(interface.into()), rfx_rnic::Records::Off);
    host.enter(|| Device::open(&config)).unwrap()
}

/// Three replicas' hosts, then the clients'.
struct Cluster {
    switch: Host,
    hosts: [Host; 4],
    folder: PathBuf,
}

impl Cluster {
    fn new() -> Self {
        let (switch, hosts) = (Host::new(254), [1, 2, 3, 4].map(Host::new));
        for (network, [a, b, c]) in NETWORKS {
            switch.ip(&format!("link add {network} up type bridge"));
            for (index, host) in hosts.iter().enumerate() {
                let port = format!("{network}{index}");
                host.ip(&format!(
                    "link add {network} type veth peer name {port} netns {}",
                    switch.namespace_path()
                ));
                switch.ip(&format!("link set {port} master {network} up"));
                host.ip(&format!("address add {a}.{b}.{c}.{}/24 dev {network}", index + 1));
                host.ip(&format!("link set {network} up"));
            }
            hosts.iter().for_each(|host| host.wait_for_link(network));
        }
        let folder = scratch_dir("replicated-kv");
        (0..3).for_each(|index| _ = fs::remove_file(folder.join(index.to_string())));
        Self { switch, hosts, folder }
    }

    fn start(&self, replica: usize) -> Process {
        let mut command = self.hosts[replica].command(PROGRAM);
        command.arg(PORT.to_string()).arg(self.folder.join(replica.to_string()));
        let mut process = command.args(NETWORKS.map(|it| it.0)).start();
        process.wait_for_line("listening");
        process
    }

    /// Applies one fault, and mends it. Some are over before a sender's retries are, and some not.
    fn disturb(&self, random: &mut fastrand::Rng, replicas: &mut [Process], spared: usize) {
        let (host, lasts) = (random.usize(..4), Duration::from_millis(random.u64(20..900)));
        let for_a_while = |networks: &[(&str, _)], [harm, mend]: [&str; 2]| {
            let each = |change: &str| {
                for (network, _) in networks {
                    self.switch
                        .ip(&format!("link set {network}{host} {}", change.replace('%', network)));
                }
            };
            each(harm);
            thread::sleep(lasts);
            each(mend);
        };
        let one = random.usize(..2);
        match random.usize(..4) {
            0 => for_a_while(&NETWORKS, ["nomaster", "master %"]),
            1 => for_a_while(&NETWORKS[one..=one], ["nomaster", "master %"]),
            2 => for_a_while(&NETWORKS[one..=one], ["down", "up"]),
            _ => {
                let victim = (spared + 1 + one) % 3;
                replicas[victim].kill();
                thread::sleep(lasts / 4);
                replicas[victim] = self.start(victim);
            }
        }
    }

    /// The keys in a replica's log, which must each be there once.
    fn keys(&self, replica: usize) -> BTreeSet<Vec<u8>> {
        let (_, records) = log::Log::open(&self.folder.join(replica.to_string())).unwrap();
        let keys =
            BTreeSet::from_iter(records.iter().map(|(_, message)| match Request::parse(message) {
                Some(Request::Put { key, value, .. }) if key == value => key.to_vec(),
                other => panic!("replica {replica} has stored {other:?}"),
            }));
        assert_eq!(keys.len(), records.len(), "replica {replica} has applied a put twice");
        keys
    }
}

/// Puts new keys until it is told to stop. Returns those that were committed.
async fn keep_putting(
    mut client: Client,
    name: String,
    stop: Arc<AtomicBool>,
) -> (Client, Vec<Vec<u8>>) {
    let mut committed = Vec::new();
    for count in (0..).take_while(|_| !stop.load(SeqCst)) {
        let key = format!("{name}/{count}").into_bytes();
        if count % 10 == 9 {
            assert_eq!(client.put(&key, &[0; 200]).await, Decision::Rejected(VALUE_TOO_LONG));
        } else {
            assert!(matches!(client.put(&key, &key).await, Decision::Committed(_)));
            committed.push(key);
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..60))).await;
    }
    client.catch_up().await;
    (client, committed)
}

#[test]
fn a_hundred_clients_lose_nothing_to_two_hundred_faults() {
    let seed = std::env::var("RFX_SIM_SEED").map_or(18, |seed| seed.parse().unwrap());
    let (cluster, mut random) = (Cluster::new(), fastrand::Rng::with_seed(seed));
    let mut replicas = [0, 1, 2].map(|replica| cluster.start(replica));
    let devices = NETWORKS.map(|(network, _)| open(&cluster.hosts[3], network));
    // The clients are given one address of each replica, and learn the other.
    let addresses = [1, 2, 3].map(|host| vec![SocketAddr::from(([192, 0, 2, host], PORT))]);
    let new_client = |_| {
        let mut client = Client::new(&devices, &addresses, 4 * PATIENCE).unwrap();
        client.on_unknown = |replica| _ = UNKNOWNS[replica].fetch_add(1, SeqCst);
        client
    };
    let mut clients = cluster.hosts[3].enter(|| Vec::from_iter((0..CLIENTS).map(new_client)));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();

    let (mut committed, mut unknowns) = (BTreeSet::new(), 0);
    for round in 0..ROUNDS {
        let (spared, stop) = (round % 3, Arc::new(AtomicBool::new(false)));
        let load = || {
            let named = clients.drain(..).enumerate();
            let tasks =
                named.map(|(index, it)| keep_putting(it, format!("{round}/{index}"), stop.clone()));
            runtime.block_on(async { JoinSet::from_iter(tasks).join_all().await })
        };
        let results = thread::scope(|scope| {
            let load = scope.spawn(load);
            let faults = std::panic::AssertUnwindSafe(|| {
                (0..FAULTS_IN_A_ROUND)
                    .for_each(|_| cluster.disturb(&mut random, &mut replicas, spared));
            });
            let outcome = std::panic::catch_unwind(faults);
            stop.store(true, SeqCst);
            outcome.unwrap();
            load.join().unwrap()
        });
        for (client, keys) in results {
            clients.push(client);
            committed.extend(keys);
        }
        let counts = UNKNOWNS.each_ref().map(|count| count.swap(0, SeqCst));
        assert_eq!(counts[spared], 0, "in round {round}, for a replica that was never killed");
        unknowns += counts.iter().sum::<usize>();
    }

    replicas.iter_mut().for_each(|replica| _ = replica.kill());
    // Every replica has caught up, which is more than a quorum.
    (0..3).for_each(|replica| assert!(cluster.keys(replica) == committed, "replica {replica}"));
    let taken =
        devices.each_ref().map(|device| device.counters().get("messages_completed").unwrap());
    println!(
        "{} keys, {unknowns} outcomes asked about, messages by network {taken:?}",
        committed.len()
    );
    assert!(unknowns > 0 && taken.iter().all(|&messages| messages > 100));
}

#[test]
fn a_verdict_that_is_given_during_a_partition_reaches_its_sender() {
    let (a, b) = (Host::new(1), Host::new(2));
    let switch = Switch::joining([&a, &b]);
    let (here, there) = (open(&a, IFACE), open(&b, IFACE));
    let receiver = b.enter(|| Receiver::bind(&there, (b.ipv4(), PORT))).unwrap();
    let sender = a.enter(|| Sender::new(&here, (b.ipv4(), PORT))).unwrap();
    let next = || receiver.recv_timeout(PATIENCE).unwrap().expect("no message came");
    let [decided, undecided] =
        ["one", "two"].map(|it| sender.start_blocking(it, PATIENCE).unwrap());
    let [one, two] = [next(), next()];

    switch.filter("drop");
    let unsent = sender.start_blocking("three", PATIENCE).unwrap();
    one.commit_with(b"first").unwrap();
    let is_broken = || match sender.send_blocking("", Duration::from_millis(200)) {
        Err(error) => matches!(error, rfx_rnic::Error::NotSent { cause: Some(_), .. }),
        Ok(_) => false,
    };
    rfx_interop::wait_until("the connection breaks", is_broken);
    switch.filter("");

    assert_eq!(decided.wait(), Outcome::Committed(b"first".into()));
    let three = next();
    assert_eq!(&*three, b"three");
    three.commit().unwrap();
    two.reject(0).unwrap();
    assert_eq!(
        [undecided.wait(), unsent.wait()],
        [Outcome::Rejected(0), Outcome::Committed(Vec::new())]
    );
    // Those whose deadline has passed are not sent again.
    assert!(receiver.recv_timeout(Duration::from_millis(200)).unwrap().is_none());
}

#[test]
fn a_stock_program_sends_to_a_receiver() {
    let Pair { a, b } = Pair::new();
    let device = open(&a, IFACE);
    let receiver = a.enter(|| Receiver::bind(&device, (a.ipv4(), PORT))).unwrap();
    let mut command = b.rfx(&["--extensions", "off"], "rdma_client");
    let _client = command.args(["-s", &a.ipv4().to_string(), "-p", &PORT.to_string()]).start();
    let message = receiver.recv_timeout(PATIENCE).unwrap().expect("no message came");
    assert_eq!((&*message, message.id()), (&[0; 16][..], None));
    message.commit().unwrap();
    assert_eq!(device.counters().get("messages_committed"), Some(1));
}

#[test]
fn the_tour_needs_no_privilege_and_no_argument() {
    let host = Host::new(1);
    let output = host.as_nobody("-all", for_nobody(PROGRAM)).env("RFX_RECORDS", "off").run();
    for line in ["rejected with reason 2", "at position 1", "with 1 records", "get colour: green"] {
        assert!(output.stdout.contains(line), "{output}");
    }
}
