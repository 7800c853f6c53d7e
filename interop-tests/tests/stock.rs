//! Debian's own verbs programs, unmodified, between two hosts.

use rfx_interop::{CounterFile, Counters, Host, IFACE, Link, Output, Pair, Run, wait_until};

/// Where the ping-pong and perftest servers wait for their clients.
const PORT: u16 = 18515;
const POLLED: &[&str] = &["--commit", "polled"];
const JUMBO: Link = Link { mtu: 4200, queues: 1 };

fn xdp_attached(host: &Host) -> bool {
    host.ip(&format!("link show {IFACE}")).contains("xdp")
}

/// How many IP packets of either family the host's own stack has taken in.
fn kernel_packets(host: &Host) -> u64 {
    host.kernel_count("IpInReceives") + host.kernel_count("Ip6InReceives")
}

/// Runs `line` as server and client, with standard frames, of which at least `frames` must cross
/// AF_XDP, and then with the extensions.
fn between(link: Link, flags: &[&str], line: &str, frames: u64) -> [(Output, Counters); 2] {
    let standard = [flags, &["--extensions", "off"]].concat();
    // A frame holds up to 16 atomics, which is as many as perftest leaves unanswered.
    let packed = frames / if line.contains("atomic") { 16 } else { 2 };
    [once(link, &standard, line, frames), once(link, flags, line, packed)]
}

fn once(link: Link, flags: &[&str], line: &str, frames: u64) -> (Output, Counters) {
    let Pair { a, b } = Pair::with(link);
    let (program, arguments) = line.split_once(' ').unwrap();
    let files = ["server", "client"].map(CounterFile::new);
    let [mut server, mut client] = [(&a, &files[0]), (&b, &files[1])].map(|(host, file)| {
        let mut command = host.rfx(flags, program);
        command.args(arguments.split(' ')).env("RFX_COUNTERS", file.path());
        command
    });
    let mut server = server.start();
    server.wait_for_port(PORT);
    let output = client.arg(a.ipv4().to_string()).run();
    for output in [&output, &server.succeed()] {
        assert!(!output.stderr.contains("rfx:") && !output.stdout.contains("invalid"), "{output}");
    }

    let [server, client] = files.map(CounterFile::totals);
    let crossed = |from: &Counters, to: &Counters| {
        let count = |link| from[&format!("{link}_tx_frames")].min(to[&format!("{link}_rx_frames")]);
        count("xdp") + count("udp")
    };
    let (out, back) = (crossed(&client, &server), crossed(&server, &client));
    assert!(out > 0 && back > 0 && out + back >= frames, "{client:?}\n{server:?}");
    assert!(kernel_packets(&a) + kernel_packets(&b) < frames, "the kernel saw the traffic");
    assert!(!xdp_attached(&a) && !xdp_attached(&b));
    (output, server)
}

/// Returns how many messages the server committed in each run.
fn pingpong(link: Link, flags: &[&str], arguments: &str, frames: u64) -> [u64; 2] {
    between(link, flags, &format!("ibv_rc_pingpong {arguments}"), frames).map(|(output, server)| {
        assert!(output.stdout.contains("usec/iter"), "{output}");
        server["messages_committed"]
    })
}

fn perftest(flags: &[&str], line: &str, frames: u64) -> [u64; 2] {
    between(Link::default(), flags, &format!("{line} -F"), frames).map(|(output, server)| {
        let mut rows = output.stdout.lines().skip_while(|line| !line.contains("#iterations"));
        let result = rows.nth(1).unwrap_or_default().split_whitespace();
        assert!(result.filter(|figure| figure.parse::<f64>().is_ok()).count() >= 5, "{output}");
        server["messages_committed"]
    })
}

#[test]
fn ibv_devinfo() {
    let Pair { a, b: _b } = Pair::with(JUMBO);
    let output = a.rfx(&[], "ibv_devinfo").arg("-v").run();
    let words = output.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "hca_id: rfx0",
        "node_guid: 0000:00ff:fe00:0001",
        "state: PORT_ACTIVE (4)",
        "active_mtu: 4096 (5)",
        "link_layer: Ethernet",
        "GID[ 0]: fe80::ff:fe00:1, RoCE v2",
        "GID[ 1]: ::ffff:192.0.2.1, RoCE v2",
        "GID[ 2]: 2001:db8::1, RoCE v2",
    ] {
        assert!(words.contains(expected), "no {expected:?} in {output}");
    }
    assert!(!words.contains("invalid") && output.stderr.is_empty(), "{output}");
}

