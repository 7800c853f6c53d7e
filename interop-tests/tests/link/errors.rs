//! Choosing an interface, and the one line that each failure prints.

use std::fmt::Debug;
use std::fs;

use rfx_interop::{Host, IFACE, Pair, Run, scratch_dir};
use rfx_link::{Error, Interface, Link, Links, XdpLink, XdpUse};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CapabilitySet;

use super::end::*;
use super::next_hop::next_hop;

#[track_caller]
fn assert_fails(result: Result<impl Debug, Error>, errno: i32, phrases: &[&str]) {
    let error = result.unwrap_err();
    let line = error.to_string();
    assert_eq!(error.errno(), errno, "{line}");
    assert!(!line.contains(char::is_control), "{line:?}");
    for phrase in phrases {
        assert!(line.contains(phrase), "{phrase:?} is not in: {line}");
    }
}

fn find(host: &Host, name: Option<&str>) -> Result<Interface, Error> {
    host.enter(|| Interface::find(name))
}

/// The limit is the whole process's, but binds no thread that keeps `CAP_IPC_LOCK`.
fn open_with_locked_memory(host: &Host, bytes: u64) -> Result<XdpLink, Error> {
    let before = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), ..before }).unwrap();
    let link = host.enter(|| {
        give_up(CapabilitySet::IPC_LOCK);
        open_here(IFACE)
    });
    setrlimit(Resource::Memlock, before).unwrap();
    link
}

#[test]
fn an_interface_is_described() {
    let Pair { a, b } = Pair::with(JUMBO);
    let found = interface(&a);
    assert_eq!((found.mac, found.mtu, found.up), (a.mac(), JUMBO.mtu, true));
    assert_eq!((&found.addresses[..2], found.speed), (&a.addresses()[..], Some(10_000)));
    b.ip(&format!("link set {IFACE} down"));
    assert!(!interface(&a).up);
}

#[test]
fn the_default_is_the_best_default_route_or_the_only_candidate() {
    let Pair { a, b: _b } = Pair::new();
    a.ip("route delete default");
    assert_eq!(find(&a, None).unwrap().name, IFACE);

    a.ip("link add other0 up type veth peer name other1");
    a.ip("address add 198.51.100.1/24 dev other0");
    let phrases = ["no default route", "--iface", IFACE, "other0"];
    assert_fails(find(&a, None), libc::ENODEV, &phrases);

    a.ip(&format!("-6 route add default dev {IFACE}"));
    assert_eq!(find(&a, None).unwrap().name, IFACE);
    a.ip(&format!("route add default dev {IFACE} metric 20"));
    a.ip("route add default dev other0 metric 10");
    assert_eq!(find(&a, None).unwrap().name, "other0");
}

#[test]
fn no_such_interface() {
    let Pair { a, b: _b } = Pair::new();
    let phrases = [r#"no interface "eth\n\u{1b}9""#, IFACE];
    assert_fails(find(&a, Some("eth\n\x1b9")), libc::ENODEV, &phrases);
}

#[test]
fn not_ethernet() {
    let host = Host::new(1);
    host.ip("tuntap add tun0 mode tun");
    for name in ["lo", "tun0"] {
        let links = host.enter(|| Links::open(&Interface::find(Some(name))?, XdpUse::Considerate));
        assert_fails(links, libc::EINVAL, &[name, "is not Ethernet", "--link udp"]);
    }
}

#[test]
fn interface_down() {
    let Pair { a, b } = Pair::new();
    a.ip(&format!("link set {IFACE} down"));
    assert_fails(a.enter(|| open_here(IFACE)), libc::ENETDOWN, &["is down", "ip link set"]);
    // The other end has merely lost its carrier.
    open(&b);
}

#[test]
fn the_capabilities_named_are_necessary_and_sufficient() {
    let Pair { a, b: _b } = Pair::new();
    let needed = CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN | CapabilitySet::BPF;
    let open_with = |kept: CapabilitySet| {
        a.enter(|| {
            give_up(CapabilitySet::all() - kept);
            open_here(IFACE)
        })
    };
    for missing in needed {
        let phrases = ["CAP_NET_RAW", "CAP_NET_ADMIN", "CAP_BPF"];
        assert_fails(open_with(needed - missing), libc::EPERM, &phrases);
        assert!(!has_program(&a));
    }
    open_with(needed).unwrap();
}

#[test]
fn another_rfx_process() {
    let (pair, a, b) = linked(JUMBO);
    assert_fails(
        pair.b.enter(|| open_here(IFACE)),
        libc::EBUSY,
        &["another rfx process is", IFACE],
    );
    assert_cross(&a, &b, &frames_for(&pair.b, 0..5, 64));
}

#[test]
fn another_xdp_program() {
    let Pair { a, b: _b } = Pair::new();
    let directory = scratch_dir("another-xdp-program");
    let (source, object) = (directory.join("firewall.c"), directory.join("firewall.o"));
    fs::write(&source, r#"__attribute__((section("xdp"))) int firewall(void *c) { return 2; }"#)
        .unwrap();
    a.command("clang").args(["-O2", "-target", "bpf", "-c", "-o"]).args([&object, &source]).run();

    for mode in ["xdpdrv", "xdpgeneric"] {
        a.command("ip")
            .args(["link", "set", IFACE, mode, "object"])
            .arg(&object)
            .args(["section", "xdp"])
            .run();
        let phrases = ["another XDP program, \"firewall\"", "xdp off"];
        assert_fails(a.enter(|| open_here(IFACE)), libc::EBUSY, &phrases);
        a.ip(&format!("link set {IFACE} {mode} off"));
    }
}

#[test]
fn another_socket_on_the_queue() {
    let Pair { a, b: _b } = Pair::new();
    // A duplicate keeps the socket bound after its link and program are gone.
    let _socket = open(&a).control().frame_descriptors()[0].try_clone_to_owned().unwrap();
    assert_fails(a.enter(|| open_here(IFACE)), libc::EBUSY, &["holds queue 0", "ss --xdp"]);
    assert!(!has_program(&a));
}

#[test]
fn locked_memory() {
    let Pair { a, b } = Pair::with(JUMBO);
    let phrases = ["locked-memory limit", "ulimit -l", "CAP_IPC_LOCK"];
    assert_fails(open_with_locked_memory(&a, 64 << 10), libc::ENOMEM, &phrases);
    assert!(!has_program(&a));

    let [small_a, small_b]: [Link; 2] =
        [&a, &b].map(|host| open_with_locked_memory(host, 4 << 20).unwrap().into());
    assert_cross(&small_a, &small_b, &frames_for(&b, 0..1000, 4154));
}

#[test]
fn no_route() {
    let Pair { a, b: _b } = Pair::new();
    a.ip("route delete default");
    a.ip("route add blackhole 203.0.113.0/24");
    for destination in ["198.51.100.7", "203.0.113.7", "2001:db8:1::7", "::"] {
        let phrases = ["no route", destination, "ip route add"];
        assert_fails(next_hop(&a, destination), libc::ENETUNREACH, &phrases);
    }
}

#[test]
fn dead_neighbour() {
    let Pair { a, b } = Pair::new();
    a.ip("route add 198.51.100.0/24 via 192.0.2.77");
    let phrases = ["neighbour 192.0.2.77 does not answer", IFACE];
    assert_fails(next_hop(&a, "198.51.100.7"), libc::EHOSTUNREACH, &phrases);

    b.ip(&format!("address add 192.0.2.77/24 dev {IFACE}"));
    assert_eq!(next_hop(&a, "198.51.100.7").unwrap(), b.mac());
}
