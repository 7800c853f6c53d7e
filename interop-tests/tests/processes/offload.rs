//! Bulk through the offload socket, beside AF_XDP and the UDP link.

use std::net::UdpSocket;
use std::process::Command;

use rfx_interop::{Counters, Host, Link, Pair, Run, wait_until};
use rfx_rnic::{Config, Device};

use super::udp::{PORT, Program, nobody, root};

const BULK: &str = "ibv_rc_pingpong -c -e -s 1048576 -n 20";
/// The frames that it takes each way, at the least.
const FRAMES: u64 = 20 * 1048576 / 1500;

type User = fn(&Host) -> Command;

/// Starts the server on `a` and the client on `b`.
fn start(Pair { a, b }: &Pair, [server, client]: [(User, &str); 2], line: &str) -> [Program; 2] {
    let server = Program::serve(server.0(a), server.1, line, PORT);
    [Program::start(client.0(b), client.1, &format!("{line} {}", a.ipv4())), server]
}

fn run(pair: &Pair, ends: [(User, &str); 2], line: &str) -> [Counters; 2] {
    start(pair, ends, line).map(Program::finish)
}

/// Has `host` drop all UDP but RoCE, in the chain with this `hook`.
fn close_other_ports(host: &Host, hook: &str) {
    let rule = "meta l4proto udp udp dport != 4791 counter drop";
    host.command("nft")
        .arg(format!(
            "table inet t {{ chain c {{ type filter hook {hook} priority 0; {rule}; }}; }}"
        ))
        .run();
}

#[test]
fn bulk_is_offloaded_between_any_links_over_both_ip_versions() {
    for (mtu, gid, client) in [(1500, 1, root as User), (1500, 2, nobody), (9000, 0, root)] {
        let pair = Pair::with(Link { mtu, queues: 2 });
        for counters in run(&pair, [(root, ""), (client, "")], &format!("{BULK} -g {gid}")) {
            let offloaded = counters["offloaded_frames"];
            assert!(offloaded > FRAMES * 1500 / u64::from(mtu) / 2, "{counters:?}");
            assert!(
                pair.a.kernel_count("Udp6InDatagrams") + pair.a.kernel_count("UdpInDatagrams")
                    < offloaded
            );
        }
    }
}

#[test]
fn small_messages_stay_on_af_xdp() {
    for counters in run(&Pair::new(), [(root as User, ""); 2], "ibv_rc_pingpong -g 1 -c -e -s 4096")
    {
        assert!(
            counters["xdp_tx_frames"] >= 3000 && counters["offloaded_frames"] < 30,
            "{counters:?}"
        );
    }
}

#[test]
fn link_xdp_keeps_everything_there_in_both_directions() {
    for counters in run(&Pair::new(), [(root, "--link xdp"), (root, "")], &format!("{BULK} -g 1")) {
        assert!(
            counters["xdp_rx_frames"] >= FRAMES && counters["udp_tx_frames"] == 0,
            "{counters:?}"
        );
    }
}

#[test]
fn behind_a_firewall_all_stays_on_the_wire() {
    for (hook, user, link) in
        [("input", root as User, "xdp"), ("output", root, "xdp"), ("input", nobody, "udp")]
    {
        let pair = Pair::new();
        [&pair.a, &pair.b].into_iter().for_each(|host| close_other_ports(host, hook));
        for counters in run(&pair, [(user, ""); 2], &format!("{BULK} -g 1")) {
            assert!(counters[&format!("{link}_rx_frames")] >= FRAMES, "{counters:?}");
            assert_eq!(
                (counters["offloaded_frames"], counters["dropped_unsent"] > 0),
                (0, hook == "output")
            );
        }
        assert!(pair.a.kernel_count("UdpOutDatagrams") * 2 < FRAMES);
    }
}

#[test]
fn a_rule_that_comes_in_mid_transfer_ends_no_connection() {
    let pair = Pair::new();
    let [mut client, server] =
        start(&pair, [(root as User, ""); 2], "ibv_rc_pingpong -g 1 -c -e -s 1048576 -n 400");
    wait_until("bulk is offloaded", || pair.a.kernel_count("UdpOutDatagrams") > 50);
    assert!(client.0.is_running());
    close_other_ports(&pair.a, "input");
    let [client, _] = [client, server].map(Program::finish);
    assert!(
        client["delivery_frames_repeated"] > 0 && client["xdp_tx_frames"] > FRAMES,
        "{client:?}"
    );
}

#[test]
fn the_offload_port_takes_nothing_but_the_frames_of_paths() {
    let Pair { a, b } = Pair::new();
    let device = a.enter(|| Device::open(&Config::default())).unwrap();
    let sockets = a.command("ss").args(["-Huan", "sport != 4791"]).run().stdout;
    let port: u16 = sockets
        .split_whitespace()
        .nth(3)
        .and_then(|it| it.rsplit(':').next()?.parse().ok())
        .unwrap();
    let socket = b.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    // A datagram for QP1, and a path's DATA frame.
    for (opcode, len) in [(0x64, 280), (0xf4, 0), (0xf4, 3), (0xf4, 60_000), (0xf4, 280)] {
        socket.send_to(&vec![opcode; len], (a.ipv4(), port)).unwrap();
    }
    let count = |name| device.counters().get(name).unwrap();
    wait_until("all are counted", || {
        (count("dropped_malformed"), count("dropped_bad_icrc")) == (4, 1)
    });
}
