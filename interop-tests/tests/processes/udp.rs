//! The UDP link, as the user nobody.

use std::net::UdpSocket;
use std::process::Command;

use rfx_interop::{
    CounterFile, Counters, Host, IFACE, Link, Pair, Process, Run, rfx_binary, wait_until,
};
use rfx_rnic::{Config, Device, LinkChoice};
use rfx_wire::cm::PortSpace;

use super::choice::{link_of, refusal};

pub const PORT: u16 = 18515;

/// The `rfx` command, as an ordinary user.
pub fn nobody(host: &Host) -> Command {
    host.as_nobody("-all", rfx_binary())
}

pub fn root(host: &Host) -> Command {
    host.command(rfx_binary())
}

/// A program under `rfx run`, with its counters.
pub struct Program(pub Process, CounterFile);

impl Program {
    pub fn start(mut rfx: Command, flags: &str, line: &str) -> Self {
        let counters = CounterFile::for_anyone(&format!("{:x}", fastrand::u64(..)));
        rfx.arg("run").args(flags.split_whitespace()).arg("--").args(line.split(' '));
        Self(rfx.env("RFX_COUNTERS", counters.path()).env("RFX_RECORDS", "off").start(), counters)
    }

    pub fn serve(rfx: Command, flags: &str, line: &str, port: u16) -> Self {
        let mut server = Self::start(rfx, flags, &format!("{line} -p {port}"));
        server.0.wait_for_port(port);
        server
    }

    /// Of rfx's lines it allows only that of a forged narrow path, which one test brings about.
    #[track_caller]
    pub fn finish(mut self) -> Counters {
        let output = self.0.succeed();
        let is_complaint = |line: &str| line.contains("rfx:") && !line.contains("MTU of 576");
        assert!(
            !output.stderr.lines().any(is_complaint) && !output.stdout.contains("invalid"),
            "{output}"
        );
        let counters = self.1.totals();
        assert_eq!([counters["dropped_bad_icrc"], counters["dropped_malformed"]], [0, 0]);
        counters
    }
}

/// Runs `line` as a server on `a` and as a client on `b`, and returns the counters of both.
#[track_caller]
fn between(Pair { a, b }: &Pair, flags: &str, line: &str) -> [Counters; 2] {
    let server = Program::serve(nobody(a), flags, line, PORT);
    let client = Program::start(nobody(b), flags, &format!("{line} {}", a.ipv4()));
    let counters = [client.finish(), server.finish()];
    assert!(counters.iter().all(|it| it["udp_tx_frames"] > 0 && it["udp_rx_frames"] > 0));
    counters
}

#[test]
fn every_service_over_both_ip_versions() {
    let pair = Pair::with(Link { mtu: 4200, queues: 1 });
    for gid in 0..3 {
        for line in ["rc_pingpong -c -s 65536 -m 4096", "uc_pingpong -c", "ud_pingpong -c -s 999"] {
            between(&pair, "", &format!("ibv_{line} -e -n 100 -g {gid}"));
        }
    }
    let [_, server] = between(&pair, "--commit polled", "ibv_rc_pingpong -g 1 -e -n 99");
    assert_eq!(server["messages_committed"], 99);
}

#[test]
fn bulk_is_segmented_by_the_kernel_wherever_it_is_cut() {
    for (offload, flags) in [("on", ""), ("on", "--extensions off"), ("off", "")] {
        let pair = Pair::new();
        for host in [&pair.a, &pair.b] {
            host.command("ethtool").args(["--offload", IFACE, "tx", offload]).run();
        }
        let line = "ibv_rc_pingpong -g 1 -c -e -s 1048576 -n 10";
        let [client, _] = between(&pair, flags, line);
        assert!(pair.b.kernel_count("UdpOutDatagrams") * 2 < client["udp_tx_frames"]);
    }
}

#[test]
fn a_peer_on_another_link_is_sent_whole_frames() {
    let Pair { a, b } = Pair::new();
    let line = "ibv_rc_pingpong -g 1 -c -e -s 1048576 -n 5";
    for link in ["packet", "xdp"] {
        let server = Program::serve(root(&a), &format!("--link {link}"), line, PORT);
        let client = Program::start(nobody(&b), "", &format!("{line} {}", a.ipv4()));
        assert!(client.finish()["udp_rx_frames"] > 3000);
        assert!(server.finish()[&format!("{link}_rx_frames")] > 3000);
    }
}

/// Runs rping on `server` and `client`, beside other processes that may be given its frames.
fn rping([server, client]: [&Host; 2], address: &str) -> Counters {
    let idle = |port| Program::serve(nobody(server), "", "ibv_rc_pingpong", port);
    let _others = [7001, 7002, 7003].map(idle);
    let line = |role| format!("rping -{role} -a {address} -C 20 -V");
    let mut listener = Program::start(nobody(server), "", &line('s'));
    listener.0.wait_for_cm_port(PortSpace::Tcp, 7174);
    let counters = Program::start(nobody(client), "", &line('c')).finish();
    listener.finish();
    counters
}

#[test]
fn rdma_cm_through_a_firewall_that_opens_only_the_servers_port() {
    let Pair { a, b } = Pair::new();
    for (host, opening) in [(&a, "udp dport 4791 accept;"), (&b, "")] {
        let rules = format!(
            "table ip t {{ chain input {{ type filter hook input priority 0; policy drop; \
             ct state established accept; {opening} }}; }}"
        );
        host.command("nft").arg(rules).run();
    }
    assert!(rping([&a, &b], &a.ipv4().to_string())["udp_rx_frames"] > 20);
}

