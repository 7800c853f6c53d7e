//! The provider's behaviour, as C programs see it. The scenarios are in `verbs/`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use rfx_interop::{
    CProgram, Host, IFACE, Link, Output, Pair, Run, librfx, scratch_dir, wait_until,
};

fn scenarios() -> PathBuf {
    let sources = [
        "rig",
        "objects",
        "events",
        "transfers",
        "commits",
        "forks",
        "descriptors",
        "leaving",
        "services",
        "xrc",
        "extended",
        "regions",
        "unmapping",
        "faults",
        "staging",
        "chunks",
        "congestion",
        "reflection",
        "floor",
        "ordering",
    ]
    .map(|name| format!("interop-tests/tests/verbs/{name}.c"));
    CProgram::new("scenarios", &sources.each_ref().map(String::as_str)).with_rfxdv().build()
}

fn play(name: &str, requester: &Host, responder: &Host) -> Output {
    play_with(&[], name, requester, responder)
}

fn play_with(flags: &[&str], name: &str, requester: &Host, responder: &Host) -> Output {
    let mut command = requester.rfx(flags, scenarios());
    command.args([name, &responder.namespace_path()]);
    command.start().patience(Duration::from_secs(240)).succeed()
}

macro_rules! silent_scenarios {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let Pair { a, b } = Pair::new();
            let output = play(stringify!($name), &a, &b);
            assert_eq!((&*output.stdout, &*output.stderr), ("", ""));
        }
    )*};
}

silent_scenarios! {
    queries advertised_limits advertised_counts unsupported_features bad_memory objects_in_use
    contexts_share_the_device another_vendors_objects

    shared_channel channel_closed_by_the_program destroy_waits_for_acks cq_overrun
    arming_a_queue_with_entries arming_after_messages
    no_event_outlives_its_object solicited_only connection_events forked_child
    cancelled_thread no_verb_is_a_cancellation_point exit_in_a_signal_handler a_child_holds_nothing
    descriptors_closed descriptors_closed_amid_calls descriptors_closed_by_a_child
    ranges_are_closed_as_asked exit_at_once_in_a_signal_handler exit_inside_the_allocator

    every_operation every_operation_over_ipv6 lists full_queues_and_flushes remote_access_errors
    atomic_buffers local_access_errors bad_receives retries_run_out out_of_sequence no_allocation_per_message

    datagrams multicast shared_receives xrc_domains xrc_between_hosts
    long_datagrams srq_in_another_domain timestamps_are_stable_and_ordered
    built_requests all_or_nothing built_datagrams timestamps parent_domains
    offset_regions reregistration on_demand windows device_memory

    memory_taken_away memory_taken_away_in_a_sandbox memory_that_stays unmapping_amid_writes
    hooks_of_ucx_come_first hooks_of_ucx_come_later hooks_of_ucx_in_import_tables
    hooks_of_open_mpi_come_and_go own_faults blocked_faults fatal_faults

    commit_settings polled explicit commit_then_exit_at_once poll_then_exit dying_commits_nothing
    verdicts_in_any_order named_counters reflection_settings lone_rejects required_commits
    replies

    staged shadow_outlives_failure digests

    bad_transfers

    congestion_settings rate_limit
}

/// For each way of waiting, the scenario prints how many of 200 requests completed first.
fn requests_complete_before_their_replies(extensions: &str) {
    let Pair { a, b } = Pair::new();
    let output = play_with(&["--extensions", extensions], "completion_order", &a, &b);
    assert_eq!(Vec::from_iter(output.stdout.lines()), ["200"; 4]);
}

#[test]
fn a_request_completes_before_its_reply_between_rfx_devices() {
    requests_complete_before_their_replies("on");
}

#[test]
fn a_request_completes_before_its_reply_with_standard_frames() {
    requests_complete_before_their_replies("off");
}

#[test]
fn a_forked_child_is_told_to_open_the_device_again() {
    let Pair { a, b } = Pair::new();
    let stderr = play("forks_amid_threads", &a, &b).stderr;
    let explained = |line: &str| line.starts_with("rfx: ") && line.ends_with("again after a fork");
    assert!(!stderr.is_empty() && stderr.lines().all(explained), "{stderr}");
}

