//! The interface, its addresses, routes and neighbours change under an open device.

use std::path::Path;
use std::thread;
use std::time::Duration;

use rfx_interop::{IFACE, Pair, Run, wait_until};
use rfx_rnic::{Address, Features, LinkChoice, Mtu, PortEvent, Status, Work};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::end::End;
use crate::net::{Net, rfx};

const LINKS: [LinkChoice; 2] = [LinkChoice::Xdp, LinkChoice::Packet];
/// Longer than an `End`'s retries last.
const OUTAGE: Duration = Duration::from_millis(1400);

#[test]
fn a_new_address_can_be_used_and_moves_no_other() {
    for (link, counter) in LINKS.into_iter().zip(["xdp_rx_frames", "packet_rx_frames"]) {
        let Pair { a, b } = Pair::new();
        let [near, far] = [&a, &b].map(|host| End::open(host, |config| config.link = link));
        let mut expected = near.device.port().gids;
        for (host, end, number) in [(&a, &near, 1), (&b, &far, 2)] {
            host.ip(&format!("address add 203.0.113.{number}/24 dev {IFACE}"));
            end.wait_for(PortEvent::GidsChanged);
        }
        a.ip(&format!("address delete {}/24 dev {IFACE}", a.ipv4()));
        near.wait_for(PortEvent::GidsChanged);
        for first in [0, 32] {
            expected[first + 1] = "::".parse().unwrap();
            expected[first + 3] = "::ffff:203.0.113.1".parse().unwrap();
        }
        assert_eq!(near.device.port().gids, expected);

        near.join(&far, 3);
        assert_eq!(near.write_to(&far), Status::Success);
        far.wait_for_count(counter, 10);
    }
}

#[test]
fn connections_and_address_handles_follow_a_new_mac() {
    for link in LINKS {
        let Pair { a, b } = Pair::new();
        let (near, far) = End::connected(&a, &b, |config| config.link = link);
        let [from, to] = [&near, &far].map(End::datagrams);
        let (domain, address) = (&near.domain, Address::new(far.gid(1), 1));
        let handle = a.enter(|| domain.address_handle(&address)).unwrap();
        assert_eq!(near.write_to(&far), Status::Success);

        b.ip(&format!("link set {IFACE} address 02:00:00:00:00:99"));
        far.wait_for(PortEvent::GidsChanged);
        assert_eq!(near.write_to(&far), Status::Success);
        to.post_receive(7, [far.memory.slice(..)]).unwrap();
        from.post_batch(|batch| batch.post_datagram(Work::send(b"here"), &handle, to.qpn(), 1))
            .unwrap();
        wait_until("the datagram arrives", || far.cq.poll_one().unwrap().is_some());
    }
}

#[test]
fn a_connection_follows_a_new_gateway() {
    let Net { a, b, middle } = &Net::routed();
    let (near, far) = End::connected(a, b, |_| {});
    assert_eq!(near.write_to(&far), Status::Success);
    // The old gateway stays in `a`'s table, with a MAC that nothing has any more.
    let old = a.ip(&format!("neighbour get 192.0.2.254 dev {IFACE}"));
    let mac = old.split_whitespace().nth(4).unwrap();
    a.ip(&format!("neighbour replace 192.0.2.254 dev {IFACE} lladdr {mac} nud permanent"));
    middle.ip("link set near address 02:00:00:00:00:fd");
    middle.ip("address add 192.0.2.253/24 dev near");
    a.ip("route replace default via 192.0.2.253");
    assert_eq!(near.write_to(&far), Status::Success);
}

#[test]
fn work_survives_an_outage_of_our_link_that_outlasts_its_retries() {
    let nets = LINKS.map(|_| Pair::new());
    let ends =
        [0, 1].map(|n| End::connected(&nets[n].a, &nets[n].b, |config| config.link = LINKS[n]));
    // One end is switched off, and the other loses its carrier.
    for (Pair { a, .. }, (near, far)) in nets.iter().zip(&ends) {
        a.ip(&format!("link set {IFACE} down"));
        near.post_write(far);
        far.qp.post(Work::write(b"", near.memory.remote(0))).unwrap();
    }
    thread::sleep(OUTAGE);
    for (Pair { a, .. }, (near, far)) in nets.iter().zip(&ends) {
        [near, far].into_iter().for_each(|end| end.wait_for(PortEvent::Down));
        assert!(!near.device.port().up && near.cq.poll_one().unwrap().is_none());
        a.ip(&format!("link set {IFACE} up"));
        [near, far].into_iter().for_each(|end| end.wait_for(PortEvent::Up));
        assert_eq!([near.finish_write(far), far.finish_write(near)], [Status::Success; 2]);
    }
}

#[test]
fn work_fails_once_an_outage_outlasts_its_limit() {
    let Pair { a, b } = Pair::new();
    let (near, far) = End::connected(&a, &b, |config| config.outage_limit = Some(OUTAGE / 10));
    a.ip(&format!("link set {IFACE} down"));
    near.wait_for(PortEvent::Down);
    assert_eq!(near.write_to(&far), Status::RetryExceeded);
}

