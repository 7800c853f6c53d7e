//! A machine with an RDMA device, whether it is a local namespace, a guest or real hardware.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;

use crate::{CProgram, Run};

const STOCK_SOURCES: [&str; 2] = ["interop-tests/peer/main.c", "interop-tests/peer/verbs.c"];

/// A version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ip {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

type Launcher = Box<dyn Fn(&[&str]) -> Command>;

/// Somewhere to run verbs programs.
pub struct Machine {
    addresses: Vec<IpAddr>,
    launcher: Launcher,
    peer_program: PathBuf,
}

impl Machine {
    /// A local machine with rfx. `rfx_run` gives the command that runs a program under it.
    pub fn rfx(addresses: Vec<IpAddr>, rfx_run: impl Fn(&str) -> Command + 'static) -> Self {
        Self::with_rfxdv(addresses, move |words| {
            let mut command = rfx_run(words[0]);
            command.args(&words[1..]);
            command
        })
    }

    pub(super) fn with_rfxdv(
        addresses: Vec<IpAddr>,
        launcher: impl Fn(&[&str]) -> Command + 'static,
    ) -> Self {
        let sources = [&STOCK_SOURCES[..], &["interop-tests/peer/commit.c"]].concat();
        let peer_program = CProgram::new("peer-rfx", &sources).with_rfxdv().build();
        Self { addresses, launcher: Box::new(launcher), peer_program }
    }

    /// A machine that has `peer_program`, and runs a line of shell appended to `ssh`'s command.
    pub fn remote(
        addresses: Vec<IpAddr>,
        peer_program: PathBuf,
        ssh: impl Fn() -> Command + 'static,
    ) -> Self {
        let launcher = Box::new(move |words: &[&str]| {
            let quoted = words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''")));
            let mut command = ssh();
            // Killing ssh does not end the program at the other side.
            command.args(["timeout", "120"]).args(quoted);
            command
        });
        Self { addresses, launcher, peer_program }
    }

    /// Builds the peer program against stock libibverbs alone.
    pub(crate) fn stock_peer_program() -> PathBuf {
        CProgram::new("peer-stock", &STOCK_SOURCES).build()
    }

    /// The device's address, if it has one of that version.
    pub fn address(&self, ip: Ip) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|address| address.is_ipv4() == (ip == Ip::V4))
    }

    /// The command that runs a program here, given as its name and arguments.
    pub fn command(&self, words: &[&str]) -> Command {
        (self.launcher)(words)
    }

    pub(crate) fn peer_command(&self) -> Command {
        self.command(&[&self.peer_program.to_string_lossy()])
    }

    /// Whether something here listens on TCP `port`.
    pub fn listens_on(&self, port: u16) -> bool {
        let tables = self.command(&["cat", "/proc/net/tcp", "/proc/net/tcp6"]).start().wait();
        crate::process::lists_listener(&tables.stdout, port)
    }
}

impl fmt::Debug for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machine").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}
