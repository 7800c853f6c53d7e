//! `rfx triage`, on the records of a fleet that really fails.

use std::fs;
use std::process::Command;

use rfx_interop::{Host, IFACE, Link, Run, rfx_binary, wait_until};
use rfx_rnic::{Device, DigestMode, DigestState, Records, Site, Status, Work};
use serde_json::Value;

use crate::{End, config, fresh};

const HOSTS: u8 = 6;
const BAD: usize = 3;

fn bridged_hosts(switch: &Host) -> Vec<Host> {
    switch.ip("link add name br0 up type bridge");
    let hosts: Vec<_> = (1..=HOSTS).map(Host::new).collect();
    for (number, host) in hosts.iter().enumerate() {
        host.plug_into(switch, &format!("port{number}"), Link::default());
        switch.ip(&format!("link set port{number} master br0 up"));
        host.configure(IFACE);
    }
    hosts.iter().for_each(|host| host.wait_for_link(IFACE));
    hosts
}

/// Gives the calling thread a host name of its own.
fn take_name(name: &str) {
    // SAFETY: the call takes no pointer, and changes only this thread's namespace.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWUTS) }, 0);
    // SAFETY: `name` is readable for its length.
    assert_eq!(unsafe { libc::sethostname(name.as_ptr().cast(), name.len()) }, 0);
}

#[test]
fn the_host_that_corrupts_memory_is_told_from_a_fault_that_all_share() {
    let (switch, directory) = (Host::new(100), fresh("fleet"));
    let hosts = bridged_hosts(&switch);
    let open = |(number, host): (usize, &Host)| {
        host.enter(|| {
            let name = format!("node{number}");
            take_name(&name);
            Device::open(&config(Records::In(directory.join(name)))).unwrap()
        })
    };
    let devices: Vec<_> = hosts.iter().enumerate().map(open).collect();
    devices[BAD].corrupt(Site::Placing, |bytes| bytes[0] ^= 0x10);

    // Every host runs the same program: it writes to each other one, and then uses a stale key.
    let pairs = (0..hosts.len()).flat_map(|from| (0..hosts.len()).map(move |to| (from, to)));
    for (from, to) in pairs.filter(|(from, to)| from != to).flat_map(|pair| [pair; 2]) {
        let (a, b) = (End::new(&devices[from]), End::new(&devices[to]));
        a.qp.set_digest_mode(DigestMode::Required).unwrap();
        a.join_across(&b, [&hosts[from], &hosts[to]]);
        wait_until("digests are agreed", || a.qp.digest_state() == DigestState::EndToEnd);
        let written = a.run(Work::write(a.memory.slice(..100), b.memory.remote(0)));
        assert_eq!(written == Status::Success, to != BAD);
        if written == Status::Success {
            assert_eq!(a.run(Work::write(b"x", b.forbidden())), Status::RemoteAccess);
        }
    }
    drop(devices);

    let triage = |flags: &[&str]| {
        Command::new(rfx_binary()).arg("triage").args(flags).arg(&directory).start().wait()
    };
    let text = triage(&[]);
    print!("{}", text.stdout);
    assert!(text.status.success() && text.stdout.contains("Clusters on host node3"), "{text}");

    fs::write(directory.join("node0/torn.json"), r#"{"rfx_record":1,"id":"#).unwrap();
    let output = triage(&["--json"]);
    assert_eq!(output.status.code(), Some(3), "{output}");
    let report: Value = output.stdout.parse().unwrap();
    assert_eq!([&report["records"], &report["incidents"], &report["hosts"]], [120, 60, 6]);
    assert!(report["damaged"][0]["file"].as_str().unwrap().ends_with("node0/torn.json"));
    let [shared, corrupt] = &report["populations"].as_array().unwrap()[..] else {
        panic!("{output}")
    };
    assert_eq!([&shared["cause"], &shared["pattern"]], ["access_violation", "spread"]);
    assert_eq!([&corrupt["cause"], &corrupt["pattern"]], ["digest_mismatch", "clustered"]);
    assert_eq!(
        [&corrupt["clusters"][0]["on"], &corrupt["clusters"][0]["value"]],
        ["host", "node3"]
    );
}
