//! Transfer libraries from PyPI, unmodified. Each falls back to TCP unless it finds the device.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rfx_interop::{Host, Output, Pair, Run, scratch_dir};

use crate::source;
use crate::traffic::summary;

/// What each script writes, and then reads back.
const BYTES: u64 = 4 << 20;

/// A Python environment with only these packages, which are installed on first use.
fn environment(packages: &[&str]) -> PathBuf {
    let prefix = scratch_dir("python").join(packages.join("+").replace("==", "-"));
    let stamp = prefix.join("installed");
    if !stamp.exists() {
        Command::new("/usr/bin/python3").args(["-m", "venv", "--clear"]).arg(&prefix).run();
        let mut pip = Command::new(prefix.join("bin/pip"));
        pip.args(["install", "--quiet", "--no-deps", "--only-binary=:all:"]).args(packages);
        pip.start().patience(Duration::from_secs(900)).succeed();
        std::fs::write(stamp, "").unwrap();
    }
    prefix
}

fn writes_and_reads_back(prefix: &Path, script: &str) {
    let Pair { a, b } = Pair::new();
    let python = |host: &Host| {
        let mut command = host.rfx(&["--require-traffic"], prefix.join("bin/python"));
        command.arg(source(script)).arg(host.ipv4().to_string());
        // The two hosts are one machine, in which UCX would rather copy from memory to memory.
        command.env("UCX_TLS", "rc,self").env("AWS_EC2_METADATA_DISABLED", "true");
        command
    };
    let mut target = python(&a).start();
    let line = target.wait_for_line("target ");
    let initiator = python(&b).arg(line.trim_start_matches("target ")).run();
    let target = target.succeed();

    let digest = |output: &Output| {
        output.stdout.lines().find(|line| line.starts_with("holds ")).map(String::from)
    };
    assert!(
        digest(&target).is_some() && digest(&target) == digest(&initiator),
        "{target}\n{initiator}"
    );
    assert!(
        ![&target, &initiator].iter().any(|it| it.stdout.contains("ERROR")),
        "{target}\n{initiator}"
    );
    let ([_, _, completed, ..], [.., taken]) = (summary(&initiator), summary(&target));
    assert!(completed >= 2 * BYTES && taken >= BYTES, "{target}\n{initiator}");
}

#[test]
#[ignore = "installs wheels from PyPI"]
fn mooncake() {
    let prefix = environment(&["mooncake-transfer-engine-non-cuda==0.3.13.post1"]);
    writes_and_reads_back(&prefix, "mooncake_pair.py");
}

#[test]
#[ignore = "installs wheels from PyPI"]
fn nixl() {
    let prefix = environment(&["nixl-cu12==1.5.2", "numpy==2.4.6"]);
    // Its other plugins look for cloud services.
    let others = "( -name libplugin_*.so ! -name libplugin_UCX.so -o -name libtelemetry_exporter_*.so ) -delete";
    Command::new("find").arg(&prefix).args(others.split(' ')).run();
    writes_and_reads_back(&prefix, "nixl_pair.py");
}
