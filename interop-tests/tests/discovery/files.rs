//! sysfs and `/dev`, through shells, coreutils, and the libraries of C, C++ and Python.

use std::process::Command;

use rfx_interop::{CProgram, Pair, Run, rfx_binary, scratch_dir};

use crate::{sh, source};

const HOME: &str = "/sys/devices/virtual/infiniband/rfx0";

#[test]
fn a_shell_lists_reads_and_enters() {
    let Pair { a, b: _b } = Pair::new();
    for (script, expected) in [
        (
            "echo /sys/class/infini*/*",
            "/sys/class/infiniband/rfx0 /sys/class/infiniband_verbs/abi_version /sys/class/infiniband_verbs/uverbs-rfx0",
        ),
        ("ls /dev/infiniband; test -c /dev/infiniband/uverbs-rfx0", "rdma_cm\nuverbs-rfx0"),
        ("cd /sys/class; ls | grep -c infini; cat infiniband/*/ports/1/state", "2\n4: ACTIVE"),
        (
            "cd /sys/class/infiniband/rfx0/ports/1; cat gids/1 gid_attrs/*/1 ../../node_guid",
            "0000:0000:0000:0000:0000:ffff:c000:0201\nveth0\nRoCE v2\n0000:00ff:fe00:0001",
        ),
        (
            "cd /sys/class/infiniband/rfx0; /bin/pwd; bash -c 'pwd -P; cd -P ../..; pwd'",
            &format!("{HOME}\n{HOME}\n/sys/devices/virtual"),
        ),
        (
            "cd /sys/class/infiniband/rfx0/device/net; ls; cat veth0/address",
            "veth0\n02:00:00:00:00:01",
        ),
        ("realpath /sys/class/infiniband/rfx0", HOME),
        ("ls -lR /sys/class/infiniband/rfx0/ /dev/infiniband | grep -c '^c'", "2"),
        ("find /sys/class/infiniband/rfx0/ -name state -execdir cat {} +", "4: ACTIVE"),
        (
            "find /sys/devices/virtual /dev -maxdepth 2 -name 'rfx0' -o -name rdma_cm",
            &format!("{HOME}\n/dev/infiniband/rdma_cm"),
        ),
        ("grep -r c000:0201 /sys/class/infiniband/rfx0/ports/1/gids -l | wc -l", "2"),
        ("cat /sys/class/infiniband 2>/dev/null || echo refused", "refused"),
        ("uniq /sys/class/infiniband/rfx0/node_type", "1: CA"),
        ("f=$(mktemp); cp /sys/class/infiniband/rfx0/node_type $f; cat $f; rm $f", "1: CA"),
        ("prlimit --fsize=0 cat /sys/class/infiniband/rfx0/node_type", "1: CA"),
    ] {
        assert_eq!(sh(&a, script), format!("{expected}\n"), "{script}");
    }
}

#[test]
fn each_interface_has_its_device() {
    let Pair { a, b: _b } = Pair::new();
    let script = "cd /sys/class/infiniband; echo */device/net/*; rdma link | cut -d' ' -f2,8";
    let output = a.rfx(&["--iface", "veth0,lo"], "sh").args(["-ec", script]).run();
    assert_eq!(
        output.stdout,
        "rfx0/device/net/veth0 rfx1/device/net/lo\nrfx0/1 veth0\nrfx1/1 lo\n"
    );
}

/// The directories of a kernel that has the device `mlx5_0`.
#[test]
fn the_kernels_entries_stay_beside_ours() {
    let Pair { a, b: _b } = Pair::new();
    let script = r#"mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_0
        echo theirs >/sys/class/infiniband/mlx5_0/node_desc
        "$0" run sh -ec 'cd /sys/class/infiniband; grep . */node_desc; cd mlx5_0; cat node_desc
            ls /sys/class; find /sys/class/infiniband -name node_desc'"#;
    let output = a.command("sh").args(["-ec", script]).arg(rfx_binary()).run();
    let expected = "mlx5_0/node_desc:theirs\nrfx0/node_desc:rfx\ntheirs\ninfiniband\n\
                    infiniband_verbs\n/sys/class/infiniband/mlx5_0/node_desc\n";
    assert_eq!(output.stdout, expected);
}

#[test]
fn entering_a_directory_leaves_nothing_behind() {
    let Pair { a, b: _b } = Pair::new();
    let script = r#"mount -t tmpfs none /dev/shm
        "$0" run sh -ec 'cd /sys/class/infiniband/rfx0; ls -A /dev/shm; ! touch file 2>/dev/null'"#;
    assert_eq!(a.command("sh").args(["-ec", script]).arg(rfx_binary()).run().stdout, "");
}

#[test]
fn the_c_library_serves_however_the_program_was_built() {
    let Pair { a, b: _b } = Pair::new();
    a.ip("link add down0 type veth");
    let build = |name: &str, flags: &str| {
        let program = CProgram::new(name, &["interop-tests/tests/discovery/calls.c"]);
        flags.split_whitespace().fold(program, CProgram::flag).build()
    };
    for (name, flags) in [
        ("file-calls-fortified", "-D_FORTIFY_SOURCE=2 -D_FILE_OFFSET_BITS=64"),
        ("file-calls-asan", "-fsanitize=address"),
        ("file-calls-static-asan", "-fsanitize=address -static-libasan"),
        ("file-calls-tsan", "-fsanitize=thread"),
    ] {
        assert_eq!(a.rfx(&[], build(name, flags)).run().stderr, "", "{name}");
    }
    let plain = build("file-calls", "");
    a.rfx(&[], &plain).run();
    a.rfx(&[], "valgrind").args(["-q", "--error-exitcode=9"]).arg(plain).run();
}

#[test]
fn a_caller_of_the_old_glob_gets_that() {
    let Pair { a, b: _b } = Pair::new();
    let program = CProgram::new("old-glob", &["interop-tests/tests/discovery/old_glob.c"]).build();
    a.rfx(&[], program).run();
}

#[test]
fn other_paths_take_no_system_call_and_no_allocation_more() {
    let Pair { a, b: _b } = Pair::new();
    let program =
        CProgram::new("bystander", &["interop-tests/tests/discovery/bystander.c"]).build();
    let calls = |command: &mut Command| -> Vec<String> {
        let trace = command.arg(&program).run().stderr;
        let names = trace.lines().filter_map(|line| Some(line.split_once('(')?.0.to_owned()));
        names.skip_while(|name| name != "getppid").take_while(|name| name != "getpgrp").collect()
    };
    let plain = calls(&mut a.command("strace"));
    assert!(plain.len() > 10, "{plain:?}");
    assert_eq!(calls(&mut a.rfx(&[], "strace")), plain);
}

#[test]
fn cpp_streams_and_python_see_the_files() {
    let Pair { a, b: _b } = Pair::new();
    let program = scratch_dir("bin").join("streams");
    Command::new("clang++")
        .args(["-std=c++17", "-Wall", "-Werror", "-o"])
        .arg(&program)
        .arg(source("streams.cpp"))
        .run();
    let expected = format!("{HOME} 4: ACTIVE\n");
    assert_eq!(a.rfx(&[], program).run().stdout, expected);
    assert_eq!(a.rfx(&[], "/usr/bin/python3").arg(source("walk.py")).run().stdout, expected);
}
