//! Checked traffic under loss, churn, killed peers and a storm of signals. `soak/soak.h` tells how
//! it is checked. It lasts `RFX_TEST_SOAK_SECONDS`, or a few.
//!
//! Two residents live throughout, on AF_XDP with offload for bulk. Visitors come and are killed, on a third host with a
//! smaller MTU or beside a resident.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rfx_interop::{CProgram, Host, IFACE, Link, Process, Run, scratch_dir};

const SHORT_FORM: Duration = Duration::from_secs(8);
/// The residents are measured this often, or in a short run after each half.
const EPOCH: Duration = Duration::from_secs(30);
const LOST_IN_1000: u32 = 10;

/// How far each may rise above its first measurement. Pools and tables still grow to their peaks.
const SLACK: [(&str, u64); 4] =
    [("heap", 256 << 10), ("resident", 4 << 20), ("descriptors", 0), ("threads", 0)];
/// A run in which one of these stayed at zero has not shown what it should.
const WANTED: &str = "sends writes reads atomics commits rejects staged peers_lost signals";

type Figures = BTreeMap<String, u64>;

struct Soak {
    switch: Host,
    hosts: [Host; 3],
    program: PathBuf,
    sockets: PathBuf,
}

impl Soak {
    fn new() -> Self {
        let sources = ["main", "plan", "session", "requester", "responder"]
            .map(|name| format!("interop-tests/tests/soak/{name}.c"));
        let program = CProgram::new("soak", &sources.each_ref().map(String::as_str));
        let switch = Host::new(9);
        switch.ip("link add bridge0 up type bridge mcast_snooping 0");
        let hosts = [(1, 9000), (2, 9000), (3, 1500)].map(|(number, mtu)| {
            let (host, port) = (Host::new(number), format!("port{number}"));
            host.plug_into(&switch, &port, Link { mtu, queues: 1 });
            switch.ip(&format!("link set {port} master bridge0 up"));
            let rules = format!(
                "table netdev loss {{ chain {port} {{ type filter hook ingress device {port} \
                 priority 0; meta l4proto udp numgen random mod 1000 < {LOST_IN_1000} counter drop; \
                 }}; }}"
            );
            switch.command("nft").arg(rules).run();
            host.configure(IFACE);
            host.wait_for_link(IFACE);
            host
        });
        let sockets = scratch_dir(&format!("soak/{}", std::process::id()));
        Self { switch, hosts, program: program.with_rfxdv().build(), sockets }
    }

    /// `names` are the program's own, and then those of its peers.
    fn start(&self, host: usize, link: &str, extensions: bool, names: &str) -> Process {
        let mut command = self.hosts[host].rfx(&["--link", link], &self.program);
        // Memory that glibc keeps for each thread would look like growth.
        command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1");
        if !extensions {
            command.env("RFX_EXTENSIONS", "off");
        }
        command.current_dir(&self.sockets).arg(fastrand::u64(..).to_string());
        let mut process = command.args(names.split(' ')).start();
        process.wait_for_line("ready");
        process
    }

    fn visit(&self) {
        let places =
            [(2, "xdp"), (2, "packet"), (2, "udp"), (2, "auto"), (0, "auto"), (1, "packet")];
        let (host, link) = fastrand::choice(places).unwrap();
        let extensions = fastrand::bool();
        let mut visitor = self.start(host, link, extensions, "visitor a b");
        thread::sleep(Duration::from_millis(fastrand::u64(50..1500)));
        let output = visitor.kill();
        let place = format!("host {host}, {link} link, extensions {extensions}");
        assert_eq!(output.status.signal(), Some(libc::SIGKILL), "on {place}: {output}");
    }

    fn frames_lost(&self) -> u64 {
        let rules = self.switch.command("nft").args(["list", "ruleset"]).run().stdout;
        let counts = rules.split("packets ").skip(1);
        counts.map(|rest| rest.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }
}

impl Drop for Soak {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.sockets);
    }
}

fn assert_alive(residents: &mut [Process]) {
    for resident in residents {
        assert!(resident.is_running(), "a resident ended: {}", resident.wait());
    }
}

/// Lets every session end, and measures what is left.
fn rest(residents: &mut [Process; 2]) -> [Figures; 2] {
    residents.iter_mut().for_each(|resident| resident.send_line("pause"));
    residents.iter_mut().for_each(|resident| drop(resident.wait_for_line("paused")));
    let figures = residents.each_mut().map(measure);
    residents.iter_mut().for_each(|resident| resident.send_line("resume"));
    figures
}

fn measure(resident: &mut Process) -> Figures {
    resident.send_line("report");
    let line = resident.wait_for_line("heap=");
    let words = line.split(' ').filter_map(|word| word.split_once('='));
    let mut figures: Figures =
        words.map(|(name, value)| (name.into(), value.parse().unwrap())).collect();

    // The last sessions' threads may still be on their way out.
    thread::sleep(Duration::from_millis(200));
    let process = PathBuf::from(format!("/proc/{}", resident.id()));
    let count = |directory| fs::read_dir(process.join(directory)).unwrap().count() as u64;
    let status = fs::read_to_string(process.join("status")).unwrap();
    let bytes = |field: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix(" kB"));
        value.unwrap().trim().parse::<u64>().unwrap() << 10
    };
    figures.insert("resident".into(), bytes("RssAnon:") + bytes("RssShmem:"));
    figures.insert("descriptors".into(), count("fd"));
    figures.insert("threads".into(), count("task"));
    figures
}

#[test]
fn no_wrong_byte_no_false_success_no_hang_and_no_growth() {
    let length = env::var("RFX_TEST_SOAK_SECONDS").map_or(SHORT_FORM, |seconds| {
        Duration::from_secs(seconds.parse().expect("the soak's length must be whole seconds"))
    });
    let soak = Soak::new();
    let mut residents = [
        soak.start(0, "auto", true, "a a b b b visitor visitor"),
        soak.start(1, "auto", true, "b b a a a visitor visitor"),
    ];
    let (start, mut first, mut visitors) = (Instant::now(), None, 0);
    for epoch in 1.. {
        let began = Instant::now();
        while began.elapsed() < EPOCH.min(length / 2) {
            soak.visit();
            visitors += 1;
            assert_alive(&mut residents);
        }
        let now = rest(&mut residents);
        let (elapsed, lost) = (start.elapsed(), soak.frames_lost());
        println!("{elapsed:.0?}: {visitors} peers killed, {lost} frames lost");
        for (before, now) in first.get_or_insert_with(|| now.clone()).iter().zip(&now) {
            let words: Vec<_> = now.iter().map(|(name, value)| format!("{name}={value}")).collect();
            println!("  {}", words.join(" "));
            for (name, slack) in SLACK {
                let (before, now) = (before[name], now[name]);
                assert!(now <= before + slack, "{name} grew from {before} to {now}");
            }
        }
        if epoch > 1 && elapsed >= length {
            // A slow machine may need longer to meet every kind of event.
            match WANTED.split(' ').find(|&name| now.iter().all(|figures| figures[name] == 0)) {
                Some(name) => assert!(elapsed < length + 4 * EPOCH, "there were no {name}"),
                None => break,
            }
        }
    }
    assert!(soak.frames_lost() > 0);
    assert_alive(&mut residents);
}
