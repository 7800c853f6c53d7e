//! Each driver gets its mode, and works in it.

use rfx_interop::cases::Case;
use rfx_interop::{CounterFile, Run, rfx_binary, wait_until};
use serde_json::Value;

use crate::nic::{Nic, OUTSIDE};

pub fn passes(nic: &Nic, case: &Case) {
    case.run(&nic.bed("xdp")).unwrap();
    // Datagrams arrive through the kernel.
    let crossing = if case.name().contains("_ud_") { "xdp_tx_frames" } else { "xdp_rx_frames" };
    wait_until("the counters show that frames crossed AF_XDP", || {
        let devices = nic.take_counters();
        assert!(devices.iter().all(|it| it["link_reason"] == nic.model.best), "{devices:?}");
        devices.iter().any(|it| it[crossing].as_u64() > Some(0))
    });
}

pub fn processes_share_it_and_may_be_killed(nic: &Nic) {
    let (_owner, id, _) = nic.idle("xdp");
    for link in ["auto", "packet"] {
        nic.pingpong(link);
    }
    nic.shell(&format!("kill -9 {id}"));
    wait_until("the program has left", || nic.program().is_empty());
    nic.pingpong("xdp");
    let devices = nic.take_counters();
    assert!(devices.iter().map(|it| &it["link"]).eq(["udp", "packet", "xdp"]), "{devices:?}");
    assert_eq!(devices[2]["link_reason"], nic.model.best);
}

pub fn perftest_always_starts(nic: &Nic, link: &str) {
    for _ in 0..20 {
        let [mut client, mut server] = nic.call_out(link, "ib_write_bw -F -s 4096 -n 5 -Q 1");
        assert!(client.succeed().stdout.contains("BW average"));
        server.succeed();
    }
    let crossed =
        nic.take_counters().into_iter().filter(|it| it["xdp_tx_frames"].as_u64() >= Some(20));
    assert_eq!(crossed.count(), 20);
}

pub fn empty_polls_make_no_system_call(nic: &Nic) {
    let calls = |polls| {
        let mut traced =
            nic.inside("xdp", &format!("strace -c -U calls {}", Nic::empty_polls(polls)));
        let total = traced.succeed().stderr.lines().last().unwrap().to_owned();
        total.split_whitespace().next().unwrap().parse::<u32>().unwrap()
    };
    // The wait for the link takes some, and more on one run than on another.
    let (with_none, with_many) = (calls(0), calls(20_000));
    assert!(with_many < with_none + 2000, "{with_none} and {with_many}");
    assert!(nic.take_counters().iter().map(|it| &it["link_reason"]).eq([nic.model.best; 2]));
}

/// At Ethernet's MTU, at the largest, and at each that the doctor advises from there.
pub fn the_doctor_forecasts_the_mode(nic: &Nic) {
    for link in ["auto", "xdp"] {
        let (mut mtus, mut done) = (vec![1500, 4200], 0);
        while let Some(&mtu) = mtus.get(done) {
            nic.set_mtu(mtu);
            let doctor = format!(
                "RFX_LINK={link} {} doctor --iface $dev --json || true",
                rfx_binary().display()
            );
            let report: Value = serde_json::from_str(&nic.shell(&doctor)).unwrap();
            let checks = report["checks"].as_array().unwrap();
            let forecast = checks.iter().find(|it| it["check"] == "xdp-mode").unwrap()["found"]
                .as_str()
                .unwrap();
            nic.inside(link, &Nic::empty_polls(0)).succeed();
            let device = &nic.take_counters()[0];
            let got = if device["link"] == "xdp" {
                device["link_reason"].as_str().unwrap()
            } else {
                "none"
            };
            assert!(forecast.starts_with(got), "{link} at {mtu}: {forecast:?}, but {got:?}");

            if link == "auto" {
                assert_eq!(device["link"], nic.model.by_default);
            } else if mtu != 4200 {
                assert_eq!(got, nic.model.best, "at {mtu}");
            }
            for remedy in checks.iter().filter_map(|it| it["remedy"].as_str()?.split_once(" mtu "))
            {
                let advised = remedy.1.split(',').next().unwrap().parse().unwrap();
                mtus.extend((!mtus.contains(&advised)).then_some(advised));
            }
            done += 1;
        }
    }
}

/// It keeps 100 frames of a flow. UC sends more at once, and none again.
pub fn the_packet_link_waits_for_fq(nic: &Nic) {
    nic.shell("/usr/sbin/tc qdisc replace dev $dev root fq maxrate 20mbit");
    let (program, received) = ("ib_send_bw -F -c UC -s 65536 -n 20", CounterFile::new("fq"));
    let mut server = nic.outside(program).env("RFX_COUNTERS", received.path()).start();
    server.wait_for_port(18515);
    nic.inside("packet", &format!("{program} {}", nic.model.ipv4(OUTSIDE))).succeed();
    server.succeed();
    let refusals =
        nic.shell("/usr/sbin/tc -s qdisc show dev $dev; /usr/sbin/tc qdisc delete dev $dev root");
    assert!(refusals.contains("flows_plimit"), "{refusals}");
    assert_eq!(received.totals()["udp_rx_frames"], 20 * 64);
}
