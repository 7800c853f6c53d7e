//! `rfx run --capture`, as tshark reads it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use rfx_interop::{CounterFile, Host, Output, Pair, Process, Run, scratch_dir, wait_until};

fn fresh(name: &str) -> PathBuf {
    let path = scratch_dir("capture").join(name);
    let _ = fs::remove_file(&path);
    path
}

fn pingpong(host: &Host, file: &Path, flags: &[&str], arguments: &str) -> Command {
    let flags = [&["--capture", file.to_str().unwrap()], flags].concat();
    let mut command = host.rfx(&flags, "ibv_rc_pingpong");
    command.args(["-g", "1", "-e"]).args(arguments.split(' ')).env("RFX_EXTENSIONS", "off");
    command
}

fn serve(command: &mut Command) -> Process {
    let mut server = command.start();
    server.wait_for_port(18515);
    server
}

/// A line for each frame: its link, direction (1 is in, 2 is out) and opcode.
fn tshark(file: &Path) -> Output {
    let fields = ["frame.interface_name", "frame.packet_flags_direction", "infiniband.bth.opcode"];
    let mut command = Command::new("tshark");
    command.arg("-nr").arg(file).args(["-Tfields", "-Eseparator=/s"]);
    command.args(fields.map(|field| format!("-e{field}"))).start().wait()
}

#[track_caller]
fn frames(file: &Path) -> Vec<String> {
    let output = tshark(file);
    assert!(output.status.success(), "{output}");
    output.stdout.lines().map(|line| line.replace("0x0000000", "")).collect()
}

fn count(frames: &[String], prefix: &str) -> u64 {
    frames.iter().filter(|frame| frame.starts_with(prefix)).count() as u64
}

