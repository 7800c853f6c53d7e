//! A device's settings, and the variables that give them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use rfx_transport::Floor;

use crate::{
    CommitMode, CommitSettings, CongestionSettings, DigestMode, Error, Features, Prefix, Records,
};

/// How frames reach the interface.
///
/// ```
/// # use rfx_rnic::*;
/// let mut config = Config::default();
/// config.link = LinkChoice::Udp; // needs no privilege
/// ```
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkChoice {
    /// AF_XDP if it can be had and harms nothing, or else a UDP socket, or else a packet socket.
    #[default]
    Auto,
    /// AF_XDP, or an error.
    Xdp,
    /// A packet socket, which needs only `CAP_NET_RAW`.
    Packet,
    /// A UDP socket, which needs no privilege and no Ethernet.
    Udp,
}

/// How to open a [`Device`](crate::Device).
///
/// ```
/// # use rfx_rnic::*;
/// fn open(interface: &str) -> Result<Device, Error> {
///     let mut config = Config::from_env()?;
///     config.interface = Some(interface.into());
///     Device::open(&config)
/// }
/// ```
#[derive(Debug, Default, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The interface. `None` is the one with the default route.
    pub interface: Option<String>,
    /// How frames reach it.
    pub link: LinkChoice,
    /// The only hosts whose frames are taken, this one included. Empty allows all. `RFX_ALLOW`
    /// narrows it further.
    pub allowed_peers: Vec<Prefix>,
    /// How long timers wait for our own link to come back, before retries are spent again. `None`
    /// is 10 seconds.
    pub outage_limit: Option<Duration>,
    /// What each new queue pair starts with.
    pub commit: CommitSettings,
    /// How each new queue pair answers congestion.
    pub congestion: CongestionSettings,
    /// Whether each new RC queue pair uses digests.
    pub digest: DigestMode,
    /// A pcapng file that gets every frame that the device sends or receives, payloads included.
    /// An earlier capture in it is continued.
    pub capture: Option<PathBuf>,
    /// The size in bytes at which the capture stops. `None` is 1 GiB.
    pub capture_limit: Option<u64>,
    /// Where the flight recorder writes.
    pub records: Records,
    /// What its RC queue pairs offer to other rfx devices. With none, it sends only standard packets.
    pub extensions: Features,
}

impl Config {
    /// The default, changed by the `RFX_*` variables that are set and not empty.
    ///
    /// If `RFX_IFACE` lists several interfaces, it takes the first.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(&|name| std::env::var_os(name))
    }

    /// The interfaces that `RFX_IFACE` lists: those of `rfx0`, `rfx1` and so on.
    pub fn interfaces_from_env() -> Result<Vec<String>, Error> {
        interfaces(&|name| std::env::var_os(name))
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

        let links = [
            ("auto", LinkChoice::Auto),
            ("xdp", LinkChoice::Xdp),
            ("packet", LinkChoice::Packet),
            ("udp", LinkChoice::Udp),
        ];
        let switch = [("0", false), ("1", true), ("off", false), ("on", true)];
        let Mandate { floor, allowed_peers } = Mandate::from_variables(get)?;
        let commit = floor.raise(commit);
        let mut congestion = CongestionSettings::default();
        congestion.ecn = choice(get, "RFX_ECN", &switch)?.unwrap_or(congestion.ecn);
        for number in congestion.numbers() {
            let name = format!("RFX_{}", number.name.to_uppercase());
            let expected =
                format!("a number from {} to {}", number.range.start(), number.range.end());
            let parse = |text: &str| text.parse().ok().filter(|value| number.range.contains(value));
            *number.value = variable(get, &name, &expected, parse)?.unwrap_or(*number.value);
        }
        congestion
            .check()
            .map_err(|why| Error::invalid(format!("in the RFX_* variables, {why}")))?;
        Ok(Self {
            interface: interfaces(get)?.into_iter().next(),
            allowed_peers,
            outage_limit: variable(
                get,
                "RFX_OUTAGE_LIMIT_MS",
                "a number of milliseconds",
                |text| text.parse().ok().map(|ms: u32| Duration::from_millis(ms.into())),
            )?,
            link: choice(get, "RFX_LINK", &links)?.unwrap_or_default(),
            commit,
            congestion,
            digest: digest_mode(get)?,
            records: Records::Auto,
            extensions: variable(get, "RFX_EXTENSIONS", Features::SYNTAX, Features::parse)?
                .unwrap_or_default(),
            // Whoever starts a setuid program must not choose where it writes.
            capture: get("RFX_CAPTURE")
                .filter(|path| !path.is_empty() && !crate::sys::is_setuid())
                .map(PathBuf::from),
            capture_limit: variable(get, "RFX_CAPTURE_LIMIT", "MiB, at least 1", |text| {
                text.parse().ok().filter(|&mib: &u32| mib > 0).map(|mib| u64::from(mib) << 20)
            })?,
        })
    }
}

