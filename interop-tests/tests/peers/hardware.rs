//! The command for owners of real hardware, with a guest standing in for it.

use std::time::Duration;

use libtest_mimic::Failed;
use rfx_interop::bed::{Bed, Guest};
use rfx_interop::{IFACE, Run};

pub fn reports_on_a_peer(_: &Bed, guest: &Guest) -> Result<(), Failed> {
    let mut command = guest.neighbour().command(env!("CARGO_BIN_EXE_hardware"));
    command.args(["--iface", IFACE, "--address", &Guest::IPV4.to_string()]);
    command.args(["--only", "::atomics", "--only", "held::reject", "--"]).args(Guest::ssh());
    let report = command.start().patience(Duration::from_secs(300)).succeed().stdout;

    let has_line =
        |parts: &[&str]| report.lines().any(|line| parts.iter().all(|p| line.contains(p)));
    assert!(has_line(&["Peer", "rxe0"]), "{report}");
    assert!(has_line(&["rfx_responds::ipv4::clean::atomics", "passed"]), "{report}");
    assert!(has_line(&["held::reject ", "passed"]), "{report}");
    assert!(has_line(&["3 passed, 0 failed, 8 not run"]), "{report}");
    Ok(())
}