#[test]
fn every_frame_of_either_link_is_there_at_exit() {
    let Pair { a, b } = Pair::new();
    let (ours, theirs, counters) = (fresh("xdp"), fresh("packet"), CounterFile::new("a"));
    let mut server =
        serve(pingpong(&a, &ours, &[], "-n 50 -s 64").env("RFX_COUNTERS", counters.path()));
    pingpong(&b, &theirs, &["--link", "packet"], "-n 50 -s 64 192.0.2.1").run();
    assert_eq!(server.succeed().stderr, "");

    let (counters, xdp, packet) = (counters.totals(), frames(&ours), frames(&theirs));
    // The counters are written just before the device closes, and its last frames can follow.
    assert!(count(&xdp, "xdp 1") >= counters["xdp_rx_frames"]);
    assert!(count(&xdp, "xdp 2") >= counters["xdp_tx_frames"]);
    assert!(count(&xdp, "xdp 1") <= count(&packet, "packet 2"));
    assert!(count(&packet, "packet 1") <= count(&xdp, "xdp 2"));
    assert!(count(&xdp, "xdp 2 4") >= 50 && count(&packet, "packet 1 4") >= 50, "{packet:?}");
    assert!(count(&xdp, "xdp 1 4") >= 50 && count(&packet, "packet 2 4") >= 50, "{packet:?}");
    assert_eq!(fs::metadata(ours).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn forked_processes_share_a_file_whatever_their_directory() {
    let Pair { a, b: _b } = Pair::new();
    let file = fresh("shared");
    let script = "cd /; ibv_rc_pingpong $0 & until ss -ltn | grep -q 18515; do sleep 0.01; done; \
                  ibv_rc_pingpong $0 192.0.2.1; wait";
    let mut shell = a.rfx(&["--capture", "shared"], "sh");
    shell.args(["-ec", script, "-g 1 -e -n 200 -s 64"]).env("RFX_EXTENSIONS", "off");
    shell.current_dir(file.parent().unwrap()).run();
    let frames = frames(&file);
    assert_eq!(frames[0], "local 2 4");
    assert!(count(&frames, "local 1 4") >= 400 && count(&frames, "local 2 4") >= 400);

    a.rfx(&["--capture", file.to_str().unwrap()], "true").run();
    assert_eq!(self::frames(&file), [""; 0], "the flag starts afresh");
}

#[test]
fn a_killed_writer_leaves_a_file_that_others_can_read_and_continue() {
    let Pair { a, b } = Pair::new();
    let file = fresh("killed");
    let mut server = serve(&mut pingpong(&a, &file, &[], "-n 100000"));
    let client = pingpong(&b, &fresh("survivor"), &[], "-n 100000 192.0.2.1").start();
    wait_until("frames are recorded", || fs::metadata(&file).unwrap().len() > 100_000);
    server.kill();
    drop(client);
    let before = tshark(&file).stdout.lines().count();
    assert!(before > 80, "{before} frames");

    // What a kill in the middle of a write leaves, should this one not have.
    let mut torn = File::options().append(true).open(&file).unwrap();
    if !torn.metadata().unwrap().len().is_multiple_of(4096) {
        torn.write_all(&[6, 0, 0, 0, 0, 0x20, 0, 0]).unwrap();
        torn.set_len(torn.metadata().unwrap().len().next_multiple_of(4096)).unwrap();
    }
    let one = ["-g", "1", "-n", "1", "-s", "8"];
    let mut server = serve(a.rfx(&[], "ibv_rc_pingpong").args(one).env("RFX_CAPTURE", &file));
    b.rfx(&[], "ibv_rc_pingpong").args(one).arg("192.0.2.1").run();
    server.succeed();
    assert!(frames(&file).len() >= before + 3);
}

#[test]
fn the_limit_ends_the_capture_and_not_the_program() {
    let Pair { a, b } = Pair::new();
    let (file, limit) = (fresh("limited"), ["--capture-limit", "1"]);
    let mut server = serve(&mut pingpong(&a, &file, &limit, "-n 200"));
    let client = pingpong(&b, &file, &limit, "-n 200 192.0.2.1").run();
    for stderr in [client.stderr, server.succeed().stderr] {
        assert!(stderr.contains("limit of 1 MiB; raise it with --capture-limit"), "{stderr}");
    }
    assert!((900_000..=1 << 20).contains(&fs::metadata(&file).unwrap().len()));
    assert!(frames(&file).len() > 700);
}

#[test]
fn a_capture_that_is_already_past_the_kernels_limit_does_not_end_the_program() {
    let Pair { a, b } = Pair::new();
    let file = fresh("rlimit");
    let mut server = serve(&mut pingpong(&a, &file, &[], "-n 400"));
    pingpong(&b, &fresh("unlimited"), &[], "-n 400 192.0.2.1").run();
    server.succeed();
    let len = fs::metadata(&file).unwrap().len();

    let (one, mut limited) = (["-g", "1", "-n", "1"], a.rfx(&[], "prlimit"));
    limited.args([&format!("--fsize={}", len - 1), "ibv_rc_pingpong"]).args(one);
    let mut server = serve(limited.env("RFX_CAPTURE", &file).env("RFX_COUNTERS", &file));
    b.rfx(&[], "ibv_rc_pingpong").args(one).arg("192.0.2.1").run();
    assert!(server.succeed().stderr.contains("ends early"));
    assert_eq!(fs::metadata(&file).unwrap().len(), len);

    let mut tiny = a.rfx(&[], "prlimit");
    let output = tiny.args(["--fsize=100000", "ibv_rc_pingpong"]).start().wait();
    assert!(output.status.code() == Some(1) && output.stderr.contains("ulimit -f"), "{output}");
}

#[test]
fn nothing_but_a_capture_is_overwritten() {
    let Pair { a, b: _b } = Pair::new();
    let (notes, link) = (fresh("notes"), fresh("link"));
    fs::write(&notes, "precious").unwrap();
    symlink(&notes, &link).unwrap();
    let open = fresh("open");
    File::create(&open).unwrap().set_permissions(fs::Permissions::from_mode(0o644)).unwrap();
    let cases = [
        (open, "other users"),
        (notes.clone(), "something other"),
        (link, "symbolic link"),
        ("/dev/null".into(), "not a regular file"),
        (notes.with_file_name("no/such"), "No such file"),
    ];
    for (file, cause) in cases {
        let output = a.rfx(&["--capture", file.to_str().unwrap()], "true").start().wait();
        assert!(output.status.code() == Some(125) && output.stderr.contains(cause), "{output}");
    }
    assert_eq!(fs::read_to_string(notes).unwrap(), "precious");
}
