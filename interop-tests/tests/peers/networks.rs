//! rxe behind a router, and the VLANs and bonds that only the guests' kernels have.

use std::process::Command;

use libtest_mimic::Failed;
use rfx_interop::bed::{Bed, Guest};
use rfx_interop::{Host, IFACE, Link, Run, rfx_binary, wait_until};

const PINGPONG: &str = "ibv_rc_pingpong -c -e -n 20 -s 4096";

/// The index that the guest's `device` has for the GID that ends in `tail`.
fn gid_index(guest: &Guest, device: &str, tail: &str) -> String {
    let script = format!("cd /sys/class/infiniband/{device}/ports/1/gids; grep -l '{tail}$' ?");
    guest.shell(&script).run().stdout.trim().into()
}

/// Runs `server` in the guest, and `client` once that listens.
fn pass(bed: &Bed, guest: &Guest, server: &str, mut client: Command) {
    let mut server = guest.shell(server).start();
    wait_until("the server listens", || bed.peer.listens_on(18515) || !server.is_running());
    assert!(server.is_running(), "{}", server.wait());
    for output in [client.run(), server.succeed()] {
        assert!(
            !output.stdout.contains("invalid data") && !output.stderr.contains("rfx:"),
            "{output}"
        );
    }
}

/// The guest's neighbour routes for a host behind it.
pub fn rxe_across_a_router(bed: &Bed, guest: &Guest) -> Result<(), Failed> {
    let (router, far) = (guest.neighbour(), Host::new(9));
    let forward = |on| {
        router.sysctl("net/ipv4/ip_forward", on);
        router.sysctl("net/ipv6/conf/all/forwarding", on);
    };
    forward("1");
    far.plug_into(router, "behind", Link { mtu: 4200, queues: 1 });
    router.ip("link set behind up");
    far.ip(&format!("link set {IFACE} up"));
    for (network, len, via) in
        [("203.0.113.", 24, "192.0.2.1"), ("2001:db8:9::", 64, "2001:db8::1")]
    {
        router.ip(&format!("address add {network}1/{len} dev behind"));
        far.ip(&format!("address add {network}9/{len} dev {IFACE}"));
        far.ip(&format!("route add default via {network}1"));
        guest.shell(&format!("ip route replace {network}9 via {via}")).run();
    }
    far.wait_for_link(IFACE);
    router.wait_for_link("behind");

    for (tail, index) in [("c000:0202", "1"), (":0000:0002", "2")] {
        let server = format!("{PINGPONG} -d rxe0 -g {}", gid_index(guest, "rxe0", tail));
        let mut words = PINGPONG.split(' ');
        let mut client = far.rfx(&[], words.next().unwrap());
        client.args(words).args(["-g", index]).arg(Guest::IPV4.to_string());
        pass(bed, guest, &server, client);
    }

    let mut server = far.rfx(&[], "stdbuf");
    let mut server = server.args("-oL rping -s -d -V -C 5 -a 203.0.113.9".split(' ')).start();
    server.wait_for_line("rdma_listen");
    guest.shell("rping -c -V -C 5 -a 203.0.113.9").run();
    server.succeed();
    forward("0");
    Ok(())
}

