//! UCX's verbs transports.

use crate::in_both_places;

const PORT: u16 = 13337;

/// Sends 100 tagged messages of `size` bytes.
fn tag_bw(transports: &str, size: u64, flags: &[&str]) {
    in_both_places(|ends| {
        let mut commands = ends.commands("ucx_perftest");
        for command in &mut commands {
            command.env("UCX_TLS", transports);
        }
        commands[1].args(["-t", "tag_bw", "-w", "5", "-n", "100", "-s"]).arg(size.to_string());
        commands[1].args(flags);
        let output = ends.run(commands, PORT);
        assert!(output.stdout.contains("Final:") && !output.stdout.contains("ERROR"), "{output}");
        ends.assert_carried(100 * size);
    });
}

#[test]
fn rc_inline() {
    tag_bw("rc", 8, &[]);
}

#[test]
fn rc_rendezvous() {
    tag_bw("rc", 512 << 10, &[]);
}

#[test]
fn ud() {
    tag_bw("ud", 8 << 10, &[]);
}

/// UCX arms a queue after its last poll, and counts on an event for what has arrived in between.
#[test]
fn sleeping() {
    tag_bw("rc", 8 << 10, &["-E", "sleep"]);
    tag_bw("rc", 8, &["-E", "sleep", "-t", "tag_lat", "-n", "10000"]);
}
