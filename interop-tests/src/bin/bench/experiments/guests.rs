//! rfx and rxe, each between the same two guests and over the same interface.

use rfx_interop::bed::{Bed, Guest, Machine};
use rfx_interop::{IFACE, Link, Run, rfx_binary, wait_until};

use super::Experiment;
use crate::lab::Lab;
use crate::perftest::{MESSAGE, Mtu, PORT, message_rate};
use crate::row::{Rate, Sample, Target};

pub const EXPERIMENT: Experiment =
    Experiment::new("guests", "Emulated: 64 KiB WRITEs between two QEMU guests", run)
        .rounds(3)
        .on_request();

const SERVER: &str = "198.51.100.1";

fn run(lab: &Lab) {
    let booted = [(); 2].map(|()| Bed::rxe_guest("6.12"));
    join(booted.each_ref().map(|(_, guest)| guest));
    let machines = booted.each_ref().map(|(bed, _)| &bed.peer);
    let on_both = |line: &str| machines.map(|machine| machine.command(&["sh", "-c", line]).run());
    for (number, machine) in (1..).zip(machines) {
        let setup = format!(
            "ip link set eth1 address 02:00:00:00:01:0{number} up && \
             ip address add 198.51.100.{number}/24 dev eth1"
        );
        machine.command(&["sh", "-c", &setup]).run();
    }

    let rfx = |who, environment: &str, mtu| {
        let launcher = format!("{environment} '{}' run --iface eth1", rfx_binary().display());
        writes(machines, who, &format!("{launcher} -- ib_write_bw -d rfx0"), mtu)
    };
    // It must not be there while rfx runs, or it would see some of rfx's frames.
    let rxe = |mtu| {
        on_both("/usr/bin/rdma link add rxe1 type rxe netdev eth1");
        let sample = writes(machines, "rxe", "ib_write_bw -d rxe1", mtu);
        on_both("/usr/bin/rdma link delete rxe1");
        sample
    };
    lab.rounds(|| {
        for mtu in [Mtu::SMALL, Mtu::LARGE] {
            on_both(&format!("ip link set eth1 mtu {}", mtu.link));
            let [extended, rxe, standard] =
                lab.in_turn([&|| rfx("rfx", "", mtu), &|| rxe(mtu), &|| {
                    rfx("rfx, standard", "RFX_EXTENSIONS=off", mtu)
                }]);
            let work = format!("Path MTU {}", mtu.path);
            lab.compare(&work, extended, rxe, Some(Target::AtLeast(2.0)));
            lab.compare(&work, standard, rxe, None);
        }
    });
}

/// Bridges the guests' spare interfaces.
fn join(guests: [&Guest; 2]) {
    let ([near, far], mtu) = (guests.map(Guest::hypervisor), Mtu::LARGE.link);
    near.plug_into(far, IFACE, Link { mtu, queues: 1 });
    for host in [near, far] {
        host.ip("link add bridge0 up type bridge");
        for port in [IFACE, Guest::SPARE_TAP] {
            host.ip(&format!("link set {port} mtu {mtu} txqueuelen 10000 master bridge0 up"));
        }
    }
}

fn writes([a, b]: [&Machine; 2], who: &'static str, program: &str, mtu: Mtu) -> Sample {
    let line = format!("{program} -x 1 -F -N -s {MESSAGE} -m {} -n {}", mtu.path, mtu.messages / 4);
    let mut server = a.command(&["sh", "-c", &line]).start();
    wait_until("the server listens", || a.listens_on(PORT) || !server.is_running());
    assert!(server.is_running(), "{who}: {}", server.wait());
    let output = b.command(&["sh", "-c", &format!("{line} {SERVER}")]).run();
    server.succeed();
    Rate { who, per_second: message_rate(&output), bytes: MESSAGE, cores: None }.gigabits()
}