#[test]
fn required_digests_that_are_not_offered_fail_the_send_and_are_explained() {
    let Pair { a, b } = Pair::new();
    let stderr = play_with(&["--extensions", "reflection"], "digests_missing", &a, &b).stderr;
    assert!(stderr.contains("requires digests"), "{stderr}");
}

#[test]
fn where_hooks_are_forbidden_only_on_demand_memory_is_registered_and_that_is_said_once() {
    let Pair { a, b } = Pair::new();
    let stderr = play("hooks_forbidden", &a, &b).stderr;
    assert!(stderr.lines().count() == 1 && stderr.contains("may not change"), "{stderr}");
}

#[test]
fn no_call_lowers_what_the_operator_requires() {
    let Pair { a, b } = Pair::new();
    play_with(&["--require-commit=explicit"], "commit_floor", &a, &b);
    play_with(&["--digest", "required"], "digest_floor", &a, &b);
}

#[test]
fn an_xrc_domain_spans_the_processes_of_a_host() {
    let Pair { a, .. } = &Pair::new();
    for name in ["xrc_across_processes", "xrc_target_of_another_process"] {
        assert_eq!(play(name, a, a).stderr, "");
    }
}

#[test]
fn an_xrc_target_waits_for_a_stopped_process_and_fails_without_it() {
    let Pair { a, .. } = &Pair::new();
    let mut command = a.rfx(&[], scenarios());
    command.args(["xrc_queue_stops_and_leaves", &a.namespace_path()]);
    command.env("RFX_HOLD_LIMIT_MS", "500").run();
}

#[test]
fn an_xrc_domain_belongs_to_one_device() {
    let Pair { a, b } = Pair::new();
    let c = Host::new(3);
    c.plug_into(&a, "second", Link::default());
    a.ip("link set second up");
    c.configure(IFACE);
    a.wait_for_link("second");
    play_with(&["--iface", IFACE, "--iface", "second"], "xrc_domains_of_two_devices", &a, &b);
}

#[test]
fn on_one_host_and_on_the_packet_link() {
    let Pair { a, b } = Pair::new();
    for name in
        ["every_operation", "commit_then_exit_at_once", "poll_then_exit", "dying_commits_nothing"]
    {
        play(name, &a, &a);
        a.rfx(&["--link", "packet"], scenarios()).args([name, &b.namespace_path()]).run();
    }
}

/// With `STACK_KIB`, both sides do everything on a thread with such a stack, from opening the device on.
#[test]
fn a_stack_of_64_kib_is_enough_on_every_link() {
    let Pair { a, b } = Pair::new();
    let links = [("xdp", &b), ("packet", &b), ("udp", &b), ("auto", &a)];
    for (link, responder) in links {
        for name in ["every_operation", "digests", "remote_access_errors"] {
            let mut command = a.rfx(&["--link", link], scenarios());
            command.args([name, &responder.namespace_path()]).env("STACK_KIB", "64").run();
        }
    }
}

#[test]
fn closing_descriptors_spares_those_of_every_link_and_of_the_capture() {
    let Pair { a, b } = Pair::new();
    let capture = scratch_dir("captures").join("descriptors.pcapng");
    let flags = ["--link", "packet", "--capture", capture.to_str().unwrap()];
    for responder in [&a, &b] {
        assert_eq!(play_with(&flags, "descriptors_closed", &a, responder).stderr, "");
        assert!(capture.metadata().unwrap().len() > 2 << 20);
    }
}

/// Each is tried a few times, since the ACK waits only while neither side has lost its core.
#[test]
fn the_last_message_is_acknowledged_however_the_receiver_leaves() {
    let ways = "exit _exit _Exit quick_exit handler daemon execl execlp execle execv execvp execve \
                execvpe fexecve abort assert raise kill sigqueue pthread_kill sys_exit_group \
                sys_execve sys_kill sys_tgkill";
    let Pair { a, b } = Pair::new();
    for way in ways.split(' ') {
        for (flags, responder) in [(&[][..], &b), (&["--extensions", "off"], &b), (&[], &a)] {
            let arguments = ["leaving", &responder.namespace_path()];
            a.rfx(flags, scenarios()).args(arguments).env("WAY", way).run();
        }
    }
}

