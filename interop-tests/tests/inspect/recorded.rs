//! Captures of real rxe and ConnectX devices.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use rfx_interop::{Run, capture, scratch_dir};

use crate::{Report, tshark};

pub fn rxe(name: &str) -> PathBuf {
    capture::rxe_folder().join(format!("{name}.pcap"))
}

/// Each file's rows, from one run of tshark, which is slow to start.
fn rows_of(files: &[PathBuf]) -> Vec<Vec<Vec<String>>> {
    let merged =
        scratch_dir("inspect").join(files[0].with_extension("merged").file_name().unwrap());
    Command::new("mergecap").arg("-aw").arg(&merged).args(files).run();
    let fields =
        ["bth.opcode", "bth.destqp", "bth.psn", "aeth.syndrome"].map(|f| format!("infiniband.{f}"));
    let fields = [&fields[0], &fields[1], &fields[2], &fields[3], "eth.dst", "ip.dst", "ipv6.dst"];
    let mut rows = tshark(&merged, &[], &fields).into_iter();
    files.iter().map(|file| rows.by_ref().take(capture::read(file).len()).collect()).collect()
}

/// What tshark's fields add up to, under the names that `rfx inspect` has for them.
fn count(rows: &[Vec<String>]) -> BTreeMap<&'static str, u64> {
    let (mut counts, mut seen) = (BTreeMap::new(), HashSet::new());
    for row in rows.iter().filter(|row| !row[0].is_empty()) {
        let (opcode, syndrome) = (row[0].parse::<u8>().unwrap(), row[3].parse::<u8>().unwrap_or(0));
        let name = match (opcode >> 5, opcode & 0x1f, syndrome) {
            _ if row[1] == "0x000001" => "management",
            (4, ..) => "cnps",
            (.., 0x20..0x40) => "rnr_naks",
            (.., 0x60) => "sequence_naks",
            (.., 0x61..) => "fatal_naks",
            (_, 0x0d..=0x12, _) => "",
            (0 | 1, ..) if !seen.insert([&row[1..3], &row[4..]].concat()) => "retransmitted",
            (_, 0x02..=0x05 | 0x16 | 0x17, _) => "sends",
            (_, 0x08..=0x0b, _) => "writes",
            (_, 0x0c, _) => "reads",
            (_, 0x13 | 0x14, _) => "atomics",
            _ => "",
        };
        for name in ["roce", name] {
            *counts.entry(name).or_default() += 1;
        }
    }
    counts
}

/// Snapping at 128 bytes must lose none of the counts.
fn agree_with_tshark(folder: &Path) {
    let files = capture::files(folder);
    for (rows, file) in rows_of(&files).into_iter().zip(files) {
        let expected = count(&rows);
        let snapped = scratch_dir("inspect").join(file.file_name().unwrap());
        Command::new("editcap").args(["-Fpcapng", "-s128"]).args([&file, &snapped]).run();
        for report in [Report::of(&file), Report::of(&snapped)] {
            let requests = ["sends", "writes", "reads", "atomics", "retransmitted"];
            let answers = ["cnps", "rnr_naks", "sequence_naks", "fatal_naks"];
            let totals = requests.into_iter().chain(answers).map(|name| (name, report.total(name)));
            for (name, count) in
                totals.chain(["roce", "management"].map(|name| (name, report.summary(name))))
            {
                assert_eq!(count, expected.get(name).copied().unwrap_or(0), "{name} in {file:?}");
            }
            assert_eq!([report.summary("bad_icrc"), report.total("holds")], [0, 0], "{file:?}");
        }
    }
}

#[test]
fn rxe_is_counted_as_tshark_counts_it() {
    agree_with_tshark(&capture::rxe_folder());
}

#[test]
#[ignore = "needs RFX_TEST_CAPTURES"]
fn other_devices_are_counted_as_tshark_counts_them() {
    capture::extra_folders().iter().for_each(|folder| agree_with_tshark(folder));
}

#[test]
fn queue_pairs_are_paired_by_the_cm_or_by_their_psns() {
    let rping = Report::of(&rxe("cm_rping"));
    let messages: Vec<_> =
        rping.events("cm").iter().map(|event| event["message"].as_str().unwrap()).collect();
    assert_eq!(messages, ["REQ", "REP", "RTU", "DREQ", "DREP"]);
    for (report, how) in [(rping, "cm"), (Report::of(&rxe("rc_psn_wrap")), "psn")] {
        let [connection] = report.connections()[..] else { panic!("{report:?}") };
        assert_eq!(connection["paired_by"], how);
        assert_eq!([report.total("skipped"), report.total("unanswered")], [0, 0]);
    }
}

#[test]
fn a_long_message_has_the_length_that_its_header_gives() {
    let file = rxe("rc_write_long_ackreq");
    let lengths = tshark(&file, &["-Yinfiniband.reth"], &["infiniband.reth.dmalen"]).concat();
    let report = Report::of(&file);
    let found: Vec<_> =
        report.events("message").iter().map(|event| event["bytes"].to_string()).collect();
    assert!(!found.is_empty() && found == lengths, "{found:?} {lengths:?}");
}