#[test]
fn pingpong_polling() {
    assert_eq!(pingpong(Link::default(), &[], "-g 1 -c", 8000), [0; 2]);
}

#[test]
fn pingpong_with_events() {
    pingpong(Link::default(), &[], "-g 1 -c -e", 8000);
}

#[test]
fn pingpong_of_1_mib_at_mtu_4096() {
    pingpong(JUMBO, &[], "-g 1 -c -s 1048576 -m 4096 -n 50", 2 * 50 * 256);
}

#[test]
fn pingpong_on_four_queues() {
    pingpong(Link { queues: 4, ..Link::default() }, &[], "-g 1 -c", 8000);
}

#[test]
fn pingpong_over_link_local_ipv6() {
    pingpong(Link::default(), &[], "-g 0 -c", 8000);
}

#[test]
fn pingpong_over_global_ipv6() {
    pingpong(Link::default(), &[], "-g 2 -c", 8000);
}

#[test]
fn pingpong_polled() {
    assert_eq!(pingpong(Link::default(), POLLED, "-g 1 -c", 8000), [1000; 2]);
}

#[test]
fn pingpong_polled_with_events() {
    assert_eq!(pingpong(Link::default(), POLLED, "-g 1 -c -e", 8000), [1000; 2]);
}

#[test]
fn ib_send_bw() {
    perftest(&[], "ib_send_bw", 1000 * 64);
}

#[test]
fn ib_send_bw_polled() {
    assert_eq!(perftest(POLLED, "ib_send_bw", 1000 * 64), [1000; 2]);
}

#[test]
fn ib_write_bw() {
    perftest(&[], "ib_write_bw -n 1000", 1000 * 64);
}

#[test]
fn ib_write_bw_both_ways_on_eight_queue_pairs() {
    perftest(&[], "ib_write_bw -b -q 8 -n 200", 2 * 8 * 200 * 64);
}

#[test]
fn ib_write_bw_over_ipv6() {
    perftest(&[], "ib_write_bw -x 2 -n 200", 200 * 64);
}

#[test]
fn ib_read_bw() {
    perftest(&[], "ib_read_bw", 1000 * 64);
}

#[test]
fn ib_atomic_bw() {
    perftest(&[], "ib_atomic_bw", 2000);
}

#[test]
fn ib_send_lat() {
    perftest(&[], "ib_send_lat", 2000);
}

#[test]
fn ib_write_lat() {
    perftest(&[], "ib_write_lat", 2000);
}

#[test]
fn pingpong_within_one_host() {
    let Pair { a, b: _b } = Pair::new();
    let mut server = a.rfx(&[], "ibv_rc_pingpong").args(["-g", "1", "-c"]).start();
    server.wait_for_port(PORT);
    let client = a.rfx(&[], "ibv_rc_pingpong").args(["-g", "1", "-c", "127.0.0.1"]).run();
    for output in [client, server.succeed()] {
        assert!(output.stdout.contains("1000 iters") && output.stderr.is_empty(), "{output}");
    }
}

#[test]
fn nothing_stays_attached_after_kill_9() {
    let Pair { a, b } = Pair::new();
    // The second round shows that the interfaces are fit for use again.
    for _ in 0..2 {
        let endless = ["-g", "1", "-n", "10000000"];
        let mut server = a.rfx(&[], "ibv_rc_pingpong").args(endless).start();
        server.wait_for_port(PORT);
        let mut client = b.rfx(&[], "stdbuf");
        client.args(["-oL", "ibv_rc_pingpong"]).args(endless).arg(a.ipv4().to_string());
        let mut client = client.start();
        client.wait_for_line("remote address");
        assert!(xdp_attached(&a) && xdp_attached(&b));

        server.kill();
        client.kill();
        wait_until("the XDP programs are gone", || !xdp_attached(&a) && !xdp_attached(&b));
    }
}

/// Python loads libibverbs long after the start, and outside the global scope.
#[test]
fn pyverbs() {
    let Pair { a, b: _b } = Pair::new();
    let script =
        "from pyverbs.device import Context; print(Context(name='rfx0').query_gid(1, 1).gid)";
    let output = a.rfx(&[], "/usr/bin/python3").args(["-c", script]).run();
    assert_eq!(output.stdout, "0000:0000:0000:0000:0000:ffff:c000:0201\n");
}
