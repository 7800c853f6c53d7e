//! Debian's own rdma_cm programs, between two hosts and within one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rfx_interop::{Host, IFACE, Link, Output, Pair, Run};
use rfx_wire::cm::PortSpace::{self, Ib, Ipoib, Tcp, Udp};

use crate::{PORT, command, in_both_places};

/// Runs a server and its client, whose line ends with the server's address, and checks that both
/// succeed.
#[track_caller]
fn run(
    hosts: [&Host; 2],
    space: PortSpace,
    lines: [&str; 2],
    to: impl Into<IpAddr>,
) -> [Output; 2] {
    let mut server = command(hosts[0], lines[0]).start();
    server.wait_for_cm_port(space, PORT);
    let client = command(hosts[1], &format!("{}{}", lines[1], to.into())).start().wait();
    assert!(client.status.success(), "client: {client}\nserver: {}", server.kill());
    [server.succeed(), client]
}

#[track_caller]
fn rping(hosts: [&Host; 2], bind: IpAddr, to: IpAddr) {
    let common = format!("rping -V -v -C 20 -S 1100 -p {PORT}");
    let lines = [format!("{common} -s -a {bind}"), format!("{common} -c -a ")];
    for output in run(hosts, Tcp, [&lines[0], &lines[1]], to) {
        assert!(output.stdout.contains("ping data: rdma-ping-19: "), "{output}");
    }
}

#[test]
fn rping_over_both_versions_of_ip() {
    in_both_places(|hosts| {
        let [ipv4, ipv6] = hosts[0].addresses();
        rping(hosts, ipv4, ipv4);
        rping(hosts, ipv6, ipv6);
        rping(hosts, Ipv4Addr::UNSPECIFIED.into(), ipv4);
        rping(hosts, Ipv6Addr::UNSPECIFIED.into(), ipv4);
    });
}

#[test]
fn hosts_with_different_mtus_settle_on_the_smaller() {
    let Pair { a, b } = Pair::with(Link { mtu: 4200, ..Link::default() });
    a.ip(&format!("link set {IFACE} mtu 1500"));
    // Its messages take two packets at the smaller MTU, and one at the larger.
    rping([&a, &b], a.ipv4().into(), a.ipv4().into());
    rping([&b, &a], b.ipv4().into(), b.ipv4().into());
}

#[test]
fn rping_to_loopback_addresses() {
    let Pair { a, b: _b } = Pair::new();
    let (ipv4, ipv6) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
    rping([&a, &a], ipv4, ipv4);
    rping([&a, &a], ipv6, ipv6);
    rping([&a, &a], Ipv4Addr::UNSPECIFIED.into(), ipv4);
}

#[test]
fn rping_with_queue_pairs_of_its_own() {
    in_both_places(|hosts| {
        let lines = ["-s", "-c -a "].map(|role| format!("rping -q -V -v -C 5 -p {PORT} {role}"));
        let server = format!("{} -a 0.0.0.0", lines[0]);
        let [_, client] = run(hosts, Tcp, [&server, &lines[1]], hosts[0].ipv4());
        assert!(client.stdout.contains("rdma-ping-4: "), "{client}");
    });
}

#[test]
fn a_request_that_nobody_listens_for_is_refused() {
    in_both_places(|[server, client]| {
        let mut local = command(server, &format!("rping -s -a 127.0.0.1 -p {PORT}")).start();
        local.wait_for_cm_port(Tcp, PORT);
        for port in [PORT, PORT + 1] {
            let line = format!("rping -c -a {} -p {port}", server.ipv4());
            let output = command(client, &line).start().wait();
            assert!(output.stderr.contains("RDMA_CM_EVENT_REJECTED, error 8"), "{output}");
        }
    });
}

#[test]
fn a_port_is_one_process_until_that_is_killed() {
    let Pair { a, b } = Pair::new();
    let line = format!("rping -s -a 0.0.0.0 -p {PORT}");
    let mut first = command(&a, &line).start();
    first.wait_for_cm_port(Tcp, PORT);
    let second = command(&a, &line).start().wait();
    assert!(second.stderr.contains("Address already in use"), "{second}");
    first.kill();
    rping([&a, &b], a.ipv4().into(), a.ipv4().into());
}

#[test]
fn ucmatose_with_many_connections_options_and_migration() {
    in_both_places(|hosts| {
        for (space, flags) in [(Tcp, "-c 16 -C 20 -S 2000 -t 32 -a 15 -m"), (Ib, "-c 2 -P ib")] {
            let server = format!("ucmatose {flags} -p {PORT}");
            for output in run(hosts, space, [&server, &format!("{server} -s ")], hosts[0].ipv4()) {
                assert!(output.stdout.contains("data transfers complete"), "{output}");
                assert!(output.stdout.contains("return status 0"), "{output}");
            }
        }
    });
}

#[test]
fn rdma_server_and_rdma_client() {
    in_both_places(|hosts| {
        let lines = [format!("rdma_server -p {PORT}"), format!("rdma_client -p {PORT} -s ")];
        for output in run(hosts, Tcp, [&lines[0], &lines[1]], hosts[0].ipv4()) {
            assert!(output.stdout.contains("end 0"), "{output}");
        }
    });
}

#[test]
fn ib_write_bw_connects_with_rdma_cm() {
    in_both_places(|hosts| {
        let line = format!("ib_write_bw -R -F -q 2 -s 4096 -n 1000 -p {PORT} ");
        let [_, client] = run(hosts, Tcp, [&line, &line], hosts[0].ipv4());
        assert!(client.stdout.contains("BW average"), "{client}");
    });
}

#[test]
fn fio_moves_data_with_each_verb() {
    in_both_places(|hosts| {
        for verb in ["write", "read", "send"] {
            let common =
                format!("fio --name=j --thread --ioengine=rdma --port={PORT} --bs=64k --size=4m");
            // It allows no RNR retries, so there is a receive for every block.
            let server = format!("{common} --rw=read --iodepth=64");
            let client = format!("{common} --rw=write --iodepth=1 --verb={verb} --hostname=");
            let [_, client] = run(hosts, Tcp, [&server, &client], hosts[0].ipv4());
            assert!(
                client.stdout.contains("err= 0") && client.stdout.contains("io=4096KiB"),
                "{client}"
            );
        }
    });
}

#[test]
fn udaddy_finds_a_datagram_service() {
    in_both_places(|hosts| {
        for (space, name, to) in [(Udp, "udp", 0), (Udp, "udp", 1), (Ipoib, "ipoib", 0)] {
            let to = hosts[0].addresses()[to];
            let common = format!("udaddy -c 2 -C 10 -P {name}");
            let lines = [format!("{common} -b {to}"), format!("{common} -s ")];
            for output in run(hosts, space, [&lines[0], &lines[1]], to) {
                assert!(output.stdout.contains("data transfers complete"), "{output}");
            }
        }
    });
}

#[test]
fn mckey_sends_to_a_group() {
    in_both_places(|[receiver, sender]| {
        let line = |host: &Host| format!("stdbuf -oL mckey -m 239.1.2.3 -C 10 -b {}", host.ipv4());
        let mut receiving = command(receiver, &line(receiver)).start();
        receiving.wait_for_line("joined dgid");
        let groups = receiver.ip(&format!("maddress show dev {IFACE}"));
        assert!(groups.contains("239.1.2.3"), "{groups}");
        command(sender, &format!("{} -s", line(sender))).run();
        let output = receiving.succeed();
        assert!(output.stdout.contains("data transfers complete"), "{output}");
    });
}