#[test]
fn no_ack_waits_in_a_program_with_the_runtime_of_go() {
    let sources = ["interop-tests/tests/verbs/rig.c", "interop-tests/tests/verbs/leaving.c"];
    let like_go = CProgram::new("like-go", &sources).flag("-Wl,--defsym=_cgo_topofstack=main");
    let like_go = like_go.flag("-rdynamic").with_rfxdv().build();
    let Pair { a, b } = Pair::new();
    for _ in 0..10 {
        a.rfx(&[], &like_go).args(["leaving", &b.namespace_path()]).env("WAY", "unseen").run();
    }
}

#[test]
fn illegal_transitions_are_refused_and_explained() {
    let Pair { a, b } = Pair::new();
    let stderr = play("illegal_transitions", &a, &b).stderr;
    assert!(stderr.lines().all(|line| line.starts_with("rfx: ")), "{stderr}");
    assert!(stderr.contains("-g 1") && stderr.contains("path MTU of 4096"), "{stderr}");
}

#[test]
fn a_second_copy_of_the_library_reaches_the_first() {
    let Pair { a, b } = Pair::new();
    let copy = scratch_dir("second-copy").join("librfx.so");
    std::fs::copy(librfx(), &copy).unwrap();
    let arguments = ["second_copy_of_the_library", &b.namespace_path()];
    a.rfx(&[], scenarios()).args(arguments).env("SECOND_COPY", copy).run();
}

/// The scenario prints how many of its 1024 chunks are missing after each round.
#[test]
fn a_uc_transfer_is_repaired_and_with_a_rate_limit_mostly_arrives_at_once() {
    let Pair { a, b } = Pair::new();
    let rounds = |kbps: &str| -> Vec<u32> {
        let mut command = a.rfx(&[], scenarios());
        command.args(["repaired_transfer", &b.namespace_path()]).env("RFX_RATE_LIMIT_KBPS", kbps);
        command.run().stdout.lines().map(|missing| missing.parse().unwrap()).collect()
    };
    let (unlimited, limited) = (rounds(""), rounds("400000"));
    println!("missing after each round: {unlimited:?} unlimited, {limited:?} limited");
    assert_eq!((unlimited.last(), limited.last()), (Some(&0), Some(&0)));
    assert!(limited[0] < 512, "{limited:?}");
}

#[test]
fn largest_message() {
    let Pair { a, b } = Pair::with(Link { mtu: 4200, ..Link::default() });
    play("largest_message", &a, &b);
}

#[test]
fn an_expired_hold_is_explained() {
    let Pair { a, b } = Pair::new();
    let stderr = play("hold_expires", &a, &b).stderr;
    let lines: Vec<_> = stderr.lines().collect();
    assert_eq!(lines.len(), 2, "{stderr}");
    assert!(lines.iter().all(|line| line.starts_with("rfx: ")), "{stderr}");
    assert!(lines[0].contains("poll") && lines[1].contains("rfxdv_commit"), "{stderr}");
}

#[test]
fn a_deadlock_in_polled_mode_is_diagnosed() {
    let Pair { a, b } = Pair::new();
    let stderr = play("each_awaits_its_own_send", &a, &b).stderr;
    assert!(stderr.starts_with("rfx: ") && stderr.contains("deadlock"), "{stderr}");
}

#[test]
fn the_c_example_commits_and_rejects() {
    let example = CProgram::new("commit", &["provider/verbs/examples/commit.c"]);
    let example = example.with_rfxdv().build();
    let Pair { a, b } = Pair::new();
    let mut receiver = a.rfx(&[], &example).start();
    receiver.wait_for_port(18516);
    let sender = b.rfx(&[], &example).arg(a.ipv4().to_string()).run();
    assert_eq!(sender.stdout, "2: success\n4: success\n7: remote operation error\n");
    assert_eq!(receiver.succeed().stdout, "2: committed\n4: committed\n7: rejected\n");

    let unlaunched = a.command(&example).start().wait();
    assert!(unlaunched.stderr.contains("no rfx device"), "{unlaunched}");
}

