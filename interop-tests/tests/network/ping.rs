//! `rfx ping` across a router, as root and as an ordinary user, with each thing that can be in the way.

use rfx_interop::{Host, IFACE, Process, Run, rfx_binary};
use rfx_rnic::{Config, Device, LinkChoice};
use serde_json::Value;

use crate::net::{FAR_V4, FAR_V6, Net};

fn open(host: &Host, link: LinkChoice) -> Device {
    let mut config = Config::default();
    config.link = link;
    host.enter(|| Device::open(&config)).unwrap()
}

fn start(host: &Host, as_root: bool, address: &str) -> Process {
    let mut rfx =
        if as_root { host.command(rfx_binary()) } else { host.as_nobody("-all", rfx_binary()) };
    rfx.args(["ping", "--json", address]).start()
}

#[track_caller]
fn finish(mut ping: Process, verdict: &str, words: &str) -> Value {
    let output = ping.wait();
    let report: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
    assert!(report["verdict"] == verdict && output.stderr.contains(words), "{output}");
    let is_problem = verdict != "ok";
    assert_eq!(
        (output.status.code(), output.stderr.lines().count()),
        (Some(is_problem.into()), is_problem.into())
    );
    report
}

/// Pings over both IP versions, as an ordinary user. `words` are in the line for each. They take turns,
/// since a process that leaves the shared port can take another's reply with it.
#[track_caller]
fn finds(net: &Net, verdict: &str, words: [&str; 2]) -> [Value; 2] {
    [(FAR_V4, words[0]), (FAR_V6, words[1])]
        .map(|(address, words)| finish(start(&net.a, false, address), verdict, words))
}

fn add_rule(host: &Host, chain: &str, rule: &str) {
    host.command("nft")
        .arg(format!("flush ruleset; table inet t {{ chain c {{ type {chain}; {rule}; }}; }}"))
        .run();
}

#[test]
fn a_host_on_any_link_answers_once() {
    let net = Net::routed();
    for link in [LinkChoice::Auto, LinkChoice::Packet, LinkChoice::Udp] {
        let devices = [(); 3].map(|()| open(&net.b, link));
        let [v4, v6] = finds(&net, "ok", [""; 2]);
        for report in [v4, v6, finish(start(&net.a, true, FAR_V4), "ok", "")] {
            assert!(
                report["answered_by"] == "rfx"
                    && report["answered"] == 3
                    && report["path_mtu"] == 1024,
                "{link:?} {report}"
            );
            assert!(report["round_trip_us"].as_f64().unwrap() > 1.0, "{report}");
        }
        if link == LinkChoice::Packet {
            let replies = devices.iter().map(|it| it.counters().get("packet_tx_frames").unwrap());
            assert_eq!(replies.sum::<u64>(), 3 * 4);
        }
    }
    let _device = open(&net.b, LinkChoice::Auto);
    let text = net.a.command(rfx_binary()).args(["ping", FAR_V4]).run().stdout;
    assert!(
        text.contains("runs rfx, and answered 3 of 3") && text.ends_with("path MTU    1024\n"),
        "{text}"
    );
}

#[test]
fn nobody_there() {
    let net = Net::routed();
    let absent = ["192.0.2.77", "198.51.100.77"].map(|address| start(&net.a, false, address));
    finds(&net, "nothing_listens", ["port 4791 is closed"; 2]);
    for (ping, words) in absent.into_iter().zip(["neighbour 192.0.2.77", "router 192.0.2.254"]) {
        finish(ping, "nobody_there", words);
    }
    let own = net.a.command(rfx_binary()).args(["ping", "192.0.2.1"]).start().wait();
    assert!(own.status.code() == Some(125) && own.stderr.contains("own address"), "{own}");
    let unknown = net.a.command(rfx_binary()).args(["ping", "no\nsuch"]).start().wait();
    assert!(
        unknown.status.code() == Some(125) && unknown.stderr.contains(r#""no\nsuch""#),
        "{unknown}"
    );
}

#[test]
fn a_refusal() {
    let net = Net::routed();
    let _device = open(&net.b, LinkChoice::Auto);
    add_rule(
        &net.middle,
        "filter hook forward priority 0",
        "udp dport 4791 reject with icmpx admin-prohibited",
    );
    net.middle.sysctl("net/ipv4/icmp_ratelimit", "0");
    finds(&net, "refused", ["firewall on 192.0.2.254", "firewall on 2001:db8::254"]);
}

#[test]
fn a_firewall_in_one_direction() {
    let net = Net::routed();
    let _device = open(&net.b, LinkChoice::Auto);
    for (host, hook, verdict, words) in [
        (&net.a, "output", "blocked_outbound", "this host's firewall"),
        (&net.a, "input", "blocked_return", "on the way back"),
        (&net.b, "input", "dropped", "is there, but a firewall"),
    ] {
        add_rule(host, &format!("filter hook {hook} priority 0"), "udp dport 4791 drop");
        finds(&net, verdict, [words; 2]);
        host.command("nft").arg("flush ruleset").run();
    }
}

#[test]
fn nat() {
    let net = Net::routed();
    add_rule(&net.middle, "nat hook postrouting priority 100", "oifname far masquerade");
    for link in [LinkChoice::Auto, LinkChoice::Udp] {
        let _device = open(&net.b, link);
        for as_root in [false, true] {
            finish(start(&net.a, as_root, FAR_V4), "nat", "192.0.2.1 into 198.51.100.254");
            finish(start(&net.a, as_root, FAR_V6), "nat", "2001:db8::1 into 2001:db8:1::254");
        }
    }
}

#[test]
fn a_narrow_path() {
    let net = Net::routed();
    for (host, port) in [(&net.a, IFACE), (&net.middle, "near"), (&net.b, IFACE)] {
        host.ip(&format!("link set {port} mtu 4200"));
    }
    let device = open(&net.b, LinkChoice::Udp);
    let reports = finds(&net, "narrow_path", ["reports an MTU of 1500"; 2]);
    assert_eq!(reports.map(|report| report["path_mtu"] == 1024), [true; 2]);
    net.middle.ip("link set far mtu 4200");
    add_rule(&net.middle, "filter hook forward priority 0", "meta length > 2400 drop");
    finds(&net, "narrow_path", ["dropped without a word; raise the MTU to 41"; 2]);
    drop(device);
    net.b.ip(&format!("link set {IFACE} mtu 1500"));
    let _device = open(&net.b, LinkChoice::Udp);
    finds(&net, "narrow_path", ["its port offers only 1024"; 2]);
}
