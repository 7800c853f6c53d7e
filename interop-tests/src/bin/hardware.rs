//! Runs the interop cases between rfx on this machine and the RDMA device of another, and prints a
//! report.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{fs, panic};

use clap::Parser;
use rfx_interop::bed::{Bed, Ip, Machine};
use rfx_interop::cases::{self, Case, Device};
use rfx_interop::{Run, rfx_binary, workspace_dir};

/// Run rfx's interop cases against a peer's RDMA device.
///
/// The peer needs a C compiler, libibverbs-dev, ibverbs-utils and perftest, but not root.
#[derive(Debug, Parser)]
struct Options {
    /// The local interface that leads to the peer's RDMA port
    #[arg(long)]
    iface: String,
    /// An address of the peer's RDMA port; give one of each IP version to test both
    #[arg(long = "address", required = true)]
    addresses: Vec<IpAddr>,
    /// Run only the cases whose names contain this; may be repeated
    #[arg(long)]
    only: Vec<String>,
    /// The command that gets a shell on the peer without a prompt, such as `ssh user@host`
    #[arg(last = true, required = true)]
    ssh: Vec<String>,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let mut cases = cases::all();
    if !options.only.is_empty() {
        cases.retain(|case| options.only.iter().any(|part| case.name().contains(part)));
    }

    // The harness reports trouble by panicking, and its messages are meant for people.
    panic::set_hook(Box::new(|_| {}));
    match panic::catch_unwind(panic::AssertUnwindSafe(|| test(&options, &cases))) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(panic) => {
            eprintln!("hardware: {}", cases::panic_message(&*panic));
            ExitCode::FAILURE
        }
    }
}

fn test(options: &Options, cases: &[Case]) -> bool {
    let iface = options.iface.clone();
    let local = options.addresses.iter().map(|&peer| source_address(&iface, peer)).collect();
    let rfx = Machine::rfx(local, move |program| {
        let mut command = Command::new(rfx_binary());
        command.args(["run", "--iface", &iface, "--", program]);
        command
    });

    let installed = Installed::on_peer(&options.ssh);
    let (program, words) = (format!("{}/peer", installed.directory), options.ssh.clone());
    let peer = Machine::remote(options.addresses.clone(), program.into(), move || ssh(&words));

    let bed = Bed::without_relay(rfx, peer);
    describe("rfx", &bed.rfx);
    describe("Peer", &bed.peer);
    report(&bed, cases)
}

fn ssh(words: &[String]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

/// The address from which `iface` reaches `peer`.
fn source_address(iface: &str, peer: IpAddr) -> IpAddr {
    let route = Command::new("ip").args(["route", "get", &peer.to_string(), "oif", iface]).run();
    let source = route.stdout.split_whitespace().skip_while(|&word| word != "src").nth(1);
    let source = source.and_then(|word| word.parse().ok());
    source.unwrap_or_else(|| panic!("{iface} has no address from which to reach {peer}"))
}

/// The peer program, built in a temporary directory on the peer and removed when dropped.
struct Installed<'a> {
    ssh: &'a [String],
    directory: String,
}

impl<'a> Installed<'a> {
    fn on_peer(words: &'a [String]) -> Self {
        let directory = ssh(words).arg("mktemp -d").run().stdout.trim().to_owned();
        let installed = Self { ssh: words, directory };
        let in_directory = |line: &str| {
            let mut shell = ssh(words);
            shell.arg(format!("cd '{}' && {line}", installed.directory));
            shell.start().patience(Duration::from_secs(240))
        };
        for file in ["peer.h", "main.c", "verbs.c"] {
            let source = fs::read_to_string(workspace_dir().join("interop-tests/peer").join(file));
            let mut copy = in_directory(&format!("cat >{file}"));
            copy.send_line(&source.expect("the peer program's source is missing"));
            copy.succeed();
        }
        in_directory("cc -o peer main.c verbs.c -libverbs").succeed();
        installed
    }
}

impl Drop for Installed<'_> {
    fn drop(&mut self) {
        let _ = ssh(self.ssh).arg(format!("rm -r '{}'", self.directory)).output();
    }
}

fn describe(label: &str, machine: &Machine) {
    let kernel = machine.command(&["uname", "-sr"]).run().stdout;
    for ip in [Ip::V4, Ip::V6] {
        let Some(address) = machine.address(ip) else { continue };
        let Device { name, port, gid_index, mtu, model: (vendor, part) } = Device::of(machine, ip);
        print!("{label:<5} {address}: {name} port {port}, GID {gid_index}, MTU {mtu}, ");
        println!("vendor {vendor:#x} part {part}, {}", kernel.trim());
    }
}

/// Runs the cases, printing a line for each. Returns whether some ran and all of those passed.
fn report(bed: &Bed, cases: &[Case]) -> bool {
    let (mut passed, mut failures) = (0, Vec::new());
    let mut not_run = BTreeMap::<_, usize>::new();
    println!();
    for case in cases {
        if let Some(obstacle) = case.obstacle(bed) {
            *not_run.entry(obstacle).or_default() += 1;
            continue;
        }
        let started = Instant::now();
        let outcome = case.run(bed);
        let verdict = if outcome.is_ok() { "passed" } else { "FAILED" };
        println!("{:<50} {verdict} {:5.1} s", case.name(), started.elapsed().as_secs_f64());
        match outcome {
            Ok(()) => passed += 1,
            Err(why) => failures.push((case.name(), why)),
        }
    }

    for (name, why) in &failures {
        println!("\n{name} failed: {why}");
    }
    println!();
    for (obstacle, count) in &not_run {
        println!("{count} not run because {obstacle}");
    }
    let not_run: usize = not_run.values().sum();
    println!("{passed} passed, {} failed, {not_run} not run", failures.len());
    passed > 0 && failures.is_empty()
}
