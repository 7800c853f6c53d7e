//! A link leaves nothing behind.

use std::fs;
use std::net::UdpSocket;

use rfx_interop::{IFACE, Pair, Run};
use rfx_link::XdpUse;

use super::baseline::bare_xdp;
use super::end::*;

#[test]
fn dropping_returns_the_interface_and_the_port() {
    let Pair { a, b } = Pair::new();
    let link = device(&a, XdpUse::Required);
    assert!(has_program(&a) && !has_program(&b));
    drop(link);
    assert!(!has_program(&a));
    a.enter(|| UdpSocket::bind((a.ipv4(), ROCE_PORT))).unwrap();
}

#[test]
fn reopening_at_once_works() {
    let Pair { a, b } = Pair::with(rfx_interop::Link { queues: 2, ..JUMBO });
    let peer = open(&a);
    for round in 0..10 {
        assert_cross(&peer, &open(&b), &frames_for(&b, round..round + 5, 4154));
    }
}

#[test]
fn a_killed_owner_is_succeeded_at_once() {
    let Pair { a, b } = Pair::new();
    let mut owner = bare_xdp(&b, "pong", "64", "60").start();
    owner.wait_for_line("ready");
    assert!(has_program(&b));
    owner.kill();
    assert!(!has_program(&b));
    assert_cross(&open(&a), &open(&b), &frames_for(&b, 0..5, 64));
}

#[test]
fn no_descriptor_survives_exec() {
    let Pair { a, b: _b } = Pair::with(rfx_interop::Link { queues: 2, ..JUMBO });
    let inherited = || a.command("ls").arg("/proc/self/fd").run().stdout;
    let before = inherited();
    let _link = device(&a, XdpUse::Required);
    assert_eq!(inherited(), before);
}

#[test]
fn packet_memory_is_unmapped() {
    let Pair { a, b: _b } = Pair::new();
    let mappings = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        maps.lines().filter(|line| line.contains("socket:") || line.contains("/dev/zero")).count()
    };
    let link = open(&a);
    let while_open = mappings();
    drop(link);
    // Four rings and the chunks. An earlier test's link may be going away too.
    assert!(mappings() + 5 <= while_open);
}

#[test]
fn a_deleted_interface_does_not_hang_the_link() {
    let (pair, a, _b) = linked(JUMBO);
    pair.a.ip(&format!("link delete {IFACE}"));
    assert_eq!(queue(&a, &frames_for(&pair.b, 0..5, 64)), 5);
    assert!(a.tx(0).flush());
    assert_eq!((a.rx().receive(&mut |_| {}), readable(&a)), (Ok(0), 0));
}
