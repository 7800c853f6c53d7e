//! The tools that an administrator types first.

use rfx_interop::{CounterFile, Host, Pair, Process, Run, rfx_binary, wait_until};

use crate::{sh, source};

#[track_caller]
fn says(host: &Host, command: &str, phrases: &[&str]) {
    let text = sh(host, command).split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(phrases.iter().all(|phrase| text.contains(phrase)), "{command}: {text}");
}

#[test]
fn each_describes_the_port_as_it_is_now() {
    let Pair { a, b } = Pair::new();
    says(&a, "ibv_devices", &["rfx0 000000fffe000001"]);
    says(&a, "rdma dev", &["rfx0: node_type ca", "node_guid 0000:00ff:fe00:0001"]);
    says(&a, "rdma -d -j dev show rfx0", &[r#""ifname":"rfx0""#]);
    says(&a, "rdma link", &["link rfx0/1 state ACTIVE physical_state LINK_UP netdev veth0"]);
    says(&a, "rdma system", &["copy-on-fork on"]);
    says(
        &a,
        "ibstat",
        &[
            "CA 'rfx0'",
            "State: Active",
            "Rate: 10 ",
            "Port GUID: 0x000000fffe000001",
            "Link layer: Ethernet",
        ],
    );
    says(
        &a,
        "ibstatus",
        &[
            "'rfx0' port 1",
            "fe80:0000:0000:0000:0000:00ff:fe00:0001",
            "4: ACTIVE",
            "10 Gb/sec (1X QDR)",
        ],
    );

    b.ip("link set veth0 down");
    wait_until("the port is down", || {
        sh(&a, "rdma link").contains("state DOWN physical_state DISABLED")
    });
    says(&a, "ibstat rfx0 1", &["State: Down"]);
}

#[test]
fn netlink_answers_each_way_of_sending_and_takes_nothing_from_others() {
    let Pair { a, b: _b } = Pair::new();
    let output = a.rfx(&[], "/usr/bin/python3").arg(source("ask_netlink.py")).run();
    assert_eq!(output.stdout, "rfx0\n".repeat(3));
}

#[test]
fn what_rdma_cannot_do_to_the_device_fails() {
    let Pair { a, b: _b } = Pair::new();
    for words in ["link delete rfx0", "dev set rfx0 name other", "link show rfx0/2"] {
        let output = a.rfx(&[], "rdma").args(words.split(' ')).start().wait();
        assert!(!output.status.success() && output.stdout.is_empty(), "{words}: {output}");
    }
}

#[test]
fn the_doctor_does_not_take_the_device_for_the_kernels() {
    let Pair { a, b: _b } = Pair::new();
    let output = a.rfx(&[], rfx_binary()).arg("doctor").start().wait();
    assert!(output.stdout.contains("veth0") && !output.stdout.contains("link delete"), "{output}");
}

/// A server that is done with a client, and waits for the next.
fn after_pings(a: &Host, b: &Host, port: &str, file: &CounterFile) -> Process {
    let mut server = a.rfx(&[], "stdbuf");
    let mut server = server.args(["-oL", "rping", "-s", "-P", "-d", "-p", port]).start();
    server.wait_for_line("rdma_listen");
    let mut client = b.rfx(&[], "rping");
    client.env("RFX_COUNTERS", file.path()).args(["-c", "-V", "-C", "50", "-p", port, "-a"]);
    // The server says that it listens just before it does.
    client.arg(a.ipv4().to_string());
    wait_until("the client is served", || client.start().wait().status.success());
    server
}

#[test]
fn counters_are_summed_over_the_live_processes() {
    let Pair { a, b } = Pair::new();
    let read = |name: &str| {
        let path = format!("/sys/class/infiniband/rfx0/ports/1/{name}");
        a.rfx(&[], "cat").arg(path).start().wait()
    };
    let number = |name| read(name).stdout.trim().parse::<u64>().unwrap();
    let file = CounterFile::new("clients");
    let mut first = after_pings(&a, &b, "7001", &file);
    let of_one = number("counters/port_rcv_packets");
    let mut second = after_pings(&a, &b, "7002", &file);
    let of_both = number("hw_counters/rcvd_pkts");
    let totals = file.totals();
    let sent: u64 =
        totals.iter().filter(|(name, _)| name.ends_with("_tx_frames")).map(|it| it.1).sum();
    assert!(
        of_one >= 100 && of_both >= of_one + 100 && of_both <= sent + 20,
        "{of_one} {of_both} {sent}"
    );
    // In each round a server reads, writes, and sends twice.
    assert_eq!(number("hw_counters/messages_completed"), 2 * 50 * 4);
    let statistics = a.rfx(&[], "rdma").args(["statistic", "show"]).run().stdout;
    let shown = statistics.split(' ').skip_while(|word| *word != "rcvd_pkts").nth(1).unwrap();
    assert!(shown.parse::<u64>().unwrap() >= of_both, "{statistics}");
    let elsewhere = a
        .rfx(&["--iface", "lo"], "cat")
        .arg("/sys/class/infiniband/rfx0/ports/1/hw_counters/rcvd_pkts")
        .run();
    assert_eq!(elsewhere.stdout, "0\n");

    first.signal(libc::SIGSTOP);
    wait_until("the stopped one is left out", || {
        (100..of_both).contains(&number("hw_counters/rcvd_pkts"))
    });
    first.kill();
    second.kill();
    assert_eq!(number("hw_counters/rcvd_pkts"), 0);
}
