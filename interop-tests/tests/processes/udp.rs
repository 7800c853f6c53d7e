//! The UDP link, as the user nobody.

use std::net::UdpSocket;
use std::process::Command;

use rfx_interop::{CounterFile, Counters, Host, IFACE, Link, Pair, Process, Run, wait_until};
use rfx_rnic::{Config, Device, LinkChoice};
use rfx_wire::cm::PortSpace;

use super::choice::{Public, link_of, refusal};

const PORT: u16 = 18515;

/// A program under `rfx run`, with its counters.
struct Program(Process, CounterFile);

impl Program {
    fn start(mut rfx: Command, flags: &str, line: &str) -> Self {
        let counters = CounterFile::for_anyone(&format!("{:x}", fastrand::u64(..)));
        rfx.arg("run").args(flags.split_whitespace()).arg("--").args(line.split(' '));
        Self(rfx.env("RFX_COUNTERS", counters.path()).env("RFX_RECORDS", "off").start(), counters)
    }

    fn serve(rfx: Command, flags: &str, line: &str, port: u16) -> Self {
        let mut server = Self::start(rfx, flags, &format!("{line} -p {port}"));
        server.0.wait_for_port(port);
        server
    }

    #[track_caller]
    fn finish(mut self) -> Counters {
        let output = self.0.succeed();
        assert!(!output.stderr.contains("rfx:") && !output.stdout.contains("invalid"), "{output}");
        let counters = self.1.totals();
        assert_eq!([counters["dropped_bad_icrc"], counters["dropped_malformed"]], [0, 0]);
        counters
    }
}

/// Runs `line` as a server on `a` and as a client on `b`, and returns the counters of both.
#[track_caller]
fn between(public: &Public, Pair { a, b }: &Pair, flags: &str, line: &str) -> [Counters; 2] {
    let server = Program::serve(public.rfx(a, "-all"), flags, line, PORT);
    let client = Program::start(public.rfx(b, "-all"), flags, &format!("{line} {}", a.ipv4()));
    let counters = [client.finish(), server.finish()];
    assert!(counters.iter().all(|it| it["udp_tx_frames"] > 0 && it["udp_rx_frames"] > 0));
    counters
}

#[test]
fn every_service_over_both_ip_versions() {
    let (pair, public) = (Pair::with(Link { mtu: 4200, queues: 1 }), Public::install("services"));
    for gid in 0..3 {
        for line in ["rc_pingpong -c -s 65536 -m 4096", "uc_pingpong -c", "ud_pingpong -c -s 999"] {
            between(&public, &pair, "", &format!("ibv_{line} -e -n 100 -g {gid}"));
        }
    }
    let [_, server] = between(&public, &pair, "--commit polled", "ibv_rc_pingpong -g 1 -e -n 99");
    assert_eq!(server["messages_committed"], 99);
}

#[test]
fn bulk_is_segmented_by_the_kernel_wherever_it_is_cut() {
    let public = Public::install("bulk");
    for (offload, flags) in [("on", ""), ("on", "--extensions off"), ("off", "")] {
        let pair = Pair::new();
        for host in [&pair.a, &pair.b] {
            host.command("ethtool").args(["--offload", IFACE, "tx", offload]).run();
        }
        let line = "ibv_rc_pingpong -g 1 -c -e -s 1048576 -n 10";
        let [client, _] = between(&public, &pair, flags, line);
        assert!(pair.b.kernel_count("UdpOutDatagrams") * 2 < client["udp_tx_frames"]);
    }
}

#[test]
fn a_peer_on_another_link_is_sent_whole_frames() {
    let (Pair { a, b }, public) = (Pair::new(), Public::install("mixed"));
    let line = "ibv_rc_pingpong -g 1 -c -e -s 1048576 -n 5";
    for link in ["packet", "xdp"] {
        let root = a.command(rfx_interop::rfx_binary());
        let server = Program::serve(root, &format!("--link {link}"), line, PORT);
        let client = Program::start(public.rfx(&b, "-all"), "", &format!("{line} {}", a.ipv4()));
        assert!(client.finish()["udp_rx_frames"] > 3000);
        assert!(server.finish()[&format!("{link}_rx_frames")] > 3000);
    }
}