#[test]
fn a_link_that_is_down_keeps_no_thread_awake() {
    for link in LINKS {
        let Pair { a, b } = Pair::new();
        let (near, far) = End::connected(&a, &b, |config| config.link = link);
        let (from, address) = (near.datagrams(), Address::new(far.gid(1), 1));
        let handle = a.enter(|| near.domain.address_handle(&address)).unwrap();
        a.ip(&format!("link set {IFACE} down"));
        near.wait_for(PortEvent::Down);
        // More than either link has room for.
        for _ in 0..5000 {
            from.post_batch(|batch| batch.post_datagram(Work::send(b"lost"), &handle, 2, 1))
                .unwrap();
            wait_until("it is sent", || near.cq.poll_one().unwrap().is_some());
        }
        let wakeups = || near.device.counters().get("background_wakeups").unwrap();
        wait_until("the thread sleeps", || {
            let before = wakeups();
            thread::sleep(Duration::from_millis(100));
            wakeups() == before
        });
    }
}

#[test]
fn a_handler_that_panics_loses_no_event_and_ends_no_outage() {
    let Pair { a, b } = Pair::new();
    let (near, far) = End::connected(&a, &b, |config| config.outage_limit = Some(Duration::MAX));
    let (tell, told) = std::sync::mpsc::channel();
    near.device.on_event(move |port, event| {
        let _ = tell.send(event);
        assert!(port.up, "the handler's own fault");
    });
    a.ip(&format!("link set {IFACE} down"));
    wait_until("the port is down", || told.try_recv() == Ok(PortEvent::Down));
    near.qp.post(Work::write(b"x", far.memory.remote(0))).unwrap();
    // Longer than its retries would last.
    assert_eq!(near.cq.wait(Some(2 * near.qp.peer_wait())).unwrap(), None);
    a.ip(&format!("link set {IFACE} up"));
    wait_until("the port is up", || told.try_recv() == Ok(PortEvent::Up));
    assert_eq!(
        near.cq.wait(Some(Duration::from_secs(30))).unwrap().unwrap().status,
        Status::Success
    );
}

#[test]
fn a_change_that_comes_while_descriptors_are_short_is_not_lost() {
    let Pair { a, b: _b } = Pair::new();
    let mut watcher = rfx(&a, &[], "stdbuf -oL ibv_asyncwatch").start();
    watcher.wait_for_line("async event FD");
    let (id, usual) = (watcher.id(), getrlimit(Resource::Nofile));
    let limit = |to| prlimit(Pid::from_raw(id as i32), Resource::Nofile, to).unwrap();
    let first_free = (0..1024).find(|fd| !Path::new(&format!("/proc/{id}/fd/{fd}")).exists());
    limit(Rlimit { current: first_free, ..usual });
    a.ip(&format!("address add 203.0.113.1/24 dev {IFACE}"));
    thread::sleep(Duration::from_millis(200));
    limit(usual);
    watcher.wait_for_line("IBV_EVENT_GID_CHANGE");
}

#[test]
fn the_active_mtu_follows_the_interface_as_far_as_the_link_can() {
    for (link, expected) in LINKS.into_iter().zip([Mtu::B2048, Mtu::B4096]) {
        let Pair { a, b } = Pair::new();
        let [near, far] = [&a, &b].map(|host| {
            let end = End::open(host, |config| {
                (config.link, config.extensions) = (link, Features::empty())
            });
            host.ip(&format!("link set {IFACE} mtu 4200"));
            end.wait_for(PortEvent::MtuChanged);
            assert_eq!(end.device.port().active_mtu, expected);
            end
        });
        near.join(&far, 1);
        assert_eq!(near.write_to(&far), Status::Success);
    }
}

#[test]
fn a_c_program_gets_the_ports_events() {
    let Pair { a, b } = Pair::new();
    let mut watcher = rfx(&a, &[], "stdbuf -oL ibv_asyncwatch").start();
    watcher.wait_for_line("async event FD");
    for (host, change, event) in [
        (&b, "link set veth0 down", "IBV_EVENT_PORT_ERR (10), port 1"),
        (&b, "link set veth0 up", "IBV_EVENT_PORT_ACTIVE (9), port 1"),
        (&a, "address add 203.0.113.1/24 dev veth0", "IBV_EVENT_GID_CHANGE (18), port 1"),
    ] {
        host.ip(change);
        assert_eq!(watcher.read_line().trim(), format!("event_type {event}"));
    }
}

#[test]
fn on_a_quiet_network_no_thread_wakes() {
    let Pair { a, b: _b } = Pair::new();
    let mut watcher = rfx(&a, &[], "stdbuf -oL ibv_asyncwatch").start();
    watcher.wait_for_line("async event FD");
    let switches = || {
        let script = format!("grep -h ctxt_switches /proc/{}/task/*/status", watcher.id());
        a.command("sh").args(["-c", &script]).run().stdout
    };
    wait_until("the threads sleep", || {
        let before = switches();
        thread::sleep(Duration::from_millis(600));
        switches() == before
    });
}
