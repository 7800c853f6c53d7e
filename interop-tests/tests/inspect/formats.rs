//! One capture in every form, whole and damaged.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rfx_interop::{Run, capture, rfx_binary, scratch_dir};
use rfx_wire::{Frame, Qpn};

use crate::recorded::rxe;
use crate::{Report, inspect, tshark};

pub fn save(name: &str, bytes: &[u8]) -> PathBuf {
    let path = scratch_dir("inspect").join(name);
    fs::write(&path, bytes).unwrap();
    path
}

fn words(words: &[usize]) -> Vec<u8> {
    words.iter().flat_map(|&word| (word as u32).to_be_bytes()).collect()
}

pub fn big_endian_pcap(link_type: usize, frames: &[Vec<u8>]) -> Vec<u8> {
    timed_pcap(link_type, frames.iter().map(|frame| (0, frame.clone())))
}

/// Each frame comes with its time in microseconds.
pub fn timed_pcap(link_type: usize, frames: impl Iterator<Item = (usize, Vec<u8>)>) -> Vec<u8> {
    let records = frames.flat_map(|(time, frame)| {
        [words(&[time / 1_000_000, time % 1_000_000, frame.len(), frame.len()]), frame]
    });
    [words(&[0xa1b2_c3d4, 0x0002_0004, 0, 0, 65535, link_type])]
        .into_iter()
        .chain(records)
        .flatten()
        .collect()
}

