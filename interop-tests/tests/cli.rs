//! The `rfx` command: what it hands to the program, what it says when it cannot, and the demo.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rfx_interop::{
    CProgram, Host, IFACE, Pair, Process, Run, librfx, rfx_binary, scratch_dir, wait_until,
    workspace_dir,
};

fn rfx(host: &Host, arguments: &[&str]) -> Command {
    let mut command = host.command(rfx_binary());
    command.args(arguments);
    command
}

/// Checks that `command` fails with `status`, and that rfx says `words` in its only line.
#[track_caller]
fn complains(command: &mut Command, status: i32, words: &[&str]) {
    let output = command.start().wait();
    let lines: Vec<_> = output.stderr.lines().filter(|line| line.starts_with("rfx: ")).collect();
    assert_eq!((output.status.code(), lines.len()), (Some(status), 1), "{output}");
    assert!(lines[0].contains("; "), "no remedy in {output}");
    assert!(words.iter().all(|word| lines[0].contains(word)), "{output}");
    assert!(!output.stderr.contains('\x1b'), "{output}");
}

fn empty_dir(name: &str) -> PathBuf {
    fs::remove_dir_all(scratch_dir(name)).unwrap();
    scratch_dir(name)
}

/// Copies the command to `bin` and the library to `lib`, and returns the command.
fn install(bin: &Path, lib: Option<&Path>) -> PathBuf {
    let copy = |file: PathBuf, directory: &Path| {
        fs::create_dir_all(directory).unwrap();
        // By another process, so that no fork of this one holds the copy open for writing.
        Command::new("cp").arg(file).arg(directory).run();
    };
    copy(rfx_binary(), bin);
    lib.inspect(|lib| copy(librfx(), lib));
    bin.join("rfx")
}

#[test]
fn the_program_keeps_the_pid_arguments_and_status() {
    let Pair { a, b: _b } = Pair::new();
    let mut shell = rfx(&a, &["run", "sh", "-c", "echo $$ \"$@\"; exit 3", "sh", "--help"]).start();
    let output = shell.wait();
    assert_eq!(output.stdout, format!("{} --help\n", shell.id()));
    assert_eq!((output.status.code(), &*output.stderr), (Some(3), ""));
}

#[test]
fn children_of_the_program_get_the_device() {
    let Pair { a, b: _b } = Pair::new();
    let output = a.rfx(&[], "sh").args(["-c", "cd /; ibv_devinfo | cat"]).run();
    assert!(output.stdout.contains("PORT_ACTIVE") && output.stderr.is_empty(), "{output}");
}

#[test]
fn a_program_without_verbs_is_left_alone() {
    let Pair { a, b: _b } = Pair::new();
    let script = "ls /proc/self/fd; grep -E '^(Threads|Sig[BIC])' /proc/self/status; \
                  ip -o link show veth0";
    let plain = a.command("sh").args(["-c", script]).run();
    let launched = a.rfx(&[], "sh").args(["-c", script]).run();
    assert_eq!((plain.stdout, plain.stderr), (launched.stdout, launched.stderr));
}

#[test]
fn an_ignored_sigpipe_stays_ignored() {
    let Pair { a, b: _b } = Pair::new();
    let mut ignoring = a.command("env");
    ignoring.arg("--ignore-signal=PIPE").arg(rfx_binary());
    let output = ignoring.args(["run", "sh", "-c", "kill -PIPE $$; echo alive"]).run();
    assert_eq!(output.stdout, "alive\n");
}

#[test]
fn the_device_is_listed_where_no_file_may_be_written() {
    let Pair { a, b: _b } = Pair::new();
    let output = a.rfx(&[], "sh").args(["-c", "prlimit --fsize=0 ibv_devices | cat"]).run();
    assert!(output.stdout.contains("rfx0"), "{output}");
}

