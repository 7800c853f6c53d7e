//! Frames that were recorded twice, beside frames that were sent twice.

use std::process::Command;

use rfx_interop::{Run, capture, scratch_dir};
use rfx_wire::{Envelope, Frame, Ip};

use crate::Report;
use crate::formats::{save, timed_pcap};
use crate::recorded::rxe;
use crate::tunnels::erspan_2;

const GUESS: &str = "cannot tell for sure";

fn changed(bytes: &[u8], change: impl Fn(&mut Envelope)) -> Vec<u8> {
    let (mut frame, mut bytes) = (Frame::parse(bytes).unwrap(), vec![0; 8192]);
    change(&mut frame.envelope);
    let len = frame.emit(&mut bytes);
    bytes[..len].to_vec()
}

/// Traffic with true retransmissions after RNR NAKs, with rxe's IP IDs or with rfx's zeros.
fn traffic(has_ids: bool) -> Vec<Vec<u8>> {
    let frames = capture::read(&rxe("rc_rnr_nak"));
    let change = |envelope: &mut Envelope| {
        if let (false, Ip::V4 { id, .. }) = (has_ids, &mut envelope.ip) {
            *id = 0;
        }
    };
    frames.iter().filter(|it| Frame::parse(it).is_ok()).map(|it| changed(it, change)).collect()
}

/// The frames are `step` microseconds apart.
fn report(name: &str, step: usize, frames: &[Vec<u8>]) -> Report {
    let timed = frames.iter().enumerate().map(|(index, frame)| (index * step, frame.clone()));
    Report::of(&save(name, &timed_pcap(1, timed)))
}

fn counts(report: &Report) -> [u64; 5] {
    ["frames", "sends", "retransmitted", "rnr_naks", "skipped"].map(|name| report.total(name))
}

fn routed(frame: &[u8]) -> Vec<u8> {
    changed(frame, |envelope| {
        (envelope.source_mac, envelope.vlan) = ([2; 6], Some(7));
        (envelope.hop_limit, envelope.traffic_class) = (envelope.hop_limit - 1, 3);
    })
}

#[test]
fn a_second_record_is_counted_as_one_and_retransmissions_stay() {
    type Twice = fn(&[u8]) -> [Vec<u8>; 2];
    let ways: [(&str, Twice); 3] = [
        ("alike", |frame| [frame.to_vec(), frame.to_vec()]),
        ("routed", |frame| [frame.to_vec(), routed(frame)]),
        ("sessions", |frame| [erspan_2(1, frame), erspan_2(2, &frame[..frame.len().min(96)])]),
    ];
    let expected = counts(&report("once", 10, &traffic(true)));
    assert!(expected[2] > 0, "the sample has no retransmission");
    for (has_ids, (name, twice)) in
        [true, false].into_iter().flat_map(|it| ways.map(|way| (it, way)))
    {
        let once = traffic(has_ids);
        // A queue before the egress mirror lets the second records lag behind.
        for lag in [1, 3] {
            let burst = |frames: &[Vec<u8>]| {
                [0, 1]
                    .map(|which| {
                        frames.iter().map(|it| twice(it)[which].clone()).collect::<Vec<_>>()
                    })
                    .concat()
            };
            let report = report(name, 10, &once.chunks(lag).flat_map(burst).collect::<Vec<_>>());
            let case = format!("{name}, IDs {has_ids}, lag {lag}");
            assert_eq!(counts(&report), expected, "{case}");
            assert_eq!(report.summary("duplicates"), once.len() as u64, "{case}");
            assert_eq!(report.notes().contains(GUESS), name == "alike" && !has_ids, "{case}");
            assert_eq!(report.total("ecn_marked"), if name == "routed" { expected[0] } else { 0 });
        }
    }
}

#[test]
fn retransmissions_that_are_alike_in_every_byte_are_told() {
    let (frames, expected) = (traffic(false), counts(&report("with-ids", 10, &traffic(true))));
    for step in [10, 20_000] {
        let report = report("without-ids", step, &frames);
        assert_eq!((counts(&report), report.summary("duplicates")), (expected, 0), "{step}");
    }
    let timed_out = report("timed-out", 16_000, &[frames[0].clone(), frames[0].clone()]);
    assert_eq!((timed_out.total("retransmitted"), timed_out.notes()), (1, String::new()));
}

#[test]
fn a_frame_on_two_interfaces_is_one() {
    let (file, merged) = (rxe("ipv6_rc"), scratch_dir("inspect").join("two-interfaces"));
    Command::new("mergecap").args(["-Inone", "-w"]).args([&merged, &file, &file]).run();
    let (once, twice) = (Report::of(&file), Report::of(&merged));
    assert_eq!(twice.connections(), once.connections());
    assert_eq!((twice.summary("duplicates"), twice.notes()), (once.summary("roce"), String::new()));
}
