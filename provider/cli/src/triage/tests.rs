//! Made-up fleets whose truth is known, and damaged files.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde_json::{Value, json};

use super::record::{Connection, Record, parse};
use super::{Haul, Report};

/// As the first release wrote it. Every later one must read it.
const FORMAT_1: &str = include_str!("../../fixtures/record-1.json");

fn read(bytes: impl AsRef<[u8]>) -> Vec<Result<Record, String>> {
    let mut all = Vec::new();
    parse(bytes.as_ref(), |outcome| all.push(outcome));
    all
}

fn fixture() -> Record {
    read(FORMAT_1).remove(0).unwrap()
}

/// Twenty hosts over thirty days. The first five have another driver.
struct Story {
    random: fastrand::Rng,
    records: Vec<Record>,
}

impl Story {
    fn new(seed: u64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), records: Vec::new() }
    }

    /// Adds failures that `pick` gives a host, a peer and a day for. Peers leave no record.
    fn add(
        mut self,
        count: usize,
        cause: &str,
        pick: impl Fn(u8, u8, u64) -> (u8, u8, u64),
    ) -> Self {
        for _ in 0..count {
            let (host, step) = (self.random.u8(..20), self.random.u8(1..20));
            let (host, peer, day) = pick(host, (host + step) % 20, self.random.u64(..30));
            let [address, peer] = [host, peer].map(|number| Some([10, 0, 0, number].into()));
            let [qpn, peer_qpn] = [(); 2].map(|()| Some(self.random.u32(..1 << 24)));
            self.records.push(Record {
                id: None,
                time: UNIX_EPOCH + Duration::from_secs(day * 86_400 + self.random.u64(..86_000)),
                cause: cause.into(),
                explanation: String::new(),
                host: format!("h{host}"),
                driver: Some(if host < 5 { "ice" } else { "igb" }.into()),
                connection: Connection { address, qpn, peer, peer_qpn },
            });
        }
        self
    }

    fn background(self, count: usize) -> Self {
        self.add(count, "retry_exceeded", |host, peer, day| (host, peer, day))
    }

    fn report(self, size: usize) -> Value {
        let mut haul = Haul::default();
        haul.records = self.records;
        json!(Report::new(haul, size))
    }

    /// One line for each population.
    fn findings(self, size: usize) -> Vec<String> {
        let words = |population: &Value| {
            let clusters = population["clusters"].as_array().unwrap().iter();
            let clusters = clusters.flat_map(|it| [&it["on"], &it["value"], &it["or"]]);
            let words = [&population["cause"], &population["pattern"]].into_iter().chain(clusters);
            words.filter_map(Value::as_str).collect::<Vec<_>>().join(" ")
        };
        self.report(size)["populations"].as_array().unwrap().iter().map(words).collect()
    }
}

const SPREAD: &str = "retry_exceeded spread";

#[test]
fn each_kind_of_cluster_is_named() {
    let finding = |pick: fn(u8, u8, u64) -> (u8, u8, u64)| {
        let mut findings = Story::new(1).background(600).add(200, "x", pick).findings(0);
        assert_eq!(findings.remove(0), SPREAD);
        findings.join("; ")
    };
    assert_eq!(finding(|_, peer, day| (7, peer, day)), "x clustered host h7");
    assert_eq!(finding(|host, _, day| (host.max(8), 7, day)), "x clustered peer h7");
    assert_eq!(finding(|host, _, day| (host, 99, day)), "x clustered peer 10.0.0.99");
    assert_eq!(finding(|host, peer, day| (host % 5, peer, day)), "x clustered driver ice");
    assert_eq!(finding(|h, p, day| (h, p, 20 + day / 3)), "x clustered start_date 1970-01-21");
    assert_eq!(finding(|_, p, _| (7, p, 9)), "x clustered host h7 start_date 1970-01-10");
    assert_eq!(finding(|_, _, day| (7, 8, day)), "x clustered host h7 h8");
}

#[test]
fn one_cause_can_hide_several_populations() {
    let story = Story::new(2).background(600).add(500, "retry_exceeded", |_, p, day| (7, p, day));
    let mut findings = story.add(400, "retry_exceeded", |_, p, day| (9, p, day)).findings(0);
    findings.sort();
    let host = |name| format!("retry_exceeded clustered host {name}");
    assert_eq!(findings, [host("h7"), host("h9"), SPREAD.into()]);
}

#[test]
fn chance_alone_seldom_makes_a_cluster() {
    let stories = (0..400).map(|seed| Story::new(seed).background(5 + seed as usize));
    let alarms = stories.map(|story| story.findings(0).join(" "));
    assert!(alarms.filter(|findings| findings.contains("clustered")).count() <= 4);
}

#[test]
fn too_little_to_go_on_is_said() {
    let alone = || Story::new(3).add(50, "panic", |_, _, _| (7, 7, 0));
    assert_eq!(alone().findings(0), ["panic undecided"]);
    assert_eq!(alone().findings(100), ["panic clustered host h7"]);
    assert_eq!(Story::new(3).add(50, "x", |_, _, _| (7, 8, 0)).findings(0), ["x undecided"]);
    assert_eq!(Story::new(3).background(2).findings(0), ["retry_exceeded undecided"]);
}

