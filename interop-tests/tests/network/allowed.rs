//! The list of allowed peers.

use rfx_interop::{CounterFile, Pair, Run};
use rfx_rnic::{Address, Config, LinkChoice, Status, Work};

use crate::end::End;
use crate::net::{assert_says, rfx, rping};

fn allow(config: &mut Config, prefix: &str) {
    config.allowed_peers = vec![prefix.parse().unwrap()];
}

#[test]
fn datagrams_from_others_are_dropped_on_every_link_and_in_every_framing() {
    let Pair { a, b } = Pair::new();
    for (link, host) in [(LinkChoice::Xdp, &b), (LinkChoice::Packet, &b), (LinkChoice::Packet, &a)]
    {
        let guarded = End::open(&a, |config| {
            config.link = link;
            allow(config, "2001:db8::/64");
        });
        let sender = End::open(host, |config| config.link = LinkChoice::Packet);
        let [from, to] = [&sender, &guarded].map(End::datagrams);
        to.post_receive(0, [guarded.memory.slice(..)]).unwrap();
        let send = |index, bytes: &[u8]| {
            let (domain, address) = (&sender.domain, Address::new(guarded.gid(index), index));
            let handle = host.enter(|| domain.address_handle(&address)).unwrap();
            let post = || {
                from.post_batch(|batch| {
                    batch.post_datagram(Work::send(bytes), &handle, to.qpn(), 1)
                })
            };
            host.enter(post).unwrap();
        };
        [0, 1, 33].into_iter().for_each(|index| send(index, b"evil"));
        guarded.wait_for_count("dropped_not_allowed", 3);
        send(2, b"good");
        assert!(guarded.cq.wait(Some(rfx_interop::PATIENCE)).unwrap().is_some());
        assert_eq!(guarded.memory.to_vec(40..44).unwrap(), b"good");
    }
}

#[test]
fn a_connection_is_made_only_to_an_allowed_peer() {
    let Pair { a, b } = Pair::new();
    let (near, far) = End::connected(&a, &b, |config| allow(config, "192.0.2.0/30"));
    assert_eq!(near.write_to(&far), Status::Success);
    let other = End::open(&a, |config| allow(config, "192.0.2.4/30"));
    let error = other.connect(&far, 1, far.gid(1)).unwrap_err();
    assert!(
        error.errno() == libc::EACCES && error.to_string().contains("192.0.2.2 is not an allowed"),
        "{error}"
    );
}

#[test]
fn a_connection_request_from_another_gets_no_answer() {
    let Pair { a, b } = Pair::new();
    let flags = &["--allow", "203.0.113.0/24", "--allow", "2001:db8::2"][..];
    let counters = CounterFile::new("guarded");
    let mut server = rfx(&a, flags, "stdbuf -oL rping -s -d -C 1 -a ::");
    let mut server = server.env("RFX_COUNTERS", counters.path()).start();
    server.wait_for_line("rdma_listen");
    // It sees all that the server does.
    let witness = End::open(&a, |config| allow(config, "2001:db8::2"));
    let mut stranger = rfx(&b, &[], "rping -c -C 1 -a 192.0.2.1").start();
    witness.wait_for_count("dropped_not_allowed", 1);
    rfx(&b, &[], "rping -c -C 1 -a 2001:db8::1").run();
    server.succeed();
    assert!(stranger.is_running() && counters.totals()["dropped_not_allowed"] >= 1);
    stranger.kill();

    rping((&b, &[]), (&a, flags), "2001:db8::2", "2001:db8::2");
    assert!(!rfx(&a, flags, "rping -c -a 192.0.2.2").start().wait().status.success());
    let bad = rfx(&a, &[], "true").env("RFX_ALLOW", "192.0.2.0/24,").start().wait();
    assert_says(&bad, "RFX_ALLOW is");
}