#[test]
fn one_users_processes_share_the_port() {
    let (Pair { a, b }, public) = (Pair::new(), Public::install("sharing"));
    let line = "ibv_rc_pingpong -g 1 -c -e -n 300";
    let servers = [7001, 7002, 7003].map(|at| Program::serve(public.rfx(&a, "-all"), "", line, at));
    let call = |port| format!("{line} -p {port} {}", a.ipv4());
    let clients =
        [7001, 7002, 7003].map(|at| Program::start(public.rfx(&b, "-all"), "", &call(at)));
    for counters in clients.into_iter().chain(servers).map(Program::finish) {
        assert!(counters["udp_tx_frames"] >= 300, "{counters:?}");
    }
}

/// Runs rping on `server` and `client`, beside other processes that may be given its frames.
fn rping(public: &Public, [server, client]: [&Host; 2], address: &str) -> Counters {
    let idle = |port| Program::serve(public.rfx(server, "-all"), "", "ibv_rc_pingpong", port);
    let _others = [7001, 7002, 7003].map(idle);
    let line = |role| format!("rping -{role} -a {address} -C 20 -V");
    let mut listener = Program::start(public.rfx(server, "-all"), "", &line('s'));
    listener.0.wait_for_cm_port(PortSpace::Tcp, 7174);
    let counters = Program::start(public.rfx(client, "-all"), "", &line('c')).finish();
    listener.finish();
    counters
}

#[test]
fn rdma_cm_through_a_firewall_that_opens_only_the_servers_port() {
    let (Pair { a, b }, public) = (Pair::new(), Public::install("stateful"));
    for (host, opening) in [(&a, "udp dport 4791 accept;"), (&b, "")] {
        let rules = format!(
            "table ip t {{ chain input {{ type filter hook input priority 0; policy drop; \
             ct state established accept; {opening} }}; }}"
        );
        host.command("nft").arg(rules).run();
    }
    assert!(rping(&public, [&a, &b], &a.ipv4().to_string())["udp_rx_frames"] > 20);
}

#[test]
fn multicast_over_both_ip_versions() {
    let (Pair { a, b }, public) = (Pair::new(), Public::install("multicast"));
    for (version, group) in ["239.1.2.3", "ff0e::1:2"].into_iter().enumerate() {
        let start = |host: &Host, role| {
            let line =
                format!("stdbuf -oL mckey -m {group} -C 10 -b {}", host.addresses()[version]);
            Program::start(public.rfx(host, "-all"), "", &(line + role))
        };
        let mut member = start(&a, "");
        member.0.wait_for_line("receiving");
        start(&b, " -s").finish();
        assert_eq!(member.finish()["udp_rx_frames"], 10);
    }
}

#[test]
fn a_host_with_nothing_but_loopback() {
    let (host, public) = (Host::new(1), Public::install("loopback"));
    assert!(rping(&public, [&host; 2], "127.0.0.1")["local_rx_frames"] > 20);
    let link = link_of(public.rfx(&host, "-all").args(["run", "--iface", "lo", "ibv_devinfo"]));
    assert_eq!(link, "udp link: \"lo\" is not Ethernet");
    public.rfx(&host, "-all").arg("doctor").run();
}

#[test]
fn a_user_sees_their_device() {
    let (Pair { a, b: _b }, public) = (Pair::new(), Public::install("stat"));
    let _server = Program::serve(public.rfx(&a, "-all"), "", "ibv_rc_pingpong", PORT);
    let output = public.rfx(&a, "-all").args(["stat", "--json", "-i", "0.01"]).run();
    assert!(output.stdout.contains("ibv_rc_pingpong"), "{output}");
}

#[test]
fn a_port_that_is_held_is_named() {
    let (Pair { a, b: _b }, public) = (Pair::new(), Public::install("held"));
    let devinfo = || refusal(public.rfx(&a, "-all").args(["run", "ibv_devinfo"]));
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
