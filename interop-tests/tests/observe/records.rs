//! The flight recorder.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, panic, thread};

use rfx_interop::{Pair, Run, rfx_binary, wait_until, workspace_dir};
use rfx_rnic::{Attributes, CommitMode, Device, Records, State, Status, Work};
use serde_json::{Value, json};

use crate::{End, config, fresh, records_in};

const DROPPED: u32 = 0xffff_ff00;

fn devices(directory: &Path) -> (Device, Device) {
    let config = config(Records::In(directory.into()));
    Device::pair_through(&config, |frame, deliver| deliver(frame)).unwrap()
}

fn connection((left, right): &(Device, Device)) -> (End, End) {
    let (a, b) = (End::new(left), End::new(right));
    a.join(&b);
    (a, b)
}

fn causes(directory: &Path) -> Vec<String> {
    records_in(directory).iter().map(|record| record["cause"].as_str().unwrap().into()).collect()
}

#[test]
fn stock_programs_that_fail_and_exit_leave_a_record_each() {
    let (Pair { a, b }, directory) = (Pair::new(), fresh("stock"));
    let pingpong = |host: &rfx_interop::Host, size| {
        let mut command = host.rfx(&[], "ibv_rc_pingpong");
        command.env("RFX_RECORDS", &directory).args(["-g", "1", "-s", size]);
        command
    };
    let mut server = pingpong(&a, "64").start();
    server.wait_for_port(18515);
    let client = pingpong(&b, "4096").arg(a.ipv4().to_string()).start().wait();
    assert!(!client.status.success() && !server.wait().status.success());
    assert!(!client.stdout.contains("rfx"), "{client}");

    assert_eq!(causes(&directory), ["local_length", "remote_invalid_request"]);
    let [server, client] = &records_in(&directory)[..] else { unreachable!() };
    let kernel = a.command("uname").arg("-r").run().stdout;
    assert_eq!([&client["kernel"], &client["driver"]], [kernel.trim(), "veth"]);
    assert_eq!(client["program"], "ibv_rc_pingpong");
    assert_eq!(client["connection"]["peer"], "192.0.2.1");
    assert_eq!(client["connection"]["peer_qpn"], server["connection"]["qpn"]);
    assert!(client["cpu"].is_string() && !client["packets"].as_array().unwrap().is_empty());

    let fixture = workspace_dir().join("provider/cli/fixtures/record-1.json");
    assert_has_fields_of(&fs::read_to_string(fixture).unwrap().parse().unwrap(), client);
}

fn assert_has_fields_of(old: &Value, new: &Value) {
    for (name, value) in old.as_object().unwrap().iter().filter(|(name, _)| *name != "counters") {
        let kept = new.get(name).unwrap_or_else(|| panic!("format 1 has lost {name}"));
        match value {
            Value::Object(_) => assert_has_fields_of(value, kept),
            _ if value.is_null() || kept.is_null() => {}
            _ => assert_eq!(std::mem::discriminant(value), std::mem::discriminant(kept), "{name}"),
        }
    }
}

#[test]
fn the_record_is_on_disk_before_the_failure_is_told_and_keeps_no_secret() {
    let directory = fresh("secrets");
    let mut config = config(Records::In(directory.clone()));
    config.extensions = rfx_rnic::Features::empty();
    let (a, b) = connection(&Device::pair_through(&config, |frame, to| to(frame)).unwrap());
    assert_eq!(a.run(Work::write(b"top secret", b.memory.remote(0))), Status::Success);
    assert_eq!(a.run(Work::write(b"top secret", b.forbidden())), Status::RemoteAccess);
    let names = fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path());
    let file = names.into_iter().find(|it| it.to_string_lossy().contains("remote_access")).unwrap();
    let text = fs::read_to_string(&file).unwrap();

    let record: Value = text.parse().unwrap();
    let packets = record["packets"].as_array().unwrap().iter();
    let story =
        packets.map(|it| format!("{} {} {}", it["direction"], it["operation"], it["answer"]));
    assert_eq!(
        story.collect::<Vec<_>>().join(", ").replace('"', ""),
        "out WriteOnly null, in Ack ack, out WriteOnly null, in Ack nak_remote_access"
    );
    let (key, addr) = (b.memory.remote(0).key, b.memory.remote(0).addr);
    for secret in [key.into(), (!key).into(), addr] {
        assert!(!text.contains(&format!(":{secret},")) && !text.contains(&format!("{secret:08x}")));
    }
    assert!(!text.contains("secret") && text.len() < 4096);
    assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn each_failure_leaves_one_record_and_a_chosen_end_leaves_none() {
    let play = |name, story: &dyn Fn(End, End)| {
        let directory = fresh(name);
        let (a, b) = connection(&devices(&directory));
        story(a, b);
        causes(&directory)
    };
    let hold = |a: &End, b: &End, limit| {
        let change = |settings: &mut rfx_rnic::CommitSettings| {
            (settings.mode, settings.hold_limit) = (CommitMode::Explicit, limit);
        };
        b.qp.change_commit_settings(change).unwrap();
        (0..3).for_each(|_| a.qp.post(Work::write(b"x", b.memory.remote(0))).unwrap());
    };
    let chosen = play("chosen", &|a, b| {
        assert_eq!(a.run(Work::write(b"x", b.memory.remote(0))), Status::Success);
        a.qp.post_receive(1, [a.memory.slice(..)]).unwrap();
        let mut error = Attributes::default();
        error.state = Some(State::Error);
        a.qp.modify(&error).unwrap();
        assert_eq!(a.status(), Status::Flushed);
    });
    assert_eq!(chosen, [""; 0]);
    let expired = play("expired", &|a, b| {
        hold(&a, &b, Duration::from_millis(20));
        assert_eq!(a.status(), Status::RemoteOperation);
    });
    assert_eq!(expired, ["hold_expired", "remote_operation"]);
    let rejected = play("rejected", &|a, b| {
        hold(&a, &b, Duration::from_secs(60));
        b.cq.wait_arrival(None).unwrap().reject(1).unwrap();
        assert_eq!(a.status(), Status::RemoteOperation);
    });
    assert_eq!(rejected, ["rejected", "remote_operation"]);
    let silent = play("silent", &|a, b| {
        let to = b.memory.remote(0);
        b.qp.modify(&{
            let mut reset = Attributes::default();
            reset.state = Some(State::Reset);
            reset
        })
        .unwrap();
        assert_eq!(a.run(Work::write(b"x", to)), Status::RetryExceeded);
    });
    assert_eq!(silent, ["retry_exceeded"]);
}

