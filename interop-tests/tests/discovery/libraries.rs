//! Copies of rdma-core's libraries under other names, and programs that are out of reach.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rfx_interop::{CProgram, Pair, Run, scratch_dir};

/// Copies `file` into a directory of its own kind, with the libraries renamed in it and in its name.
fn renamed(file: &Path) -> PathBuf {
    let rename = |mut bytes: Vec<u8>| {
        for (old, new) in [
            (b"libibverbs.so".as_slice(), b"libbundled.so".as_slice()),
            (b"librdmacm.so", b"libcopied.so"),
        ] {
            while let Some(at) = bytes.windows(old.len()).position(|window| window == old) {
                bytes[at..][..old.len()].copy_from_slice(new);
            }
        }
        bytes
    };
    let name = rename(file.file_name().unwrap().as_encoded_bytes().into());
    let copy = scratch_dir("renamed").join(String::from_utf8(name).unwrap());
    let draft = copy.with_extension("draft");
    fs::write(&draft, rename(fs::read(file).unwrap())).unwrap();
    // By another process, so that no fork of this one holds the copy open for writing.
    Command::new("install").arg(draft).arg(&copy).run();
    copy
}

fn system_library(name: &str) -> PathBuf {
    Command::new("cc").arg(format!("-print-file-name={name}")).run().stdout.trim().into()
}

#[test]
fn renamed_libraries_get_the_device() {
    let Pair { a, b } = Pair::new();
    ["libibverbs.so.1", "librdmacm.so.1"]
        .map(system_library)
        .iter()
        .for_each(|file| _ = renamed(file));
    let rping = renamed("/usr/bin/rping".as_ref());
    let [mut server, mut client] = [&a, &b].map(|host| {
        let mut command = host.rfx(&["--require-traffic"], &rping);
        command.env("LD_LIBRARY_PATH", scratch_dir("renamed")).args(["-V", "-C", "5"]);
        command
    });
    let mut server = server.arg("-s").env("LD_DEBUG", "libs").start();
    client.args(["-c", "-a"]).arg(a.ipv4().to_string());
    rfx_interop::wait_until("the client is served", || client.start().wait().status.success());
    let log = server.succeed().stderr;
    assert!(log.contains("libbundled.so") && log.contains("libcopied.so"), "{log}");
    assert!(!log.contains("libibverbs.so"), "{log}");
}

#[test]
fn libibverbs_lists_from_sysfs_where_netlink_is_refused() {
    let Pair { a, b: _b } = Pair::new();
    let refusal = ["-e", "trace=socket", "-e", "inject=socket:error=EACCES:when=1", "ibv_devinfo"];
    let output = a.rfx(&[], "strace").args(refusal).run();
    assert!(output.stderr.contains("NETLINK_RDMA) = -1 EACCES"), "{output}");
    assert!(output.stdout.contains("rfx0") && output.stdout.contains("PORT_ACTIVE"), "{output}");
}

#[test]
fn two_copies_in_one_process_each_get_it() {
    let Pair { a, b: _b } = Pair::new();
    let system = system_library("libibverbs.so.1");
    let program = CProgram::new("copies", &["interop-tests/tests/discovery/copies.c"]);
    let program = program.flag("-Wl,--as-needed").build();
    let output = a.rfx(&[], program).arg(renamed(&system)).arg(system).run();
    assert_eq!((&*output.stdout, &*output.stderr), ("rfx0\nrfx0\n", ""));
}

#[test]
fn a_program_that_is_out_of_reach_is_named_and_run() {
    let Pair { a, b: _b } = Pair::new();
    let directory = scratch_dir("unreachable");
    let prepare = r#"rm -f ./*
        echo 'int main(void) { return 0; }' | cc -x c -static -o static -
        echo 'int main(void) { return 0; }' | cc -x c -static-pie -o static-pie -
        printf '#! /mnt/interop/unreachable/static\n' >script; chmod +x script
        for name in plain setuid setgid capable foreign; do cp /bin/true $name; done
        chmod u+s setuid; chmod g+s setgid; setcap cap_net_raw+p capable
        printf '\053' | dd of=foreign bs=1 seek=18 conv=notrunc status=none"#;
    Command::new("sh").args(["-ec", prepare]).current_dir(&directory).run();
    let run = |name| a.rfx_as_nobody(&[], directory.join(name)).start().wait();
    for (name, words) in [
        ("static", "is linked statically"),
        ("static-pie", "is linked statically"),
        ("script", "static\" is linked statically"),
        ("setuid", "is setuid"),
        ("setgid", "is setgid"),
        ("capable", "has file capabilities"),
    ] {
        let output = run(name);
        assert!(output.status.success() && output.stderr.contains(words), "{name}: {output}");
    }
    assert!(run("foreign").stderr.contains("is for another architecture"));
    assert_eq!(run("plain").stderr, "");
    // These give root nothing that it lacks.
    for name in ["setuid", "setgid", "capable"] {
        assert_eq!(a.rfx(&[], directory.join(name)).run().stderr, "", "{name}");
    }
    fs::remove_dir_all(directory).unwrap();
}

#[test]
fn a_libibverbs_that_is_linked_into_the_program_is_named() {
    let Pair { a, b: _b } = Pair::new();
    let program = CProgram::new("linked-in", &["interop-tests/tests/cli/overflow.c"]);
    let flags = ["-Wl,--as-needed", "-l:libibverbs.a", "-lnl-route-3", "-lnl-3"];
    let output = a.rfx(&[], flags.into_iter().fold(program, CProgram::flag).build()).start().wait();
    assert!(output.stdout.is_empty() && output.stderr.contains("linked into it"), "{output}");
}
