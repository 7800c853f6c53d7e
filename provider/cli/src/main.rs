//! The `rfx` command.

mod demo;
mod launch;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use launch::Settings;

/// RoCEv2 in software, over AF_XDP: an RDMA device whose ACK can wait for the program's commit
#[derive(Debug, Parser)]
#[command(name = "rfx", version, max_term_width = 100)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run an unmodified libibverbs program with the RDMA device rfx0
    ///
    /// The program replaces this command and keeps its process ID. Its children inherit the
    /// settings. Opening the device takes CAP_NET_RAW, and for AF_XDP also CAP_NET_ADMIN and
    /// CAP_BPF. `rfx run -- ibv_devinfo` shows the link in use as board_id.
    #[command(after_long_help = RUN_HELP)]
    Run {
        #[command(flatten)]
        settings: Settings,
        /// The program, then its arguments
        #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Print shell commands that give every later program rfx0, as `rfx run` does
    #[command(after_long_help = "Example:\n  eval \"$(rfx env --iface eth0)\"")]
    Env(Settings),
    /// Show a completion that waits for the receiver's commit
    ///
    /// Makes two hosts in network namespaces of its own, runs a stock ibv_rc_pingpong between them,
    /// then times one RDMA WRITE three ways. It needs root or user namespaces, touches no existing
    /// interface, and leaves nothing behind.
    Demo,
}

const RUN_HELP: &str = "\
Examples:
  rfx run -- ibv_devinfo
  rfx run -- ibv_rc_pingpong -g 1             on one host (GID 1 is the IPv4 address)
  rfx run -- ibv_rc_pingpong -g 1 192.0.2.1   on the other

More settings, from the environment:
  RFX_HOLD_LIMIT_MS   How long a message may await its commit
  RFX_KEEP_ALIVE_MS   How often a waiting peer is told to go on waiting
  RFX_PEER_RETRY_CNT  The peer's retry_cnt, if you know it
  RFX_PEER_RNR_RETRY  The peer's rnr_retry, if you know it
  RFX_CHECKED_MEMORY  1 makes unmapped registered memory an access error instead of a crash
  RFX_COUNTERS        A file that gets a line of JSON counters when the device closes

Exit status:
  The program's own, or 125 if rfx failed, 126 if the program cannot be run, 127 if it is not found";

/// Why the command stops, in the words and with the status that the user gets.
#[derive(Debug)]
struct Failure {
    message: String,
    status: u8,
}

impl<T: Display> From<T> for Failure {
    fn from(cause: T) -> Self {
        Self { message: cause.to_string(), status: 125 }
    }
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run { settings, command } => {
            launch::run(&settings, &command).map(|never| match never {})
        }
        Command::Env(settings) => launch::print_environment(&settings),
        Command::Demo => demo::run(),
    };
    let Err(Failure { message, status }) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "rfx: {message}");
    status.into()
}
