//! Connection management, as programs and peers see it.

mod calls;
mod outside;
mod stock;
mod wire;

use std::process::Command;

use rfx_interop::{Host, Pair};

/// The only one that udaddy can use.
const PORT: u16 = 7174;

/// `line`, split at spaces, under `rfx run`.
fn command(host: &Host, line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = host.rfx(&[], words.next().expect("a program"));
    command.args(words);
    command
}

/// Runs `test` with a server's host and a client's: first two, then one and the same.
fn in_both_places(test: impl Fn([&Host; 2])) {
    let Pair { a, b } = Pair::new();
    test([&a, &b]);
    test([&a, &a]);
}
