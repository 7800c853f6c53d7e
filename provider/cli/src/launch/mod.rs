//! `rfx run` and `rfx env`: the environment that gives a program the device.

mod reach;
mod supervise;
mod tally;
mod witness;

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{self, PathBuf};
use std::process::Command;

use clap::{Args, ValueEnum};
use rfx_link::Capture;
use rfx_rnic::{CommitMode, Config, Features, LinkChoice, Port, Prefix};

use crate::library::{self, Users};
use crate::{Failure, Status, sigpipe};

/// The dynamic loader splits `LD_PRELOAD` at these, and has no way to quote them.
pub const SEPARATORS: &[u8] = b" :";

// The variables are left to `Config`, so that they mean the same with and without this command.
#[derive(Debug, Args)]
pub struct Settings {
    /// The interface; repeat it for rfx1 and so on [default: the one with the default
    /// route] [env: RFX_IFACE]
    #[arg(long, value_name = "IF", value_delimiter = ',')]
    iface: Vec<String>,
    /// Take frames only from these addresses, as in 192.0.2.0/24; it can repeat [default: from
    /// all] [env: RFX_ALLOW]
    #[arg(long, value_name = "PREFIX", value_delimiter = ',')]
    allow: Vec<Prefix>,
    /// When a received message is acknowledged [default: off] [env: RFX_COMMIT]
    #[arg(long, value_name = "MODE")]
    commit: Option<Commit>,
    /// Fail each SEND and WRITE that the peer's program does not commit, in this mode or a
    /// stronger one [env: RFX_REQUIRE_COMMIT]
    #[arg(long, value_name = "MODE", require_equals = true, num_args = 0..=1)]
    #[arg(default_missing_value = "polled")]
    require_commit: Option<Required>,
    /// What to offer other rfx devices: on, off, or a comma list of reflection, digest and
    /// delivery [default: on] [env: RFX_EXTENSIONS]
    #[arg(long, value_name = "LIST", value_parser = parse_features)]
    extensions: Option<Features>,
    /// Check messages from one memory to the other [default: off] [env: RFX_DIGEST]
    #[arg(long, value_name = "MODE")]
    digest: Option<Digest>,
    /// How frames reach the interface [default: auto] [env: RFX_LINK]
    #[arg(long)]
    link: Option<Link>,
    /// Record every frame in this pcapng file, for `rfx inspect` or Wireshark [env: RFX_CAPTURE]
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// Stop recording at this size [default: 1024] [env: RFX_CAPTURE_LIMIT]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    capture_limit: Option<u32>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Commit {
    /// Once its bytes are placed, as on any RoCE device
    Off,
    /// Once the program has polled its receive completion
    Polled,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Required {
    /// The peer's program polled the message's receive completion, or committed the message
    Polled,
    /// The peer's program committed the message
    Explicit,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Digest {
    /// Send no digests
    Off,
    /// Send digests to an rfx peer, and read back what any peer sends
    On,
    /// Fail work that has no digest, in either direction
    Required,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Link {
    /// AF_XDP with UDP offload for bulk if that can be had, or else a UDP socket
    Auto,
    /// AF_XDP for all frames, or an error
    Xdp,
    /// A packet socket, which is slower and needs only CAP_NET_RAW
    Packet,
    /// A UDP socket, which needs no privilege and no Ethernet
    Udp,
}

impl Settings {
    fn interfaces(&self) -> Result<Vec<String>, Failure> {
        let names =
            if self.iface.is_empty() { Config::interfaces_from_env()? } else { self.iface.clone() };
        if names.is_empty() {
            return Ok(vec![Port::find(None)?.interface]);
        }
        for (number, name) in names.iter().enumerate() {
            Port::find(Some(name))?;
            if names[..number].contains(name) {
                return Err(format!("interface {name:?} is given twice; give each once").into());
            }
        }
        Ok(names)
    }

    /// Checks all that needs no privilege, so that a mistake shows before the program starts.
    fn variables(&self, users: Users) -> Result<Vec<(&'static str, OsString)>, Failure> {
        let config = Config::from_env()?;
        let interfaces = self.interfaces()?;
        let commit =
            if config.commit.mode == CommitMode::Off { Commit::Off } else { Commit::Polled };
        let link = match config.link {
            LinkChoice::Xdp => Link::Xdp,
            LinkChoice::Packet => Link::Packet,
            LinkChoice::Udp => Link::Udp,
            _ => Link::Auto,
        };
        let mut variables = vec![
            ("LD_PRELOAD", preload(users)?),
            ("ASAN_OPTIONS", asan_options()),
            ("RFX_IFACE", interfaces.join(",").into()),
            ("RFX_COMMIT", word(self.commit.unwrap_or(commit))),
            ("RFX_LINK", word(self.link.unwrap_or(link))),
        ];
        if !self.allow.is_empty() {
            let prefixes: Vec<_> = self.allow.iter().map(Prefix::to_string).collect();
            variables.push(("RFX_ALLOW", prefixes.join(",").into()));
        }
        variables.extend(self.require_commit.map(|mode| ("RFX_REQUIRE_COMMIT", word(mode))));
        variables.extend(self.extensions.map(|list| ("RFX_EXTENSIONS", list.to_string().into())));
        variables.extend(self.digest.map(|mode| ("RFX_DIGEST", word(mode))));
        if let Some(file) = self.capture.as_ref().or(config.capture.as_ref()) {
            // Only the flag starts afresh: the variable may be that of an `rfx run` around this one.
            match self.capture {
                Some(_) => Capture::restart(file)?,
                None => drop(Capture::open(file, 0)?),
            }
            variables.push(("RFX_CAPTURE", path::absolute(file)?.into()));
        }
        variables
            .extend(self.capture_limit.map(|mib| ("RFX_CAPTURE_LIMIT", mib.to_string().into())));
        Ok(variables)
    }
}

fn parse_features(text: &str) -> Result<Features, String> {
    Features::parse(text).ok_or_else(|| format!("give {}", Features::SYNTAX))
}

fn word(choice: impl ValueEnum) -> OsString {
    choice.to_possible_value().expect("no choice is hidden").get_name().into()
}

/// The library tells AddressSanitizer that it may be ahead of it, but is not asked in a program that
/// has default options of its own. The user's options come last, and so prevail.
fn asan_options() -> OsString {
    const OURS: &str = "verify_asan_link_order=0";
    match env::var_os("ASAN_OPTIONS").filter(|theirs| !theirs.is_empty()) {
        None => OURS.into(),
        Some(theirs) if theirs.as_bytes().starts_with(OURS.as_bytes()) => theirs,
        Some(theirs) => [OURS.into(), theirs].join(OsStr::new(":")),
    }
}

/// The user's list stays in front, where a sanitizer's runtime would rather be.
pub fn preload(users: Users) -> Result<OsString, Failure> {
    let existing = env::var_os("LD_PRELOAD").unwrap_or_default();
    let library = library::path(users)?.into_os_string();
    let ours = library.as_bytes();
    if ours.iter().any(|byte| SEPARATORS.contains(byte)) {
        let cause = format!("LD_PRELOAD cannot name {library:?}");
        return Err(format!("{cause}; move it to a path without spaces or colons").into());
    }
    let theirs = existing.as_bytes().split(|byte| SEPARATORS.contains(byte));
    let mut list: Vec<_> = theirs.filter(|entry| !entry.is_empty() && *entry != ours).collect();
    list.push(ours);
    Ok(OsString::from_vec(list.join(&b':')))
}

pub fn own_path() -> Result<PathBuf, Failure> {
    let explain = |error| format!("cannot find this command's own file: {error}; mount /proc");
    Ok(env::current_exe().map_err(explain)?)
}

/// Becomes the program, unless there is traffic to count after it.
pub fn run(settings: &Settings, require_traffic: bool, words: &[OsString]) -> Result<(), Failure> {
    let (program, arguments) = words.split_first().expect("clap requires a program");
    let mut command = Command::new(program);
    sigpipe::pass_on(command.args(arguments).envs(settings.variables(Users::Heirs)?));
    // It is run all the same: its children may be within reach.
    if let Some(line) = reach::obstacle(program) {
        let _ = writeln!(io::stderr(), "rfx: {line}");
    }
    if require_traffic {
        supervise::run(program, &mut command)
    } else {
        Err(cannot_run(program, &command.exec()))
    }
}

fn cannot_run(program: &OsStr, error: &io::Error) -> Failure {
    let (status, remedy) = match error.kind() {
        ErrorKind::NotFound => (Status::NotFound, "check its name and PATH"),
        _ => (Status::CannotRun, "check that it is an executable file"),
    };
    status.because(format!("cannot run {program:?}: {error}; {remedy}"))
}

/// `text` as one word for a shell.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub fn print_environment(settings: &Settings) -> Result<(), Failure> {
    let mut script = String::new();
    for (name, value) in settings.variables(Users::Anyone)? {
        // No quoting that every shell knows keeps these from acting on a terminal.
        let Some(text) = value.to_str().filter(|text| !text.contains(char::is_control)) else {
            return Err(
                format!("{name} would be {value:?}, which is not text; use `rfx run`").into()
            );
        };
        script += &format!("export {name}={}\n", quoted(text));
    }
    Ok(io::stdout().write_all(script.as_bytes())?)
}