/// What the operator demands of every device in the process. No [`Config`] or call lowers it.
#[derive(Debug, Default)]
pub(crate) struct Mandate {
    pub floor: Floor,
    pub allowed_peers: Vec<Prefix>,
}

impl Mandate {
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(&|name| std::env::var_os(name))
    }

    fn from_variables(get: Lookup) -> Result<Self, Error> {
        use CommitMode::{Explicit, Off, Polled};
        let commits = [
            ("0", Off),
            ("1", Polled),
            ("off", Off),
            ("on", Polled),
            ("polled", Polled),
            ("explicit", Explicit),
        ];
        let floor = Floor {
            commit: choice(get, "RFX_REQUIRE_COMMIT", &commits)?.unwrap_or_default(),
            digest: digest_mode(get)? == DigestMode::Required,
        };
        Ok(Self { floor, allowed_peers: list(get, "RFX_ALLOW", "prefixes such as 192.0.2.0/24")? })
    }
}

fn digest_mode(get: Lookup) -> Result<DigestMode, Error> {
    let modes =
        [("off", DigestMode::Off), ("on", DigestMode::On), ("required", DigestMode::Required)];
    Ok(choice(get, "RFX_DIGEST", &modes)?.unwrap_or_default())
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

fn list<T: FromStr>(get: Lookup, name: &str, of: &str) -> Result<Vec<T>, Error> {
    let item = |text: &str| Some(text.trim()).filter(|text| !text.is_empty())?.parse().ok();
    let items = variable(get, name, &format!("{of}, with commas between"), |text| {
        text.split(',').map(item).collect()
    });
    Ok(items?.unwrap_or_default())
}

fn interfaces(get: Lookup) -> Result<Vec<String>, Error> {
    let names: Vec<String> = list(get, "RFX_IFACE", "the names of interfaces")?;
    match (0..names.len()).find(|&number| names[..number].contains(&names[number])) {
        Some(again) => {
            Err(Error::invalid(format!("RFX_IFACE has {:?} twice; give each once", names[again])))
        }
        None => Ok(names),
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
    fn extensions_are_chosen_by_name() {
        let read =
            |text: &str| with(&[("RFX_EXTENSIONS", text)]).map(|config| config.extensions).ok();
        assert_eq!(read("on"), Some(Features::default()));
        assert_eq!(read("digest,reflection"), Some(Features::REFLECTION | Features::DIGEST));
        assert_eq!([read("reflection,"), read("off,digest"), read("all")], [None; 3]);
        for features in (0..=Features::all().bits()).map(Features::from_bits_truncate) {
            assert_eq!(read(&features.to_string()), Some(features));
        }
    }

    #[test]
    fn each_congestion_setting_has_a_variable() {
        let set = with(&[("RFX_ECN", "off"), ("RFX_DCQCN_ALPHA_GAIN", "64")]).unwrap().congestion;
        assert_eq!((set.ecn, set.dcqcn_alpha_gain, set.cnp_dscp), (false, 64, 48));
        let error = with(&[("RFX_CNP_DSCP", "64")]).unwrap_err().to_string();
        assert_eq!(error, r#"RFX_CNP_DSCP is "64"; set it to a number from 0 to 63"#);
        assert!(with(&[("RFX_RATE_LIMIT_KBPS", "999")]).is_err());
    }

    #[test]
    fn a_bad_value_is_named_and_escaped() {
        let error = with(&[("RFX_COMMIT", "yes\n")]).unwrap_err();
        assert_eq!(error.to_string(), r#"RFX_COMMIT is "yes\n"; set it to off or polled"#);
        assert!(with(&[("RFX_PEER_RNR_RETRY", "8")]).is_err());
        assert!(with(&[("RFX_HOLD_LIMIT_MS", "0")]).is_err());
    }
}