/// Within the guest, rxe and rfx are at the ends of a veth pair, each on VLAN 7.
pub fn rfx_on_a_vlan_and_a_bond(bed: &Bed, guest: &Guest) -> Result<(), Failed> {
    let setup = "ip netns add far
        ip link add near up type veth peer name far netns far
        ip link add near.7 link near up type vlan id 7
        ip address add 198.18.0.1/24 dev near.7
        rdma link add rxe7 type rxe netdev near
        ip -n far link set far up
        ip -n far link add far.7 link far up type vlan id 7 egress-qos-map 6:5
        ip -n far address add 198.18.0.2/24 dev far.7";
    guest.shell(setup).run();
    let rfx = format!("ip netns exec far {} run", rfx_binary().display());
    let server = format!("{PINGPONG} -d rxe7 -g {}", gid_index(guest, "rxe7", "c612:0001"));
    // Returns the link, and how many frames came through AF_XDP.
    let pingpong = |flags: &str| {
        let settings = "rm -f /tmp/counters; export RFX_COUNTERS=/tmp/counters";
        let client =
            format!("{rfx} --capture /tmp/frames {flags} -- {PINGPONG} -g 1 -l 3 198.18.0.1");
        pass(bed, guest, &server, guest.shell(&format!("{settings}; {client}")));
        let counters: serde_json::Value =
            serde_json::from_str(&guest.shell("cat /tmp/counters").run().stdout).unwrap();
        (counters["link"].as_str().unwrap().to_owned(), counters["xdp_rx_frames"].as_u64().unwrap())
    };
    let assert_tagged = |tag: &str| {
        guest
            .shell(&format!("od -An -v -tx1 /tmp/frames | tr -d ' \\n' | grep -q 8100{tag}0800"))
            .run();
    };

    // With offload the tag is beside the frame, where only the packet socket finds it.
    assert_eq!(pingpong("--iface far.7"), ("xdp".into(), 0));
    guest.shell("ethtool -K near txvlan off").run();
    assert!(pingpong("--iface far.7").1 >= 80);
    assert_tagged("6007");

    // A TOS of "low delay" is the socket priority 6, which the interface maps to 5.
    let mut listener = guest.shell("stdbuf -oL ucmatose -b 198.18.0.1 -C 2").start();
    listener.wait_for_line("starting server");
    guest
        .shell(&format!(
            "{rfx} --capture /tmp/frames --iface far.7 -- ucmatose -s 198.18.0.1 -C 2 -t 16"
        ))
        .run();
    listener.succeed();
    assert_tagged("a007");

    // A request passes the input rules on the VLAN's interface, not on the one that rfx reads.
    let is_called_on = |iface: &str| {
        let server = format!("{rfx} --iface {iface} -- stdbuf -oL rping -s -d -C 1 -a 198.18.0.2");
        let mut listener = guest.shell(&server).start();
        listener.wait_for_line("rdma_listen");
        guest.shell("rping -c -C 1 -a 198.18.0.2").run();
        listener.succeed();
    };
    is_called_on("far.7");

    let bond = "ip -n far link delete far.7
        ip -n far link set far down
        ip -n far link add bond0 up type bond mode active-backup
        ip -n far link set far master bond0
        ip -n far link add bond0.7 link bond0 up type vlan id 7
        ip -n far address add 198.18.0.2/24 dev bond0.7";
    guest.shell(bond).run();
    for (flags, link) in [("", "udp"), (" --link packet", "packet")] {
        assert_eq!(pingpong(&format!("--iface bond0.7{flags}")), (link.into(), 0));
        is_called_on(&format!("bond0.7{flags}"));
    }
    for (flags, words) in [
        ("--iface bond0 --link xdp", r#"a bond, which carries "bond0""#),
        ("--iface far", r#""far" is a member of the bond "bond0""#),
    ] {
        let output = guest.shell(&format!("{rfx} {flags} -- ibv_devinfo -d rfx0")).start().wait();
        assert!(!output.status.success() && output.stderr.contains(words), "{output}");
    }
    guest.shell("rdma link delete rxe7; ip link delete near; ip netns delete far").run();
    Ok(())
}

pub fn rxe_answers_a_ping(_: &Bed, guest: &Guest) -> Result<(), Failed> {
    let host = guest.neighbour();
    for mut rfx in [host.command(rfx_binary()), host.as_nobody("-all", rfx_binary())] {
        let text = rfx.arg("ping").arg(Guest::IPV4.to_string()).run().stdout;
        assert!(text.contains("Linux's RDMA stack, and answered 3 of 3"), "{text}");
        assert!(text.ends_with("path MTU    4096\n"), "{text}");
    }
    Ok(())
}

/// The steps of docs/networks.md, between two namespaces in the guest.
pub fn rfx_over_wireguard(_: &Bed, guest: &Guest) -> Result<(), Failed> {
    let setup = r#"cd /tmp
        for n in 1 2; do ip netns add w$n; (umask 077; wg genkey >key$n); done
        ip -n w1 link add eth0 type veth peer name eth0 netns w2
        for n in 1 2; do
            other=$((3 - n))
            ip -n w$n link set eth0 up
            ip -n w$n address add 198.18.0.$n/24 dev eth0
            ip -n w$n link add wg0 type wireguard
            ip netns exec w$n wg set wg0 listen-port 51820 private-key key$n \
                peer "$(wg pubkey <key$other)" allowed-ips 10.47.0.$other/32 endpoint 198.18.0.$other:51820
            ip -n w$n address add 10.47.0.$n/24 dev wg0
            ip -n w$n link set wg0 up
        done"#;
    guest.shell(setup).run();
    let nobody = |host| {
        format!(
            "ip netns exec w{host} /usr/bin/setpriv --reuid=65534 --regid=65534 --clear-groups {}",
            rfx_binary().display()
        )
    };
    let pingpong = "run --iface wg0 -- ibv_rc_pingpong -g 1 -c -e -s 65536 -n 10";
    let mut server = guest.shell(&format!("{} {pingpong}", nobody(1))).start();
    let listeners = || guest.shell("ip netns exec w1 ss -Htln").run().stdout;
    wait_until("the server listens", || listeners().contains(":18515") || !server.is_running());
    let ping = |address| guest.shell(&format!("{} ping {address}", nobody(2))).start().wait();
    let (inside, outside) = (ping("10.47.0.1"), ping("198.18.0.1"));
    assert!(inside.stdout.contains("on wg0") && inside.stdout.ends_with(" 1024\n"), "{inside}");
    assert!(outside.stderr.contains("port 4791 is closed"), "{outside}");

    let counted = "mkdir -pm 777 /tmp/all; export RFX_COUNTERS=/tmp/all/counters";
    let client = guest.shell(&format!("{counted}; {} {pingpong} 10.47.0.1", nobody(2))).run();
    assert!(!client.stdout.contains("invalid") && !server.succeed().stdout.contains("invalid"));
    let counters: serde_json::Value =
        serde_json::from_str(&guest.shell("cat /tmp/all/counters").run().stdout).unwrap();
    assert!(counters["udp_rx_frames"].as_u64().unwrap() > 10 * 65536 / 1420, "{counters}");
    let encrypted = guest.shell("ip netns exec w2 wg show wg0 transfer | cut -f 2").run().stdout;
    assert!(encrypted.trim().parse::<u64>().unwrap() > 10 * 65536);
    guest.shell("ip netns delete w1; ip netns delete w2").run();
    Ok(())
}
