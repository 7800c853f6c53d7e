//! `rfx stat` and `rfx top`: what they show, to whom, and what they survive.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, process, thread};

use rfx_interop::{Host, Output, Pair, Process, Run, librfx, rfx_binary, wait_until};
use rfx_rnic::{CommitMode, Device, Records, Status, Work};
use rustix::process::Uid;
use serde_json::Value;

use crate::{End, config, records_in, rfx};

const OWNER: u32 = 40_001;
const STRANGER: u32 = 40_002;

/// A copy of rfx that any user can run.
struct Installed(PathBuf);

impl Installed {
    fn new(name: &str) -> Self {
        let directory = env::temp_dir().join(format!("rfx-{name}-{}", process::id()));
        fs::create_dir(&directory).unwrap();
        for file in [rfx_binary(), librfx()] {
            fs::copy(&file, directory.join(file.file_name().unwrap())).unwrap();
        }
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
        Self(directory)
    }

    /// `rfx ARGUMENTS` as `user`, who has CAP_NET_RAW if it is [`OWNER`].
    fn as_user(&self, host: &Host, user: u32, read_only: bool, arguments: &str) -> Command {
        let caps = if user == OWNER { "+net_raw" } else { "-all" };
        let mount = if read_only { "mount -o remount,bind,ro / && ! test -w / &&" } else { "" };
        let script = format!(
            "{mount} exec setpriv --reuid {user} --regid {user} --clear-groups --inh-caps {caps} \
             --ambient-caps {caps} --pdeathsig KILL \"$0\" {arguments}"
        );
        let mut command = host.command("unshare");
        command.args(["--mount", "sh", "-c", &script]).arg(self.0.join("rfx"));
        command
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// A stock program that has its device open, and waits for a client.
fn waiting(command: &mut Command, port: u16) -> Process {
    let mut server = command.args(["-p", &port.to_string()]).start();
    server.wait_for_port(port);
    server
}

fn sockets(host: &Host) -> Vec<SocketAddr> {
    let table = host.enter(|| fs::read_to_string("/proc/thread-self/net/unix")).unwrap();
    let names = table.lines().filter_map(|row| row.split_once('@')).map(|(_, name)| name);
    let names = names.filter(|name| name.starts_with("rfx/stat/"));
    names.map(|name| SocketAddr::from_abstract_name(name).unwrap()).collect()
}

fn on_a_thread_of<T: Send>(host: &Host, user: u32, work: impl FnOnce() -> T + Send) -> T {
    host.enter(|| {
        rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
        work()
    })
}

fn pids(output: &Output, list: &str) -> Vec<u32> {
    let survey: Value = output.stdout.parse().unwrap_or_else(|_| panic!("{output}"));
    survey[list].as_array().unwrap().iter().map(|it| it["pid"].as_u64().unwrap() as u32).collect()
}

const QUICKLY: &str = "stat --json -i 0.01";

#[test]
fn every_format_shows_held_messages_and_drops_and_no_secret() {
    let Pair { a, b } = Pair::new();
    let open = |host: &Host| host.enter(|| Device::open(&config(Records::Off))).unwrap();
    let devices = [open(&a), open(&b)];
    let [sender, receiver] = devices.each_ref().map(End::new);
    receiver.qp.set_commit_mode(CommitMode::Explicit).unwrap();
    sender.join_across(&receiver, [&a, &b]);
    let to = receiver.memory.remote(0);
    for offset in [0, 16, 32] {
        sender.qp.post(Work::write(b"top secret", receiver.memory.remote(offset))).unwrap();
    }
    let [lost, gone] = devices.each_ref().map(End::new);
    lost.join_across(&gone, [&a, &b]);
    drop(gone);
    lost.qp.post(Work::write(b"x", to)).unwrap();
    let dropped = || devices[1].counters().get("dropped_unknown_qp") > Some(0);
    wait_until("all has come", || receiver.qp.undecided() == 3 && dropped());
    thread::sleep(Duration::from_millis(100));

    let forms = ["stat", "stat --json", "stat --openmetrics", "top -n 2"];
    let [text, json, metrics, top] = forms.map(|form| rfx(&b, &format!("{form} -i 0.05")));
    print!("{text}{top}");
    for output in [&text, &json, &metrics, &top] {
        let secrets = ["secret".into(), to.key.to_string(), format!("{:08x}", to.key)];
        assert!(!secrets.iter().any(|secret| output.contains(secret)), "{output}");
    }
    assert!(text.contains("3 messages, the oldest for") && text.contains("dropped_unknown_qp"));
    assert_eq!(top.matches("from 192.0.2.1").count(), 2);

    let device = &json.parse::<Value>().unwrap()["devices"][0];
    assert_eq!([&device["pid"], &device["held_messages"]], [process::id(), 3]);
    assert!(device["oldest_held_seconds"].as_f64().unwrap() > 0.1);
    assert!(
        devices[1].counters().iter().all(|(name, _)| device["counters"][name]["total"].is_u64())
    );

    let samples = parsed_by_prometheus(&metrics);
    assert!(samples.contains("rfx_held_messages - 3\n"), "{samples}");
    assert!(samples.contains("rfx_dropped_total unknown_qp ") && !samples.contains("unknown_qp 0"));

    let last = (0..3).map(|_| receiver.cq.wait_arrival(None).unwrap().into_seq()).max().unwrap();
    let mut stat = b.command(rfx_binary()).args(["stat", "--openmetrics"]).start();
    receiver.qp.commit(last).unwrap();
    while stat.is_running() {
        sender.qp.post(Work::write(b"x", to)).unwrap();
        receiver.cq.wait_arrival(None).unwrap().commit().unwrap();
        assert_eq!(sender.status(), Status::Success);
        thread::sleep(Duration::from_millis(5));
    }
    assert!(parsed_by_prometheus(&stat.succeed().stdout).contains("rfx_commit_latency_seconds"));
}

/// Each sample's name, reason and value, as the Prometheus project's strict parser reads them.
fn parsed_by_prometheus(metrics: &str) -> String {
    const SCRIPT: &str = "
import sys
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse
for family in parse(sys.stdin.read()):
    for sample in family.samples:
        print(sample.name, sample.labels.get('reason', '-'), sample.value)";
    let mut python = Command::new("/usr/bin/python3").args(["-c", SCRIPT]).start();
    python.send_line(metrics.trim_end());
    python.succeed().stdout
}

#[test]
fn only_the_owner_and_root_see_a_device_also_on_a_read_only_root() {
    let (Pair { a, b: _b }, installed) = (Pair::new(), Installed::new("users"));
    let server = waiting(
        &mut installed.as_user(&a, OWNER, true, "run -- ibv_rc_pingpong -g 1 \"$@\""),
        7001,
    );
    let stat = |user| installed.as_user(&a, user, true, QUICKLY).start().wait();
    assert_eq!([OWNER, 0].map(|user| pids(&stat(user), "devices")), [[server.id()]; 2]);
    let refused = stat(STRANGER);
    assert!(pids(&refused, "devices").is_empty() && refused.status.code() == Some(1), "{refused}");

    // The device itself refuses, whatever the client.
    let socket = &sockets(&a)[0];
    let answer_to = |user| {
        let mut stream = on_a_thread_of(&a, user, || UnixStream::connect_addr(socket)).unwrap();
        let mut answer = String::new();
        let _ = stream.write_all(b"{}\n").and_then(|()| stream.read_to_string(&mut answer));
        answer
    };
    assert!(answer_to(OWNER).contains("ibv_rc_pingpong"));
    assert_eq!(answer_to(STRANGER), "");
}

#[test]
fn a_listener_that_is_no_device_is_not_believed() {
    let Pair { a, b: _b } = Pair::new();
    let server = waiting(&mut a.rfx(&[], "ibv_rc_pingpong"), 7001);
    let listen = |user, name| {
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let listener = on_a_thread_of(&a, user, || UnixListener::bind_addr(&address)).unwrap();
        thread::spawn(move || {
            let (mut viewer, _) = listener.accept().unwrap();
            let answer = r#"{"pid":1,"program":"\u001b[2J\"\n","counters":{"a b":{"total":1}}}"#;
            let _ = writeln!(viewer, "{answer}");
        })
    };
    listen(STRANGER, "rfx/stat/01");
    let output = a.command(rfx_binary()).args(QUICKLY.split(' ')).run();
    assert_eq!(pids(&output, "devices"), [server.id()]);

    // A user who could have a device is believed, but cannot speak for another, or to the terminal.
    listen(0, "rfx/stat/02");
    let metrics = rfx(&a, "stat --openmetrics -i 0.01");
    assert!(parsed_by_prometheus(&metrics).contains("rfx_devices - 2"));
    assert!(!metrics.contains('\x1b') && !metrics.contains("pid=\"1\""), "{metrics}");
}

#[test]
fn neither_side_waits_for_the_other_and_nothing_is_left_behind() {
    let Pair { a, b } = Pair::new();
    let pingpong = |host: &Host| {
        let mut command = host.rfx(&[], "ibv_rc_pingpong");
        command.args(["-g", "1", "-e", "-n", "20"]);
        command
    };
    let mut live = waiting(&mut pingpong(&a), 7001);
    let socket = &sockets(&a)[0];
    let mut stopped = waiting(&mut pingpong(&a), 7002);
    stopped.signal(libc::SIGSTOP);
    let state = format!("/proc/{}/stat", stopped.id());
    wait_until("it has stopped", || fs::read_to_string(&state).unwrap().contains(") T "));

    // One viewer says nothing, one never reads, and one asks for a whole minute.
    let viewers = ["", "{}\n", "{\"milliseconds\":60000}\n"].map(|request| {
        let mut viewer = a.enter(|| UnixStream::connect_addr(socket)).unwrap();
        viewer.write_all(request.as_bytes()).unwrap();
        viewer
    });
    let output = a.command(rfx_binary()).args(QUICKLY.split(' ')).start().wait();
    assert_eq!(
        [pids(&output, "devices"), pids(&output, "unanswered")],
        [[live.id()], [stopped.id()]]
    );
    assert_eq!(output.status.code(), Some(3));
    pingpong(&b).args(["-p", "7001", &a.ipv4().to_string()]).run();
    live = live.patience(Duration::from_secs(20));
    live.succeed();

    stopped.kill();
    drop(viewers);
    assert!(sockets(&a).is_empty());
    let output = a.command(rfx_binary()).arg("stat").start().wait();
    assert!(
        output.status.code() == Some(1) && output.stderr.contains("no open device"),
        "{output}"
    );
}

#[test]
fn a_users_records_go_to_their_state_directory_unless_turned_off() {
    let (Pair { a, b }, installed) = (Pair::new(), Installed::new("home"));
    let home = installed.0.join("home");
    fs::create_dir(&home).unwrap();
    std::os::unix::fs::chown(&home, Some(OWNER), None).unwrap();
    let as_owner = |arguments, setting| {
        let mut command = installed.as_user(&a, OWNER, false, arguments);
        command.env("HOME", &home).env_remove("XDG_STATE_HOME").env("RFX_RECORDS", setting);
        command
    };
    for (setting, port, count) in [("off", 7001, 0), ("", 7002, 1)] {
        let mut server =
            waiting(&mut as_owner("run -- ibv_rc_pingpong -g 1 -s 1 \"$@\"", setting), port);
        let mut client = b.rfx(&[], "ibv_rc_pingpong");
        client.args(["-g", "1", "-p", &port.to_string(), &a.ipv4().to_string()]).start().wait();
        assert!(!server.wait().status.success());
        assert_eq!(records_in(&home.join(".local/state/rfx")).len(), count);
    }
    assert!(as_owner("triage", "").run().stdout.contains("local_length"));
}