/// With simple packet blocks, which have no time.
fn big_endian_pcapng(frames: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes =
        words(&[0x0a0d_0d0a, 28, 0x1a2b_3c4d, 0x0001_0000, !0, !0, 28, 1, 20, 1 << 16, 0, 20]);
    for frame in frames {
        let len = 16 + frame.len().next_multiple_of(4);
        bytes.extend([words(&[3, len, frame.len()]), frame.clone()].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes.extend(words(&[len]));
    }
    bytes
}

pub fn editcap(name: &str, flags: &str, file: &Path) -> PathBuf {
    let path = scratch_dir("inspect").join(name);
    Command::new("editcap").args(flags.split(' ')).arg(file).arg(&path).run();
    path
}

#[test]
fn editcaps_formats_and_a_pipe_give_the_same_report() {
    let file = rxe("ipv6_cm_rping");
    let expected = Report::of(&file);
    let nanos = editcap("nanos", "-Fnsecpcap", &file);
    let pcapng = editcap("commented", "-Fpcapng -a1:hello --capture-comment=there", &nanos);
    for variant in [
        editcap("micros", "-Fpcapng", &file),
        editcap("modified", "-Fmodpcap", &file),
        editcap("bare", "-C14 -L -Trawip", &file),
        pcapng,
        nanos,
    ] {
        assert_eq!(Report::of(&variant), expected, "{variant:?}");
    }
    let mut pipe = Command::new("sh");
    pipe.args(["-c", "cat \"$1\" | \"$0\" inspect --json --all -"]).arg(rfx_binary()).arg(file);
    assert_eq!(Report::parse(&pipe.run().stdout), expected);
}

#[test]
fn byte_orders_and_link_types_give_the_same_connections() {
    let frames = capture::read(&rxe("cm_rping"));
    let behind = |header: &dyn Fn(&[u8]) -> Vec<u8>| -> Vec<_> {
        frames.iter().map(|frame| [&header(frame), &frame[14..]].concat()).collect()
    };
    let tagged = behind(&|frame| {
        [&frame[..12], &[0x88, 0xa8, 0, 9, 0x81, 0, 0x60, 7], &frame[12..14]].concat()
    });
    let cooked =
        behind(&|frame| [&[0, 0, 0, 1, 0, 6], &frame[6..12], &[0, 0], &frame[12..14]].concat());
    let cooked_2 =
        behind(&|frame| [&frame[12..14], &[0, 0, 0, 0, 0, 2, 0, 1, 4, 6], &frame[6..14]].concat());
    let variants = [
        ("pcap", big_endian_pcap(1, &frames)),
        ("pcapng", big_endian_pcapng(&frames)),
        ("sections", [big_endian_pcapng(&frames[..9]), big_endian_pcapng(&frames[9..])].concat()),
        ("tagged", big_endian_pcap(1, &tagged)),
        ("cooked", big_endian_pcap(113, &cooked)),
        ("cooked-2", big_endian_pcap(276, &cooked_2)),
    ];
    let expected = format!("{:?}", Report::of(&rxe("cm_rping")).connections());
    for (name, bytes) in variants {
        let file = save(name, &bytes);
        assert_eq!(
            tshark(&file, &["-Yinfiniband"], &["frame.number"]).len(),
            frames.len(),
            "{name}"
        );
        let vlan = if name == "tagged" { "\"vlan\": Number(7)" } else { "\"vlan\": Null" };
        assert_eq!(
            format!("{:?}", Report::of(&file).connections()),
            expected.replace("\"vlan\": Null", vlan),
            "{name}"
        );
    }
}

#[test]
fn a_changed_bit_is_a_bad_icrc_and_then_a_gap() {
    let mut frames = capture::read(&rxe("rc_send_multi"));
    let long: Vec<_> = (0..frames.len()).filter(|&index| frames[index].len() > 1000).collect();
    frames[long[1]][500] ^= 1;
    let file = save("flipped", &big_endian_pcap(1, &frames));
    let report = Report::of(&file);
    assert_eq!(report.events("bad_icrc")[0]["frame"], long[1] + 1);
    assert_eq!(
        [report.summary("bad_icrc"), report.total("bad_icrc"), report.total("skipped")],
        [1; 3]
    );
    assert_eq!(
        Report::parse(&inspect().arg("--ignore-icrc").arg(file).run().stdout).total("skipped"),
        0
    );
}

#[test]
fn a_cause_is_suggested_where_every_icrc_is_bad() {
    let good = capture::read(&rxe("rc_send_multi"));
    let good: Vec<_> = good.into_iter().filter(|frame| Frame::parse(frame).is_ok()).collect();
    type Change = fn(&mut [u8]);
    let changes: [(Change, &str); 6] = [
        (|frame| frame.last_chunk_mut::<4>().unwrap().fill(0), "blank"),
        (|frame| frame.last_chunk_mut::<4>().unwrap().reverse(), "reverse order"),
        (|frame| frame[18] ^= 0x5a, "IPv4 ID"),
        (|frame| frame[20] ^= 0x40, "DF flag"),
        (|frame| frame[35] ^= 0x17, "UDP source port"),
        (|frame| frame[26] = 10, "rewrote addresses"),
    ];
    for (change, cause) in changes {
        let mut frames = good.clone();
        frames.iter_mut().for_each(|frame| change(frame));
        let notes = Report::of(&save("all-bad", &big_endian_pcap(1, &frames))).notes();
        assert!(notes.starts_with("every ICRC is bad") && notes.contains(cause), "{notes}");
        frames.push(good[0].clone());
        assert_eq!(Report::of(&save("one-good", &big_endian_pcap(1, &frames))).notes(), "");
    }
}

#[test]
fn a_queue_pair_that_starts_over_has_neither_a_gap_nor_retransmits() {
    let once = capture::read(&rxe("rc_send_single"));
    let shifted = |by: u32| {
        once.iter().filter_map(|bytes| Frame::parse(bytes).ok()).map(move |mut frame| {
            let mut bytes = vec![0; 2048];
            frame.packet.headers.bth.psn = frame.packet.headers.bth.psn + by;
            let len = frame.emit(&mut bytes);
            bytes[..len].to_vec()
        })
    };
    let frames: Vec<_> = [0, 5 << 20, 1 << 20].into_iter().flat_map(shifted).collect();
    let report = Report::of(&save("thrice", &big_endian_pcap(1, &frames)));
    assert_eq!(report.total("sends"), 3 * Report::of(&rxe("rc_send_single")).total("sends"));
    assert_eq!(["skipped", "retransmitted", "unanswered"].map(|count| report.total(count)), [0; 3]);
}

#[test]
fn each_kind_of_bad_input_has_its_status_and_remedy() {
    let pcap = fs::read(rxe("cm_rping")).unwrap();
    let pcapng = fs::read(editcap("whole", "-Fpcapng", &rxe("cm_rping"))).unwrap();
    let cases = [
        (save("cut", &pcap[..pcap.len() - 9]), 3, "past frame 28: it is cut short"),
        (save("cut-ng", &pcapng[..pcapng.len() - 2]), 3, "past frame 28: it is cut short"),
        (save("huge", &[&pcap[..], &[0xff; 16]].concat()), 3, "past frame 29: a block claims"),
        (save("header", &pcap[..24]), 1, "shows no RoCE"),
        (editcap("tiny", "-s40", &rxe("cm_rping")), 1, "snap length"),
        (editcap("radio", "-Tieee-802-11", &rxe("cm_rping")), 1, "Ethernet"),
        (save("empty", b""), 125, "it is empty"),
        (save("text", b"hello, world\n"), 125, "neither pcap nor pcapng"),
        (save("gzip", &[0x1f, 0x8b, 8, 0]), 125, "its gzip stream is cut short"),
        (save("zip", b"PK\x03\x04"), 125, "a zip archive"),
        (save("tar", &[&[b'a'; 257][..], b"ustar"].concat()), 125, "a tar archive"),
        (editcap("snoop", "-Fsnoop", &rxe("cm_rping")), 125, "a snoop capture"),
        (save("bare-erf", &words(&[0, 0, 0x0204_0050, 60])), 125, "ERF"),
        (scratch_dir("inspect"), 125, "directory"),
    ];
    for (file, status, words) in cases {
        let output = inspect().arg(file).start().wait();
        assert!(output.status.code() == Some(status) && output.stderr.contains(words), "{output}");
        assert!(status != 3 || Report::parse(&output.stdout).total("sends") == 8, "{output}");
    }
}

#[test]
fn memory_is_bounded_however_many_queue_pairs_there_are() {
    const QUEUE_PAIRS: u32 = 400_000;
    let sample = capture::read(&rxe("rc_zero_length"));
    let mut frame = sample.iter().find_map(|frame| Frame::parse(frame).ok()).unwrap();
    let frames = (2..2 + QUEUE_PAIRS).map(|qpn| {
        let mut bytes = [0; 256];
        frame.packet.headers.bth.dest_qp = Qpn::new(qpn);
        let len = frame.emit(&mut bytes);
        bytes[..len].to_vec()
    });
    let file = save("crowd", &big_endian_pcap(1, &frames.collect::<Vec<_>>()));
    let mut limited = Command::new("sh");
    limited
        .args(["-c", "ulimit -d 131072; \"$0\" inspect \"$1\" | tail -1"])
        .arg(rfx_binary())
        .arg(&file);
    let output = limited.run();
    assert!(output.stdout.ends_with(&format!("connections {QUEUE_PAIRS}\n")), "{output}");
    fs::remove_file(file).unwrap();
}
