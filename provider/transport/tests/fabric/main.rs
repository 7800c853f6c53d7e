//! Real queue pairs in a simulated fabric. Run with `--nocapture` for the figures.

mod crowds;
mod net;
mod rdma;
mod tcp;
mod worker;

use std::time::Duration;

use rfx_transport::Time;
use rfx_wire::Mtu;

use self::net::{Fabric, Marking, Outcome};
use self::rdma::Rdma;

const KIB: usize = 1024;

const DROPPING: Fabric = Fabric {
    port_mbps: 10_000,
    host_mbps: 10_000,
    delay: Duration::from_micros(20),
    buffer: 4096 * KIB,
    marking: None,
    pause_at: None,
    loss: 0.0,
};

const MARKING: Fabric =
    Fabric { marking: Some(Marking { from: 100 * KIB, to: 400 * KIB, chance: 0.2 }), ..DROPPING };

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn both() -> [Rdma; 2] {
    [false, true].map(Rdma::new)
}

fn show(what: &str, rdma: Rdma, outcome: Outcome) -> Outcome {
    println!("{what}, {}: {outcome}", rdma.name());
    outcome
}

#[test]
fn an_incast_of_256_is_full_and_fair_with_a_short_queue() {
    for (mtu, settle, span) in [(Mtu::B1024, 250, 150), (Mtu::B4096, 700, 300)] {
        for rdma in both().map(|rdma| Rdma { mtu, ..rdma }) {
            let outcome = MARKING.run(rdma.flows(256), ms(settle), ms(span));
            let outcome = show(&format!("256 to 1, MTU {}", mtu.bytes()), rdma, outcome);
            assert!(outcome.used() >= 0.9 && outcome.fairness() >= 0.95);
            assert!(outcome.longest_queue < MARKING.buffer / 4 && outcome.dropped == 0.0);
        }
    }
}

#[test]
fn a_few_flows_share_a_marking_port() {
    for (port_mbps, flows) in [(10_000, 16), (200, 4)] {
        for rdma in [Rdma::new(false), Rdma::new(true), Rdma { reads: true, ..Rdma::new(false) }] {
            let span = ms(800_000 / port_mbps).min(ms(1000));
            let outcome = Fabric { port_mbps, ..MARKING }.run(rdma.flows(flows), span, span);
            let outcome = show(&format!("{flows} to 1 at {port_mbps} Mbit/s"), rdma, outcome);
            assert!(outcome.used() >= 0.9 && outcome.fairness() >= 0.9);
            assert!(outcome.longest_queue < MARKING.buffer / 4);
        }
    }
}

#[test]
fn senders_with_other_manners_cause_no_collapse() {
    let (mut deaf, mut hardware) = (Rdma::new(false), Rdma::new(false));
    deaf.settings.ecn = false;
    let settings = &mut hardware.settings;
    (settings.cnp_interval_us, settings.dcqcn_cut_interval_us) = (4, 4);
    (settings.dcqcn_alpha_period_us, settings.dcqcn_increase_period_us) = (1, 55);

    for (what, other, others) in
        [("deaf to CNPs", deaf, 16), ("with other settings", hardware, 128)]
    {
        for rdma in both() {
            let mut flows = rdma.flows(256 - others);
            flows.extend(other.flows(others));
            let outcome = MARKING.run(flows, ms(200), ms(100));
            let outcome = show(&format!("256 to 1, {others} {what}"), rdma, outcome);
            let ours = &outcome.shares[..256 - others];
            println!("  the rest get {:.3}", ours.iter().sum::<f64>());
            assert!(outcome.used() >= 0.85 && ours.iter().all(|&share| share > 0.0));
        }
    }
}