/// AF_XDP bypasses the taps of both end hosts, so the capture is made on a bridge between them.
#[test]
fn tshark_decodes_every_operation_and_nak() {
    let [a, b, switch] = [1, 2, 3].map(Host::new);
    switch.ip("link add bridge0 up type bridge");
    for (host, port) in [(&a, "port1"), (&b, "port2")] {
        host.plug_into(&switch, port, Link::default());
        switch.ip(&format!("link set {port} master bridge0 up"));
        host.configure(rfx_interop::IFACE);
        host.wait_for_link(rfx_interop::IFACE);
    }

    let capture = scratch_dir("captures").join("operations.pcapng");
    // Written through a descriptor, since dumpcap gives up the right to open other users' files.
    let script = "exec dumpcap -q -i port1 -f 'udp port 4791' -B 32 -w - >\"$0\"";
    let mut dumpcap = switch.command("sh").args(["-c", script]).arg(&capture).start();
    dumpcap.wait_for_error_line("File: ");

    let traffic = ["every_operation", "every_operation_over_ipv6", "remote_access_errors"];
    let naks = ["bad_receives", "retries_run_out", "out_of_sequence", "explicit"];
    for scenario in [&traffic[..], &naks].concat() {
        play_with(&["--extensions", "off"], scenario, &a, &b);
    }

    let tshark = |filter: &str, field: &str| -> BTreeSet<String> {
        let mut tshark = switch.command("tshark");
        // The guess that a SEND carries RPC throws on any payload shorter than an RPC header.
        tshark.args(["--disable-protocol", "rpcordma", "-o", "ip.check_checksum:TRUE"]);
        // The ICRC takes the place of the UDP checksum, as it does with rxe.
        tshark.args(["-o", "udp.ignore_ipv6_zero_checksum:TRUE"]);
        tshark.args(["-Tfields", "-e", field, "-Y", filter, "-r"]).arg(&capture);
        tshark.start().wait().stdout.lines().map(str::to_owned).collect()
    };
    let numbers = |range: std::ops::RangeInclusive<u8>| range.map(|n| n.to_string()).collect();

    // The last scenario ends by making a second queue pair send this NAK.
    wait_until("the capture is complete", || {
        tshark("infiniband.aeth.syndrome.error_code == 3", "infiniband.bth.destqp").len() == 2
    });
    dumpcap.signal(libc::SIGINT);
    dumpcap.succeed();

    let faults = "!infiniband || _ws.malformed || _ws.expert.severity >= warning";
    assert_eq!(tshark(faults, "frame.number"), BTreeSet::new(), "in {}", capture.display());
    for family in ["ip", "ipv6"] {
        let standard =
            format!("{family} && infiniband.bth.destqp != 1 && infiniband.bth.opcode < 192");
        assert_eq!(tshark(&standard, "infiniband.bth.opcode"), numbers(0..=20), "over {family}");
    }
    let (kind, code) = ("infiniband.aeth.syndrome.opcode", "infiniband.aeth.syndrome.error_code");
    assert_eq!(tshark(kind, kind), ["0", "1", "3"].map(str::to_owned).into());
    assert_eq!(tshark(code, code), numbers(0..=3));
}

/// UCX replaces the allocator in the import table, and would miss an address kept in a register.
#[cfg(target_arch = "x86_64")]
#[test]
fn the_allocator_is_looked_up_for_each_call() {
    let mut objdump = std::process::Command::new("objdump");
    let code = objdump.args(["-d", "--no-show-raw-insn"]).arg(librfx()).start().succeed().stdout;
    for name in ["<malloc@GLIBC", "<realloc@GLIBC", "<free@GLIBC"] {
        let uses: Vec<_> = code.lines().filter(|line| line.contains(name)).collect();
        assert!(!uses.is_empty(), "nothing refers to {name}");
        for line in uses {
            assert!(line.contains("\tcall") || line.contains("\tjmp"), "{line}");
        }
    }
}
