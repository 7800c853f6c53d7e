//! `rfx doctor` on hosts that have each condition. Where the remedy is a command, it must cure.

use std::fs;
use std::net::UdpSocket;
use std::process::Command;
use std::time::Duration;

use rfx_interop::{
    CProgram, Host, IFACE, Link, Pair, Run, rfx_binary, scratch_dir, wait_until, workspace_dir,
};
use rfx_link::{Interface, Slot};
use serde_json::Value;

fn healthy() -> Pair {
    Pair::with(Link { mtu: 4200, queues: 3 })
}

/// The doctor, started by the command `wrapper`.
fn doctor(host: &Host, wrapper: &str) -> Command {
    let mut command = host.command("env");
    command.args(wrapper.split_whitespace()).arg(rfx_binary()).arg("doctor");
    command
}

/// Every check, once the exit status is seen to match the worst.
#[track_caller]
fn checks(doctor: &mut Command) -> Vec<Value> {
    let output = doctor.arg("--json").start().wait();
    let report: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
    let checks = report["checks"].as_array().unwrap().clone();
    let failed = checks.iter().any(|check| check["status"] == "fail");
    assert_eq!(output.status.code(), Some(failed.into()), "{output}");
    assert!(checks.iter().all(|check| (check["status"] == "ok") == check["remedy"].is_null()));
    checks
}

/// Checks one finding, and returns its remedy.
#[track_caller]
fn finds(doctor: &mut Command, name: &str, status: &str, words: &str) -> String {
    let checks = checks(doctor);
    let check = checks.iter().find(|check| check["check"] == name);
    let check = check.unwrap_or_else(|| panic!("no {name} in {checks:#?}"));
    assert!(check["status"] == status && check.to_string().contains(words), "{check:#}");
    check["remedy"].as_str().unwrap_or_default().to_owned()
}

#[track_caller]
fn cures(host: &Host, name: &str, status: &str, words: &str) {
    let remedy = finds(&mut doctor(host, ""), name, status, words);
    host.command("sh").arg("-ec").arg(remedy.split(", ").next().unwrap()).run();
    wait_until("the remedy works", || {
        checks(&mut doctor(host, "")).iter().any(|c| c["check"] == name && c["status"] != status)
    });
}

