//! rsockets, which are sockets over librdmacm.

use std::env::consts::ARCH;
use std::process::Command;

use rfx_interop::Run;
use rfx_wire::cm::PortSpace;

use crate::in_both_places;

const PORT: u16 = 7471;
const SIZE: u64 = 64 << 10;
const MESSAGES: u64 = 20;

/// Sends checked messages each way.
fn stream(program: &str, modes: &[&str], prepare: impl Fn(&mut Command)) {
    in_both_places(|ends| {
        let mut commands = ends.without_address(program);
        for command in &mut commands {
            command.args(["-I", "1", "-C", &MESSAGES.to_string(), "-S", &SIZE.to_string()]);
            command.args(modes.iter().chain(&["verify"]).flat_map(|mode| ["-T", mode]));
            prepare(command);
        }
        let [mut server, mut client] = commands;
        let mut server = server.start();
        server.wait_for_cm_port(PortSpace::Tcp, PORT);
        let client = client.arg("-s").arg(ends.server.ipv4().to_string()).run();
        for output in [client, server.succeed()] {
            let has_failed = output.stdout.contains("failed") || !output.stderr.is_empty();
            assert!(output.stdout.contains("custom ") && !has_failed, "{output}");
        }
        ends.assert_carried(MESSAGES * SIZE);
    });
}

#[test]
fn blocking() {
    stream("rstream", &["blocking"], |_| {});
}

#[test]
fn direct_placement() {
    stream("riostream", &["blocking"], |_| {});
}

/// The library takes over `socket`, `close` and more, as rfx does.
#[test]
fn plain_sockets_under_the_preload() {
    let library = format!("/usr/lib/{ARCH}-linux-gnu/rsocket/librspreload.so");
    stream("rstream", &["sockets", "blocking"], |command| _ = command.env("LD_PRELOAD", &library));
}
