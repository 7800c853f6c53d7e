//! Which link a program gets, and what it is told.

use std::process::Command;

use rfx_interop::{CProgram, Host, IFACE, PATIENCE, Pair, Run, for_nobody, rfx_binary, target_dir};
use rfx_link::{Control, Interface, Slot, XdpLink};
use rfx_rnic::{Config, Device};

use super::programs::{PingPong, QUICK};

/// What `ibv_devinfo` says of the link. It must get no line from rfx.
#[track_caller]
pub fn link_of(devinfo: &mut Command) -> String {
    let output = devinfo.run();
    assert_eq!(output.stderr, "");
    let line = output.stdout.lines().find_map(|line| line.trim().strip_prefix("board_id:"));
    line.unwrap_or_else(|| panic!("no board_id in {output}")).trim().to_owned()
}

/// The one line with which rfx refuses.
#[track_caller]
pub fn refusal(command: &mut Command) -> String {
    let output = command.start().wait();
    let lines: Vec<_> = output.stderr.lines().filter(|line| line.starts_with("rfx: ")).collect();
    assert!(!output.status.success() && lines.len() == 1 && lines[0].contains("; "), "{output}");
    lines[0].to_owned()
}

/// Checks that `auto` takes the UDP link and `xdp` fails, both for `cause`.
#[track_caller]
fn assert_falls_back(devinfo: impl Fn(&str) -> Command, cause: &str) {
    let (link, refusal) = (link_of(&mut devinfo("auto")), refusal(&mut devinfo("xdp")));
    assert!(link.starts_with("udp link: ") && link.contains(cause), "{link}");
    assert!(refusal.contains(cause), "{refusal}");
}

fn devinfo(host: &Host, link: &str) -> Command {
    host.rfx(&["--link", link], "ibv_devinfo")
}

#[test]
fn af_xdp_is_preferred_and_the_packet_link_can_be_asked_for() {
    let Pair { a, b: _b } = Pair::new();
    assert_eq!(link_of(&mut devinfo(&a, "auto")), "xdp link: generic XDP, copy mode");
    assert_eq!(link_of(&mut devinfo(&a, "xdp")), "xdp link: native XDP, copy mode");
    let by_variable = link_of(a.rfx(&[], "ibv_devinfo").arg("-v").env("RFX_LINK", "packet"));
    assert_eq!(by_variable, "packet link: the packet link was asked for");
}

#[test]
fn beside_another_rfx_process() {
    let Pair { a, b: _b } = Pair::new();
    let _first = a.enter(|| Device::open(&Config::default())).unwrap();
    assert_falls_back(|link| devinfo(&a, link), "another rfx process is using AF_XDP");
}

#[test]
fn on_a_busy_queue() {
    let Pair { a, b: _b } = Pair::new();
    // A duplicate keeps the socket bound after its link and program are gone.
    let open = || XdpLink::open(&Interface::find(None)?, 0..=0, PATIENCE);
    let _socket = a.enter(open).unwrap().frame_descriptors()[0].try_clone_to_owned().unwrap();
    assert_falls_back(|link| devinfo(&a, link), "holds queue 0");
}

#[test]
fn with_cap_net_raw_alone() {
    let Pair { a, b: _b } = Pair::new();
    let devinfo = |capabilities, link: &str| {
        let mut command = a.as_nobody(capabilities, rfx_binary());
        command.args(["run", "--link", link, "ibv_devinfo"]);
        command
    };
    assert_falls_back(|link| devinfo("+net_raw", link), "not permitted to use AF_XDP");
    assert_eq!(
        link_of(&mut devinfo("+net_raw", "packet")),
        "packet link: the packet link was asked for"
    );
    let line = refusal(&mut devinfo("-all", "packet"));
    assert!(line.contains("CAP_NET_RAW") && !line.contains("CAP_BPF"), "{line}");
    assert!(link_of(&mut devinfo("-all", "auto")).starts_with("udp link: not permitted"));
}

#[test]
fn past_the_last_slot() {
    let Pair { a, b: _b } = Pair::new();
    let take = |_| Slot::take(&Interface::find(None).unwrap()).unwrap();
    let mut slots: Vec<_> = a.enter(|| (0..Slot::COUNT).map(take).collect());
    assert!(refusal(&mut devinfo(&a, "auto")).contains("128 rfx devices"));
    slots.pop();
    assert!(link_of(&mut devinfo(&a, "auto")).starts_with("xdp link"));
}

