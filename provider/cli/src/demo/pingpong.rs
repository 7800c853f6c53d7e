//! The demo's first part: rdma-core's own ping-pong, under `rfx run`.

use std::io::Write;
use std::process::{Child, Stdio};
use std::{env, fs};

use super::host::Host;
use super::{BOLD, DIM, wait_until};
use crate::{Failure, launch};

const PROGRAM: &str = "ibv_rc_pingpong";
const ARGUMENTS: &str = "-g 1 -s 64 -n 2000";
const TCP_PORT: u16 = 18515;
/// The status of `rfx run` when it cannot find the program.
const NOT_FOUND: i32 = 127;

pub fn show(out: &mut impl Write, client: &Host, server: &Host) -> Result<(), Failure> {
    writeln!(out, "\n{BOLD}1. A stock verbs program runs unmodified{BOLD:#}\n")?;
    let client_arguments = format!("{ARGUMENTS} {}", server.address);
    for (host, arguments) in [(server, ARGUMENTS), (client, &client_arguments)] {
        writeln!(out, "   {DIM}{}${DIM:#} rfx run -- {PROGRAM} {arguments}", host.address)?;
    }

    let mut serving = start(server, ARGUMENTS)?;
    let settled = || Ok(serving.try_wait()?.is_some() || server.enter(is_listening)?);
    wait_until("the ping-pong's server", settled)?;
    if serving.try_wait()?.is_some() {
        return finish(serving).map(drop);
    }
    let report = finish(start(client, &client_arguments)?)?;
    finish(serving)?;

    writeln!(out)?;
    for line in report.lines().filter(|line| line.contains(" seconds = ")) {
        writeln!(out, "   {}", line.escape_debug())?;
    }
    Ok(())
}

fn start(host: &Host, arguments: &str) -> Result<Child, Failure> {
    let mut command = host.command(launch::own_path()?)?;
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"RFX_"))
    {
        command.env_remove(name);
    }
    command.env("RFX_RECORDS", "off");
    command.args(["run", "--iface", host.interface, "--", PROGRAM]).args(arguments.split(' '));
    Ok(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
}

/// Returns what the program printed.
fn finish(mut child: Child) -> Result<String, Failure> {
    wait_until("the ping-pong", || Ok(child.try_wait()?.is_some()))?;
    let output = child.wait_with_output()?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    if output.status.code() == Some(NOT_FOUND) {
        return Err(format!("{PROGRAM} is missing; install ibverbs-utils").into());
    }
    let complaints = String::from_utf8_lossy(&output.stderr);
    // rfx's own line is already safe to print, and says more than the program's.
    Err(match complaints.lines().find_map(|line| line.strip_prefix("rfx: ")) {
        Some(ours) => ours.into(),
        None => format!("{PROGRAM} failed ({}): {:?}", output.status, complaints.trim()).into(),
    })
}

/// Connecting to find out would use up the server's only `accept`.
fn is_listening() -> Result<bool, Failure> {
    let port = format!(":{TCP_PORT:04X} ");
    let table = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
    Ok(["tcp", "tcp6"].into_iter().flat_map(table).any(|sockets| sockets.contains(&port)))
}
