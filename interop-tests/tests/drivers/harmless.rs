//! The host, and the other processes on it, go on as before.

use std::net::UdpSocket;

use rfx_interop::{Process, Run, rfx_binary, wait_until};

use crate::nic::{INSIDE, Nic, OUTSIDE};

/// An empty SEND, whose ICRC is wrong.
fn packet_for(qpn: u32) -> Vec<u8> {
    [[4, 0, 0xff, 0xff], qpn.to_be_bytes(), [0; 4], [0; 4]].concat()
}

/// A counter of the one device that is open.
fn count(nic: &Nic, name: &str) -> u64 {
    let stat = nic.shell(&format!("{} stat --json --all --interval 0.01", rfx_binary().display()));
    let stat: serde_json::Value = serde_json::from_str(&stat).unwrap();
    stat["devices"][0]["counters"][name]["total"].as_u64().unwrap_or_else(|| panic!("{stat}"))
}

/// In zero-copy, the host's frames need the buffers that the process is not emptying.
pub fn a_stopped_process_starves_nobody(nic: &Nic) {
    let (_stopped, id, qpn) = nic.idle("xdp");
    let (host, inside) = (nic.guest.neighbour(), nic.model.ipv4(INSIDE));
    let ping = || host.command("ping").args(["-c1", "-w30", &inside.to_string()]).run();
    ping();
    nic.shell(&format!("kill -STOP {id}"));
    // The source ports spread the frames over the queues.
    for _ in 0..120 {
        let socket = host.enter(|| UdpSocket::bind((nic.model.ipv4(OUTSIDE), 0))).unwrap();
        (0..100).for_each(|_| _ = socket.send_to(&packet_for(qpn), (inside, 4791)).unwrap());
        ping();
    }
    nic.shell(&format!("kill -CONT {id}"));
    // Each queue's ring has 2,048 entries.
    let queues = if nic.model.name == "igb" { 2 } else { 1 };
    wait_until("every ring has been emptied", || count(nic, "xdp_rx_frames") == 2048 * queues);
    assert_eq!(count(nic, "dropped_no_room"), 12_000 - 2048 * queues);
}

pub fn nothing_is_left_changed(nic: &Nic) {
    let settings = || nic.shell("ethtool -k $dev; ip -d link show $dev | grep -o 'promiscuity.*'");
    let (before, changes) = (settings(), nic.carrier_changes());
    nic.inside("auto", &Nic::empty_polls(0)).succeed();
    for link in ["auto", "xdp"] {
        let listed = nic.inside(link, "ibv_devinfo -v").succeed().stdout;
        assert!(
            listed.contains("PORT_ACTIVE") && (link == "auto" || listed.contains(nic.model.best)),
            "{listed}"
        );
    }
    assert_eq!((settings(), nic.carrier_changes()), (before.clone(), changes));
    nic.inside("xdp", &Nic::empty_polls(0)).succeed();
    assert_eq!(settings(), before);
}

/// Checks that a transfer is under way before `meanwhile`, and still after it.
fn beside_a_transfer(nic: &Nic, link: &str, meanwhile: impl FnOnce()) {
    let mut ends = nic.call_out(link, "ib_write_bw -F -s 4096 -t 4 -Q 1 --run_infinitely");
    let frames = || {
        let count = nic.shell("cat /sys/class/net/$dev/statistics/rx_packets");
        count.parse::<u64>().unwrap()
    };
    let goes_on = |ends: &mut [Process; 2]| {
        let before = frames();
        wait_until("frames flow", || {
            ends.iter_mut().for_each(|end| assert!(end.is_running(), "{}", end.wait()));
            frames() > before + 500
        });
    };
    goes_on(&mut ends);
    meanwhile();
    nic.await_carrier();
    goes_on(&mut ends);
}

pub fn a_transfer_survives_those_who_come_and_go(nic: &Nic) {
    let changes = nic.carrier_changes();
    for link in ["auto", "udp"] {
        beside_a_transfer(nic, link, || {
            nic.inside("auto", "ibv_devinfo").succeed();
            nic.inside("auto", &Nic::empty_polls(0)).succeed();
        });
        Nic::afresh(nic.guest, nic.model);
    }
    assert_eq!(nic.carrier_changes(), changes);
}

pub fn a_transfer_rides_out_a_reset(nic: &Nic) {
    let changes = nic.carrier_changes();
    beside_a_transfer(nic, "udp", || _ = nic.inside("xdp", &Nic::empty_polls(0)).succeed());
    assert_ne!(nic.carrier_changes(), changes);
}

pub fn a_new_address_needs_no_new_attach(nic: &Nic) {
    let (_owner, _, qpn) = nic.idle("xdp");
    let (before, new) = ((nic.program(), nic.carrier_changes()), nic.model.ipv4(9));
    nic.shell(&format!("ip address add {new}/24 dev $dev"));
    let socket =
        nic.guest.neighbour().enter(|| UdpSocket::bind((nic.model.ipv4(OUTSIDE), 0))).unwrap();
    wait_until("a frame for the new address is steered", || {
        socket.send_to(&packet_for(qpn), (new, 4791)).unwrap();
        count(nic, "xdp_rx_frames") > 0
    });
    nic.shell(&format!("ip address delete {new}/24 dev $dev"));
    assert!(!before.0.is_empty() && before == (nic.program(), nic.carrier_changes()));
}