#[test]
fn both_ends_record_the_reason_and_tell_a_reject_from_a_drop() {
    let directory = fresh("reasons");
    let verdicts = [(Some(7), "rejected", 7), (Some(0), "rejected", 0), (None, "dropped", DROPPED)];
    for (verdict, name, code) in verdicts {
        let directory = directory.join(code.to_string());
        let (a, b) = connection(&devices(&directory));
        b.qp.set_commit_mode(CommitMode::Explicit).unwrap();
        wait_until("the ends have agreed", || {
            a.qp.peer_commit_mode() == Some(CommitMode::Explicit)
        });
        a.qp.post(Work::write(b"x", b.memory.remote(0))).unwrap();
        let arrival = b.cq.wait_arrival(None).unwrap();
        match verdict {
            Some(code) => arrival.reject(code).unwrap(),
            None => drop(arrival),
        }
        assert_ne!(a.status(), Status::Success);
        drop((a, b));

        let [receiver, sender] = &records_in(&directory)[..] else { panic!("not two records") };
        let reason = |record: &Value| json!([record["reason"], record["reason_code"]]);
        assert_eq!(
            (&receiver["cause"], reason(receiver)),
            (&json!("rejected"), json!([name, code]))
        );
        assert!(receiver["explanation"].as_str().unwrap().contains(name));
        // On the wire, 0 stands for no reason.
        assert_eq!(reason(sender), if code == 0 { json!([null, null]) } else { reason(receiver) });
    }

    // One that has no reason yet is of the same format, and of the same population.
    let old = fs::read_to_string(workspace_dir().join("provider/cli/fixtures/rejected-1.json"));
    assert_has_fields_of(
        &old.as_ref().unwrap().parse().unwrap(),
        &records_in(&directory.join("7"))[0],
    );
    fs::write(directory.join("old.json"), old.unwrap()).unwrap();
    let report = Command::new(rfx_binary()).arg("triage").arg(&directory).run().stdout;
    assert!(
        report.contains("7 records of 4 incidents") && report.contains("1 population"),
        "{report}"
    );
    assert!(report.contains("without a verdict; or the program rejected a message"), "{report}");
}

#[test]
fn writers_that_share_a_directory_keep_to_the_cap_and_spare_the_rest() {
    let directory = fresh("cap");
    fs::create_dir(&directory).unwrap();
    let spared = ["rfx-notes.json", "rfx-20000101T000000.000000Z-panic-0123456789abcdef.json"];
    spared.iter().for_each(|name| fs::write(directory.join(name), r#"{"cause":"z"}"#).unwrap());
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let devices = devices(&directory);
                for (a, b) in (0..70).map(|_| connection(&devices)) {
                    assert_eq!(a.run(Work::write(b"x", b.forbidden())), Status::RemoteAccess);
                }
            });
        }
    });
    let causes = causes(&directory);
    let counts: Vec<_> = causes.chunk_by(String::eq).map(|same| (&*same[0], same.len())).collect();
    assert_eq!(counts, [("access_violation", 256), ("remote_access", 256), ("z", 2)]);
}

#[test]
fn a_directory_that_cannot_be_written_costs_only_the_record() {
    let devices = devices(Path::new("/dev/null/records"));
    let (a, b) = connection(&devices);
    assert_eq!(a.run(Work::write(b"x", b.forbidden())), Status::RemoteAccess);
    wait_until("the loss is counted", || devices.0.counters().get("records_lost") == Some(1));
    let (a, b) = connection(&devices);
    assert_eq!(a.run(Work::write(b"x", b.memory.remote(0))), Status::Success);
}

#[test]
fn a_panic_in_the_engine_is_recorded_and_the_programs_hook_still_runs() {
    static HOOKED: AtomicBool = AtomicBool::new(false);
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |info| match info.payload_as_str() {
        Some("a bug\n") => HOOKED.store(true, Relaxed),
        _ => usual(info),
    }));
    let directory = fresh("panic");
    let config = config(Records::In(directory.clone()));
    let (a, b) = connection(&Device::pair_through(&config, |_, _| panic!("a bug\n")).unwrap());
    a.qp.post(Work::write(b"x", b.memory.remote(0))).unwrap();
    // Nothing waits for this file, so it may be found half written.
    let whole = || {
        let mut files = fs::read_dir(&directory).ok()?.flatten();
        files.find_map(|file| fs::read_to_string(file.path()).ok()?.parse::<Value>().ok())
    };
    wait_until("it is recorded", || whole().is_some());
    let record = whole().unwrap();
    assert_eq!([&record["cause"], &record["detail"]], ["panic", "a bug\n"]);
    assert!(HOOKED.load(Relaxed));
}
