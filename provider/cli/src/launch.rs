//! `rfx run` and `rfx env`: the environment that gives a program the device.

use std::convert::Infallible;
use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use clap::{Args, ValueEnum};
use rfx_rnic::{CommitMode, Config, LinkChoice, Port};

use crate::Failure;

const LIBRARY: &str = "librfx.so";
/// The dynamic loader splits `LD_PRELOAD` at these, and has no way to quote them.
const SEPARATORS: &[u8] = b" :";

// The variables are left to `Config`, so that they mean the same with and without this command.
#[derive(Debug, Args)]
pub struct Settings {
    /// The Ethernet interface [default: the one with the default route] [env: RFX_IFACE]
    #[arg(long, value_name = "IF")]
    iface: Option<String>,
    /// When a received message is acknowledged [default: off] [env: RFX_COMMIT]
    #[arg(long, value_name = "MODE")]
    commit: Option<Commit>,
    /// How frames reach the interface [default: auto] [env: RFX_LINK]
    #[arg(long)]
    link: Option<Link>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Commit {
    /// Once its bytes are placed, as on any RoCE device
    Off,
    /// Once the program has polled its receive completion
    Polled,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Link {
    /// AF_XDP if it can be had, and otherwise a packet socket
    Auto,
    /// AF_XDP, or an error
    Xdp,
    /// A packet socket, which is slower and needs only CAP_NET_RAW
    Packet,
}

impl Settings {
    /// Checks all that needs no privilege, so that a mistake shows before the program starts.
    fn variables(&self) -> Result<[(&'static str, OsString); 4], Failure> {
        let config = Config::from_env()?;
        let port = Port::find(self.iface.as_deref().or(config.interface.as_deref()))?;
        let commit =
            if config.commit.mode == CommitMode::Off { Commit::Off } else { Commit::Polled };
        let link = match config.link {
            LinkChoice::Xdp => Link::Xdp,
            LinkChoice::Packet => Link::Packet,
            _ => Link::Auto,
        };
        Ok([
            ("LD_PRELOAD", preload(&env::var_os("LD_PRELOAD").unwrap_or_default())?),
            ("RFX_IFACE", port.interface.into()),
            ("RFX_COMMIT", word(self.commit.unwrap_or(commit))),
            ("RFX_LINK", word(self.link.unwrap_or(link))),
        ])
    }
}

fn word(choice: impl ValueEnum) -> OsString {
    choice.to_possible_value().expect("no choice is hidden").get_name().into()
}

/// The user's list stays in front: a sanitizer's runtime insists on being first.
fn preload(existing: &OsStr) -> Result<OsString, Failure> {
    let library = find_library()?.into_os_string();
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

fn find_library() -> Result<PathBuf, Failure> {
    let command = own_path()?;
    let beside = command.parent().unwrap_or(&command);
    let places = [beside.join(LIBRARY), beside.join("../lib").join(LIBRARY)];
    places.iter().find_map(|place| place.canonicalize().ok()).ok_or_else(|| {
        format!("{LIBRARY} is neither in {beside:?} nor in ../lib; put it in one of the two").into()
    })
}

pub fn own_path() -> Result<PathBuf, Failure> {
    let explain = |error| format!("cannot find this command's own file: {error}; mount /proc");
    Ok(env::current_exe().map_err(explain)?)
}

pub fn run(settings: &Settings, command: &[OsString]) -> Result<Infallible, Failure> {
    let (program, arguments) = command.split_first().expect("clap requires a program");
    let error = Command::new(program).args(arguments).envs(settings.variables()?).exec();
    let (status, remedy) = match error.kind() {
        ErrorKind::NotFound => (127, "check its name and PATH"),
        _ => (126, "check that it is an executable file"),
    };
    Err(Failure { message: format!("cannot run {program:?}: {error}; {remedy}"), status })
}

pub fn print_environment(settings: &Settings) -> Result<(), Failure> {
    let mut script = String::new();
    for (name, value) in settings.variables()? {
        // No quoting that every shell knows keeps these from acting on a terminal.
        let Some(text) = value.to_str().filter(|text| !text.contains(char::is_control)) else {
            return Err(
                format!("{name} would be {value:?}, which is not text; use `rfx run`").into()
            );
        };
        script += &format!("export {name}='{}'\n", text.replace('\'', r"'\''"));
    }
    Ok(io::stdout().write_all(script.as_bytes())?)
}
