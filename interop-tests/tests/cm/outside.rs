//! A crate outside the workspace, which has neither `rfx run` nor libibverbs.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use rfx_interop::{Pair, Run, release_dir, scratch_dir, workspace_dir};

use crate::in_both_places;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(build);

/// It shares the workspace's target directory, versions and profile, so that little is compiled.
fn build() -> PathBuf {
    let (root, workspace) = (scratch_dir("outside"), workspace_dir());
    let manifest = format!(
        r#"package = {{ name = "outside", edition = "2024" }}
           bin = [{{ name = "outside", path = "{0}/interop-tests/tests/cm/outside_main.rs" }}]
           dependencies.rfx-rnic.path = "{0}/provider/rnic"
           profile.dev = {{ opt-level = 1, debug = "line-tables-only" }}
           workspace = {{}}"#,
        workspace.display()
    );
    fs::write(root.join("Cargo.toml"), manifest).unwrap();
    fs::copy(workspace.join("Cargo.lock"), root.join("Cargo.lock")).unwrap();

    // The test runs as root, but what it builds must stay the user's.
    let target = release_dir().parent().unwrap().to_owned();
    let owner = target.metadata().unwrap();
    for path in [root.join("Cargo.lock"), root.clone()] {
        chown(path, Some(owner.uid()), Some(owner.gid())).unwrap();
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--offline", "--target-dir"]).arg(&target).current_dir(root);
    cargo.env("RUSTC", Path::new(env!("CARGO")).with_file_name("rustc"));
    cargo.envs(option_env!("CARGO_HOME").map(|home| ("CARGO_HOME", home)));
    cargo.uid(owner.uid()).gid(owner.gid()).start().patience(Duration::from_secs(900)).succeed();
    target.join("debug/outside")
}

#[test]
fn it_opens_a_device_listens_connects_transfers_and_commits() {
    let program = &*PROGRAM;
    let libraries = Command::new("ldd").arg(program).run().stdout;
    assert!(
        !["verbs", "rdma", "librfx"].iter().any(|name| libraries.contains(name)),
        "{libraries}"
    );
    in_both_places(|[near, far]| {
        let mut server = near.command(program).start();
        let address = format!("{}:{}", near.ipv4(), server.read_line());
        assert_eq!(far.command(program).arg(address).run().stdout, "Success\nRemoteOperation\n");
        server.succeed();
    });
}

#[test]
fn the_default_config_keeps_to_what_the_operator_requires() {
    let (program, Pair { a, b }) = (&*PROGRAM, Pair::new());
    let mut server = a.command(program).env("RFX_DIGEST", "required").start();
    let address = format!("{}:{}", a.ipv4(), server.read_line());
    let confined = b.command(program).arg(&address).env("RFX_ALLOW", "203.0.113.0/24").output();
    let complaint = String::from_utf8(confined.unwrap().stderr).unwrap();
    assert!(complaint.contains("not an allowed peer"), "{complaint}");
    assert_eq!(b.command(program).arg(address).run().stdout, "RemoteOperation\nFlushed\n");
}
