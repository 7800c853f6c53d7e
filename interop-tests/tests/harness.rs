//! The harness keeps its own promises, without which other tests would prove little.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;

use rfx_interop::{Host, IFACE, Link, Pair, Run};

#[test]
fn a_pair_talks_over_both_ip_versions() {
    let Pair { a, b } = Pair::new();
    for address in a.addresses() {
        let listener = a.enter(|| TcpListener::bind((address, 7))).unwrap();
        b.enter(|| TcpStream::connect((address, 7))).unwrap().write_all(b"hello").unwrap();
        let mut heard = String::new();
        listener.accept().unwrap().0.read_to_string(&mut heard).unwrap();
        assert_eq!(heard, "hello");
    }
}

#[test]
fn a_program_sees_its_own_hosts_interfaces() {
    let pair = Pair::with(Link { mtu: 4200, queues: 2 });
    let list = |path: &str| pair.b.command("ls").arg(path).run().stdout;
    let interfaces = list("/sys/class/net");
    assert!(interfaces.contains(IFACE), "{interfaces}");
    assert_eq!(list(&format!("/sys/class/net/{IFACE}/queues")), "rx-0\nrx-1\ntx-0\ntx-1\n");
    assert!(pair.b.ip("link show").contains("mtu 4200"));
}

#[test]
fn a_dropped_process_is_gone() {
    let host = Host::new(1);
    let mut cat = host.command("cat").start();
    cat.send_line("one\ntwo");
    assert_eq!(cat.wait_for_line("tw"), "two");
    let entry = format!("/proc/{}", cat.id());
    drop(cat);
    assert!(!Path::new(&entry).exists());
}

#[test]
#[should_panic(expected = "is still running")]
fn a_program_that_hangs_fails_the_test() {
    Host::new(1).command("sleep").arg("60").start().patience(Duration::from_millis(50)).wait();
}