#[test]
fn pause_loses_nothing_and_marks_keep_it_rare() {
    for rdma in both() {
        let [alone, with_marks] = [("pause", DROPPING), ("pause and ECN", MARKING)].map(|it| {
            let fabric = Fabric { pause_at: Some(48 * KIB), ..it.1 };
            show(&format!("32 to 1, {}", it.0), rdma, fabric.run(rdma.flows(32), ms(40), ms(40)))
        });
        println!("  {} and {} pauses", alone.pauses, with_marks.pauses);
        assert!([&alone, &with_marks].iter().all(|it| it.used() >= 0.9 && it.dropped == 0.0));
        assert!(with_marks.pauses * 10 < alone.pauses);
    }
}

/// Ports with 1.3, 10 and 1 ms of buffer.
const BOTTLENECKS: [(u64, usize); 3] = [(200, 32), (200, 256), (1000, 128)];

fn bottleneck((port_mbps, kib): (u64, usize)) -> (String, Fabric, Duration) {
    let fabric = Fabric { port_mbps, buffer: kib * KIB, ..DROPPING };
    (format!("4 to 1 at {port_mbps} Mbit/s, {kib} KiB"), fabric, ms(600_000 / port_mbps))
}

#[test]
fn four_flows_share_a_port_that_only_drops() {
    let reads = Rdma { reads: true, ..Rdma::new(false) };
    for (what, fabric, span) in BOTTLENECKS.map(bottleneck) {
        for (rdma, least) in [(Rdma::new(true), 0.9), (Rdma::new(false), 0.75), (reads, 0.5)] {
            let outcome = show(&what, rdma, fabric.run(rdma.flows(4), span / 3, span));
            assert!(outcome.used() >= least && outcome.fairness() >= 0.95);
        }
    }
}

#[test]
fn tcp_beside_them_gets_most_of_its_share() {
    for (what, fabric, span) in BOTTLENECKS.map(bottleneck) {
        for rdma in both() {
            let mut flows = rdma.flows(4);
            flows.push(tcp::flow());
            let outcome = fabric.run(flows, span / 3, span);
            println!("{what}, {}: TCP gets {:.3}", rdma.name(), outcome.shares[4]);
            assert!(outcome.shares[4] >= 0.7 * outcome.shares[..4].iter().sum::<f64>() / 4.0);
        }
    }
}

#[test]
fn a_buffer_too_shallow_to_show_in_the_round_trip_stays_full() {
    for (what, fabric, span) in [(1000, 32), (10_000, 64)].map(bottleneck) {
        for (rdma, least) in [(Rdma::new(true), 0.9), (Rdma::new(false), 0.75)] {
            let outcome = show(&what, rdma, fabric.run(rdma.flows(4), span / 3, span));
            assert!(outcome.used() >= least && outcome.dropped < 0.15);
        }
    }
}

#[test]
fn random_loss_costs_delivery_little() {
    for rdma in both() {
        let [none, one, five] = [0.0, 0.01, 0.05]
            .map(|loss| Fabric { loss, ..DROPPING }.run(rdma.flows(1), ms(10), ms(80)).used());
        let (one, five) = (one / none, five / none);
        println!("random loss, {}: {one:.3} at 1%, {five:.3} at 5%", rdma.name());
        assert!(if rdma.delivery { one >= 0.8 && five >= 0.5 } else { one >= 0.05 && five > 0.0 });
    }
}

#[test]
fn the_window_follows_a_long_path() {
    for (rtt, buffer) in [(20, 1024), (100, 4096)] {
        let fabric =
            Fabric { port_mbps: 500, delay: ms(rtt / 2), buffer: buffer * KIB, ..DROPPING };
        let rdma =
            Rdma { depth: 256, timeout: 18, start: Time(0) + ms(5 * rtt), ..Rdma::new(true) };
        let [ours, tcp] = [rdma.flows(1), vec![tcp::flow()]]
            .map(|flows| fabric.run(flows, ms(20 * rtt), ms(3000)).used());
        println!("{rtt} ms at 500 Mbit/s: delivery uses {ours:.3}, and TCP {tcp:.3}");
        assert!(ours >= 0.8 * tcp && ours >= 0.75);
    }
}
