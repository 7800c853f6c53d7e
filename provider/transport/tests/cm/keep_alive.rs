//! Peers that end, stop or vanish without a word, and ones that leave in a crowd.

use std::collections::BTreeSet;
use std::time::Duration;

use rfx_transport::Time;
use rfx_transport::cm::{MAX_LINGERING, Presence};
use rfx_wire::cm::{Req, reason};
use rfx_wire::{KeepAlive, KeepAliveKind};

use crate::harness::{Pair, Seen, Side, req};

fn watchful(qpn: u32) -> Req {
    Req { qkey: KeepAlive::announce(1), ..req(qpn) }
}

/// With so many connections between rfx devices, and `a`'s IDs of them.
fn connected(count: u32) -> (Pair, Vec<u32>) {
    let mut pair = Pair::new();
    let connect = |qpn| {
        let active = pair.a.connect(watchful(qpn));
        pair.deliver();
        let passive = pair.b.request();
        assert!(pair.b.accept(passive, qpn));
        pair.deliver();
        assert!(pair.a.confirm(active));
        pair.deliver();
        assert_eq!([pair.a.seen(), pair.b.seen()], [[Seen::Replied], [Seen::Established]]);
        active
    };
    let ids = (10..10 + count).map(connect).collect();
    (pair, ids)
}

/// Runs `side` alone until it has an event, for at most `seconds`. Returns how long that took.
fn silence(side: &mut Side, presence: Presence, seconds: u64) -> Option<Duration> {
    let start = side.now;
    side.device.presence = [Some(presence), None];
    while side.device.events.is_empty() {
        side.tick(side.cm.deadline().filter(|&at| at - start < Duration::from_secs(seconds))?);
        side.device.keep_alives.clear();
    }
    Some(side.now - start)
}

#[test]
fn every_connection_of_a_process_that_has_ended_is_disconnected_within_two_seconds() {
    for idle in [0, 1, 2, 60] {
        let (mut pair, _) = connected(3);
        pair.run(idle);
        for side in [&mut pair.a, &mut pair.b] {
            assert!(silence(side, Presence::Absent, 2).is_some(), "after {idle} s");
            assert_eq!(side.seen(), [Seen::Disconnected; 3]);
        }
    }
}

#[test]
fn a_host_that_has_vanished_is_given_up_on_after_thirty_seconds() {
    let (mut pair, _) = connected(1);
    pair.run(5);
    assert!(silence(&mut pair.a, Presence::Unknown, 30).unwrap() > Duration::from_secs(28));
    assert_eq!(pair.a.seen(), [Seen::Disconnected]);
    // The other end hears of it once the network is back.
    pair.b.now = pair.a.now;
    pair.run(2);
    assert_eq!(pair.b.seen(), [Seen::Disconnected]);
}

#[test]
fn a_stopped_process_is_waited_for_and_does_not_blame_its_peer() {
    let (mut pair, _) = connected(1);
    assert_eq!(silence(&mut pair.a, Presence::Stopped, 86_400), None);
    pair.b.tick(pair.a.now);
    pair.a.device.presence[0] = Some(Presence::Running);
    pair.run(60);
    assert_eq!([pair.a.seen(), pair.b.seen()], [[]; 2]);
}

#[test]
fn a_stopped_process_that_is_killed_is_reported() {
    let (mut pair, _) = connected(1);
    assert_eq!(silence(&mut pair.a, Presence::Stopped, 60), None);
    assert!(silence(&mut pair.a, Presence::Absent, 2).is_some());
}

#[test]
fn a_firewall_that_refuses_is_not_taken_for_the_peers_kernel() {
    let (mut pair, _) = connected(1);
    pair.a.device.presence[0] = Some(Presence::Absent);
    pair.run(1);
    assert_eq!(silence(&mut pair.a, Presence::Absent, 25), None);
}

#[test]
fn a_successor_in_the_peers_place_ends_all_its_connections_at_once() {
    let (mut pair, _) = connected(100);
    pair.b = Side::new(2, 1);
    pair.run(1);
    assert_eq!(pair.a.seen(), [Seen::Disconnected; 100]);
}

#[test]
fn an_acceptance_waits_for_a_stopped_client_and_not_for_a_dead_one() {
    let mut pair = Pair::new();
    pair.a.connect(watchful(10));
    pair.deliver();
    let passive = pair.b.request();
    assert!(pair.b.accept(passive, 20));
    assert_eq!(silence(&mut pair.b, Presence::Stopped, 1000), None);
    assert!(silence(&mut pair.b, Presence::Absent, 2).is_some());
    assert_eq!(pair.b.seen(), [Seen::Rejected(reason::TIMEOUT)]);
}

#[test]
fn a_forgotten_connection_is_denied_past_the_firewall_only_to_a_host_that_has_others() {
    for (connections, answers) in [(0, 0), (1, 1)] {
        let (Pair { mut a, .. }, _) = connected(connections);
        let ask = KeepAlive { kind: KeepAliveKind::Ask, from: 7, to: 8 };
        a.cm.receive_keep_alive(a.now, &mut a.device, a.route, ask, false);
        assert_eq!(a.device.keep_alives, vec![ask.answer(KeepAliveKind::NotConnected); answers]);
    }
}

#[test]
fn a_stock_peer_gets_no_keep_alive() {
    let (pair, ..) = Pair::established();
    assert_eq!(pair.deadline(), None);
}

#[test]
fn a_crowd_of_disconnects_is_kept_until_each_is_heard() {
    let count = 2 * MAX_LINGERING;
    let (mut pair, ids) = connected(count as u32);
    ids.iter().for_each(|&id| pair.a.release(id));
    pair.a.device.outbox.clear();
    // The first copy reaches the program, which does not answer. The second draws a keep-alive.
    for _ in 0..2 {
        assert_eq!(pair.a.cm.unheard_disconnects().len(), count);
        ids.iter().for_each(|&id| pair.a.cm.repeat_disconnect(&mut pair.a.device, id));
        pair.deliver();
    }
    assert!(pair.a.cm.unheard_disconnects().is_empty());
    assert_eq!(pair.b.seen().len(), count);
}

#[test]
fn requests_that_left_together_are_not_repeated_together() {
    let mut side = Side::new(1, 2);
    (0..1000).for_each(|qpn| _ = side.connect(req(qpn)));
    let mut milliseconds = BTreeSet::new();
    while let Some(at) = side.cm.deadline().filter(|&at| at < Time(400_000_000)) {
        milliseconds.insert(at.0 / 1_000_000);
        side.tick(at);
    }
    assert!(milliseconds.len() > 100 && milliseconds.first() >= Some(&250), "{milliseconds:?}");
}
