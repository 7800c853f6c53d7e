//! One `librfx.so` under each layout of rdma-core's private interface, from conda-forge.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rfx_interop::{CProgram, Pair, Run, scratch_dir};

use crate::Ends;

const PORT: u16 = 18515;

/// Where `release` is installed, which it is on first use.
fn prefix(release: u32) -> PathBuf {
    let prefix = scratch_dir("rdma-core").join(release.to_string());
    let stamp = prefix.join("installed");
    if !stamp.exists() {
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]);
        create.arg("--root-prefix").arg(scratch_dir("micromamba"));
        create.arg("--prefix").arg(&prefix).arg(format!("rdma-core={release}"));
        create.start().patience(Duration::from_secs(600)).succeed();
        std::fs::write(stamp, "").unwrap();
    }
    prefix
}

fn pingpong_with_events(release: u32) {
    let prefix = prefix(release);
    let program = prefix.join("bin/ibv_rc_pingpong");
    let Pair { a, b } = Pair::new();
    let ends = Ends::new(&a, &b);
    let mut commands = ends.commands(program.to_str().unwrap());
    for command in &mut commands {
        command.args(["-g", "1", "-c", "-e", "-n", "100"]).env("LD_DEBUG", "libs");
    }
    let output = ends.run(commands, PORT);

    assert!(output.stdout.contains("100 iters") && !output.stdout.contains("invalid"), "{output}");
    let ours = format!("calling init: {}/", prefix.canonicalize().unwrap().display());
    let is_that_release = |line: &str| line.contains(&ours) && line.ends_with("/libibverbs.so.1");
    assert!(output.stderr.lines().any(is_that_release), "{output}");
    ends.assert_carried(100 * 4096);
}

#[test]
#[ignore = "needs micromamba"]
fn librdmacm_writes_events() {
    let libraries = prefix(65).join("lib");
    let program = CProgram::new("addrinfo", &["interop-tests/tests/programs/addrinfo.c"]);
    let program = program.flag(format!("-Wl,-rpath,{}", libraries.display()));
    let program = program.flag("-L").flag(libraries).flag("-lrdmacm").build();
    let Pair { a, b: _b } = Pair::new();
    for case in ["resolving", "writing"] {
        a.rfx(&[], &program).args([case, &a.ipv4().to_string()]).run();
    }
}

#[test]
#[ignore = "needs micromamba"]
fn the_calls_of_newer_releases_work() {
    let sources = ["interop-tests/tests/verbs/rig.c", "interop-tests/tests/verbs/newer.c"];
    let program = CProgram::new("newer-calls", &sources).with_rfxdv().build();
    let Pair { a, b } = Pair::new();
    for release in [64, 65] {
        let mut command = a.rfx(&[], &program);
        command.args(["newer_calls", &b.namespace_path()]);
        command.env("LD_LIBRARY_PATH", prefix(release).join("lib")).run();
    }
}

macro_rules! releases {
    ($($name:ident: $release:literal,)*) => {$(
        #[test]
        #[ignore = "needs micromamba"]
        fn $name() {
            pingpong_with_events($release);
        }
    )*};
}

releases! {
    rdma_core_53: 53,
    rdma_core_57: 57,
    rdma_core_59: 59,
    rdma_core_63: 63,
    rdma_core_64: 64,
    rdma_core_65: 65,
}