#[test]
fn the_users_preload_stays_and_ours_is_added_once() {
    let Pair { a, b: _b } = Pair::new();
    let mut nested = a.rfx(&[], rfx_binary());
    nested.args(["run", "printenv", "LD_PRELOAD"]).env("LD_PRELOAD", "libm.so.6");
    let library = librfx().canonicalize().unwrap();
    assert_eq!(nested.run().stdout, format!("libm.so.6:{}\n", library.display()));
}

#[test]
fn address_sanitizer_starts_whoever_sets_its_options() {
    let Pair { a, b: _b } = Pair::new();
    let build = |name, flag| {
        let program = CProgram::new(name, &["interop-tests/tests/cli/overflow.c"]);
        program.flag("-fsanitize=address").flag(flag).build()
    };
    let (plain, with_defaults) = (build("overflow", "-O0"), build("overflow-own", "-DOWN_OPTIONS"));
    for (program, outside, script, status) in [
        (&plain, "", r#""$0""#, 1),
        (&plain, "exitcode=7", r#""$0""#, 7),
        (&plain, "", r#"ASAN_OPTIONS=exitcode=8 "$0""#, 8),
        (&with_defaults, "", r#""$0""#, 9),
        (&with_defaults, "exitcode=7", r#""$0""#, 7),
    ] {
        let mut shell = a.rfx(&[], "sh");
        let output = shell.args(["-c", script]).arg(program).env("ASAN_OPTIONS", outside);
        let output = output.start().wait();
        assert_eq!((&*output.stdout, output.status.code()), ("rfx0\n", Some(status)), "{output}");
        assert!(output.stderr.contains("heap-buffer-overflow"), "{output}");
    }
}

#[test]
fn flags_override_variables() {
    let Pair { a, b: _b } = Pair::new();
    let settings = |flags| {
        let mut command = a.rfx(flags, "printenv");
        command.args(["RFX_IFACE", "RFX_COMMIT", "RFX_LINK"]);
        command.envs([("RFX_COMMIT", "polled"), ("RFX_LINK", "packet")]).run().stdout
    };
    assert_eq!(settings(&[]), "veth0\npolled\npacket\n");
    assert_eq!(settings(&["--commit", "off", "--link", "xdp"]), "veth0\noff\nxdp\n");
    a.rfx(&[], "true").envs([("RFX_IFACE", ""), ("RFX_COMMIT", "")]).run();
}

#[test]
fn env_does_what_run_does_and_quotes_its_values() {
    let Pair { a, b: _b } = Pair::new();
    let hostile = "'$(false)\"`x`";
    a.ip(&format!("link add {hostile} address 02:00:00:00:00:77 type veth"));
    let script = r#"eval "$("$0" env --iface "$1")"; printenv RFX_IFACE; ibv_devices"#;
    let output = a.command("sh").args(["-ec", script]).arg(rfx_binary()).arg(hostile).run();
    assert_eq!(output.stdout.lines().next(), Some(hostile));
    assert!(output.stdout.contains("000000fffe000077") && output.stderr.is_empty(), "{output}");
}

#[test]
fn the_library_is_found_in_an_installed_layout() {
    let Pair { a, b: _b } = Pair::new();
    let prefix = empty_dir("prefix");
    let run = |rfx: PathBuf| {
        let mut command = a.command(rfx);
        command.args(["run", "ibv_devices"]);
        command
    };
    complains(&mut run(install(&prefix.join("bin"), None)), 125, &["librfx.so"]);
    let installed = install(&prefix.join("bin"), Some(&prefix.join("lib")));
    assert!(run(installed).run().stdout.contains("rfx0"));

    let spaced = prefix.join("a space");
    complains(&mut run(install(&spaced, Some(&spaced))), 125, &["LD_PRELOAD", "a space"]);
    fs::remove_dir_all(prefix).unwrap();
}

#[test]
fn a_program_that_cannot_run_gives_the_shells_status() {
    let Pair { a, b: _b } = Pair::new();
    complains(&mut a.rfx(&[], "no-such\x1b[2Jprogram"), 127, &["no-such"]);
    complains(&mut a.rfx(&[], "/etc/passwd"), 126, &["/etc/passwd"]);
}

#[test]
fn a_missing_interface_is_named_with_those_that_exist() {
    let Pair { a, b: _b } = Pair::new();
    complains(&mut a.rfx(&["--iface", "eth\x1b9"], "true"), 125, &["no interface", IFACE]);
    let mut loopback = a.rfx(&["--iface", "lo", "--link", "packet"], "ibv_devinfo");
    complains(&mut loopback, 1, &["not Ethernet", "--link udp"]);
    let unplugged = Host::new(3);
    unplugged.ip("link set lo down");
    complains(&mut unplugged.rfx(&[], "true"), 125, &["--iface"]);
    let mut later = a.rfx(&[], "env");
    complains(later.args(["RFX_IFACE=gone0", "ibv_devinfo"]), 1, &["gone0", IFACE]);
}

#[test]
fn bad_settings_are_refused() {
    let Pair { a, b: _b } = Pair::new();
    complains(a.rfx(&[], "true").env("RFX_HOLD_LIMIT_MS", "soon"), 125, &["RFX_HOLD_LIMIT_MS"]);
    for flags in [["--commit", "explicit"], ["--link", "carrier-pigeon"]] {
        let output = a.rfx(&flags, "true").start().wait();
        assert!(output.status.code() == Some(2) && output.stderr.contains("possible"), "{output}");
    }
    let mut unwritable = a.rfx(&[], "ibv_devinfo");
    complains(unwritable.env("RFX_COUNTERS", "/proc/none/x"), 0, &["RFX_COUNTERS"]);
}

/// Root, but without the capabilities that matter.
fn unprivileged(host: &Host, arguments: &[&str]) -> Command {
    let mut command = host.command("setpriv");
    command.args(["--bounding-set=-all,+dac_override", "--inh-caps=-all"]);
    command.arg(rfx_binary()).args(arguments);
    command
}

#[test]
fn a_missing_privilege_is_named() {
    let Pair { a, b: _b } = Pair::new();
    let mut packet = unprivileged(&a, &["run", "--link", "packet", "ibv_devinfo"]);
    complains(&mut packet, 1, &["CAP_NET_RAW", IFACE]);
    let mut insisting = unprivileged(&a, &["run", "--link", "xdp", "ibv_devinfo"]);
    complains(&mut insisting, 1, &["CAP_BPF", IFACE]);
    assert!(unprivileged(&a, &["run", "ibv_devices"]).run().stdout.contains("rfx0"));
}

#[test]
fn another_xdp_program_is_named() {
    let Pair { a, b: _b } = Pair::new();
    let squatter = CProgram::new("squatter", &["interop-tests/tests/cli/squatter.c"]).build();
    let mut squatter = a.command(squatter).arg(IFACE).start();
    squatter.wait_for_line("attached");
    let mut insisting = a.rfx(&["--link", "xdp"], "ibv_devinfo");
    complains(&mut insisting, 1, &["another XDP program", "squatter"]);
    complains(&mut a.rfx(&[], "ibv_devinfo"), 0, &["udp link", "another XDP program", "squatter"]);
    squatter.succeed();
}

#[test]
fn a_kernel_device_on_the_same_interface_is_named() {
    let Pair { a, b: _b } = Pair::new();
    let script = r#"mount -t tmpfs none /sys/class; cd /sys/class
        mkdir -p infiniband_verbs/uverbs0 infiniband/rxe0/ports/1/gid_attrs/ndevs
        echo rxe0 >infiniband_verbs/uverbs0/ibdev; echo "$1" >infiniband/rxe0/ports/1/gid_attrs/ndevs/0
        exec "$0" run ibv_devinfo"#;
    let devinfo = |interface| {
        let mut command = a.command("sh");
        command.args(["-ec", script]).arg(rfx_binary()).arg(interface);
        command
    };
    assert!(!devinfo("eth7").run().stderr.contains("rfx:"));
    complains(&mut devinfo(IFACE), 0, &["rxe0", IFACE]);
}

#[test]
fn an_unknown_libibverbs_is_refused_by_name() {
    let Pair { a, b: _b } = Pair::new();
    let future = CProgram::new("future-verbs.so", &["interop-tests/tests/cli/future_verbs.c"]);
    let future = future.flag("-shared").flag("-fPIC").flag("-Wl,-soname,libibverbs.so.1");
    let versions = workspace_dir().join("interop-tests/tests/cli/future_verbs.map");
    let future =
        future.flag(format!("-Wl,--as-needed,--version-script={}", versions.display())).build();
    let mut command = a.rfx(&[], "env");
    let preload = format!("LD_PRELOAD={}:{}", future.display(), librfx().display());
    complains(command.args([&preload, "true"]), 0, &["IBVERBS_PRIVATE_99", "36 to 65"]);
}

#[test]
fn the_demo_shows_three_outcomes() {
    let host = Host::new(1);
    let output = rfx(&host, &["demo"]).run();
    assert!(output.stderr.is_empty() && !output.stdout.contains('\x1b'), "{output}");
    assert!(
        output.stdout.contains("usec/iter") && output.stdout.contains("link is AF_XDP"),
        "{output}"
    );

    let marks = ["IBV_WC_SUCCESS", "IBV_WC_REM_OP_ERR", "looks", "commits", "rejects"];
    let timeline = output.stdout.lines().filter(|line| line.contains(" ms  "));
    let events: Vec<_> =
        timeline.filter_map(|line| marks.into_iter().find(|mark| line.contains(mark))).collect();
    let plain = ["IBV_WC_SUCCESS", "looks"];
    let committed = ["looks", "commits", "IBV_WC_SUCCESS"];
    let rejected = ["looks", "rejects", "IBV_WC_REM_OP_ERR"];
    assert_eq!(events, [&plain[..], &committed, &rejected].concat(), "{output}");
    assert_eq!(host.ip("-o link show").lines().count(), 1, "more than the loopback is left");
}

/// Starts a demo that stays in its ping-pong, and returns it with the ids of its two children.
fn stalled_demo(host: &Host) -> (Process, Vec<String>) {
    let directory = empty_dir("slow-pingpong");
    let script = "#!/bin/sh\nPATH=${PATH#*:} exec ibv_rc_pingpong \"$@\" -n 100000000\n";
    let write = "printf %s \"$1\" >\"$0\"; chmod +x \"$0\"";
    Command::new("sh").args(["-c", write]).arg(directory.join("ibv_rc_pingpong")).arg(script).run();
    let path = format!("{}:{}", directory.display(), std::env::var("PATH").unwrap());
    let demo = rfx(host, &["demo"]).env("PATH", path).start();

    let pingpongs = || -> Vec<String> {
        let parent = format!("PPid:\t{}\n", demo.id());
        let processes = fs::read_dir("/proc").unwrap().flatten();
        let ours = processes.filter(|process| {
            let status = fs::read_to_string(process.path().join("status")).unwrap_or_default();
            status.contains(&parent) && status.starts_with("Name:\tibv_rc_pingpong")
        });
        ours.map(|process| process.file_name().into_string().unwrap()).collect()
    };
    wait_until("both ping-pongs run", || pingpongs().len() == 2);
    let children = pingpongs();
    (demo, children)
}

/// The children are all that could keep the demo's namespaces alive.
#[test]
fn an_interrupted_demo_leaves_nothing_behind() {
    let host = Host::new(1);
    for signal in [libc::SIGINT, libc::SIGKILL] {
        let (mut demo, children) = stalled_demo(&host);
        demo.signal(signal);
        assert_eq!(demo.wait().status.signal(), Some(signal));
        wait_until("the ping-pongs are gone", || {
            children.iter().all(|id| fs::read_link(format!("/proc/{id}/ns/net")).is_err())
        });
        assert_eq!(host.ip("-o link show").lines().count(), 1);
    }
}
