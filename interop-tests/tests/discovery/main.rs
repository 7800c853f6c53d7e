//! How programs come by the device: its files, RDMA netlink, any libibverbs, and proof of its use.

mod ecosystem;
mod files;
mod libraries;
mod tools;
mod traffic;

use std::path::PathBuf;

use rfx_interop::{Host, Run, workspace_dir};

fn source(name: &str) -> PathBuf {
    workspace_dir().join("interop-tests/tests/discovery").join(name)
}

/// What a shell prints for an ordinary user under `rfx run`. It must succeed without complaint.
#[track_caller]
fn sh(host: &Host, script: &str) -> String {
    let output = host.rfx_as_nobody(&[], "sh").args(["-ec", script]).run();
    assert_eq!(output.stderr, "", "{output}");
    output.stdout
}