#[test]
fn the_local_path_is_open_to_users_with_cap_net_raw_and_to_no_others() {
    let Pair { a, b: _b } = Pair::new();
    let mut server = PingPong::serve(&a, &[], 18515, QUICK);
    let mut client = a.as_nobody("+net_raw", rfx_binary());
    client.args(["run", "ibv_rc_pingpong"]).args(QUICK.split(' ')).arg(a.ipv4().to_string());

    let sockets = a.command("cat").arg("/proc/net/unix").run().stdout;
    let mut names = sockets.split_whitespace().filter_map(|word| word.strip_prefix("@rfx/"));
    let slot = names.find(|name| name.contains("/slot/")).unwrap();
    // A caller that is let in hears nothing. This one must be hung up on.
    let script = format!(
        "from socket import *; s = socket(AF_UNIX, SOCK_SEQPACKET); s.connect('\\0rfx/{slot}'); \
         print(s.recv(1))"
    );
    assert_eq!(a.as_nobody("-all", "/usr/bin/python3").args(["-c", &script]).run().stdout, "b''\n");

    client.run();
    assert!(server.finish().frames("local_rx") > 0);
}

fn run_users(case: &str) {
    let Pair { a, b: _b } = Pair::new();
    let program = CProgram::new("users", &["interop-tests/tests/processes/users.c"]).build();
    a.rfx(&[], program).arg(case).env("RFX_RECORDS", "off").run();
}

#[test]
fn another_user_reaches_only_the_queue_pairs_that_root_connects_to_it() {
    run_users("guest");
}

#[test]
fn a_daemon_that_has_given_up_root_gets_its_users_datagrams() {
    run_users("daemon");
}

/// The client is in a PID namespace of its own, so it cannot see that the server has `CAP_NET_RAW`,
/// and neither trusts the other.
#[test]
fn another_users_process_on_this_host_is_named() {
    let Pair { a, b: _b } = Pair::new();
    let pingpong = |wrapper: &str, link: &str| {
        let mut command = a.command("sh");
        command.args(["-ec", &format!(r#"mount --bind "$0" /mnt; exec {wrapper} "$@""#)]);
        command.arg(target_dir()).arg(for_nobody(rfx_binary())).env("RFX_RECORDS", "off");
        command.args(["run", "--link", link, "ibv_rc_pingpong", "-g", "1"]);
        command
    };
    let mut server =
        pingpong("setpriv --reuid=1 --inh-caps=+net_raw --ambient-caps=+net_raw", "packet").start();
    server.wait_for_port(18515);
    let mut client =
        pingpong("unshare --pid --kill-child --mount-proc setpriv --reuid=65534", "udp");
    let client = client.arg("127.0.0.1").start().wait();
    let server = server.kill();
    // The server finds out only if the client has hung up on it by then.
    let is_named =
        server.stderr.contains(": user 65534 has") || client.stderr.contains(": user 1 has");
    assert!(!client.status.success() && is_named, "{client}\n{server}");
}

#[test]
fn an_open_device_leaves_the_hosts_tcp_its_offload() {
    let Pair { a, b } = Pair::new();
    let _device = a.enter(|| Device::open(&Config::default())).unwrap();
    let features = b.command("ethtool").args(["-k", IFACE]).run().stdout;
    assert!(features.contains("tcp-segmentation-offload: on"), "{features}");
}

#[test]
fn the_demo_runs_without_root_and_names_its_link() {
    let host = Host::new(1);
    // The kernel gives no user namespace to a process that has been given another root.
    let jail = r#"mount --rbind / /srv; exec chroot /srv sh -ec 'mount --bind "$0" /mnt; exec "$@"' "$0" "$@""#;
    for (before, place) in [("true", "joined by a veth pair"), (jail, "both ends are on 127.0.0.1")]
    {
        let output = host.as_nobody_after(before, "-all", rfx_binary()).arg("demo").run();
        for expected in ["usec/iter", "IBV_WC_REM_OP_ERR", "link is a UDP socket", place] {
            assert!(output.stdout.contains(expected) && output.stderr.is_empty(), "{output}");
        }
    }
}