#[test]
fn multicast_over_both_ip_versions() {
    let Pair { a, b } = Pair::new();
    for (version, group) in ["239.1.2.3", "ff0e::1:2"].into_iter().enumerate() {
        let start = |host: &Host, role| {
            let line =
                format!("stdbuf -oL mckey -m {group} -C 10 -b {}", host.addresses()[version]);
            Program::start(nobody(host), "", &(line + role))
        };
        let mut member = start(&a, "");
        member.0.wait_for_line("receiving");
        start(&b, " -s").finish();
        assert_eq!(member.finish()["udp_rx_frames"], 10);
    }
}

#[test]
fn a_host_with_nothing_but_loopback() {
    let host = Host::new(1);
    assert!(rping([&host; 2], "127.0.0.1")["local_rx_frames"] > 20);
    let link = link_of(nobody(&host).args(["run", "--iface", "lo", "ibv_devinfo"]));
    assert_eq!(link, "udp link: \"lo\" is not Ethernet");
    nobody(&host).arg("doctor").run();
}

#[test]
fn a_user_sees_their_device_and_its_frames() {
    let Pair { a, b } = Pair::new();
    let capture = format!("/tmp/rfx-nobody-{}.pcapng", std::process::id());
    let line = "ibv_rc_pingpong -g 1 -e -s 65536 -n 20";
    let server = Program::serve(nobody(&a), &format!("--capture {capture}"), line, PORT);
    for form in ["stat --json", "top -n 1"] {
        let output = nobody(&a).args(form.split(' ')).args(["-i", "0.01"]).run();
        assert!(output.stdout.contains("ibv_rc_pingpong"), "{output}");
    }
    Program::start(nobody(&b), "", &format!("{line} {}", a.ipv4())).finish();
    let counters = server.finish();
    let report = nobody(&a).args(["inspect", "--json", &capture]).run().stdout;
    std::fs::remove_file(capture).unwrap();
    let frames = counters["udp_rx_frames"] + counters["udp_tx_frames"];
    let summary: serde_json::Value = serde_json::from_str(report.lines().last().unwrap()).unwrap();
    // The counters are written just before the device closes, while the peer may still be parting.
    let captured = summary["frames"].as_u64().unwrap();
    assert!((frames..=frames + 4).contains(&captured), "{frames}: {summary}");
    assert!(counters["offloaded_frames"] > 0);
}

#[test]
fn a_port_that_is_held_is_named() {
    let Pair { a, b: _b } = Pair::new();
    let devinfo = || refusal(nobody(&a).args(["run", "ibv_devinfo"]));
    let other_program = a.enter(|| UdpSocket::bind("0.0.0.0:4791")).unwrap();
    assert!(devinfo().contains("UDP port 4791"));
    drop(other_program);
    let _other_user = open(&a);
    assert!(devinfo().contains("another user"));
}

fn open(host: &Host) -> Device {
    let mut config = Config::default();
    config.link = LinkChoice::Udp;
    host.enter(|| Device::open(&config)).unwrap()
}

#[test]
fn datagrams_that_are_no_roce_are_counted() {
    let Pair { a, b } = Pair::new();
    let (device, socket) = (open(&a), b.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap());
    for len in [0, 3, 4, 15, 16, 1000, 9300, 60_000] {
        socket.send_to(&vec![7; len], (a.ipv4(), 4791)).unwrap();
    }
    let count = |name| device.counters().get(name).unwrap();
    wait_until("all are counted", || count("dropped_malformed") + count("dropped_bad_icrc") == 8);
    assert_eq!(count("dropped_bad_icrc"), 2);
}

#[test]
fn icmp_errors_from_a_third_party_end_no_connection() {
    const SCRIPT: &str = r#"
import socket, struct, time
def summed(data):
    total = sum(struct.unpack(f'!{len(data) // 2}H', data)) % 0xffff
    return struct.pack('!H', ~total & 0xffff)
raw = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)
raw.bind(('192.0.2.9', 0))
quoted = bytes([0x45, 0, 4, 0, 0, 0, 0x40, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2])
quoted += struct.pack('!4H', 4791, 4791, 1004, 0)
for _ in range(3000):
    for kind, code, mtu in (3, 1, 0), (3, 3, 0), (3, 13, 0), (3, 4, 576), (11, 0, 0):
        head, rest = bytes([kind, code]), struct.pack('!I', mtu) + quoted
        raw.sendto(head + summed(head + rest) + rest, ('192.0.2.1', 0))
    print('sent', flush=True)
    time.sleep(0.002)
"#;
    let pair = Pair::new();
    pair.b.ip(&format!("address add 192.0.2.9/24 dev {IFACE}"));
    let mut errors = pair.b.command("/usr/bin/python3").args(["-c", SCRIPT]).start();
    errors.wait_for_line("sent");
    for flags in ["", "--extensions off"] {
        let before = pair.a.kernel_count("IcmpInDestUnreachs");
        let [_, server] = between(&pair, flags, "ibv_rc_pingpong -g 1 -c -e -s 65536 -n 300");
        assert!(
            server["dropped_unsent"] == 0 && pair.a.kernel_count("IcmpInDestUnreachs") > before
        );
    }
}
