//! An idle connection whose peer is gone. The transport's own tests check how soon that is reported.

use std::time::Duration;

use rfx_interop::{Pair, Run};

use crate::{Scene, filter_input, in_both_places};

/// Far less than the half minute after which silence alone ends a connection.
const SOON: Option<Duration> = Some(Duration::from_secs(15));

#[test]
fn a_fatal_signal_ends_every_connection() {
    let run = |hosts: [&_; 2], flags: &[&str]| {
        let mut scene = Scene::new(hosts, flags, 20);
        scene.peer.kill();
        assert!(scene.connections.iter().all(|it| it.wait_closed(SOON)), "{flags:?}");
    };
    in_both_places(|hosts| run(hosts, &[]));
    let Pair { a, b } = Pair::new();
    run([&a, &b], &["--link", "udp"]);
}

/// With its extensions off, the peer gets no keep-alives, so only its DREQs tell of its end.
#[test]
fn a_process_that_ends_in_good_order_tells_each_of_thousands_in_spite_of_loss() {
    for word in ["exit", "_exit", "destroy"] {
        let Pair { a, b } = Pair::new();
        let mut scene = Scene::new([&a, &b], &["--extensions", "off", "--link", "udp"], 3000);
        let rule = "type filter hook output priority 0; udp dport 4791 numgen inc mod 7 0 drop";
        b.command("nft").arg(format!("table inet t {{ chain c {{ {rule}; }}; }}")).run();
        scene.peer.send_line(word);
        scene.peer.succeed();
        scene.assert_all_close();
    }
}

#[test]
fn silence_ends_a_connection_only_if_the_host_has_vanished() {
    let Pair { a, b } = Pair::new();
    let [alive, mut stopped] = [(); 2].map(|()| Scene::new([&a, &b], &[], 1));
    stopped.stop_peer();
    let far = Pair::new();
    let mut vanished = Scene::new([&far.a, &far.b], &["--link", "udp"], 1);
    filter_input(&far.b, "drop");
    vanished.peer.kill();
    let walled = Pair::new();
    filter_input(&walled.b, "meta l4proto tcp reject with tcp reset");
    let behind_firewall = Scene::new([&walled.a, &walled.b], &[], 1);

    assert!(!vanished.connections[0].wait_closed(SOON));
    vanished.assert_all_close();
    for scene in [alive, stopped, behind_firewall] {
        assert!(!scene.connections[0].wait_closed(Some(Duration::from_secs(1))));
    }
}
