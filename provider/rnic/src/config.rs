//! A device's settings, and the variables that give them.

use std::ffi::OsString;
use std::time::Duration;

use crate::{CommitMode, CommitSettings, Error};

/// How frames reach the interface.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkChoice {
    /// AF_XDP if it can be had, and otherwise a packet socket.
    #[default]
    Auto,
    /// AF_XDP, or an error.
    Xdp,
    /// A packet socket, which needs only `CAP_NET_RAW`.
    Packet,
}

/// How to open a [`Device`](crate::Device).
#[derive(Debug, Default, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The Ethernet interface. `None` is the one with the default route.
    pub interface: Option<String>,
    /// How frames reach it.
    pub link: LinkChoice,
    /// What each new queue pair starts with.
    pub commit: CommitSettings,
    /// Reach the program's registered memory through the kernel, so that unmapping it gives an
    /// access error rather than a crash. It costs a system call for each packet.
    pub checked_memory: bool,
}

impl Config {
    /// The default, changed by the `RFX_*` variables that are set and not empty.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(&|name| std::env::var_os(name))
    }

    fn from_variables(get: Lookup) -> Result<Self, Error> {
        let millis = |text: &str| {
            text.parse().ok().filter(|&ms: &u32| ms > 0).map(|ms| Duration::from_millis(ms.into()))
        };
        let count = |text: &str| text.parse().ok().filter(|&count: &u8| count <= 7);
        const MILLIS: &str = "a number of milliseconds, at least 1";
        const COUNT: &str = "a number from 0 to 7";

        let mut commit = CommitSettings::default();
        let modes = [("off", CommitMode::Off), ("polled", CommitMode::Polled)];
        commit.mode = choice(get, "RFX_COMMIT", &modes)?.unwrap_or_default();
        commit.hold_limit =
            variable(get, "RFX_HOLD_LIMIT_MS", MILLIS, millis)?.unwrap_or(commit.hold_limit);
        commit.keep_alive = variable(get, "RFX_KEEP_ALIVE_MS", MILLIS, millis)?;
        commit.peer_retry_cnt = variable(get, "RFX_PEER_RETRY_CNT", COUNT, count)?;
        commit.peer_rnr_retry = variable(get, "RFX_PEER_RNR_RETRY", COUNT, count)?;

        let links =
            [("auto", LinkChoice::Auto), ("xdp", LinkChoice::Xdp), ("packet", LinkChoice::Packet)];
        let switch = [("0", false), ("1", true), ("off", false), ("on", true)];
        Ok(Self {
            interface: variable(get, "RFX_IFACE", "an interface's name", |name| Some(name.into()))?,
            link: choice(get, "RFX_LINK", &links)?.unwrap_or_default(),
            commit,
            checked_memory: choice(get, "RFX_CHECKED_MEMORY", &switch)?.unwrap_or(false),
        })
    }
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<OsString>;

fn variable<T>(
    get: Lookup,
    name: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, Error> {
    let Some(value) = get(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    match value.to_str().and_then(parse) {
        Some(parsed) => Ok(Some(parsed)),
        None => Err(Error::invalid(format!("{name} is {value:?}; set it to {expected}"))),
    }
}

fn choice<T: Copy>(get: Lookup, name: &str, choices: &[(&str, T)]) -> Result<Option<T>, Error> {
    let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
    variable(get, name, &words.join(" or "), |text| {
        choices.iter().find(|(word, _)| *word == text).map(|(_, value)| *value)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, &str)]) -> Result<Config, Error> {
        Config::from_variables(&|name| {
            variables.iter().find(|(set, _)| *set == name).map(|(_, value)| value.into())
        })
    }

    #[test]
    fn variables_change_the_default() {
        assert_eq!(with(&[("RFX_COMMIT", "")]).unwrap(), Config::default());
        let config = with(&[("RFX_COMMIT", "polled"), ("RFX_HOLD_LIMIT_MS", "250")]).unwrap();
        assert_eq!(config.commit.mode, CommitMode::Polled);
        assert_eq!(config.commit.hold_limit, Duration::from_millis(250));
    }

    #[test]
    fn a_bad_value_is_named_and_escaped() {
        let error = with(&[("RFX_COMMIT", "yes\n")]).unwrap_err();
        assert_eq!(error.to_string(), r#"RFX_COMMIT is "yes\n"; set it to off or polled"#);
        assert!(with(&[("RFX_PEER_RNR_RETRY", "8")]).is_err());
        assert!(with(&[("RFX_HOLD_LIMIT_MS", "0")]).is_err());
    }
}
