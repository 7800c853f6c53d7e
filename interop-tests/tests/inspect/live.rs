//! Captures of rfx devices, whose programs know what they sent and decided.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use rfx_interop::{Host, PATIENCE, Pair, Run, scratch_dir, workspace_dir};
use rfx_rnic::{Access, CommitMode, Config, Device, Features, QpOptions, Status, Work};

use crate::{Report, tshark};

const LENGTHS: [usize; 3] = [10, 5001, 300];
const HOLD: Duration = Duration::from_millis(150);
const REASON: u32 = 77;
const REPLY: &[u8] = b"\0\0\0\x01\xff";

/// Holds a WRITE of each length, commits two with a reply and rejects the last. Both hosts record in
/// one file.
fn record(name: &str, extensions: &str) -> PathBuf {
    let file = scratch_dir("inspect").join(format!("{name}.pcapng"));
    let _ = fs::remove_file(&file);
    let mut config = Config::default();
    (config.capture, config.extensions) =
        (Some(file.clone()), Features::parse(extensions).unwrap());
    if config.extensions.contains(Features::REFLECTION) {
        (config.commit.lone_rejects, config.commit.stage_times) = (true, true);
    }
    if config.extensions.contains(Features::DIGEST) {
        config.digest = rfx_rnic::DigestMode::On;
    }
    let Pair { a, b } = Pair::new();
    let end = |host: &Host| {
        let device = host.enter(|| Device::open(&config)).unwrap();
        let (domain, cq) = (device.protection_domain(), device.completion_queue(16).unwrap());
        (domain.queue_pair(&QpOptions::new(&cq, &cq)).unwrap(), cq, domain)
    };
    let ((sender, completions, source), (receiver, arrivals, domain)) = (end(&a), end(&b));
    let inbox = domain.allocate(8192, Access::LOCAL_WRITE | Access::REMOTE_WRITE).unwrap();
    receiver.set_commit_mode(CommitMode::Explicit).unwrap();
    b.enter(|| receiver.connect(&sender.endpoint())).unwrap();
    a.enter(|| sender.connect(&receiver.endpoint())).unwrap();
    rfx_interop::wait_until("the ends agree", || {
        [&sender, &receiver].map(|qp| qp.extensions().unwrap_or(Features::empty()))
            == [config.extensions; 2]
    });

    for (len, expected) in
        LENGTHS.into_iter().zip([Status::Success, Status::Success, Status::RemoteOperation])
    {
        let memory = source.allocate(len, Access::LOCAL_WRITE).unwrap();
        sender.post(Work::write(memory.slice(..), inbox.remote(0))).unwrap();
        let arrival = arrivals.wait_arrival(Some(PATIENCE)).unwrap();
        thread::sleep(HOLD);
        if expected == Status::Success {
            arrival.commit_with(REPLY)
        } else {
            arrival.reject(REASON)
        }
        .unwrap();
        assert_eq!(completions.wait(Some(PATIENCE)).unwrap().unwrap().status, expected);
    }
    file
}

/// Each field's values, over all frames.
fn dissect<const N: usize>(file: &Path, passes: &str, fields: [&str; N]) -> [Vec<String>; N] {
    let script = format!("-Xlua_script:{}", workspace_dir().join("packaging/rfx.lua").display());
    let rows = tshark(file, &[&script, passes], &fields);
    std::array::from_fn(|column| {
        let cells = rows.iter().flat_map(|row| row[column].split(','));
        cells.filter(|value| !value.is_empty()).map(Into::into).collect()
    })
}