#[test]
fn a_healthy_host_passes_every_check() {
    let Pair { a, b: _b } = healthy();
    let checks = checks(&mut doctor(&a, ""));
    let is_fine = |check: &Value| check["status"] == "ok";
    assert!(checks.len() == 15 && checks.iter().all(is_fine), "{checks:#?}");
    let text = doctor(&a, "").run().stdout;
    let package =
        Command::new("dpkg-query").args(["-Wf", "${Version}", "libibverbs1"]).run().stdout;
    let release = format!("release {} lists rfx0", package.split('-').next().unwrap());
    for expected in ["veth, version", "GID 1 is 192.0.2.1", "3 to receive on", &release] {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn the_interface_and_its_settings() {
    let Pair { a, b } = healthy();
    finds(doctor(&a, "").args(["--iface", "eth9"]), "interface", "fail", IFACE);
    finds(&mut doctor(&a, "RFX_COMMIT=maybe"), "settings", "fail", "RFX_COMMIT");
    a.command("ethtool").args(["-K", IFACE, "gro", "on", "rx-udp-gro-forwarding", "on"]).run();
    cures(&a, "offloads", "warn", "rx-udp-gro-forwarding");
    a.ip("link set veth0 mtu 300");
    cures(&a, "mtu", "fail", "too small");
    cures(&a, "mtu", "warn", "path MTU of 1024");

    b.ip("link set veth0 down");
    finds(&mut doctor(&a, ""), "interface", "fail", "no carrier");
    finds(doctor(&b, "").args(["--iface", IFACE]), "interface", "fail", "ip link set");
    a.ip("address flush dev veth0");
    finds(doctor(&a, "").args(["--iface", IFACE]), "address", "warn", "GID 1 is empty");
}

/// Whether the kernel lets a datagram for RoCE's port through to each of `to`'s addresses.
fn port_is_open(to: &Host, from: &Host) -> bool {
    to.addresses().into_iter().zip(from.addresses()).all(|(near, far)| {
        let receiver = to.enter(|| UdpSocket::bind((near, 4791))).unwrap();
        receiver.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
        from.enter(|| UdpSocket::bind((far, 0))).unwrap().send_to(&[0], (near, 4791)).unwrap();
        receiver.recv(&mut [0]).is_ok()
    })
}

#[test]
fn the_reading_of_the_firewall_agrees_with_the_kernel() {
    let nft = |policy: &str, rules: &str| {
        format!(
            "nft -f - <<'END'
            table inet t {{
                set ports {{ type inet_service; flags interval; elements = {{ 22, 4000-5000 }}; }}
                chain zone {{ tcp dport 4791 accept; udp dport 53 accept; }}
                chain roce {{ udp dport 4791 counter accept; }}
                chain c {{
                    type filter hook input priority 0; policy {policy}
                    meta l4proto ipv6-icmp accept; iif lo accept; ct status dnat accept
                    ct state established,related accept; ct state invalid drop
                    {rules}
                }}
            }}\nEND"
        )
    };
    let iptables = |backend: &str, rule: &str| {
        format!(
            "iptables-{backend} -P INPUT DROP; add() {{ iptables-{backend} -A INPUT \"$@\"; }}
            add -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; add -i lo -j ACCEPT
            add -m limit --limit 3/min -j LOG; add -d 224.0.0.251 -j ACCEPT; add {rule}"
        )
    };
    let (closed, open, choosy) = ("kept out", "no rule keeps", "choose which");
    let mut cases = vec![
        (nft("drop", ""), closed),
        (nft("drop", "iifname eth0 accept; jump zone; ip daddr 224.0.0.0/4 accept"), closed),
        (nft("drop", "iifname \"veth*\" goto zone; accept"), closed),
        (nft("accept", "meta nfproto ipv6 udp dport > 1023 reject"), closed),
        (nft("drop", "jump zone; meta l4proto { tcp, udp } th dport @ports accept"), open),
        (nft("drop", "ct state vmap { invalid : drop, new : jump roce }"), open),
        (nft("accept", "udp dport != 4791 drop; tcp dport != 22 drop"), open),
        (nft("drop", "ip saddr 192.0.2.2 accept; ip6 saddr 2001:db8::2 accept"), choosy),
    ];
    for backend in ["nft", "legacy"] {
        let ports = "-p udp -m comment --comment 'not -j DROP' -m multiport --dports";
        cases.extend([
            (iptables(backend, &format!("{ports} 1,4000:4790 -j ACCEPT")), closed),
            (iptables(backend, &format!("! -i lo {ports} 1,4000:5000 -j ACCEPT")), open),
        ]);
    }
    for (script, words) in cases {
        let Pair { a, b } = healthy();
        a.command("sh").args(["-ec", &script]).run();
        assert_eq!(port_is_open(&a, &b), words != closed, "{script}");
        if words == closed {
            cures(&a, "firewall", "warn", words);
            assert!(port_is_open(&a, &b), "{script}");
        } else {
            finds(&mut doctor(&a, ""), "firewall", "ok", words);
        }
    }

    let Pair { a, b: _b } = healthy();
    let unprivileged = "setpriv --bounding-set=-all,+dac_override,+net_raw";
    finds(&mut doctor(&a, unprivileged), "firewall", "ok", "not known");
}

#[test]
fn the_forecast_of_the_xdp_mode_comes_true() {
    let Pair { a, b: _b } = healthy();
    a.ip("link add bridge0 up type bridge");
    for (iface, link, status, mode) in [
        (IFACE, "auto", "ok", "generic"),
        (IFACE, "xdp", "ok", "native"),
        ("bridge0", "auto", "ok", "generic"),
        ("bridge0", "xdp", "warn", "generic"),
    ] {
        finds(
            doctor(&a, "").env("RFX_LINK", link).args(["--iface", iface]),
            "xdp-mode",
            status,
            mode,
        );
        let devinfo = a.rfx(&["--iface", iface, "--link", link], "ibv_devinfo").run();
        assert!(devinfo.stdout.contains(&format!("{mode} XDP")), "{devinfo}");
    }
}

#[test]
fn privileges_and_locked_memory() {
    let Pair { a, b: _b } = healthy();
    let only = |capabilities| format!("setpriv --bounding-set=-all,+dac_override{capabilities}");
    finds(&mut doctor(&a, &only("")), "privileges", "ok", "UDP link");
    finds(doctor(&a, &only("")).env("RFX_LINK", "packet"), "privileges", "fail", "CAP_NET_RAW");
    let raw = only(",+net_raw");
    finds(&mut doctor(&a, &raw), "privileges", "ok", "UDP link");
    finds(doctor(&a, &raw).env("RFX_LINK", "xdp"), "privileges", "fail", "CAP_BPF");
    finds(doctor(&a, &raw).env("RFX_LINK", "packet"), "privileges", "ok", "packet link");

    let script =
        "ip link add veth0 up type veth peer name veth1; exec \"$0\" doctor --iface veth0 \"$1\"";
    let mut nested = a.command("unshare");
    nested.args(["-rn", "sh", "-ec", script]).arg(rfx_binary());
    finds(nested.env("RFX_LINK", "xdp"), "privileges", "fail", "user namespace");

    let three = only(",+net_raw,+net_admin,+bpf");
    let limited = |kib: u32| doctor(&a, &format!("prlimit --memlock={} {three}", kib << 10));
    finds(&mut limited(64), "privileges", "ok", "AF_XDP");
    finds(&mut limited(64), "locked-memory", "warn", "AF_XDP needs");
    finds(&mut limited(8192), "locked-memory", "warn", "bursts may be lost");
}

#[test]
fn the_kernel_and_rdma_core() {
    let Pair { a, b: _b } = healthy();
    finds(&mut doctor(&a, "setarch --uname-2.6"), "kernel", "fail", "5.14");

    let future = CProgram::new("future-verbs.so", &["interop-tests/tests/cli/future_verbs.c"]);
    let future = future.flag("-shared").flag("-fPIC").flag("-Wl,-soname,libibverbs.so.1");
    let versions = workspace_dir().join("interop-tests/tests/cli/future_verbs.map");
    let future = future.flag(format!("-Wl,--version-script={}", versions.display()));
    let directory = scratch_dir("doctor-future");
    fs::copy(future.flag("-Wl,--as-needed").build(), directory.join("libibverbs.so.1")).unwrap();
    finds(doctor(&a, "").env("LD_LIBRARY_PATH", &directory), "rdma-core", "fail", "PRIVATE_99");
    fs::write(directory.join("libibverbs.so.1"), "").unwrap();
    finds(doctor(&a, "").env("LD_LIBRARY_PATH", &directory), "rdma-core", "fail", "libibverbs1");
}

#[test]
fn others_on_the_interface() {
    let Pair { a, b: _b } = Pair::new();
    let squatter = CProgram::new("squatter", &["interop-tests/tests/cli/squatter.c"]).build();
    let mut squatter = a.command(squatter).arg(IFACE).start();
    squatter.wait_for_line("attached");
    finds(&mut doctor(&a, ""), "xdp-program", "warn", "squatter");
    squatter.succeed();

    // No namespace can have a kernel device unless the host has the module.
    let sysfs = scratch_dir("doctor-sysfs");
    let gids = sysfs.join("class/infiniband/rxe7/ports/1/gid_attrs/ndevs");
    fs::create_dir_all(&gids).unwrap();
    fs::write(gids.join("2"), "veth0\n").unwrap();
    finds(doctor(&a, "").env("SYSFS_PATH", sysfs), "roce-device", "warn", "rdma link delete rxe7");

    let take = |_| Slot::take(&Interface::find(None).unwrap()).unwrap();
    let _slots: Vec<_> = a.enter(|| (0..Slot::COUNT).map(take).collect());
    finds(&mut doctor(&a, ""), "interface", "fail", "128 rfx devices");
}

#[test]
fn a_live_interface_is_left_alone() {
    let Pair { a, b } = healthy();
    let mut server = a.rfx(&[], "ibv_rc_pingpong").args(["-g", "1", "-e", "-c"]).start();
    server.wait_for_port(18515);
    finds(&mut doctor(&a, ""), "xdp-program", "ok", "an rfx process");
    finds(&mut doctor(&a, "RFX_LINK=xdp"), "xdp-program", "fail", "another rfx process");

    // Attaching or changing anything would be announced before the MTU that is set here.
    let mut monitor = b.command("ip").args(["-o", "monitor", "link"]).start();
    wait_until("the monitor listens", || {
        b.ip("link set lo alias listening");
        !monitor.stdout().is_empty()
    });
    finds(&mut doctor(&b, ""), "xdp-program", "ok", "none");
    b.ip("link set lo mtu 12345");
    monitor.wait_for_line("mtu 12345");
    assert!(!monitor.stdout().contains(IFACE), "{}", monitor.stdout());

    b.rfx(&[], "ibv_rc_pingpong").args(["-g", "1", "-e", "-c", "192.0.2.1"]).run();
    server.succeed();
}
