//! `bare-xdp` measures something, and says so when it cannot.

use std::process::Command;

use rfx_interop::{Host, IFACE, Pair, Run};

use super::end::JUMBO;

pub fn bare_xdp(host: &Host, role: &str, bytes: &str, seconds: &str) -> Command {
    let mut command = host.command(env!("CARGO_BIN_EXE_bare-xdp"));
    command.args([IFACE, "native", role, bytes, seconds]);
    command
}

#[test]
fn both_measurements_print_a_figure() {
    let Pair { a, b } = Pair::with(JUMBO);
    for (client, server, bytes, key) in
        [("ping", "pong", "64", "half_round_trip_us="), ("source", "sink", "4154", "frames_per_s=")]
    {
        let mut server = bare_xdp(&b, server, bytes, "60").start();
        server.wait_for_line("ready");
        let line = bare_xdp(&a, client, bytes, "0.5").run().stdout;
        let figure = line.strip_prefix(key).and_then(|rest| rest.split(' ').next()).unwrap();
        assert!(figure.parse::<f64>().unwrap() > 0.0, "{line}");
    }
}

#[test]
fn no_peer_is_no_measurement() {
    let Pair { a, b: _b } = Pair::new();
    for role in ["ping", "source"] {
        let output = bare_xdp(&a, role, "64", "0.05").start().wait();
        assert!(!output.status.success() && output.stderr.contains("running"), "{output}");
    }
}
