//! The `rfx` command.

mod demo;
mod doctor;
mod exit;
mod inspect;
mod launch;
mod library;
mod manuals;
mod output;
mod ping;
mod sigpipe;
mod stat;
mod triage;
mod words;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use exit::{Failure, Status};
use launch::Settings;

/// RoCEv2 in software: an RDMA device whose ACK can wait for the program's commit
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
    /// settings. It needs no privilege, but AF_XDP takes CAP_NET_RAW, CAP_NET_ADMIN and
    /// CAP_BPF. `rfx run -- ibv_devinfo` shows the link in use as board_id.
    #[command(after_long_help = RUN_HELP)]
    Run {
        #[command(flatten)]
        settings: Settings,
        /// Wait for the program, sum up what it and its children sent and received, and fail if
        /// that is nothing
        #[arg(long)]
        require_traffic: bool,
        /// The program, then its arguments
        #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Print shell commands that give every later program rfx0, as `rfx run` does
    #[command(after_long_help = "Example:\n  eval \"$(rfx env --iface eth0)\"")]
    Env(Settings),
    /// Show a completion that waits for the receiver's commit, or another experiment
    ///
    /// The tour makes two hosts in network namespaces of its own, or stays on `lo` if it may
    /// make none. Each of the others shows a fault of plain RoCE, and then the same run with the
    /// feature that cures it. None sends anything beyond this host or leaves anything behind.
    Demo {
        /// The experiment
        #[arg(value_enum, default_value_t)]
        name: demo::Demo,
    },
    Stat(stat::Stat),
    Top(stat::Top),
    Triage(triage::Triage),
    /// Check this host and an interface, and give the remedy for each problem
    ///
    /// It judges the privileges and limits of its own process, so run it as you would the program.
    /// It attaches nothing, sends nothing and changes nothing, so it is safe on a live interface.
    #[command(after_long_help = doctor::HELP)]
    Doctor(doctor::Options),
    /// Say whether RoCE gets to a host and back, with the round trip and the largest path MTU
    ///
    /// The host must have a program running under rfx, or a RoCE device of Linux's, such as rxe. The
    /// echoes take the link that a program of yours would get. If they fail, one line names the cause.
    #[command(after_long_help = ping::HELP)]
    Ping(ping::Options),
    /// Explain a capture of RoCE traffic
    ///
    /// It lists connection management, holds, retransmits, NAKs, CNPs and bad ICRCs as it reads, and
    /// then sums up each connection. The capture can be of any RoCE devices, and of any size.
    #[command(after_long_help = inspect::HELP)]
    Inspect(inspect::Options),
    /// Print a script with which a shell completes rfx's commands and flags
    #[command(after_long_help = "Example:\n  source <(rfx completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a directory
    #[command(hide = true)]
    Manuals {
        directory: std::path::PathBuf,
    },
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
  RFX_RECORDS         The directory for flight records, or off. See `rfx triage --help`
  RFX_COUNTERS        A file that gets a line of JSON counters when the device closes

Exit status:
  The program's own, or 125 if rfx failed, 126 if the program cannot be run, 127 if it is not found
  With --require-traffic, 1 if the program succeeds and nothing has crossed the device";

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run { settings, require_traffic, command } => {
            launch::run(&settings, require_traffic, &command)
        }
        Command::Env(settings) => launch::print_environment(&settings),
        Command::Stat(stat) => stat.run(),
        Command::Top(top) => top.run(),
        Command::Triage(triage) => triage.run(),
        Command::Demo { name } => name.run(),
        Command::Doctor(options) => doctor::run(&options),
        Command::Ping(options) => ping::run(&options),
        Command::Inspect(options) => inspect::run(&options),
        Command::Completions { shell } => manuals::print_completions(shell),
        Command::Manuals { directory } => manuals::write_pages(&directory),
    };
    exit::conclude(outcome)
}