#[test]
fn the_two_ends_of_a_connection_are_one_incident() {
    let mut story = Story::new(4).add(1, "remote_access", |_, _, _| (1, 2, 0));
    let first = story.records[0].clone();
    let Connection { address, qpn, peer, peer_qpn } = first.connection;
    let connection = Connection { address: peer, qpn: peer_qpn, peer: address, peer_qpn: qpn };
    let (cause, host) = ("access_violation".into(), "h2".into());
    let time = first.time + Duration::from_secs(5);
    story.records.push(Record { cause, host, connection, time, ..first });
    let report = story.report(0);
    assert_eq!([&report["records"], &report["incidents"]], [2, 1]);
    assert_eq!(report["populations"][0]["cause"], "access_violation");
}

#[test]
fn format_1_is_read_for_ever() {
    let record = fixture();
    assert_eq!((record.cause.as_str(), record.host.as_str()), ("retry_exceeded", "node1"));
    assert_eq!(record.driver.as_deref(), Some("veth 1.0"));
    assert_eq!(record.connection.peer, Some([192, 0, 2, 2].into()));
    assert_eq!(read(FORMAT_1.replacen('{', r#"{"later":[{"host":1}],"#, 1)), [Ok(record)]);
}

#[test]
fn a_record_survives_editors_and_shells() {
    let utf16 =
        |text: String, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let pretty = format!("{:#}", FORMAT_1.parse::<Value>().unwrap()).replace('\n', "\r\n");
    let forms: [Vec<u8>; 5] = [
        format!("\u{feff}{FORMAT_1}\u{feff}{FORMAT_1}\x1a").into(),
        format!("[{pretty},{pretty}]").into(),
        FORMAT_1.trim().repeat(2).into(),
        utf16(format!("\u{feff}{pretty}{pretty}"), u16::to_le_bytes),
        utf16(FORMAT_1.repeat(2), u16::to_be_bytes),
    ];
    for form in forms {
        assert_eq!(read(form), [Ok(fixture()), Ok(fixture())]);
    }
}

#[test]
fn a_time_in_another_zone_is_the_same_time() {
    let at = |time: &str| {
        let record = json!({"rfx_record": 1, "time": time, "cause": "x", "host": "h"});
        read(record.to_string()).remove(0).map(|record| record.time).ok()
    };
    let times = ["1970-01-02 00:00:00Z", "1970-01-02T05:30:00.0+05:30", "1970-01-01T20:00:00-0400"];
    assert_eq!(times.map(at), [Some(UNIX_EPOCH + Duration::from_hours(24)); 3]);
    let unfit = ["1970-01-02T00:00:00", "1970-01-01T00:00:00+01:00", "9999-12-31T23:59:59-01:00"];
    assert_eq!(unfit.map(at), [None; 3]);
}

#[test]
fn damage_is_explained_and_the_next_record_is_found() {
    for (damaged, why) in [
        (FORMAT_1.replace("\"rfx_record\":1", "\"rfx_record\":2"), "format 2"),
        (FORMAT_1.replace("\"host\"", "\"hast\""), "no \"host\""),
        (FORMAT_1.replace("\"time\":\"", "\"time\":\"\\u001b"), "the time \"\\u{1b}"),
        (FORMAT_1.replace("\"node1\"", "7"), "expected a string"),
        ("{}\n".into(), "not an rfx record"),
    ] {
        let all = read(format!("{FORMAT_1}{damaged}{FORMAT_1}"));
        let [Ok(_), Err(said), Ok(_)] = &all[..] else { panic!("{all:?}") };
        assert!(said.starts_with("line 2: ") && said.contains(why), "{said}");
    }
    for cut in 1..FORMAT_1.trim().len() {
        let all = read([&FORMAT_1.as_bytes()[..cut], FORMAT_1.as_bytes()].concat());
        assert!(matches!(&all[..], [Err(_), Ok(record)] if *record == fixture()), "{cut}: {all:?}");
    }
    assert_eq!(read("{\"a\":[\n".repeat(2000)).len(), 101);
}

#[test]
fn no_kind_of_file_stops_it() {
    let top = std::env::temp_dir().join(format!("rfx-triage-{}", std::process::id()));
    fs::create_dir_all(top.join("deep")).unwrap();
    fs::write(top.join("deep/good"), FORMAT_1.replace("node1", "\\u001b[2J")).unwrap();
    fs::copy(top.join("deep/good"), top.join("copy")).unwrap();
    fs::write(top.join("empty\n"), "").unwrap();
    fs::write(top.join("binary"), [0x1f, 0x8b, 8, 0, 0xff]).unwrap();
    File::create(top.join("huge")).unwrap().set_len(1 << 33).unwrap();
    mknodat(CWD, top.join("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    for (target, name) in [("loop", "loop"), ("..", "deep/up"), ("/dev/zero", "zero")] {
        symlink(target, top.join(name)).unwrap();
    }
    let haul = Haul::of(&[top.clone(), top.join("missing")]);
    fs::remove_dir_all(&top).unwrap();

    let names: Vec<_> = haul.damaged.iter().flat_map(|it| it.file.rsplit('/').next()).collect();
    assert_eq!(names, ["binary", "empty\\n", "fifo", "huge", "loop", "missing", "zero"]);
    let hosts: Vec<_> = haul.records.iter().map(|record| &record.host).collect();
    assert_eq!((format!("{hosts:?}"), haul.duplicates), (r#"["\\u{1b}[2J"]"#.into(), 1));
}