#[track_caller]
fn check(file: &Path, extensions: &str) {
    let (report, features) = (Report::of(file), Features::parse(extensions).unwrap());
    let values = |kind, field: &str| {
        report.events(kind).iter().map(|event| event[field].clone()).collect::<Vec<_>>()
    };
    assert_eq!(values("message", "bytes"), LENGTHS, "{report:#?}");
    assert_eq!(values("hold", "outcome"), ["committed", "committed", "rejected"], "{report:#?}");
    assert!(
        values("hold", "seconds")
            .iter()
            .all(|seconds| seconds.as_f64() >= Some(HOLD.as_secs_f64()))
    );
    assert_eq!((report.connections().len(), report.summary("unknown_opcode")), (1, 0));
    assert_eq!(report.total("delivery_frames") > 0, features.contains(Features::DELIVERY));
    assert_eq!(report.total("digested") > 0, features.contains(Features::DIGEST));
    let reflects = features.contains(Features::REFLECTION);
    match reflects {
        true => assert_eq!(values("reject", "reason"), [REASON]),
        false => assert_eq!(values("nak", "code"), ["remote_operation"]),
    }

    for passes in ["-n", "-2"] {
        let fields = [
            "_ws.lua.error",
            "infiniband.reth.dmalen",
            "rfx.hello.mode",
            "rfx.reject.reason",
            "rfx.digest",
            "rfx.times.decided",
        ];
        let [errors, mut lengths, modes, mut reasons, digests, times] =
            dissect(file, passes, fields);
        assert_eq!(errors, [""; 0]);
        lengths.dedup();
        reasons.dedup();
        assert_eq!(lengths, LENGTHS.map(|len| len.to_string()));
        assert_eq!(modes.contains(&"2".into()), !features.is_empty());
        assert_eq!((reasons == [REASON.to_string()], !times.is_empty()), (reflects, reflects));
        assert_eq!(!digests.is_empty(), features.contains(Features::DIGEST));
    }
}

#[test]
fn holds_and_verdicts_show_under_each_extension() {
    for extensions in ["off", "reflection,digest", "on"] {
        let file = record(extensions, extensions);
        check(&file, extensions);
        let [mut replies] = dissect(&file, "-n", ["rfx.reply.data"]);
        replies.dedup();
        assert_eq!(replies, if extensions == "off" { &[][..] } else { &["00000001ff"] });
    }
}

/// What was recorded by an earlier rfx must stay readable.
#[test]
fn the_shipped_capture_shows_the_same_and_survives_snapping() {
    let file = workspace_dir().join("interop-tests/captures/rfx/extensions.pcapng");
    check(&file, "reflection,digest,delivery");
    let snapped = scratch_dir("inspect").join("snapped-extensions");
    for len in ["-s60", "-s100"] {
        Command::new("editcap").arg(len).args([&file, &snapped]).run();
        assert!(Report::of(&snapped).summary("unread") > 0);
        assert_eq!(dissect(&snapped, "-n", ["_ws.lua.error"]), [[""; 0]]);
    }
}

#[test]
fn a_lossy_stream_gives_each_message_once() {
    let Pair { a, b } = Pair::new();
    let file = scratch_dir("inspect").join("lossy.pcapng");
    // The UDP link's frames pass through the queue, which a burst overflows.
    let queue = "qdisc add dev veth0 root tbf rate 50mbit burst 4k limit 8k";
    b.command("tc").args(queue.split(' ')).run();
    let pingpong = |host: &Host, flags: &[&str]| {
        let mut command = host.rfx(flags, "ibv_rc_pingpong");
        command.args(["-g", "1", "-e", "-n", "10", "-s", "100000"]);
        command
    };
    let mut server = pingpong(&a, &["--capture", file.to_str().unwrap()]).start();
    server.wait_for_port(18515);
    pingpong(&b, &["--link", "udp"]).arg(a.ipv4().to_string()).run();
    server.wait();

    let report = Report::of(&file);
    assert!(report.total("delivery_repeats") > 0, "nothing was lost");
    assert_eq!([report.total("sends"), report.total("bytes")], [20, 2_000_000]);
    let [opcodes] = dissect(&file, "-n", ["infiniband.bth.opcode"]);
    let packets =
        opcodes.iter().filter(|opcode| ["0", "1", "2"].contains(&opcode.as_str())).count();
    // Until the ends have agreed on delivery, plain packets are lost and sent again.
    assert_eq!(packets as u64, 20 * 98 + report.total("retransmitted") - report.total("skipped"));
}
